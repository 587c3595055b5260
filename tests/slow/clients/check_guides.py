"""The guides, run as they are written: `make test-clients`."""

import os
import re
import shlex
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.slow.guards import ROOT

pytestmark = pytest.mark.timeout(1800)


@contextmanager
def serving(line, folder):
    log = folder / "server.log"
    with (
        log.open("w") as output,
        subprocess.Popen(shlex.split(line), cwd=folder, stdout=output, stderr=output) as server,
    ):
        try:
            while "is ready" not in log.read_text():
                assert server.poll() is None, log.read_text()
                time.sleep(0.1)
            yield
        finally:
            server.terminate()


def follow(guide, folder):
    """Return what the guide's commands and programs printed. A server runs until the next one starts."""
    printed = ""
    with ExitStack() as server:
        for kind, block in re.findall(r"(?ms)^```(\w+)\n(.*?)^```", (ROOT / "docs" / guide).read_text()):
            if kind == "yaml":
                (folder / block.split()[1]).write_text(block)  # Its first line is a comment with its name.
            elif kind == "python":
                printed += subprocess.check_output([sys.executable, "-c", block], text=True)
            for line in block.splitlines() if kind == "sh" else []:
                if line.startswith("baton serve"):
                    server.close()
                    server.enter_context(serving(line, folder))
                else:
                    printed += subprocess.check_output(line, shell=True, cwd=folder, text=True)
    print(printed)
    return printed


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    (tmp_path / "deploy").symlink_to(ROOT / "deploy")
    return tmp_path


def test_moving(folder):
    assert follow("moving.md", folder).count('"object":"chat.completion"') == 3


@pytest.mark.usefixtures("tool_model")
def test_serving_an_agent(folder):
    answer, cached = follow("serving-an-agent.md", folder).strip().rsplit("\n", 1)
    assert "31" in answer and int(cached.split()[0]) > 100


def test_sizing(folder):
    printed = follow("sizing.md", folder)
    assert "baton serve" in printed and printed.count("GOODPUT") == 2
