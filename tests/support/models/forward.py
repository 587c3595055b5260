"""Running an engine by hand. As a script, it prints checkpoints' worst error against transformers in each dtype."""

import itertools
import json
import sys
import zlib
from pathlib import Path

import numpy as np
import torch

from baton.engine.cores import CoreShare
from baton.engine.loading.weights import SafetensorsWeights
from baton.engine.models import read_config
from baton.engine.ranks import ALONE
from baton.engine.runner.batch import Span, make_batch
from baton.engine.runner.engine import Engine
from baton.engine.settings import EngineSettings


def load(folder, cores=None, ranks=ALONE, **settings):
    settings = EngineSettings(**{"dtype": "float32", "device": "cpu", "kv_cache_tokens": 2048} | settings)
    config, weights = read_config(folder / "config.json", settings.quantization), SafetensorsWeights(folder)
    engine = Engine(config, weights, settings, cores or CoreShare(1), ranks=ranks)
    # All bits set is NaN in every dtype, so a read of what was never written shows.
    engine.store.write(range(engine.pages), [memoryview(b"\xff" * engine.store.page_bytes)] * engine.pages)
    return engine


def scattered_pages(engine):
    return np.random.default_rng(0).permutation(engine.pages).astype(np.int32)


def page_table(layout, pages, tokens, longest_span):
    """[blocks, tables] from the first of `pages`. Each window table is the smallest ring that is always enough."""
    blocks = np.arange(layout.pages_for(tokens))
    ring = min(len(blocks), layout.pages_for(layout.window + longest_span - 2) + 1)
    sizes = [len(blocks)] * layout.full_tables + [ring] * layout.window_tables
    return np.stack([pages[sum(sizes[:table]) + blocks % size] for table, size in enumerate(sizes)], axis=1)


def cleared_frames(engine):
    """The last of `scattered_pages` as a new sequence's frames, if the model has recurrent layers."""
    if not engine.layout.frame:
        return None
    pages = scattered_pages(engine)[-engine.layout.frame_pages :]
    for rank in getattr(engine, "engines", [engine]):
        rank.store.clear(pages[: engine.layout.frame.snapshot_pages].tolist())
    return pages.reshape(2, -1)


def run(engine, spans):
    logits = engine.run_batch(make_batch(spans, engine.layout.page_size))
    return None if logits is None else logits.log_softmax(-1)


def logprobs_after_chunks(engine, tokens, ends):
    """The distribution after each chunk, where the chunks end at `ends`."""
    pages = page_table(engine.layout, scattered_pages(engine), ends[-1], np.diff([0, *ends]).max())
    chunks = zip([0, *ends], ends, strict=False)
    frames = cleared_frames(engine)
    return torch.cat(
        [run(engine, [Span(tokens[start:end], start, pages, True, frames=frames)]) for start, end in chunks]
    )


if __name__ == "__main__":
    from baton.engine.kernels.cpu.target import LANES

    tokens, ends, expected = json.load(sys.stdin)
    report = {"lanes": LANES, "bits": 0, "same_bits_in_any_chunks": True} | dict.fromkeys(sys.argv[1:], 0)
    for folder, dtype in itertools.product(expected, sys.argv[1:]):
        engine = load(Path(folder), dtype=dtype)
        result = logprobs_after_chunks(engine, tokens, ends)
        one_by_one = logprobs_after_chunks(engine, tokens, range(1, len(tokens) + 1))[np.array(ends) - 1]
        report[dtype] = np.maximum(report[dtype], (result - torch.tensor(expected[folder])).abs().max().item())
        report["bits"] = zlib.crc32(result.numpy(), report["bits"])
        report["same_bits_in_any_chunks"] &= torch.equal(result, one_by_one)
    print(json.dumps(report))
