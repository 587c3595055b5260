"""Schemas as pydantic and zod generate them, with values that are valid and each library's own verdict.

Each function's result is by the name of a type. Not every schema's root is an object.
"""

import functools
import json
import os
import shutil
import subprocess
from pathlib import Path

import pydantic

from tests.support.needs import lacking
from tests.support.pydantic_types import TYPES

_ZOD_TYPES = Path(__file__).with_name("zod_types.cjs")
_NODE_MODULES = Path(__file__).parents[2] / os.environ.get("TOOLS", ".venv-deploy") / "zod/node_modules"


def pydantic_schemas():
    return {name: _adapter(name).json_schema() for name in TYPES}


def pydantic_values():
    return {name: values for name, (_, values) in TYPES.items()}


def pydantic_faults(replies):
    """Return what pydantic finds wrong with each (name, text), or ""."""
    faults = []
    for name, text in replies:
        try:
            _adapter(name).validate_json(text)
            faults.append("")
        except pydantic.ValidationError as error:
            faults.append(error.errors()[0]["msg"])
    return faults


@functools.cache
def _adapter(name):
    return pydantic.TypeAdapter(TYPES[name][0])


def zod_schemas():
    return {name: each["schema"] for name, each in json.loads(_run_zod("")).items()}


def zod_values():
    return {name: each["values"] for name, each in json.loads(_run_zod("")).items()}


def zod_faults(replies):
    """Return what zod finds wrong with each (name, text), or ""."""
    return json.loads(_run_zod(json.dumps(replies)))


@functools.cache
def _run_zod(given):
    if not (shutil.which("node") and (_NODE_MODULES / "zod").is_dir()):
        lacking("zod is missing: install Node.js and npm, and run `make tools`")
    environment = os.environ | {"NODE_PATH": str(_NODE_MODULES)}
    return subprocess.check_output(["node", _ZOD_TYPES], input=given, encoding="utf-8", env=environment)
