"""Where a model's tensors come from: safetensors files, or a seeded generator."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
import xxhash

from baton.engine.loading.config.quantization import stored_quantization
from baton.engine.loading.quantized import SCALES, QuantizedModule
from baton.engine.loading.tensor_files import WIDE_DTYPES, Stored, stored_tensors
from baton.engine.quantization.packed import Blocks
from baton.protocol.errors import StartupError
from baton.protocol.ranks import Shard

Gather = Callable[[int], list[int]]
"""Given this rank's number, this returns those of all the ranks on its node."""

_BLOCK_ELEMENTS = 1 << 19
"""The digest depends on this, so workers that differ in it do not pair."""
_HASH_MODULUS = 1 << 64
_ONLY_RANK = Shard()


class Part(NamedTuple):
    """A range of a tensor along one axis."""

    axis: int
    indices: range


class Weights(Protocol):
    """A source of tensors by name, which are streamed so that none need be whole in memory."""

    def blocks(self, name: str, *shape: int, part: Part | None = None) -> Blocks:
        """Return the rows of a tensor, or of a part of it, to be read a few at a time.

        `shape` is that of the whole tensor. Every rank must ask for the same tensors and read to
        the end, or the digest misses some bytes.
        """

    def number(self, *names: str) -> float | None:
        """Return the largest number in the first of these tensors that exists, if any does."""

    def differs(self, name: str, other: str, rows: range) -> bool:
        """Whether there is a tensor `name`, with other values than `other` in these rows."""

    def digest(self, gather: Gather | None = None) -> str:
        """Return a hash of every tensor read so far. A node of several ranks needs `gather`.

        It is the same however the tensors are sharded over files or ranks.
        """

    def get(self, name: str, *shape: int, part: Part | None = None) -> torch.Tensor:
        return torch.cat(list(self.blocks(name, *shape, part=part)))


