"""Window layers on the CPU: their tables, and what a ring of pages may hold."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from baton.engine.kv.layout import PageLayout, layout_for
from baton.engine.loading.config import Kv
from baton.engine.models import read_config
from baton.engine.runner.batch import Span
from tests.support.checkpoints import WINDOW, random_prompt, reference_logprobs
from tests.support.models.forward import load, logprobs_after_chunks, page_table, run, scattered_pages

TOKENS = random_prompt(13 * WINDOW)
ENDS = [1, 5, WINDOW, WINDOW + 1, WINDOW + 2, *range(40, 300, 37), *range(300, len(TOKENS) + 1)]
BOTH = pytest.mark.parametrize("model", ["gemma3", "mistral"])


def worst_error(folder, **settings):
    expected = reference_logprobs(folder, TOKENS)[np.array(ENDS) - 1]
    return (logprobs_after_chunks(load(folder, **settings), TOKENS, ENDS) - expected).abs().max()


@BOTH
@pytest.mark.parametrize("block_size", [1, 4, 16, 64])
def test_logprobs_match_transformers_far_past_the_window(request, model, block_size):
    assert worst_error(request.getfixturevalue(model), block_size=block_size) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.3), ("float16", 0.03)])
def test_gemma_in_16_bits(gemma3, dtype, tolerance):
    assert worst_error(gemma3, dtype=dtype) < tolerance


@BOTH
@pytest.mark.parametrize("window", [WINDOW - 1, WINDOW + 1])
def test_a_window_that_is_off_by_one_would_show(request, monkeypatch, model, window):
    monkeypatch.setattr(
        "tests.support.models.forward.read_config", lambda *given: replace(read_config(*given), window=window)
    )
    assert worst_error(request.getfixturevalue(model)) > 0.1


@pytest.mark.parametrize("count", [1, 40])
def test_nothing_before_the_window_is_read(gemma3, count):
    start, engine = 100, load(gemma3)
    pages = page_table(engine.layout, scattered_pages(engine), start + count, start)
    run(engine, [Span(TOKENS[:start], 0, pages, 0)])
    span = Span(TOKENS[start : start + count], start, pages, count)
    expected = run(engine, [span])
    block, offset = divmod(start + 1 - WINDOW, engine.layout.page_size)
    for part in (engine.layout.keys(engine._pool), engine.layout.values(engine._pool)):
        part[pages[:block, 1:].ravel().tolist()] = torch.nan
        part[pages[block, 1:].tolist(), :, :, :offset] = torch.nan
    assert torch.equal(run(engine, [span]), expected)


def test_spans_with_too_few_tables_never_reach_the_kernels(gemma3):
    engine = load(gemma3)
    with pytest.raises(ValueError, match="1 page tables, not 3"):
        run(engine, [Span(TOKENS[:5], 0, scattered_pages(engine), 1)])


def test_a_page_keeps_nothing_of_its_last_owner_in_a_spare_slot(gemma3):
    engine = load(gemma3)
    pages = page_table(engine.layout, scattered_pages(engine), 48, 48)
    for start, end in ((0, 16), (16, 17), (17, 48)):
        run(engine, [Span(TOKENS[start:end], start, pages, 0)])
    untouched = engine._pool[: engine.pages].flatten(1).isnan()
    assert not untouched[pages.ravel().tolist()].any()
    assert untouched.all(1).sum() == engine.pages - pages.size
    assert engine.layout.spare_slots == {2: 1} and not engine._pool[pages[:, 2].tolist(), :, 1].any()


@pytest.mark.parametrize(
    ("kinds", "layers", "full_tables", "window_tables", "spare_slots"),
    [
        ("FFF", 3, 1, 0, {}),
        ("WWW", 3, 0, 1, {}),
        ("WWWWWF" * 5 + "WWWW", 5, 1, 6, {6: 4}),
        ("FWFFWFF", 2, 3, 1, {2: 1}),
    ],
)
def test_each_layer_has_a_place_of_its_own_in_a_table_of_its_kind(
    kinds, layers, full_tables, window_tables, spare_slots
):
    layout = PageLayout(1, len(kinds), 16, 8, torch.float32, True)
    layout = layout.holding({layer: Kv(1, 8, 9 * (kind == "W")) for layer, kind in enumerate(kinds)})
    assert (layout.layers, layout.full_tables, layout.window_tables) == (layers, full_tables, window_tables)
    assert layout.spare_slots == spare_slots
    places = [layout.place(layer) for layer in range(len(kinds))]
    assert len(set(places)) == len(kinds) and all(place.table < layout.tables for place in places)
    assert [place.window for place in places] == [9 * (kind == "W") for kind in kinds]


@BOTH
def test_a_window_that_covers_the_context_is_none(request, model):
    config = read_config(request.getfixturevalue(model) / "config.json")
    covered, longer = (layout_for(config, context, 16, torch.float32, True) for context in (WINDOW, WINDOW + 1))
    plain = PageLayout(config.kv_heads, config.layers, 16, config.head_dim, torch.float32, True)
    assert covered == plain
    assert all(covered.place(layer) == plain.place(layer) for layer in range(config.layers))
    assert (covered.name, longer.window) == ("keys-by-dim", WINDOW) and longer.name != covered.name
