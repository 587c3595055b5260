"""Baton as installed, away from the checkout. Only Baton itself is installed anew; its dependencies are borrowed."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import psutil
import pytest

from baton.__main__ import PACKAGES
from tests.baton.serving import run_curl, serving

pytestmark = pytest.mark.slow

CHECKOUT = Path(__file__).parents[2]


def run(*command, **options):
    subprocess.run(list(map(str, command)), check=True, **options)


def built_wheel(folder):
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, CHECKOUT)
    return next(folder.glob("*.whl"))


def git_url(folder):
    """The working tree as a repository of its own, so that uncommitted changes are tested too."""
    shutil.copytree(CHECKOUT, folder, ignore=shutil.ignore_patterns(".git", ".venv*", ".*_cache", "__pycache__"))
    for command in ("init -q", "add .", "-c user.name=test -c user.email=test@localhost commit -qm test"):
        run("git", *command.split(), cwd=folder)
    return f"git+file://{folder}"


def installed(source, tmp_path):
    environment = tmp_path / "environment"
    venv.create(environment)
    site = next(environment.glob("lib/*/site-packages"))
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    flags = ["--no-deps", "--no-build-isolation", "--ignore-installed", "--quiet"]
    run(environment / "bin/python", "-m", "pip", "install", *flags, source(tmp_path / "source"), cwd=tmp_path)
    return environment, site


def test_an_install_from_git_has_every_file_of_the_packages(tmp_path):
    _, site = installed(git_url, tmp_path)
    for package in ("baton", *PACKAGES):
        ours, theirs = (
            {path.relative_to(root) for path in (root / package).rglob("*") if "__pycache__" not in path.parts}
            for root in (CHECKOUT, site)
        )
        assert ours == theirs


def test_an_installed_wheel_serves(tiny, tmp_path):
    environment, site = installed(built_wheel, tmp_path)
    (tmp_path / "engine.py").write_text("raise SystemExit('the wrong engine')")
    with serving([environment / "bin/baton"], tiny, "--prefill=0", cwd=tmp_path) as (launcher, curl):
        assert run_curl(curl)["choices"][0]["message"]["role"] == "assistant"
        assert {Path(child.cmdline()[0]).parent for child in psutil.Process(launcher.pid).children()} == {
            environment / "bin"
        }
    assert (site / "decode/__pycache__").exists()
