import socket
import sys

import pytest

from baton.cli.doctor import Doctor
from baton.cli.options import parse
from baton.transport.movers import mooncake_engine
from baton.transport.settings import TransportSettings
from tests.support.published import template_file


@pytest.fixture
def doctor(tiny, capsys, monkeypatch):
    """The exit code, and the lines by their checks' names."""
    monkeypatch.setattr(mooncake_engine, "rdma_cards", list)
    # Mooncake reads its settings once, when it is loaded, and later tests in this process need the usual ones.
    mooncake_engine._configure("tcp", *TransportSettings().ports, ipv6=False)

    def run(*flags, model=tiny):
        code = Doctor(parse(["doctor", str(model), "--port=0", "--device=cpu", *flags])).run()
        return code, {line[6:19].strip(): line for line in capsys.readouterr().out.splitlines()[:-2]}

    return run


def test_what_only_another_transport_needs_is_a_note_with_its_cure(doctor, monkeypatch):
    monkeypatch.setitem(sys.modules, "mooncake.engine", None)
    code, lines = doctor()
    assert code == 0
    assert {name for name, line in lines.items() if line.startswith("note")} >= {"RDMA", "Mooncake"}
    assert lines.keys() >= {"device", "vector width", "memory", "/dev/shm"}
    code, lines = doctor("--transport=mooncake")
    assert code == 1
    assert lines["Mooncake"].startswith("FAIL") and "pip install 'mooncake-transfer-engine" in lines["Mooncake"]


@pytest.mark.parametrize(
    ("flags", "check", "cure"),
    [
        ("--device=cuda:99", "device", "use --device cpu"),
        ("--transport=cuda-ipc", "CUDA IPC", "needs a GPU"),
        ("--disk-cache-dir=/dev/null/cache", "disk cache", "Not a directory"),
        ("--max-model-len=1000000", "model", "lower it"),
        ("--kv-cache-tokens=2000000000", "memory", "lower --kv-cache-tokens"),
        pytest.param(
            "--transport=mooncake --mooncake-protocol=rdma", "RDMA", "no RDMA card", marks=pytest.mark.mooncake
        ),
    ],
)
def test_what_would_stop_the_start_fails_once(doctor, flags, check, cure):
    code, lines = doctor(*flags.split())
    assert code == 1
    assert [name for name, line in lines.items() if line.startswith("FAIL")] == [check]
    assert cure in lines[check]


def test_the_format_of_tool_calls_is_named_and_an_unreadable_one_is_a_note(doctor):
    _, lines = doctor(f"--chat-template={template_file('glm5_2')}")
    assert lines["chats"].startswith("ok") and "read as glm45; reasoning ends at </think>" in lines["chats"]
    code, lines = doctor(f"--chat-template={template_file('inkling')}")
    assert code == 0 and lines["chats"].startswith("note") and "--tool-call-parser" in lines["chats"]
    _, lines = doctor(f"--chat-template={template_file('inkling')}", "--tool-call-parser=deepseekv31")
    assert "read as deepseek_v31" in lines["chats"]


def test_a_taken_port_and_a_missing_model_are_both_named(doctor, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        code, lines = doctor(f"--port={taken.getsockname()[1]}", model=tmp_path)
    assert code == 1
    assert "is in use" in lines["port"] and "has no config.json" in lines["model"]
