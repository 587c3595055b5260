"""Launch lines in the style of vLLM's and SGLang's docs, and config files as people save them."""

import codecs
import json
import os
import shlex

import pytest

import baton
from baton.cli.child import environment_for
from baton.cli.commands import BenchCommand, ServeCommand
from baton.cli.options import parse
from baton.cli.parser import UsageError
from baton.cli.spellings.meaning import Meaning
from baton.cli.spellings.page import page
from baton.cli.spellings.translate import flags_of, spellings_of
from tests.slow.guards import ROOT

SECRET = "sk-hunter2"


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())


def changed(line, command="serve", notices=None):
    """The settings that differ from the defaults."""
    usual = parse([command]).flag_values()
    notify = [].append if notices is None else notices.append
    values = parse([command, *shlex.split(line)], notify).flag_values()
    return {flag.key: value for flag, value in values.items() if value != usual[flag]}


def problems(line, command="serve"):
    with pytest.raises(UsageError) as error:
        parse([command, *shlex.split(line)])
    return error.value.problems


LINES = {
    "-tp 2 --dtype half --max-model-len 32k": {"tensor_parallel_size": 2, "dtype": "float16", "max_model_len": 32000},
    "--max_model_len=32K --max_num_seqs 8 --trust-remote-code": {"max_model_len": 32768, "max_num_seqs": 8},
    "--enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser qwen3": {
        "tool_call_parser": "hermes",
        "reasoning_parser": "qwen3",
    },
    "--quantization awq_marlin --gpu-memory-utilization 0.95 --enforce-eager": {"gpu_memory_utilization": 0.95},
    "--served-model-name one two --api-key a b --port 9000": {
        "served_model_name": ("one", "two"),
        "api_key": ("a", "b"),
        "port": 9000,
    },
    "-dp 4 --kv-cache-dtype fp8 --no-enable-prefix-caching": {
        "flex": 4,
        "kv_cache_dtype": "fp8",
        "enable_prefix_caching": False,
    },
    "-dp 4 --enable-expert-parallel -tp 2 --language-model-only": {"tensor_parallel_size": 8},
    "--speculative-config.method mtp --speculative-config.num_speculative_tokens 3 --block-size 64": {"block_size": 64},
    """--speculative-config '{"method": "ngram", "num_speculative_tokens": 4}'""": {
        "speculative": "ngram",
        "speculative_tokens": 4,
    },
    "-sc.method=draft_model -sc.model org/small": {"speculative": "draft", "speculative_model": "org/small"},
    "--tokenizer_mode mistral --config_format mistral --load_format mistral --max-model-len auto": {},
    """-cc.pass_config.fuse_rope_kvcache=true --async-scheduling -O3 --limit-mm-per-prompt '{"image": 0}'""": {},
    """--default-chat-template-kwargs '{"enable_thinking": false}' --generation-config vllm""": {
        "default_chat_template_kwargs": '{"enable_thinking": false}',
        "generation_config": "vllm",
    },
    "--ssl-certfile c.pem --ssl-keyfile k.pem --root-path /llm --max-num-batched-tokens 16K": {
        "ssl_certfile": "c.pem",
        "ssl_keyfile": "k.pem",
        "root_path": "/llm",
        "max_num_batched_tokens": 16384,
    },
}
SGLANG_LINES = {
    "--tp 8 --trust-remote-code --host 0.0.0.0 --port 30000": {
        "tensor_parallel_size": 8,
        "host": "0.0.0.0",
        "port": 30000,
    },
    "--tp 8 --dp 8 --enable-dp-attention --ep-size 8": {"tensor_parallel_size": 8},
    "--dp 2 --tp-size 2 --mem-fraction-static 0.7": {
        "flex": 2,
        "tensor_parallel_size": 2,
        "gpu_memory_utilization": 0.7,
    },
    "--context-length 65536 --chunked-prefill-size 4096 --max-running-requests 32": {
        "max_model_len": 65536,
        "max_num_batched_tokens": 4096,
        "max_num_seqs": 32,
    },
    "--speculative-algorithm EAGLE --speculative-num-steps 3 --speculative-eagle-topk 1 --page-size 64": {
        "block_size": 64
    },
    "--speculative-draft-model-path org/small --speculative-algorithm STANDALONE": {
        "speculative": "draft",
        "speculative_model": "org/small",
    },
    "--nnodes 1 --node-rank 0 --tool-call-parser minimax-m2 --reasoning-parser deepseek-r1 --log-level INFO": {
        "tool_call_parser": "minimax_m2",
        "reasoning_parser": "deepseek_r1",
    },
    "--disable-radix-cache --enable-metrics --attention-backend fa3 --sampling-defaults openai": {
        "enable_prefix_caching": False,
        "generation_config": "vllm",
    },
}


