import subprocess
import sys

import pytest

from baton.cli.child import environment_for
from baton.cli.commands import COMMANDS
from baton.cli.options import as_variables, parse
from baton.cli.parser import UsageError
from baton.settings import flags_in


def test_a_flag_wins_over_its_variable_which_wins_over_the_default(monkeypatch):
    monkeypatch.setenv("BATON_BLOCK_SIZE", "32")
    monkeypatch.setenv("BATON_DTYPE", "float16")
    monkeypatch.setenv("BATON_MODEL", "some/model")
    monkeypatch.setenv("BATON_KV_CHECKSUMS", "False")
    options = parse(["serve", "--dtype", "float32", "--api-key", "a,b", "--api-key", "c"])
    assert (options.engine.dtype, options.engine.block_size) == ("float32", 32)
    assert (options.worker.model, options.worker.kv_checksums) == ("some/model", False)
    assert (options.listen.host, options.listen.port) == ("127.0.0.1", 8000)
    assert options.router.api_key == ("a", "b", "c")


def test_idle_connections_outlast_gos_and_take_vllms_variable_after_batons_own(monkeypatch):
    assert parse(["router"]).router.http_timeout_keep_alive > 90
    monkeypatch.setenv("VLLM_HTTP_TIMEOUT_KEEP_ALIVE", "7")
    assert parse(["router"]).router.http_timeout_keep_alive == 7
    monkeypatch.setenv("BATON_HTTP_TIMEOUT_KEEP_ALIVE", "8")
    assert parse(["router"]).router.http_timeout_keep_alive == 8


@pytest.mark.parametrize("role", ["router", "prefill", "decode"])
def test_options_reach_a_child_process_unchanged(monkeypatch, role):
    options = parse(["serve", "--api-key=a,b", "--no-kv-checksums", "--max-queued-seqs=0", "--peer-timeout=1.5"])
    for name, value in as_variables(options, role).items():
        monkeypatch.setenv(name, value)
    sent, received = options.flag_values(), parse([role]).flag_values()
    shared = [flag for flag in COMMANDS[role].flags() if flag in sent]
    assert [received[flag] for flag in shared] == [sent[flag] for flag in shared]


def test_a_child_inherits_only_the_variables_that_are_no_flags(monkeypatch):
    monkeypatch.setenv("BATON_METRICS_PORT", "9000")
    monkeypatch.setenv("BATON_TUNING_DIR", "/tables")
    environment = environment_for("decode", parse(["serve"]))
    assert "BATON_METRICS_PORT" not in environment and environment["BATON_TUNING_DIR"] == "/tables"


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["serve", "--max-model-length=5"], "did you mean --max-model-len"),
        (["serve", "--port=99999"], "--port must be a whole number from 0 to 65535, not '99999'"),
        (["serve", "--decode=0"], "--decode 0 leaves no worker to generate"),
        (["serve", "--block-size=24"], "power of two"),
        (["serve", "--dtype=int8"], "one of auto, float32"),
        (["serve", "--peer-timeout=nan"], "seconds"),
        (["serve", "--api-key="], "--api-key must be"),
        (["serve", "--cluster-secret=short"], "at least 16 characters$"),
        (["router", "--workers=localhost"], "HOST:PORT"),
        (["router", "some/model"], "does not take some/model"),
        (["router", "--cluster-secret-file=/nowhere"], "No such file"),
        (["status", "--url=file:///etc/hosts"], "a URL such as"),
        (["decode", "--hisparse-buffer-tokens=64"], "needs --enable-hisparse"),
        (["prefill", "--host-cache-tokens=64", "--no-enable-prefix-caching"], "is for the prefix cache"),
        (["bench", "--compare", "--hisparse-buffer-tokens=64"], "needs --enable-hisparse"),
        (["sevre"], "invalid choice"),
    ],
)
def test_a_bad_flag_is_named_with_its_cure(arguments, named):
    with pytest.raises(UsageError, match=named):
        parse(arguments)


def test_the_secret_can_come_from_a_file_but_not_from_two_places(tmp_path):
    (file := tmp_path / "secret").write_text("sixteen characters\r\n", "utf-8-sig")
    options = parse(["serve", f"--cluster-secret-file={file}"])
    for_child = {name: value for name, value in as_variables(options, "decode").items() if "CLUSTER_SECRET" in name}
    assert for_child.items() >= {("BATON_CLUSTER_SECRET", "sixteen characters")}
    assert "BATON_CLUSTER_SECRET_FILE" not in for_child
    with pytest.raises(UsageError, match="not both"):
        parse(["serve", f"--cluster-secret-file={file}", "--cluster-secret=another sixteen characters"])


@pytest.mark.parametrize(("variable", "value"), [("BATON_PORT", "tcp://10.0.0.1:8000"), ("BATON_API_KEY", "")])
def test_a_bad_variable_is_named(monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(UsageError, match=f"{variable} must be"):
        parse(["serve"])


@pytest.mark.parametrize("command", ["serve", "router", "prefill", "decode", "doctor", "status", "bench"])
def test_help_describes_every_flag(capsys, command):
    with pytest.raises(SystemExit):
        parse([command, "--help"])
    shown = capsys.readouterr().out
    assert all((f"--{flag.name}" in shown) == flag.is_shown_in(command) for flag in COMMANDS[command].flags())


def test_each_command_that_a_flag_names_takes_it():
    taken = {name: {flag.name for flag in command.flags()} for name, command in COMMANDS.items()}
    for command in COMMANDS.values():
        for part in command.parts().values():
            assert all(flag.name in taken[name] for flag in flags_in(part) for name in flag.commands)


def test_with_hisparse_the_host_memory_is_for_decode_alone():
    sizes = ["--host-cache-tokens=64", "--hisparse-buffer-tokens=32"]
    engine = parse(["serve", "--enable-hisparse", "--no-enable-prefix-caching", *sizes]).engine
    assert engine.for_role("decode") == engine
    assert engine.for_role("prefill") == parse(["prefill"]).engine
    assert parse(["serve", sizes[0]]).engine.for_role("prefill").host_cache_tokens == 64


@pytest.mark.parametrize("command", ["serve", "bench"])
def test_printed_settings_hold_no_secret(command):
    assert "hidden" not in repr(parse([command, "--api-key=hidden", "--cluster-secret=hidden, sixteen long"]))


def test_parsing_imports_nothing_heavy():
    code = "import sys; from baton.cli.options import parse; parse(['serve']); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "numpy", "jinja2"} & set(loaded)
