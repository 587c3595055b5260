"""Where a model's tensors come from: safetensors files, or a seeded generator."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
import xxhash
from safetensors import SafetensorError, safe_open

from engine.hub import weight_files
from protocol.errors import StartupError

_TEXT_HALF = re.compile(r"^(model\.)?language_model\.(?(1)(model\.)?)")
"""What a model that also takes images puts in the names of its text model's tensors."""
_SMALLEST_BLOCK_BYTES = 2 << 20
_MOST_BLOCKS = 32


class Part(NamedTuple):
    """A stretch of a tensor along one axis."""

    axis: int
    indices: range


class Weights(Protocol):
    def get(self, name: str, *shape: int, part: Part | None = None) -> torch.Tensor:
        """`shape` is the whole tensor's. With `part`, no more than a little of the rest is ever in memory."""

    def differs(self, name: str, other: str) -> bool:
        """Whether there is a tensor `name`, with other values than `other`."""

    def digest(self) -> str:
        """A hash of every tensor read so far, the same however they are spread over files or ranks."""


class SafetensorsWeights:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[str, tuple[Path, str]] = {}
        self._hash = xxhash.xxh3_64()
        for path in weight_files(folder):
            try:
                with safe_open(path, "pt") as file:
                    names = file.keys()
                self._files |= {_TEXT_HALF.sub(r"\1", name): (path, name) for name in names}
            except (SafetensorError, OSError) as error:
                raise StartupError(f"cannot read {path} ({error}); download the model again") from None

    def get(self, name: str, *shape: int, part: Part | None = None) -> torch.Tensor:
        if name not in self._files:
            raise StartupError(f"{self._folder} has no tensor {name}; check that its config.json fits its weights")
        tensor = self._mapped(name)
        if tensor.shape != shape or tensor.dtype not in (torch.float32, torch.bfloat16, torch.float16):
            raise StartupError(
                f"{name} is {tensor.dtype} {list(tensor.shape)}, but config.json implies 16-bit or 32-bit floats of "
                f"shape {list(shape)}; check that it fits the weights in {self._folder}"
            )
        if part is None or len(part.indices) == shape[part.axis]:
            self._hash.update(tensor.view(torch.uint8).numpy().data)
            return tensor
        kept = torch.empty_like(_cut(tensor, part), memory_format=torch.contiguous_format)
        for first, block in self._blocks(name):
            self._hash.update(block.view(torch.uint8).numpy().data)
            if part.axis:
                kept[first : first + len(block)] = _cut(block, part)
            elif (start := max(first, part.indices.start)) < (end := min(first + len(block), part.indices.stop)):
                kept[start - part.indices.start : end - part.indices.start] = block[start - first : end - first]
        return kept

    def differs(self, name: str, other: str) -> bool:
        if name not in self._files:
            return False
        pairs = zip(self._blocks(name), self._blocks(other), strict=False)
        return not all(torch.equal(one, another) for (_, one), (_, another) in pairs)

    def digest(self) -> str:
        return self._hash.hexdigest()

    def _blocks(self, name: str) -> Iterator[tuple[int, torch.Tensor]]:
        """A tensor's rows, a few at a time, each block with its first row's index."""
        shape = self._mapped(name).shape
        rows = max(-(-shape[0] // _MOST_BLOCKS), _SMALLEST_BLOCK_BYTES // 2 // shape[1:].numel())
        for first in range(0, shape[0], rows):
            yield first, self._mapped(name)[first : first + rows]

    def _mapped(self, name: str) -> torch.Tensor:
        path, stored_name = self._files[name]
        # Opened each time, so that no more of the checkpoint stays in memory than is being copied.
        with safe_open(path, "pt") as file:
            tensor: torch.Tensor = file.get_tensor(stored_name)
        return tensor


class DummyWeights:
    """Random weights that are the same in every worker on one kind of device, for benchmarks."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def get(self, name: str, *shape: int, part: Part | None = None) -> torch.Tensor:
        generator = torch.Generator(self._device).manual_seed(xxhash.xxh32_intdigest(name.encode()))
        noise = torch.rand(shape, generator=generator, device=self._device).sub_(0.5)
        whole = noise.mul_(2 * shape[-1] ** -0.5) if len(shape) == 2 else noise.mul_(0.1).add_(1)
        return whole if part is None else _cut(whole, part)

    def differs(self, name: str, other: str) -> bool:
        return False

    def digest(self) -> str:
        return f"dummy-{self._device.type}"


def _cut(tensor: torch.Tensor, part: Part) -> torch.Tensor:
    return tensor.narrow(part.axis, part.indices.start, len(part.indices))
