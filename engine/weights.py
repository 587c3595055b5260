"""Where a model's tensors come from: safetensors files, or a seeded generator."""

import re
from pathlib import Path
from typing import Protocol

import torch
import xxhash
from safetensors import SafetensorError, safe_open

from engine.hub import weight_files
from protocol.errors import StartupError

_TEXT_HALF = re.compile(r"^(model\.)?language_model\.(?(1)(model\.)?)")
"""What a model that also takes images puts in the names of its text model's tensors."""


class Weights(Protocol):
    def get(self, name: str, *shape: int) -> torch.Tensor: ...

    def differs(self, name: str, other: str) -> bool:
        """Whether there is a tensor `name`, with other values than `other`."""

    def digest(self) -> str:
        """A hash of every tensor read so far, the same however they were sharded."""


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

    def get(self, name: str, *shape: int) -> torch.Tensor:
        if name not in self._files:
            raise StartupError(f"{self._folder} has no tensor {name}; check that its config.json fits its weights")
        tensor = self._read(name)
        if tensor.shape != shape or tensor.dtype not in (torch.float32, torch.bfloat16, torch.float16):
            raise StartupError(
                f"{name} is {tensor.dtype} {list(tensor.shape)}, but config.json implies 16-bit or 32-bit floats of "
                f"shape {list(shape)}; check that it fits the weights in {self._folder}"
            )
        self._hash.update(tensor.view(torch.uint8).numpy().data)
        return tensor

    def differs(self, name: str, other: str) -> bool:
        return name in self._files and not torch.equal(self._read(name), self._read(other))

    def digest(self) -> str:
        return self._hash.hexdigest()

    def _read(self, name: str) -> torch.Tensor:
        path, stored_name = self._files[name]
        # Opened for each tensor, so that no more of the checkpoint stays mapped than is being copied.
        with safe_open(path, "pt") as file:
            tensor: torch.Tensor = file.get_tensor(stored_name)
        return tensor


class DummyWeights:
    """Random weights that are the same in every worker on one kind of device, for benchmarks."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def get(self, name: str, *shape: int) -> torch.Tensor:
        generator = torch.Generator(self._device).manual_seed(xxhash.xxh32_intdigest(name.encode()))
        noise = torch.rand(shape, generator=generator, device=self._device).sub_(0.5)
        return noise.mul_(2 * shape[-1] ** -0.5) if len(shape) == 2 else noise.mul_(0.1).add_(1)

    def differs(self, name: str, other: str) -> bool:
        return False

    def digest(self) -> str:
        return f"dummy-{self._device.type}"
