"""A rank's memory while it loads a model, over the bytes of its shard. For Linux; the kernels are the CPU's.

python -m benchmarks.loading [MODEL RANKS [QUANTIZATION]]

Each rank is measured in a fresh process, and then again in a second one beside it, with which it shares its weights.
Without arguments: SmolLM2-360M and 1.7B, and a random DeepSeek V3 in FP8.
"""

import ctypes
import json
import mmap
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch

from baton.engine import capacity
from baton.engine.cores import CoreShare
from baton.engine.hub import find_model
from baton.engine.loading.weights import DummyWeights, SafetensorsWeights
from baton.engine.models import load_model, read_config
from baton.engine.ranks import Ranks
from baton.engine.runner.batch import Span, make_batch
from baton.engine.runner.engine import Engine
from baton.engine.settings import EngineSettings
from baton.protocol.ranks import Shard
from baton.settings.garbage_collector import collect_seldom
from baton.worker.shared_weights import WeightSharing

_MIB = 1 << 20
_SETTINGS = EngineSettings(device="cpu")
_DEEPSEEK = {
    "vocab_size": 16000,
    "hidden_size": 1024,
    "intermediate_size": 4000,
    "num_hidden_layers": 6,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": 384,
    "first_k_dense_replace": 1,
    "n_routed_experts": 32,
    "moe_intermediate_size": 448,
}


class LoneRank(Ranks):
    def __init__(self, shard: Shard) -> None:
        self.shard = shard


class Shares(NamedTuple):
    """Memory beyond a bare process's, as multiples of the shard."""

    peak: float
    """This is the most at any time until the weights are loaded."""
    resident: float
    """This is what is left then."""
    added: float
    """After a step, this much more of the host's memory is in use, with activations and a page of the pool."""


LIMITS = Shares(peak=1.3, resident=1.1, added=0.1)
"""The last is for the second process."""
_SMALL_SHARD_BYTES = 512 << 20
"""A smaller shard is held only to the first limit, since some 25 to 75 MiB of other memory outweigh a tenth of it."""


def memory(field: str, path: str = "/proc/self/status") -> int:
    return int(re.findall(rf"{field}:\s*(\d+) kB", Path(path).read_text())[0]) << 10


def in_use() -> int:
    return memory("RssAnon") + memory("Shmem", "/proc/meminfo")


def share_and_touch(address: int, size: int) -> None:
    """A shared page counts for this process only once it has read it."""
    WeightSharing()(address, size)
    np.frombuffer((ctypes.c_ubyte * size).from_address(address), np.uint8)[:: mmap.PAGESIZE].sum()


def measure(folder: Path, shard: Shard, quantization: str | None) -> None:
    """Print the shard's bytes and the `Shares`, and keep the model until the input ends."""
    config = read_config(folder / "config.json", quantization)
    dtype = capacity.choose_dtype(_SETTINGS, config)
    # A sliver of the model loads the kernels, and the code that quantizes.
    sliver = replace(config, layers=1, vocab_size=64, experts=None).with_random_weights()
    small = replace(_SETTINGS, kv_cache_tokens=16, max_model_len=16)
    bare = Engine(sliver, DummyWeights(torch.device("cpu")), small, CoreShare(1), ranks=LoneRank(shard))
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far, which may be the compiler's
    before, used_before, loaded = memory("VmRSS"), in_use(), []

    def load_and_look(*arguments: Any) -> object:
        model = load_model(*arguments)
        loaded.extend([memory("VmHWM") - before, memory("VmRSS") - before])
        return model

    weights = SafetensorsWeights(folder, shard)
    with patch("baton.engine.runner.engine.load_model", load_and_look):
        engine = Engine(config, weights, _SETTINGS, CoreShare(1), ranks=LoneRank(shard), share_memory=share_and_touch)
    engine.run_batch(make_batch([Span([0], 0, np.zeros(1, np.int32), 0)], 16))
    size = config.weight_bytes(shard.tp_size, dtype.itemsize)
    print(json.dumps([size, *(each / size for each in (*loaded, in_use() - used_before))]), flush=True)
    sys.stdin.read()
    del bare


@contextmanager
def loaded_rank(folder: Path, tp_size: int, quantization: str, rank: int) -> Iterator[tuple[int, Shares]]:
    command = [sys.executable, "-m", __spec__.name, "--one-rank", str(folder), str(tp_size), quantization, str(rank)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout
        size, *shares = json.loads(process.stdout.readline())
        yield size, Shares(*shares)


def report(name: str, folder: Path, tp_size: int, quantization: str = "") -> bool:
    """Prints the worse of the first and the last rank, and says whether it is within the limits."""
    found = []
    for rank in {0, tp_size - 1}:
        arguments = (folder, tp_size, quantization, rank)
        with loaded_rank(*arguments) as (size, first), loaded_rank(*arguments) as (_, second):
            found.append(first._replace(added=second.added))
    worst = Shares(*map(max, zip(*found, strict=True)))
    print(
        f"{name} {quantization}, {tp_size} ranks: shard {size / _MIB:.0f} MiB, peak {worst.peak:.2f} times, "
        f"resident {worst.resident:.2f} times; a second worker adds {worst.added:.2f} times"
    )
    within = [share <= limit for share, limit in zip(worst, LIMITS, strict=True)]
    return within[0] if size < _SMALL_SHARD_BYTES else all(within)


def random_fp8_deepseek(root: Path) -> Path:
    import transformers

    from tests.support.models.fp8 import quantize_checkpoint

    torch.manual_seed(0)
    model = transformers.DeepseekV3ForCausalLM(transformers.DeepseekV3Config(**_DEEPSEEK))
    model.bfloat16().save_pretrained(root / "plain")
    return quantize_checkpoint(root / "plain", root / "fp8", (128, 128))


def main() -> None:
    match sys.argv[1:]:
        case ["--one-rank", folder, tp_size, quantization, rank]:
            measure(Path(folder), Shard(int(rank), int(tp_size)), quantization or None)
            return
        case [model, tp_size, *quantization]:
            within = [report(model, find_model(model), int(tp_size), *quantization)]
        case []:
            smol = find_model("HuggingFaceTB/SmolLM2-360M-Instruct")
            within = [report("SmolLM2-360M", smol, tp_size) for tp_size in (1, 5)]
            larger = find_model("HuggingFaceTB/SmolLM2-1.7B-Instruct")
            within += [report("SmolLM2-1.7B", larger, 1, form) for form in ("int8", "int4")]
            with tempfile.TemporaryDirectory() as root:
                folder = random_fp8_deepseek(Path(root))
                name = f"random FP8 DeepSeek of {(folder / 'model.safetensors').stat().st_size / _MIB:.0f} MiB"
                within += [report(name, folder, tp_size) for tp_size in (1, 2)]
        case _:
            sys.exit(__doc__)
    if not all(within):
        sys.exit(f"FAILED: a figure is beyond {LIMITS}")


if __name__ == "__main__":
    collect_seldom()  # as a worker does
    main()