@pytest.mark.parametrize("line", LINES)
@pytest.mark.parametrize("form", ["org/model {}", "{} org/model", "--model org/model {}"])
def test_a_vllm_line_gives_the_right_settings(line, form):
    assert changed(form.replace("{}", line)) == LINES[line] | {"model": "org/model"}


@pytest.mark.parametrize("line", SGLANG_LINES)
def test_an_sglang_line_gives_the_right_settings(line):
    assert changed(f"--model-path org/model {line}") == SGLANG_LINES[line] | {"model": "org/model"}


def test_an_ignored_flag_gets_one_notice_and_stays_out_of_the_help(capsys):
    changed("--trust-remote-code --trust_remote_code --swap-space 16 -tp 1", notices=(notices := []))
    assert [notice.split(":")[0] for notice in notices] == ["--trust-remote-code", "--swap-space"]
    with pytest.raises(SystemExit):
        parse(["serve", "--help"])
    assert "--swap-space" not in capsys.readouterr().out


def test_all_that_is_wrong_is_reported_at_once():
    found = problems("org/model -pp 2 --enable-lora --lora-modules a=b c=d --port x --max-model-length 5 --nnodes 2")
    expected = ["did you mean --max-model-len", "multiply", "--enable-lora", "--lora-modules", "`baton flex`", "--port"]
    assert len(found) == len(expected) and all(part in each for part, each in zip(expected, found, strict=True))


@pytest.mark.parametrize(
    ("line", "keys", "model"),
    [
        ("--api-key a b", ("a", "b"), None),
        ("--api-key a org/name", ("a",), "org/name"),
        ("--api-key a b / --port 1", ("a", "b"), "/"),
        ("--api-key org/name", ("org/name",), None),
        ("other/model --api-key a org/name", ("a", "org/name"), "other/model"),
        ("--api-key=a org/name", ("a",), "org/name"),
    ],
)
def test_a_last_word_is_the_model_only_if_it_looks_like_one_and_there_is_no_other(line, keys, model):
    settings = changed(line)
    assert (settings["api_key"], settings.get("model")) == (keys, model)


@pytest.mark.parametrize(
    "line",
    [
        f"serve --api-key a ./{SECRET}",
        f"serve --api-key a -{SECRET}",
        f"serve --api-key 'a {SECRET}'",
        f"serve --admin-api-key {SECRET}",
        f"serve org/model --apikey {SECRET}",
        f"serve --api-kee={SECRET}",
        f"serve org/model --cluster-secret two {SECRET}",
        f"router --api-key=a {SECRET}",
        f"--api-key {SECRET} serve",
        f"serve --api-key=a {SECRET}",
        f"serve --hf-token a {SECRET}",
        f"serve --api-key a b/c/{SECRET}",
        f"serve '--api-key {SECRET}'",
    ],
)
def test_no_message_repeats_a_secret(line):
    with pytest.raises(UsageError) as error:
        parse(shlex.split(line))
    assert "hunter" not in str(error.value)


def test_the_hubs_token_and_folder_reach_the_workers():
    environment = environment_for("decode", parse(["serve", f"--hf-token={SECRET}", "--download-dir=/weights"]))
    assert (environment["HF_TOKEN"], environment["HF_HUB_CACHE"]) == (SECRET, "/weights")
    arguments, environment = baton.Cluster(hf_token="other")._command_line()
    assert environment["HF_TOKEN"] == "other" and "other" not in str(arguments)


def test_a_line_of_vllm_bench_serve():
    line = "--backend openai-chat --model m --dataset-name random --tokenizer m --random-input 2048 --num-prompt 9"
    settings = changed(f"""{line} --temperature 0.5 --extra-body '{{"n": 1}}' --trust-remote-code""", "bench")
    assert settings == {
        "endpoint": "/v1/chat/completions",
        "model": "m",
        "random_input_len": 2048,
        "num_prompts": 9,
        "extra_body": {"temperature": 0.5, "n": 1},
    }
    line = "serve --model m --endpoint /v2/chat/completions --backend openai-chat --result-dir d --result-filename f"
    assert changed(f"{line} --dataset-name random --dataset-path unread.json", "bench") == {
        "model": "m",
        "endpoint": "/v2/chat/completions",
        "result_filename": "d/f",
    }
    assert changed("--api-key k my-model", "bench") == {"api_key": ("k",), "model": "my-model"}
    assert "--dataset-name: use random" in problems("--dataset-name sharegpt", "bench")[0]


@pytest.mark.parametrize("kind", [ServeCommand, BenchCommand])
def test_the_table_sets_only_flags_that_exist(kind):
    rules = [spelling.rule for spelling in spellings_of(kind).values() if not callable(spelling.rule)]
    meanings = [each for rule in rules for each in ([rule] if isinstance(rule, Meaning) else rule.values())]
    assert {name for each in meanings for name in each.flags if name.startswith("-")} <= flags_of(kind).keys()


def test_the_docs_page_is_what_the_table_makes():
    assert (ROOT / "docs/flags.md").read_text() == page()


