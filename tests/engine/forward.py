"""Running an engine by hand. As a script, it prints a checkpoint's worst error against transformers in each dtype."""

import json
import sys
import zlib
from pathlib import Path

import numpy as np
import torch

from engine.batch import Span, make_batch
from engine.config import read_config
from engine.cores import CoreShare
from engine.engine import Engine
from engine.settings import EngineSettings
from engine.weights import SafetensorsWeights


def load(folder, cores=None, **settings):
    settings = EngineSettings(**{"dtype": "float32", "device": "cpu", "kv_cache_tokens": 1024} | settings)
    engine = Engine(read_config(folder / "config.json"), SafetensorsWeights(folder), settings, cores or CoreShare(1))
    # All bits set is NaN in every dtype, so a read of what was never written shows.
    engine.store.write(range(engine.pages), [memoryview(b"\xff" * engine.store.page_bytes)] * engine.pages)
    return engine


def scattered_pages(engine):
    return np.random.default_rng(0).permutation(engine.pages).astype(np.int32)


def run(engine, spans):
    logits = engine.run_batch(make_batch(spans, engine.layout.page_size))
    return None if logits is None else logits.log_softmax(-1)


def logprobs_after_chunks(engine, tokens, ends):
    """The distribution after each chunk, where the chunks end at `ends`."""
    pages = scattered_pages(engine)
    chunks = zip([0, *ends], ends, strict=False)
    return torch.cat([run(engine, [Span(tokens[start:end], start, pages, True)]) for start, end in chunks])


if __name__ == "__main__":
    from engine.kernels.cpu.target import LANES

    folder, (tokens, ends, expected) = Path(sys.argv[1]), json.load(sys.stdin)
    results = {dtype: logprobs_after_chunks(load(folder, dtype=dtype), tokens, ends) for dtype in sys.argv[2:]}
    errors = {dtype: (result - torch.tensor(expected)).abs().max().item() for dtype, result in results.items()}
    bits = zlib.crc32(torch.cat(list(results.values())).numpy())
    print(json.dumps({"lanes": LANES, "bits": bits, **errors}))
