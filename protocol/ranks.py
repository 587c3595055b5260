"""How a model's heads are spread over a worker's ranks. Both ends of a hand-off go by this."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    width: int = 1

    def part(self, count: int) -> range:
        """This rank's share of `count` things. With fewer things than ranks, neighbours have the same one."""
        first = count * self.rank // self.width
        return range(first, max(first + 1, count * (self.rank + 1) // self.width))


def widths_for(heads: int, kv_heads: int) -> list[int]:
    """Those at which each rank has as many heads as the next, and each query's KV head."""
    return [w for w in range(1, heads + 1) if not heads % w and not (kv_heads % w and w % kv_heads)]
