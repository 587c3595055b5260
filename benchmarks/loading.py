"""A rank's peak memory while it loads a model, over the bytes of its shard. For Linux; the kernels are the CPU's.

python -m benchmarks.loading [MODEL RANKS [QUANTIZATION]]

Each rank is measured alone, in a fresh process.
Without arguments: SmolLM2-360M and 1.7B, and a random DeepSeek V3 in FP8.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from baton.engine import capacity
from baton.engine.cores import CoreShare
from baton.engine.loading.config import read_config
from baton.engine.loading.hub import find_model
from baton.engine.loading.weights import DummyWeights, SafetensorsWeights
from baton.engine.ranks import Ranks
from baton.engine.runner.batch import Span, make_batch
from baton.engine.runner.engine import Engine
from baton.engine.settings import EngineSettings
from baton.protocol.ranks import Shard
from baton.settings.garbage_collector import collect_seldom
from baton.worker.shared_weights import WeightSharing

LIMIT = 1.3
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


def memory(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) << 10


def measure(folder: Path, shard: Shard, quantization: str | None) -> tuple[int, int, int]:
    """The peak and the lasting memory beyond the bare process, and the shard's bytes."""
    config = read_config(folder / "config.json", quantization)
    dtype = capacity.choose_dtype(_SETTINGS, config)
    # A sliver of the model loads the kernels, and the code that quantizes.
    sliver = replace(config, layers=1, vocab_size=64, experts=None).with_random_weights()
    small = replace(_SETTINGS, kv_cache_tokens=16, max_model_len=16)
    bare = Engine(sliver, DummyWeights(torch.device("cpu")), small, CoreShare(1), ranks=LoneRank(shard))
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far, which may be the compiler's
    before = memory("VmRSS")
    weights = SafetensorsWeights(folder, shard)
    engines = [
        bare,
        Engine(config, weights, _SETTINGS, CoreShare(1), ranks=LoneRank(shard), share_memory=WeightSharing()),
    ]
    engines[1].run_batch(make_batch([Span([0], 0, np.zeros(1, np.int32), 0)], 16))
    size = config.weight_bytes(shard.tp_size, dtype.itemsize)
    return memory("VmHWM") - before, memory("VmRSS") - before, size


def report(name: str, folder: Path, tp_size: int, quantization: str = "") -> bool:
    """Prints the worse of the first and the last rank, and says whether it is within the limit."""
    command = [sys.executable, "-m", __spec__.name, "--one-rank", str(folder), str(tp_size), quantization]
    peak, resident, shard = max(json.loads(subprocess.check_output([*command, str(rank)])) for rank in {0, tp_size - 1})
    print(
        f"{name} {quantization}, {tp_size} ranks: shard {shard / _MIB:.0f} MiB, peak {peak / shard:.2f} times, "
        f"resident {resident / shard:.2f} times"
    )
    return bool(peak <= LIMIT * shard)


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
            print(json.dumps(measure(Path(folder), Shard(int(rank), int(tp_size)), quantization or None)))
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
        sys.exit(f"FAILED: a peak is more than {LIMIT} times its shard")


if __name__ == "__main__":
    collect_seldom()  # as a worker does
    main()
