"""A model's folder with a config and a tokenizer but no weights, for `--load-format dummy`."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from baton.engine import capacity
from baton.engine.loading.config import ModelConfig
from baton.engine.models import read_config
from baton.engine.settings import EngineSettings
from benchmarks.gpu.check.sizes import Sizes

_END = "<|end|>"
_SPARE_BYTES = 3 << 30
"""This covers what a worker keeps for CUDA itself, with some margin."""


class DummyModel:
    """Owns a temporary folder. The model has the full shape, with fewer layers if the card is too small."""

    def __init__(self, sizes: Sizes, workers: int, kv_tokens: int, **changes: object) -> None:
        """Each of `workers` must have room for the model and `kv_tokens` of KV. `changes` go into config.json."""
        self._temporary = tempfile.TemporaryDirectory()
        self.folder = Path(self._temporary.name)
        self.config = self._write_config(sizes.model | changes)
        if sizes.device.type == "cuda":
            layers = _layers_that_fit(self.config, sizes.device, workers, kv_tokens)
            self.config = self._write_config(sizes.model | changes | {"num_hidden_layers": layers})
        _tokenizer(self.config.vocab_size).save(str(self.folder / "tokenizer.json"))

    def __str__(self) -> str:
        return f"{self.config.layers}-layer model in {self.config.dtype}"

    def _write_config(self, content: dict[str, object]) -> ModelConfig:
        path = self.folder / "config.json"
        path.write_text(json.dumps(content))
        return read_config(path)


def kv_bytes(config: ModelConfig, tokens: float) -> float:
    return tokens * config.layers * 2 * config.kv_heads * config.head_dim * getattr(torch, config.dtype).itemsize


def _layers_that_fit(config: ModelConfig, device: torch.device, workers: int, kv_tokens: int) -> int:
    """Halve the layers until a worker fits in its share of a card. If one layer does not, the server will say so."""
    settings = EngineSettings()
    limits = capacity.choose_limits(settings, config, device)
    sharing = -(-workers // torch.cuda.device_count())
    memory = torch.cuda.get_device_properties(device).total_memory
    budget = memory * settings.gpu_memory_utilization / sharing - _SPARE_BYTES
    while config.layers > 1:
        needed = capacity.model_bytes(config, limits, getattr(torch, config.dtype)) + kv_bytes(config, kv_tokens)
        if needed <= budget:
            break
        config = replace(config, layers=config.layers // 2)
    return config.layers


def _tokenizer(vocab_size: int) -> Tokenizer:
    """Token 0 ends a reply. Then come the bytes, and made-up words for the rest."""
    tokens = [_END, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokens += [f"w{index}" for index in range(len(tokens), vocab_size)]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([_END])
    return tokenizer
