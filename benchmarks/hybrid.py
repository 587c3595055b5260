"""A model with recurrent layers on the CPU: its steps against what the machine can read and multiply.

python -m benchmarks.hybrid

The model has Qwen3.5's mix of layers, about 1B random parameters, and bfloat16.
"""

import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch

from baton.engine.cores import CoreShare
from baton.engine.kernels.cpu import program
from baton.engine.loading.weights import DummyWeights
from baton.engine.models import read_config
from baton.engine.runner.batch import Span, make_batch
from baton.engine.runner.engine import Engine
from baton.engine.settings import EngineSettings
from benchmarks.kernels import CORES, READ_BYTES, SIDE, in_turn, machine_limits, run_only

CONFIG = {
    "model_type": "qwen3_5_text",
    "dtype": "bfloat16",
    "hidden_size": 1280,
    "intermediate_size": 3840,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}
STEPS = [(1, 200), (1, 4008), (1, 16008), (256, 0), (256, 1024)]
"""Each has one sequence: its tokens in the step, and those before them."""


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "config.json")).write_text(json.dumps(CONFIG))
        config = read_config(path)
    settings = EngineSettings(device="cpu", kv_cache_tokens=16384)
    engine = Engine(config, DummyWeights(torch.device("cpu")), settings, CoreShare(CORES))
    layout = engine.layout
    assert layout.frame
    engine.store.clear(range(engine.pages))
    limits = machine_limits(ThreadPoolExecutor(CORES, initializer=torch.set_num_threads, initargs=[1]), CORES)
    frames, pages = np.split(np.arange(engine.pages, dtype=np.int32), [layout.frame_pages])
    weight_bytes = config.weight_bytes(1, 2)
    layers = config.parameters - config.vocab_size * config.hidden
    state = layout.frame_pages * layout.page_bytes >> 20
    print(f"{config.parameters / 1e6:.0f}M parameters; a sequence's recurrent state takes {state} MiB")
    for tokens, context in STEPS:
        blocks = layout.pages_for(context + tokens)
        span = Span([1000] * tokens, context, pages[:blocks], int(tokens == 1), frames=frames.reshape(2, -1))
        batch = make_batch([span], layout.page_size)
        recurrence = partial(run_only, engine, batch, [program.ROUTINE_ON_SPANS])
        times = in_turn({"step": partial(engine.run_batch, batch), "recurrence": recurrence, **limits})
        if tokens == 1:
            read = weight_bytes + (blocks + layout.frame.snapshot_pages) * layout.page_bytes
            rate, most, unit = read / times["step"], CORES * READ_BYTES / times["read"], "GB/s"
        else:
            # Only the matrices' products count, and a prompt's step stops at the last layer's KV.
            operations = 2 * tokens * layers * (config.layers - 1) / config.layers
            rate, most, unit = operations / times["step"], CORES * 2 * SIDE**3 / times["multiply"], "GFLOP/s"
        print(
            f"{tokens:3} after {context:5}: {1e3 * times['step']:6.1f} ms, of which the recurrence takes "
            f"{1e3 * times['recurrence']:5.1f}; {rate / 1e9:.1f} of {most / 1e9:.1f} {unit}, {rate / most:.0%}"
        )


if __name__ == "__main__":
    main()
