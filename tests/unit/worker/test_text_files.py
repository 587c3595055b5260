"""A model's small files: read as transformers reads them, or refused by name."""

import json
import re
import shutil

import pytest
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from baton.cli.doctor import Doctor
from baton.cli.options import parse
from baton.engine.hub import find_model
from baton.protocol.errors import StartupError
from baton.worker.card import TextFiles

INDEX = "model.safetensors.index.json"


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def write(path, content):
    """Write bytes as they are, and add keys to what a JSON file has."""
    if isinstance(content, dict):
        content = json.dumps((json.loads(path.read_text()) if path.exists() else {}) | content).encode()
    path.write_bytes(content)


def numbered(*tokens):
    return {"added_tokens_decoder": {str(1000 - index): token for index, token in enumerate(tokens)}}


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config.json": numbered({"content": "<a>", "special": True}, {"content": "<b>", "lstrip": True})},
        {"tokenizer_config.json": numbered({"content": "<a>", "special": False}) | {"eos_token": "<a>"}},
        {"tokenizer_config.json": numbered({"content": "<|im_end|>", "special": True, "rstrip": True})},
        {"tokenizer_config.json": {"eos_token": "<b>", "image_token": "<c>", "extra_special_tokens": ["<a>"]}},
        {"tokenizer_config.json": {"additional_special_tokens": ["<b>", "<a>"], "pad_token": None}},
        {"special_tokens_map.json": {"eos_token": {"content": "<a>", "lstrip": True}}},
        {"added_tokens.json": {"<b>": 1001, "<a>": 1000}},
    ],
)
def test_tokens_from_the_files_beside_the_tokenizer_have_transformers_ids(folder, files):
    for name, content in files.items():
        write(folder / name, content)
    theirs, read = AutoTokenizer.from_pretrained(folder), TextFiles(folder)
    ours = Tokenizer.from_buffer(read._tokenizer)
    text = "x <a> y <b> <c><|im_end|>  z"
    ids = theirs.encode(text)
    assert ours.encode(text).ids == ids
    assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)
    assert theirs.eos_token_id in read._eos


def test_settings_that_repeat_the_tokenizer_leave_its_digest_alone(folder):
    digest = TextFiles(folder).tokenizer_digest
    added = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    write(folder / "tokenizer_config.json", {"added_tokens_decoder": {each.pop("id"): each for each in added}})
    assert TextFiles(folder).tokenizer_digest == digest


@pytest.mark.parametrize("nothing", [None, "", [], [{"name": "default", "template": None}]])
def test_the_processors_template_serves_where_there_is_no_other(folder, nothing):
    write(folder / "chat_template.json", {"chat_template": "{{ messages }}"})
    write(folder / "tokenizer_config.json", {"chat_template": nothing})
    assert TextFiles(folder).chat_templates == {"default": (folder / "chat_template.jinja").read_text()}
    (folder / "chat_template.jinja").unlink()
    assert TextFiles(folder).chat_templates == {"default": "{{ messages }}"}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("chat_template.jinja", bytes(400)),
        ("chat_template.jinja", b"{{ messages }}" + bytes(400)),
        ("chat_template.jinja", b""),
        ("chat_template.jinja", b"\xff\xfe"),
        ("chat_template.jinja", None),
        ("chat_template.json", bytes(400)),
        ("chat_template.json", {"chat_template": 7}),
        ("tokenizer.json", {"model": None}),
        ("tokenizer_config.json", None),
        ("tokenizer_config.json", b"[" * 100_000),
        ("tokenizer_config.json", {"added_tokens_decoder": {"5": None}}),
        ("special_tokens_map.json", {"eos_token": {"content": None}}),
        ("added_tokens.json", {"<a>": "first"}),
        ("generation_config.json", {"temperature": float("nan")}),
        ("generation_config.json", {"eos_token_id": [[2]]}),
        (INDEX, {"weight_map": None}),
        (INDEX, {"weight_map": {}}),
        (INDEX, {"weight_map": {"lm_head.weight": None}}),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_damaged_file_is_refused_by_name(folder, name, content):
    (folder / "chat_template.jinja").unlink()
    if content is None:
        (folder / name).unlink(missing_ok=True)
        (folder / name).symlink_to("a lost blob")
    else:
        write(folder / name, content)
    with pytest.raises(StartupError, match=re.escape(f"cannot read {folder / name} (")):
        TextFiles(find_model(str(folder)))


def test_some_shards_with_no_index_do_not_pass_for_all(folder):
    (folder / "model.safetensors").rename(folder / "model-00002-of-00002.safetensors")
    with pytest.raises(StartupError, match="has no model-00001-of-00002"):
        find_model(str(folder))


def test_the_doctor_misses_weights_only_where_a_start_could_not_download_them(folder, monkeypatch):
    monkeypatch.setattr(Doctor, "_check_mooncake", lambda _: "not loaded")
    monkeypatch.setattr("baton.worker.model_files.find_model", lambda *_, **__: folder)
    monkeypatch.setattr("baton.cli.doctor.find_config", lambda *_: folder / "config.json")
    (folder / "model.safetensors").unlink()
    codes = [Doctor(parse(["doctor", model, "--port=0", "--device=cpu"])).run() for model in (str(folder), "org/a")]
    assert codes == [1, 0]


@pytest.mark.parametrize("name", ["model.safetensors", "chat_template.jinja", INDEX])
def test_the_doctor_refuses_what_a_start_would(folder, capsys, monkeypatch, name):
    monkeypatch.setattr(Doctor, "_check_mooncake", lambda _: "not loaded")
    write(folder / name, bytes(400))
    assert Doctor(parse(["doctor", str(folder), "--port=0", "--device=cpu"])).run() == 1
    assert f"FAIL  files         cannot read {folder / name}" in capsys.readouterr().out
