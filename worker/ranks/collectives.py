"""A worker's collectives, on torch.distributed: NCCL for tensors on a GPU, and gloo for the rest."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import msgspec
import torch
from torch import distributed

from engine.ranks import Ranks
from protocol.errors import RankLost
from protocol.ranks import Shard

Shared = TypeVar("Shared")


class TorchRanks(Ranks):
    """Make one after `init_process_group`."""

    def __init__(self, shard: Shard, device: torch.device) -> None:
        self.shard = shard
        self._nothing = torch.zeros(1, device=device)

    def sum(self, tensor: torch.Tensor) -> None:
        with _collective():
            distributed.all_reduce(tensor)

    def gather(self, rows: torch.Tensor) -> torch.Tensor | None:
        rows = rows.contiguous()
        parts = None if self.shard.rank else [torch.empty_like(rows) for _ in range(self.shard.width)]
        with _collective():
            distributed.gather(rows, parts)
        return torch.cat(parts, 1) if parts else None

    def barrier(self) -> None:
        with _collective():
            distributed.all_reduce(self._nothing)
            self._nothing.item()  # on a GPU, that was only queued

    def least(self, number: int) -> int:
        return min(self.share(number, int))

    def share(self, value: Shared, kind: type[Shared]) -> list[Shared]:
        """Every rank's value. For the start only. torch's own way to do this would pickle."""
        own = torch.frombuffer(bytearray(msgspec.msgpack.encode(value)), dtype=torch.uint8)
        sizes = torch.zeros(self.shard.width, dtype=torch.int64)
        sizes[self.shard.rank] = len(own)
        self.sum(sizes)
        table = torch.zeros(self.shard.width, int(sizes.max()), dtype=torch.uint8)
        table[self.shard.rank, : len(own)] = own
        self.sum(table)
        rows = zip(table.numpy(), sizes.tolist(), strict=True)
        return [msgspec.msgpack.decode(row[:size].tobytes(), type=kind) for row, size in rows]


@contextmanager
def _collective() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause = str(error).rpartition("] ")[2].partition(". ")[0]
        raise RankLost(f"lost contact with another rank of this worker ({cause}); see that rank's log") from None
