import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import baton
from tests.support.api import PATIENCE, Api, wait_for
from tests.support.checkpoints import make_checkpoint, random_prompt
from tests.support.serving import assert_all_end, run_curl, serving

pytestmark = pytest.mark.slow

BATON = [sys.executable, "-m", "baton"]
PACKAGES = ["router", "prefill", "decode", "worker", "engine", "transport", "protocol"]


def only_line(*arguments):
    done = subprocess.run([*BATON, *map(str, arguments)], capture_output=True, text=True, timeout=PATIENCE)
    (line,) = [line for line in done.stderr.splitlines() if " INFO " not in line]
    assert done.returncode != 0 and line.startswith("baton: ")
    return line


@pytest.mark.parametrize("blow", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL], ids=lambda s: s.name)
def test_the_printed_curl_works_and_no_process_is_left_however_it_ends(tiny, blow):
    with serving(BATON, tiny) as (launcher, curl):
        assert run_curl(curl)["usage"]["completion_tokens"] > 0
        children = psutil.Process(launcher.pid).children(recursive=True)
        assert [child.cmdline()[-1] for child in children] == ["decode", "prefill", "router"]
        assert ["libtorch" in str(child.memory_maps()) for child in children] == [True, True, False]
        assert "libtorch" not in str(psutil.Process(launcher.pid).memory_maps())
        assert {each.laddr.ip for child in children for each in child.net_connections()} == {"127.0.0.1"}
        children[0].suspend()  # a frozen one must go too
        os.killpg(launcher.pid, blow)
        assert launcher.wait(PATIENCE) == (-blow if blow == signal.SIGKILL else 0)
        assert_all_end(children)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--kv-cache-tokens=2000000000"], "too little memory.*lower --kv-cache-tokens"),
        (["--max-model-len=9999"], "more than the model's 2048 positions"),
        (["--device=cuda:99"], "use --device cpu"),
        (["--host=no such host"], "--host must be"),
        (["--transport=pigeon"], "one of auto, zmq"),
        (["--transport=mooncake", "--mooncake-devices=absent_0"], "RDMA card"),
    ],
)
def test_a_start_that_cannot_work_ends_in_one_line(tiny, flags, named):
    assert re.search(named, only_line("serve", tiny, "--port=0", "--prefill=0", *flags))


def test_a_missing_model_and_a_port_in_use_end_in_one_line(tiny, tmp_path):
    assert "is not a folder" in only_line("serve", tmp_path / "absent", "--port=0")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for command in (["serve", tiny], ["router"], ["decode", tiny]):
            assert "is in use" in only_line(*command, f"--port={taken.getsockname()[1]}")


@pytest.mark.parametrize("role", ["router", "prefill", "decode"])
def test_a_role_beyond_loopback_with_no_secret_refuses_to_start(role):
    assert "--insecure-no-cluster-secret" in only_line(role, "--host=0.0.0.0", "--port=0")


def test_a_cluster_that_cannot_start_raises_the_cause(tiny):
    with pytest.raises(baton.ClusterError, match="did you mean --dtype"), baton.Cluster(tiny, dtipe="float32"):
        pass


def test_dead_processes_are_restarted_and_a_stream_waits_for_them(tiny, reference):
    prompt, request = random_prompt(50), {"temperature": 1, "seed": 1, "max_tokens": 600}
    with baton.Cluster(tiny, dtype="float32", api_key="sk-test", threads=1, failover_timeout=PATIENCE) as cluster:
        api, launcher = Api(cluster.url, "sk-test"), psutil.Process(cluster.pid)
        assert not any("sk-test" in str(process.cmdline()) for process in (launcher, *launcher.children()))
        assert len({child.environ()["BATON_CLUSTER_SECRET"] for child in launcher.children()}) == 1
        pids = [worker["pid"] for worker in cluster.status()["workers"]]
        with api.stream(prompt, **request) as stream:
            stream.read(1)
            for pid in pids:
                os.kill(pid, signal.SIGKILL)
            stream.read().assert_matches(reference.complete(prompt, **request))
        wait_for(lambda: {worker["pid"] for worker in cluster.status()["workers"]}.isdisjoint(pids))
        api.wait_ready("prefill-0", "decode-0")
        (router,) = [child for child in launcher.children() if child.cmdline()[-1] == "router"]
        router.kill()
        assert_all_end([router])
        Api(cluster.url, "sk-test").complete(prompt).assert_matches(reference.complete(prompt))
        children = launcher.children()
    assert not any(child.is_running() for child in children)


def test_a_worker_that_keeps_dying_is_restarted_ever_more_slowly(tiny, tmp_path):
    model, log = shutil.copytree(tiny, tmp_path / "model"), tmp_path / "log"
    with log.open("w") as errors, serving(BATON, model, "--prefill=0", stderr=errors) as (launcher, _):
        (model / "config.json").unlink()
        psutil.Process(launcher.pid).children()[0].kill()
        wait_for(lambda: "restarting it in 1 s" in log.read_text())
    waits = [line.split("restarting it in ")[1] for line in log.read_text().splitlines() if "restarting" in line]
    assert waits[-3:] == ["0.25 s", "0.5 s", "1 s"] and "has no config.json" in log.read_text()


def test_a_users_own_router_py_breaks_nothing_and_dummy_weights_pair(tmp_path):
    model = make_checkpoint(tmp_path / "model")
    (model / "model.safetensors").unlink()
    for name in PACKAGES:
        (tmp_path / f"{name}.py").write_text("OWN = True")
    (tmp_path / "app.py").write_text(
        "import router, baton, engine\n"
        "with baton.Cluster('model', load_format='dummy') as cluster:\n"
        "    print(router.OWN, engine.OWN, [worker['state'] for worker in cluster.status()['workers']])"
    )
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}:{Path(baton.__file__).parent.parent}"}
    done = subprocess.run([sys.executable, "app.py"], cwd=tmp_path, env=environment, stdout=subprocess.PIPE, check=True)
    assert done.stdout == b"True True ['ready', 'ready']\n"
