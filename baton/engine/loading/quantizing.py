"""`--quantization`: a source of wide weights, made into one of packed weights."""

import torch

from baton.engine.loading.config import ModelConfig
from baton.engine.loading.weights import Gather, Part, Weights
from baton.engine.quantization.grouping import pack_columns
from baton.engine.quantization.packed import Blocks
from baton.engine.quantization.rounding import form_for, quantize


class QuantizingWeights(Weights):
    """Quantizes each block of a matrix as it is read, on the device that it is meant for."""

    def __init__(self, source: Weights, config: ModelConfig, device: torch.device) -> None:
        assert config.quantization
        self._source = source
        self._device = device
        self._quantization = config.quantization
        if config.quantization.spares_outliers:
            shape = (config.hidden, config.intermediate)
            ranked = sorted(config.down_projections, key=lambda name: -self._outlier(name, shape))
            self._quantization = config.quantization.sparing(ranked)

    def blocks(self, name: str, *shape: int, part: Part | None = None) -> Blocks:
        is_matrix = len(shape) == 2 and name.endswith(".weight")
        scheme = self._quantization.scheme_of(name.removesuffix(".weight")) if is_matrix else None
        if scheme is None:
            return self._source.blocks(name, *shape, part=part)
        # Whole rows are quantized before their columns are cut, so that the weights are the same
        # on any number of ranks.
        columns = range(shape[1])
        if part and part.axis == 1:
            columns, part = part.indices, None
        form = form_for(scheme)
        wide = self._source.blocks(name, *shape, part=part)
        blocks = (quantize(rows.to(self._device), form) for rows in wide if len(rows))
        return pack_columns(form, blocks, columns)

    def number(self, *names: str) -> float | None:
        return self._source.number(*names)

    def differs(self, name: str, other: str, rows: range) -> bool:
        return self._source.differs(name, other, rows)

    def digest(self, gather: Gather | None = None) -> str:
        return self._source.digest(gather)

    def _outlier(self, module: str, shape: tuple[int, int]) -> float:
        """Return a matrix's largest weight over that of a usual row.

        Nothing is summed, so every machine gets the same number.
        """
        blocks = self._source.blocks(f"{module}.weight", *shape)
        peaks = torch.cat([rows.to(self._device).abs().amax(1).float() for rows in blocks])
        return float(peaks.max() / peaks.median().clamp(min=1e-30))
