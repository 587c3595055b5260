"""The estimate of a rank's memory, against what the CPU kernels then take."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from baton.engine import capacity, host_memory
from baton.engine.cores import CoreShare
from baton.engine.kernels import StepLimits
from baton.engine.kernels.cpu.memory import Arena
from baton.engine.kernels.gpu.plan import EXPANDED_KEYS
from baton.engine.loading.config import Experts, Latent, ModelConfig, Rope
from baton.engine.loading.weights import DummyWeights
from baton.engine.ranks import Ranks
from baton.engine.runner.engine import Engine
from baton.engine.settings import EngineSettings
from baton.protocol.errors import StartupError
from baton.protocol.ranks import Shard

DENSE = ModelConfig(512, 128, 256, 2, 8, 2, 64, 16384, Rope("default", 1e4), family="qwen3")
EXPERTS = replace(DENSE, experts=Experts(16, 8, 256, (0, 1), normalized=True))
LATENT = replace(
    DENSE, family="deepseek_v3", kv_heads=1, head_dim=320, score_divisor=128, latent=Latent(256, 64, 64, 64, 64, True)
)


@pytest.mark.parametrize("tp_size", [1, 4])
@pytest.mark.parametrize("config", [DENSE, EXPERTS, LATENT], ids=["dense", "experts", "latent"])
def test_the_estimate_covers_weights_activations_and_rope_without_doubling_them(config, tp_size, monkeypatch):
    taken, take, ranks = [], Arena.take, Ranks()
    monkeypatch.setattr(Arena, "take", lambda *arguments: taken.append(own := take(*arguments)) or own)
    ranks.shard, settings = Shard(0, tp_size), EngineSettings(device="cpu", kv_cache_tokens=16)
    engine = Engine(config, DummyWeights(torch.device("cpu")), settings, CoreShare(1), ranks=ranks)
    used = sum(tensor.nbytes for tensor in taken) - engine._pool.nbytes
    assert used <= capacity.model_bytes(config, engine.limits, torch.float32, tp_size) < 2 * used


def test_a_gpus_estimate_has_room_for_one_piece_of_expanded_latents_whatever_the_context():
    def extra(config, context):
        sizes = config, StepLimits(256, 8, context), torch.bfloat16
        return capacity.model_bytes(*sizes, on_gpu=True) - capacity.model_bytes(*sizes)

    piece = 2 * EXPANDED_KEYS * (320 + 8 * (64 + 64))
    assert piece < extra(LATENT, 1024) == extra(LATENT, 16384) < 1.1 * piece
    assert extra(DENSE, 1024) == 0


@pytest.mark.parametrize("available_gib", [20, 4], ids=["first start", "restart"])
def test_weights_that_fit_only_once_are_planned_for_once(monkeypatch, available_gib):
    monkeypatch.setattr(host_memory, "available_host_memory", lambda: available_gib << 30)
    own_memory = SimpleNamespace(memory_full_info=lambda: SimpleNamespace(uss=1 << 28))
    monkeypatch.setattr(host_memory.psutil, "Process", lambda: own_memory)
    config, cpu = ModelConfig(32000, 4096, 11008, 32, 32, 32, 128, 512, Rope("default", 1e4)), torch.device("cpu")
    launched = {"memory_at_launch": 20 << 30, "places": 2, "workers_here": 2, "workers_alike": 2}

    def plan(**flags):
        settings = EngineSettings(dtype="bfloat16", **launched, **flags)
        limits = capacity.choose_limits(settings, config, cpu)
        layout = capacity.choose_layout(settings, config, limits.context, cpu, 1)
        return capacity.choose_pool_pages(settings, config, layout, limits, cpu)

    assert plan() > 100
    with pytest.raises(StartupError, match="too little memory"):
        plan(share_weights=False)
