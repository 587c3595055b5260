"""A layer that mixes tokens by a recurrence in place of attention, as `Kernels.recur` defines it.

Its heads are sharded in the shares that the heads of a page hold. So ranks that have the same KV
head also run the same recurrent heads, and each then projects only its own part of the result.
"""

from collections.abc import Sequence

import torch

from baton.engine.kernels import RecurrentParameters, Rows
from baton.engine.loading.config import ModelConfig
from baton.engine.models.loader import Loader, ShardedDimension


def shares_of(config: ModelConfig, tp_size: int) -> int:
    """Into how many different parts `tp_size` ranks divide the recurrent heads."""
    return min(tp_size, config.kv_heads)


class RecurrentMixer:
    """Owns the weights that all such layers have, for this rank's heads.

    A family adds its input projections and `store_kv`, which returns the recurrence's output and
    the gate for its norm.
    """

    def __init__(self, load: Loader, layer: int, module: str, biased_out: bool = False) -> None:
        sizes, shares = load.config.recurrence, load.config.kv_heads
        assert sizes
        self.kernels = load.kernels
        self.layer = layer
        self.module = module
        self.sizes = sizes
        self.heads = ShardedDimension(shares, sizes.value_heads // shares)
        self.keys = ShardedDimension(shares, sizes.key_heads // shares * sizes.key_dim)
        self.values = ShardedDimension(shares, self.heads.each * sizes.value_dim)
        self._eps = load.config.norm_eps

        self.out = load.row_parallel(
            f"{module}.out_proj", ShardedDimension(self.values.size), biased_out
        )
        projected = load.shard.part(self.values.size)
        before = projected.start - load.shard.part(shares).start * self.values.each
        self._cuts = before, len(projected), load.own(self.values) - before - len(projected)

    def load_recurrence(
        self,
        load: Loader,
        channels: Sequence[ShardedDimension],
        order: Sequence[int] = (0, 1, 2),
        conv_bias: bool = False,
        skip: bool = False,
    ) -> None:
        """`channels` are the convolution's three sections as they are stored.

        `order` says which of them are the queries, the keys and the values.
        """

        def conv(kind: str, *inputs: int) -> torch.Tensor:
            sections = load.sections(f"{self.module}.conv1d.{kind}", channels, *inputs)
            return torch.cat([block for index in order for block in sections[index]])

        parameters = RecurrentParameters(
            conv=conv("weight", 1, self.sizes.conv_width)[:, 0],
            conv_bias=conv("bias") if conv_bias else None,
            rate=load.numbers(f"{self.module}.A_log", self.heads).exp(),
            step_bias=load.numbers(f"{self.module}.dt_bias", self.heads),
            skip=load.numbers(f"{self.module}.D", self.heads) if skip else None,
        )
        self.weights = self.kernels.recurrent_weights(parameters)

    def load_norm(self, weight: torch.Tensor, group: int, gate_first: bool) -> None:
        """The arguments are `Kernels.gated_norm`'s."""
        self._norm = self.kernels.vector(weight), self._eps, group, gate_first

    def attend(self, stored: Rows) -> Rows:
        output, gate = stored
        normed = self.kernels.gated_norm(output, gate, *self._norm)
        return self.kernels.split(normed, *self._cuts)[1]
