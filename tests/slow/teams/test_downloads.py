"""Downloads from a mock hub on loopback."""

from pathlib import Path

import pytest

from tests.support.checkpoints import make_checkpoint
from tests.support.hub import NEW, OLD, serving


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = make_checkpoint(tmp_path_factory.mktemp("sharded"), shard_size="200KB")
    return {path.name: path.read_bytes() for path in folder.iterdir()} | {"chat_template.json": b"{}"}


@pytest.fixture
def hub(files, tmp_path):
    with serving(files, tmp_path) as server:
        yield server


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def forget_the_listing(hub):
    """Leave the cache as huggingface-hub 1.0 would, which keeps no list of a commit's files."""
    for path in hub.home.glob("hub/*/trees/*"):
        path.unlink()


def test_an_interrupted_download_fetches_only_the_rest_and_then_needs_no_hub(hub, files):
    folder = Path(hub.find())
    lost = [max(folder.glob("*.safetensors")), folder / "model.safetensors.index.json"]
    for path in lost:
        path.resolve().unlink()
        path.unlink()
    forget_the_listing(hub)
    assert contents(hub.find()) == files
    fetched = {Path(path).name for method, path in hub.requests if method == "GET" and "/resolve/" in path}
    assert fetched == {path.name for path in lost}
    assert hub.find() == str(folder) and not hub.requests


def test_a_download_that_missed_the_template_is_not_taken_for_whole(hub):
    hub.refused["chat_template.jinja"] = (403, {})
    assert "cannot download" in hub.find(False)
    hub.refused.clear()
    forget_the_listing(hub)
    assert "chat_template.jinja" in contents(hub.find(False))


@pytest.mark.parametrize(
    ("part", "code"), [("config.json", {}), ("/api/", {}), (".safetensors", {"X-Error-Code": "GatedRepo"})]
)
def test_a_refusal_gives_the_hubs_own_reason(hub, part, code):
    hub.refused[part] = (403, code | {"X-Error-Message": "Your request awaits a review"})
    assert "Your request awaits a review" in hub.find()


def test_a_revision_pins_the_model_beside_another_in_the_cache(hub):
    assert Path(hub.find()).name == NEW
    pinned = hub.find(True, "v1")
    assert contents(pinned) == hub.commits[OLD]
    for revision in ("v1", OLD):
        assert hub.find(True, revision) == pinned and not hub.requests


@pytest.mark.parametrize("command", ["serve", "doctor", "decode"])
def test_each_command_asks_for_its_revision(hub, command):
    flags = ["--revision=v9", "--port=0", "--device=cpu", "--transport=zmq"]
    assert "org/model has no revision v9" in hub.run("-m", "baton", command, "org/model", *flags)
