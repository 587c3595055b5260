"""The tuning file, and the tuner that writes it."""

import json
from itertools import count

import pytest
import torch
from triton.runtime.errors import OutOfResources

from baton.engine.kernels.gpu import attention
from baton.engine.kernels.gpu.launch_configs import LaunchConfig, decode_problem
from baton.engine.kernels.gpu.launch_table import LaunchTable, card_of, read_table, tuning_path
from baton.engine.kv.layout import PageLayout
from baton.protocol.errors import StartupError
from benchmarks.gpu import scales, tuning
from benchmarks.gpu.cases import TOLERANCES, PagedCase

pytestmark = pytest.mark.slow
LAYOUT = PageLayout(1, 1, 16, 16, torch.float16, False, group=2)
CONFIG = LaunchConfig(32, 16, 2, 7)


@pytest.fixture
def card(device, tmp_path, monkeypatch):
    monkeypatch.setenv("BATON_TUNING_DIR", str(tmp_path))
    return card_of(device)


@pytest.fixture
def decodes(monkeypatch):
    """The config of each decode launch. 32 keys do not fit, and 8 warps give wrong results."""
    configs, launch = [], attention.decode_attention

    def flawed(qkv, pool, place, plan, out, bundle_rows, config, sinks):
        configs.append(config)
        if config.step == 32:
            raise OutOfResources(300_000, 232_448, "shared memory")
        launch(qkv, pool, place, plan, out, bundle_rows, config, sinks)
        if config.warps == 8:
            out.mul_(1.1)

    monkeypatch.setattr(attention, "decode_attention", flawed)
    return configs


def write(card, config):
    LaunchTable(card, {decode_problem(card, LAYOUT).name: config}).write(tuning_path(card))


def test_the_file_is_in_the_cache_folder_and_named_after_the_card(card, monkeypatch, tmp_path):
    h100 = card._replace(name="NVIDIA H100 80GB HBM3")
    assert tuning_path(h100) == tmp_path / "NVIDIA-H100-80GB-HBM3.json"
    monkeypatch.delenv("BATON_TUNING_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert tuning_path(h100).parent == tmp_path / "baton" / "tuning"


def test_the_file_overrides_only_the_shape_that_it_names(device, card, decodes):
    write(card, CONFIG)
    for heads in (2, 4):
        assert PagedCase(device, LAYOUT, heads, [(30, 20)]).attention_error() < TOLERANCES[torch.float16]
    assert decodes == [CONFIG, decode_problem(card, LAYOUT).default]


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda text: text[:40], "line"),
        (lambda text: "[]", "no table of kernels"),
        (lambda text: json.dumps(json.loads(text) | {"card": "another"}), "it is for 'another'"),
        (lambda text: text.replace('"rows": 32', '"rows": 24'), "has rows 24"),
        (lambda text: text.replace('"rows": 32', '"rows": 32.0'), "has rows 32.0"),
        (lambda text: text.replace('"warps"', '"wraps"'), "must have exactly"),
    ],
)
def test_a_damaged_file_is_named(device, card, damage, complaint):
    write(card, CONFIG)
    path = tuning_path(card)
    path.write_text(damage(path.read_text()))
    with pytest.raises(StartupError, match=f"{path}.*{complaint}.*delete it"):
        PagedCase(device, LAYOUT, 2, [(0, 1)])


def test_a_file_whose_kernel_does_not_fit_is_named(device, card, decodes):
    write(card, CONFIG._replace(step=32))
    with pytest.raises(StartupError, match=f"{tuning_path(card)} does not fit.*decode float16.*shared memory"):
        PagedCase(device, LAYOUT, 2, [(0, 1)]).attend()


def test_the_tuner_keeps_the_fastest_config_that_fits_and_is_right(device, card, decodes):
    LaunchTable(card, {"another shape": CONFIG}).write(tuning_path(card))

    def timer(work):
        work()
        return 1 / (decodes[-1].warps * min(decodes[-1].stages, 7))

    def clock():
        """The time is up once the search has reached 7 stages."""
        return 100 * any(config.stages == 7 for config in decodes)

    (result,) = tuning.tune(device, [scales.TINY.config], torch.float16, 10, tuning.TINY, timer=timer, clock=clock)
    default = decode_problem(card, LAYOUT).default
    assert result.skipped[default._replace(step=32)].startswith("does not compile or fit")
    assert result.skipped[default._replace(warps=8)].startswith("wrong results")
    assert read_table(card).tuned == {"another shape": CONFIG, result.name: default._replace(stages=7)}


def test_the_tuner_replaces_a_damaged_file_with_entries_that_the_kernels_ask_for(device, card, monkeypatch):
    tuning_path(card).write_text("{")
    monkeypatch.setattr("baton.engine.kernels.gpu.experts._FEW_PAIRS", 1)
    monkeypatch.setattr(tuning, "_neighbours", lambda problem, config: [])
    asked, look_up = set(), LaunchTable.__getitem__

    def noting(table, problem):
        asked.update({problem.name} & set(table.tuned))
        return look_up(table, problem)

    monkeypatch.setattr(LaunchTable, "__getitem__", noting)
    models = [scales.TINY.deepseek, scales.TINY.gemma, scales.TINY.sparse]
    results = tuning.tune(device, models, torch.float32, 1e6, tuning.TINY, clock=count().__next__)
    assert len(results) == 9 and all(result.best for result in results)
    assert set(read_table(card).tuned) == {result.name for result in results} == asked
