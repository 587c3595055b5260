"""The steps of the Dockerfile that can run without an engine."""

import os
import shutil
import subprocess
import sys
import tempfile

import pytest
import yaml

from baton import __version__
from tests.e2e.deploy.image import PACKAGES, PROJECT, Image
from tests.e2e.deploy.pods import expanded
from tests.e2e.deploy.tools import CHART, run, tool
from tests.slow.guards import ROOT
from tests.support.needs import lacking


def test_the_build_context_is_what_the_wheel_needs():
    patterns = [line for line in (ROOT / ".dockerignore").read_text().splitlines() if not line.startswith("#")]
    assert patterns[0] == "*"
    needed = {*PACKAGES, "pyproject.toml", "constraints.txt", PROJECT["project"]["readme"]}
    assert {pattern[1:] for pattern in patterns if pattern.startswith("!")} == needed


def test_each_target_lists_every_dependency_and_its_own_mooncake(tmp_path):
    for name in ("pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    (script,) = Image("lists").all("RUN")
    subprocess.run(script, shell=True, check=True, cwd=tmp_path, env={"PATH": f"{sys.prefix}/bin:{os.defpath}"})
    cpu, cuda = (set((tmp_path / f"{target}.txt").read_text().split("\n")) - {""} for target in ("cpu", "cuda"))
    project = PROJECT["project"]
    assert cpu & cuda == {*project["dependencies"], *project["optional-dependencies"]["otlp-grpc"]}
    assert [line.split(">=")[0] for line in cpu - cuda] == ["mooncake-transfer-engine-non-cuda"]
    assert sorted(line[:33] for line in cuda - cpu) == [f"mooncake-transfer-engine-cuda13{s}" for s in ("==", ">=")]


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_the_chart_and_the_image_agree_on_the_user_and_the_version(target):
    context = yaml.safe_load((CHART / "values.yaml").read_text())["podSecurityContext"]
    assert Image(target).user == "{runAsUser}:{runAsGroup}".format(**context) != "0:0"
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == __version__


def test_an_rdma_worker_keeps_ipc_lock_though_it_is_not_root():
    if os.geteuid() != 0:
        lacking("giving a file a capability needs root")
    tool("setcap")
    text = run("helm", "template", "baton", CHART, "--set=rdma.enabled=true", "-s", "templates/workloads.yaml")
    (container,) = list(yaml.safe_load_all(text))[-1]["spec"]["template"]["spec"]["containers"]
    *wrapper, _ = (expanded(word, {"LD_LIBRARY_PATH": "/driver"}) for word in container["command"])
    # As a container runtime leaves it: another user, no new privileges, and the capability held but not ambient.
    runtime = [
        "setpriv",
        "--reuid=10001",
        "--regid=10001",
        "--clear-groups",
        "--no-new-privs",
        "--bounding-set=-all,+ipc_lock",
    ]
    report = ["sh", "-c", "echo $LD_LIBRARY_PATH; grep CapEff /proc/self/status"]
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:  # /tmp is often nosuid
        os.chmod(folder, 0o755)
        for command in filter(lambda command: wrapper[0] in command, Image("cuda").commands):
            subprocess.run(command.replace("/usr/local/bin", folder).split(), check=True)
        environment = {"PATH": f"{folder}:{os.defpath}", "LD_LIBRARY_PATH": "/driver"}
        plain, wrapped = (subprocess.check_output(runtime + w + report, env=environment) for w in ([], wrapper))
    assert plain.split() == [b"/driver", b"CapEff:", b"%016x" % 0]
    assert wrapped.split() == [b"/driver", b"CapEff:", b"%016x" % (1 << 14)]
