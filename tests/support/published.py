"""Chat templates as their models' makers published them. None of them is part of this project.

Most come from the `trl` wheel, which `make venv` unpacks. CHAT_TEMPLATES may name a folder with more.
"""

import os
import sys
from pathlib import Path

import pytest

from tests.support.needs import lacking

TRL = Path(sys.prefix) / "published/trl/chat_templates"
_FOLDERS = [TRL, *filter(None, [os.environ.get("CHAT_TEMPLATES")])]
TEMPLATE_FILES = {path.stem: path for folder in _FOLDERS for path in sorted(Path(folder).glob("*.jinja"))}


def template_file(name):
    if not TRL.is_dir():
        lacking("trl's chat templates are missing: run `make venv`")
    if name not in TEMPLATE_FILES:
        pytest.skip(f"no package has the template {name}; set CHAT_TEMPLATES to a folder that does")
    return TEMPLATE_FILES[name]


def template(name):
    return template_file(name).read_text()