CONFIG = """# A server
model: org/model
port: 9000
max_model_len: 32k
api-key: [0123, "no"]
no-enable-prefix-caching: true
kv-checksums: false
trust-remote-code: true
enable-lora: false
speculative-config:
  method: ngram
"""
FROM_CONFIG = {
    "model": "org/model",
    "port": 9000,
    "max_model_len": 32000,
    "api_key": ("0123", "no"),
    "enable_prefix_caching": False,
    "kv_checksums": False,
    "speculative": "ngram",
}


@pytest.fixture
def config(tmp_path):
    def write(content):
        (tmp_path / "c.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return f"--config {tmp_path}/c.yaml"

    return write


@pytest.mark.parametrize(
    "content",
    [
        CONFIG,
        CONFIG.replace("\n", " \r\n"),
        codecs.BOM_UTF8 + CONFIG.encode(),
        CONFIG.replace("\n", "\t\n") + "revision: ~\nserved-model-name: []",
        CONFIG.replace("config:\n  method", "config.method"),
        f"---\n{CONFIG}---\n",
    ],
    ids=["plain", "windows", "bom", "tabs and empties", "dotted", "dashes"],
)
def test_a_config_file_reads_the_same_however_it_was_saved(config, content):
    assert changed(config(content)) == FROM_CONFIG


def test_a_flag_wins_over_a_variable_and_that_over_the_file(config):
    line = config("port: 1\nblock-size: 32\nmax-num-seqs: 3\napi-key: a\n")
    os.environ |= {"BATON_PORT": "2", "BATON_BLOCK_SIZE": "64"}
    settings = parse(["serve", *line.split(), "--port=3", "--api-key=b"])
    assert (settings.listen.port, settings.engine.block_size, settings.engine.max_num_seqs) == (3, 64, 3)
    assert settings.router.api_key == ("b",)


@pytest.mark.parametrize(
    ("content", "line", "expected"),
    [
        ("max-model-len: 100\nkv-cache-dtype: fp8", "--max-model-len -1 --kv-cache-dtype bfloat16", {}),
        ("data-parallel-size: 4\ndisable-radix-cache: true", "-dp 1 --no-disable-radix-cache", {}),
        ("data-parallel-size: 4\ntp: 8", "-ep -tp 2", {"tensor_parallel_size": 8}),
        ("tensor-parallel-size: 2", "-dp 4 -ep", {"tensor_parallel_size": 8}),
        ("model: org/m", "--tokenizer org/m --api-key a b/c", {"model": "org/m", "api_key": ("a", "b/c")}),
    ],
)
def test_the_file_and_the_line_are_read_as_one(config, content, line, expected):
    assert changed(f"{config(content)} {line}") == expected


def test_vllms_variable_guards_the_server_unless_another_key_is_given(config):
    os.environ["VLLM_API_KEY"] = "theirs"
    assert parse(["serve"]).router.api_key == ("theirs",)
    assert parse(["serve", *config("api-key: ours").split()]).router.api_key == ("ours",)


def test_one_file_serves_every_role_and_is_not_read_again_by_a_child(config):
    os.environ["BATON_CONFIG"] = config(CONFIG).split()[1]
    assert parse(["decode"]).worker.model == "org/model" and parse(["router"]).router.api_key == ("0123", "no")
    assert parse(["status"]).status.port == 9000
    assert "BATON_CONFIG" not in environment_for("decode", parse(["serve"]))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("port: 1\n\nmax-model-length: 5\n", "line 3: .*did you mean --max-model-len"),
        ("port: 1\nport: 2\n", "line 2: port is set on line 1"),
        ("host: a\nport: x\n", "line 2: port must be a whole number"),
        ("api-key:\n", "line 1: api-key has no value"),
        ("enable-lora: true\n", "line 1: enable-lora: there are no adapters"),
        ("kv-checksums: maybe\n", "line 1: kv-checksums must be true or false"),
        ("port: 1\n\thost: a\n", "line 2: this is not valid YAML"),
        (f"api-key: *{SECRET}\n", "line 1: write this value out"),
        (f"api-key: '{SECRET}\n", "not valid YAML"),
        ("", "must have lines such as"),
        ("port=1\n", "must have lines such as"),
        (b"port: 1\n# caf\xe9\n", "line 2: this is not UTF-8"),
        (CONFIG.encode("utf-16"), "not UTF-8"),
        (f"host: a\n  api-key {SECRET}\n", "line 1: the value runs on"),
        (f"{{api-key: a, {SECRET}}}", "line 1: this is no flag"),
        pytest.param("#" * 300_000, "over 256 KiB", id="large"),
        pytest.param(json.dumps({"a": 1})[:-2] + "[" * 5000, "YAML", id="deep"),
    ],
)
def test_a_fault_in_a_config_file_is_named_with_its_line(config, content, message):
    with pytest.raises(UsageError, match=message) as error:
        parse(["serve", *config(content).split()])
    assert SECRET not in str(error.value)
