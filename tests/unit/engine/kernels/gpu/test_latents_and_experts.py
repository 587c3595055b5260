"""At the edges of their tiles. The check script, which test_programs.py runs, has them in every dtype."""

from dataclasses import replace

import pytest
import torch

from baton.engine.kernels.gpu import experts
from baton.engine.kernels.gpu.experts import Router, route
from baton.engine.kv.layout import PageLayout
from benchmarks.gpu.cases import TOLERANCES
from benchmarks.gpu.deepseek_cases import DEEPSEEK_RANK, QWEN_30B, ExpertCase, LatentCase, with_experts

pytestmark = pytest.mark.slow
TOLERANCE = TOLERANCES[torch.float32]
GROUPED = with_experts(replace(DEEPSEEK_RANK, hidden=40), count=15, groups=5, open_groups=2, chosen=3, intermediate=8)


@pytest.mark.parametrize(
    ("heads", "page_size", "spans"), [(2, 4, [(0, 1), (21, 67), (140, 1), (123, 10)]), (18, 1, [(17, 2)])], ids=str
)
def test_latent_attention_and_write(device, heads, page_size, spans):
    case = LatentCase(device, PageLayout(1, 2, page_size, 52, torch.float32, False, latent=42), heads, spans)
    assert case.attention_error() < TOLERANCE
    assert case.write_error() < TOLERANCE


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_long_spans_are_expanded_in_pieces(device, dtype, monkeypatch):
    """Contexts begin and end within pieces, and some tiles see nothing of a piece that their span reaches."""
    monkeypatch.setattr("baton.engine.kernels.gpu.latent_prefill.EXPANDED_KEYS", 88)
    made, multiply = [], torch.bmm
    monkeypatch.setattr(torch, "bmm", lambda a, b, **out: made.append(a.shape[1]) or multiply(a, b, **out))
    case = LatentCase(
        device, PageLayout(1, 2, 4, 20, dtype, False, latent=14), 2, [(111, 65), (7, 2), (0, 70), (3, 66)]
    )
    assert case.attention_error() < TOLERANCES[dtype]
    # Keys and values are made for 176 + 72 + 72 tokens, and only the short span's 2 rows are absorbed.
    assert made == [88] * 6 + [56] * 2 + [2] * 2


@pytest.mark.parametrize(("rows", "tile_rows"), [(24, 16), (50, 32)], ids=["small", "large"])
def test_experts_with_more_rows_and_columns_than_a_tile(device, rows, tile_rows, monkeypatch):
    monkeypatch.setattr(experts, "_SORTED_AT_ONCE", 32)
    heights, most_tiles = [], experts.Routes.most_tiles
    monkeypatch.setattr(experts.Routes, "most_tiles", lambda own, rows: heights.append(rows) or most_tiles(own, rows))
    config = with_experts(replace(QWEN_30B, hidden=72), count=3, chosen=2, intermediate=36, normalized=False)
    assert ExpertCase(device, config, torch.float32).error(rows) < TOLERANCE
    assert heights == [tile_rows] * 2


@pytest.mark.filterwarnings("ignore:invalid value encountered", "ignore:All-NaN")
def test_rows_that_are_not_numbers_choose_experts_that_exist(device):
    case = ExpertCase(device, GROUPED, torch.float32)
    chosen, shares = route(case.rows(1) * torch.nan, case.router)
    assert 0 <= chosen.min() <= chosen.max() < 15 and shares.isnan().all()


def test_of_experts_that_score_alike_the_first_are_chosen(device):
    case = ExpertCase(device, GROUPED, torch.float32)
    case.router.bias.fill_(-2)  # below the 0 that a careless mask would give a closed group
    assert route(case.rows(1) * 0, case.router)[0].tolist() == [[0, 1, 2]]


def test_the_host_needs_no_value_from_the_card_to_run_experts(device, monkeypatch):
    """Or no CUDA graph could capture them. A meta tensor has no values, and raises if asked for one."""
    from triton.runtime.jit import KernelInterface

    case = ExpertCase(device, GROUPED, torch.float32)
    monkeypatch.setattr(KernelInterface, "__getitem__", lambda kernel, grid: lambda *arguments, **constants: None)
    tensors = (case.rows(5), case.router.weight, case.router.bias, case.gate_up, case.down)
    x, weight, bias, *stacks = (tensor.to("meta") for tensor in tensors)
    assert case.kernels.mix_experts(x, Router(case.experts, weight, bias), *stacks).shape == x.shape
