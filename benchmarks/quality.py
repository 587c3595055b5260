"""How far each quantization moves a model's predictions from those in float32.

python -m benchmarks.quality [--model MODEL] [KIND ...]

A kind is bfloat16, int8, int4, fp8, fp8-kv, or llama.cpp's q8_0 or q4_0. For those two, the `gguf` package
(pip install gguf) rounds the weights, and they then run in float32.
That favours them, since llama.cpp rounds its activations too.
"""

import argparse
import inspect
import textwrap
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from tokenizers import Tokenizer

from baton.engine.cores import CoreShare, usable_cores
from baton.engine.hub import find_model
from baton.engine.loading.weights import SafetensorsWeights
from baton.engine.models import read_config
from baton.engine.runner.batch import Span, make_batch
from baton.engine.runner.engine import Engine
from baton.engine.settings import EngineSettings

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
TOKENS = 256
TEXTS = [
    " ".join(topics["objects"].split()),
    " ".join(topics["exceptions"].split()),
    " ".join(Path(inspect.getfile(textwrap)).with_name("LICENSE.txt").read_text().split()),
    inspect.getsource(textwrap.dedent),
]
"""Prose and code that come with Python. The first TOKENS of each are used."""
KINDS = {
    "bfloat16": {},
    "int8": {"quantization": "int8"},
    "int4": {"quantization": "int4"},
    "fp8": {"quantization": "fp8"},
    "fp8-kv": {"kv_cache_dtype": "fp8"},
}
GGUF_BITS = {"q8_0": 8.5, "q4_0": 4.5}


class RoundedByGguf(SafetensorsWeights):
    def __init__(self, folder: Path, kind: str) -> None:
        super().__init__(folder)
        self._kind = kind

    def blocks(self, name, *shape, part=None):
        import gguf

        kind = gguf.GGMLQuantizationType[self._kind.upper()]
        for rows in super().blocks(name, *shape, part=part):
            is_matrix = len(shape) == 2
            yield torch.tensor(gguf.dequantize(gguf.quantize(rows.float().numpy(), kind), kind)) if is_matrix else rows


def predictions(folder: Path, kind: str) -> tuple[torch.Tensor, float]:
    """Return the logprobs after every token of the texts, and the bits of a weight."""
    flags = {"dtype": "bfloat16", **KINDS[kind]} if kind in KINDS else {"dtype": "float32"}
    settings = EngineSettings(device="cpu", kv_cache_tokens=TOKENS, max_num_seqs=TOKENS, **flags)
    config = read_config(folder / "config.json", settings.quantization)
    weights = RoundedByGguf(folder, kind) if kind in GGUF_BITS else SafetensorsWeights(folder)
    engine = Engine(config, weights, settings, CoreShare(usable_cores()))
    tokenizer, pages = Tokenizer.from_file(str(folder / "tokenizer.json")), np.arange(engine.pages, dtype=np.int32)
    logprobs = []
    for text in TEXTS:
        tokens = tokenizer.encode(text).ids[:TOKENS]
        batch = make_batch([Span(tokens, 0, pages, len(tokens))], engine.layout.page_size)
        logprobs.append(engine.run_batch(batch).log_softmax(-1))
    bits = 8 * config.weight_bytes(1, engine.layout.dtype.itemsize) / config.parameters
    return torch.cat(logprobs), GGUF_BITS.get(kind, bits)


def report(kind: str, exact: torch.Tensor, logprobs: torch.Tensor, bits: float) -> None:
    divergences = (exact.exp() * (exact - logprobs)).sum(1)
    same = (exact.argmax(1) == logprobs.argmax(1)).float().mean()
    print(
        f"{kind:9} {bits:5.2f} bits a weight; KL divergence over {len(exact)} tokens: mean {divergences.mean():.5f}, "
        f"p99 {divergences.quantile(0.99):.4f}; the same top token {same:.1%}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("kinds", nargs="*", default=[*KINDS, *GGUF_BITS], metavar="KIND")
    options = parser.parse_args()
    folder = find_model(options.model)
    exact, _ = predictions(folder, "float32")
    for kind in options.kinds:
        report(kind, exact, *predictions(folder, kind))


if __name__ == "__main__":
    main()