class SafetensorsWeights(Weights):
    """Reads a checkpoint's files.

    It owns the index of their tensors, and this rank's term of the digest. A quantized matrix comes
    out as a `PackedWeight`.

    The digest is the sum of the hashes of all blocks of rows. A sum can be formed in any order, so
    the ranks of a node divide the blocks among themselves. Each node still hashes all of its own
    copy, which is how nodes with different weights are found out.
    """

    def __init__(self, folder: Path, on_this_node: Shard = _ONLY_RANK) -> None:
        self._folder = folder
        self._on_this_node = on_this_node
        self._tensors = stored_tensors(folder)
        self._quantization = stored_quantization(folder)
        self._sum_of_hashes = 0

    def blocks(self, name: str, *shape: int, part: Part | None = None) -> Blocks:
        rows = part.indices if part and part.axis == 0 else range(shape[0])
        if not (self._quantization and self._is_quantized(name)):
            return self._wide_blocks(name, shape, rows, part)
        columns = part.indices if part and part.axis != 0 else range(shape[1])
        module = name.removesuffix(".weight")
        return QuantizedModule(self, module, shape, self._quantization).weight(rows, columns)

    def number(self, *names: str) -> float | None:
        name = next((name for name in names if name in self._tensors), None)
        return None if name is None else float(self.get(name, *self._tensors[name].shape).max())

    def find(self, name: str) -> Stored | None:
        return self._tensors.get(name)

    def mapped(self, name: str) -> torch.Tensor:
        """Hash a tensor as it is stored, and map all of it. Only what is used of it takes memory."""
        stored = self._tensors[name]
        for _ in self._read(name, stored, range(0)):
            pass
        return stored.rows(0, stored.shape[0])

    def _is_quantized(self, name: str) -> bool:
        module, _, kind = name.rpartition(".")
        return kind == "weight" and any(f"{module}.{each}" in self._tensors for each in SCALES)

    def _wide_blocks(
        self, name: str, shape: tuple[int, ...], rows: range, part: Part | None
    ) -> Iterator[torch.Tensor]:
        for block in self._read(name, self._checked(name, shape), rows):
            yield _cut(block, part) if part and part.axis != 0 else block

    def _read(self, name: str, stored: Stored, rows: range) -> Iterator[torch.Tensor]:
        """Yield these rows in blocks, and hash this rank's share of the whole tensor."""
        for block in _blocks_of(stored):
            # The seed ties a block's hash to its place, so that swapping two changes the sum.
            seed = xxhash.xxh3_64_intdigest(f"{name} {block.start}".encode())
            wanted = _overlap(block, rows)
            hashes_it = self._hashes(block, seed, stored.shape[0])
            mapped = block if hashes_it else wanted
            if not mapped:
                continue
            tensor = stored.rows(mapped.start, mapped.stop)
            if hashes_it:
                self._sum_of_hashes += _hash(tensor, seed)
            if wanted:
                yield tensor[wanted.start - mapped.start : wanted.stop - mapped.start]

    def differs(self, name: str, other: str, rows: range) -> bool:
        if self._is_quantized(name):
            return True
        if name not in self._tensors:
            return False
        if self._is_quantized(other):
            return True
        one, another = self._tensors[name], self._tensors[other]
        if one.shape != another.shape or one.dtype not in WIDE_DTYPES:
            return True
        for block in _blocks_of(one):
            own = _overlap(block, rows)
            if own and not torch.equal(
                one.rows(own.start, own.stop), another.rows(own.start, own.stop)
            ):
                return True
        return False

    def digest(self, gather: Gather | None = None) -> str:
        own = self._sum_of_hashes % _HASH_MODULUS
        terms = gather(own) if gather else [own]
        assert len(terms) == self._on_this_node.tp_size
        return f"{sum(terms) % _HASH_MODULUS:016x}"

    def _hashes(self, block: range, seed: int, height: int) -> bool:
        """Whether this rank is the one of its node that hashes a block of a tensor `height` high.

        One row is drawn from the block, and the rank that would own that row hashes it all. So the
        work is even, and on one node a rank hashes only blocks that it reads from anyway.
        """
        row = block[seed % len(block)]
        rank = self._on_this_node.rank
        ranks = self._on_this_node.tp_size
        return height * rank // ranks <= row < height * (rank + 1) // ranks

    def _checked(self, name: str, shape: tuple[int, ...]) -> Stored:
        if name not in self._tensors:
            raise StartupError(
                f"{self._folder} has no tensor {name}; check that its config.json fits its weights"
            )
        stored = self._tensors[name]
        if stored.shape != shape or stored.dtype not in WIDE_DTYPES:
            or_scales = ", or a tensor of scales beside it" if self._quantization else ""
            raise StartupError(
                f"{name} is {stored.dtype} {list(stored.shape)}, but config.json implies 16-bit or 32-bit floats of "
                f"shape {list(shape)}{or_scales}; check that it fits the weights in {self._folder}"
            )
        return stored


class DummyWeights(Weights):
    """Random weights that are the same in every worker on one kind of device, for benchmarks."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def blocks(self, name: str, *shape: int, part: Part | None = None) -> Iterator[torch.Tensor]:
        seed = xxhash.xxh32_intdigest(name.encode())
        generator = torch.Generator(self._device).manual_seed(seed)
        noise = torch.rand(shape, generator=generator, device=self._device).sub_(0.5)
        whole = noise.mul_(2 * shape[-1] ** -0.5) if len(shape) == 2 else noise.mul_(0.1).add_(1)
        yield whole if part is None else _cut(whole, part)

    def number(self, *names: str) -> float | None:
        return None

    def differs(self, name: str, other: str, rows: range) -> bool:
        return False

    def digest(self, gather: Gather | None = None) -> str:
        return f"dummy-{self._device.type}"


def _blocks_of(stored: Stored) -> Iterator[range]:
    """Yield the rows of each block. They depend only on the tensor's shape, as the digest needs.

    A block's height is a power of two, so the CPU packs it into panels without leftovers.
    """
    rows = 1 << max(0, (_BLOCK_ELEMENTS // math.prod(stored.shape[1:])).bit_length() - 1)
    for first in range(0, stored.shape[0], rows):
        yield range(first, min(first + rows, stored.shape[0]))


def _hash(block: torch.Tensor, seed: int) -> int:
    return xxhash.xxh3_64_intdigest(block.view(torch.uint8).numpy().data, seed)


def _overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))


def _cut(tensor: torch.Tensor, part: Part) -> torch.Tensor:
    return tensor.narrow(part.axis, part.indices.start, len(part.indices))
