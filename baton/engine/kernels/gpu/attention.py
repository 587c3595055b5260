"""The interface that attention sits behind, and the one place that chooses its implementation."""

from typing import Protocol

import torch

from baton.engine.kernels.gpu.decode_attention import decode_attention
from baton.engine.kernels.gpu.latent_attention import LatentQueries, absorbed_attention
from baton.engine.kernels.gpu.latent_prefill import expanded_attention
from baton.engine.kernels.gpu.launch_configs import decode_problem, prefill_problem
from baton.engine.kernels.gpu.launch_table import LaunchTable
from baton.engine.kernels.gpu.paging import query_heads
from baton.engine.kernels.gpu.plan import Plan, Tiling
from baton.engine.kernels.gpu.prefill_attention import prefill_attention
from baton.engine.kv.layout import PageLayout


class Attention(Protocol):
    """Attention for every row of a step, once the step's KV is in the pool.

    No method may wait for the device. For a batch of short spans, what it launches may depend only
    on the shapes of the plan's tables, since a CUDA graph captures it.
    """

    tiling: Tiling
    """The planner cuts spans to these sizes."""

    def attend(
        self,
        qkv: torch.Tensor,
        pool: torch.Tensor,
        layer: int,
        plan: Plan[torch.Tensor],
        sinks: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Do `Kernels.attend`, but for the gate."""

    def attend_latent(
        self, queries: LatentQueries, pool: torch.Tensor, layer: int, plan: Plan[torch.Tensor]
    ) -> torch.Tensor:
        """Do `Kernels.attend_latent` over whole contexts."""

    def attend_sparse(
        self,
        queries: LatentQueries,
        latents: torch.Tensor,
        found: torch.Tensor,
        plan: Plan[torch.Tensor],
    ) -> torch.Tensor:
        """Let each row attend to the rows of `latents` that its row of `found` names."""


def choose_attention(layout: PageLayout, table: LaunchTable) -> Attention:
    return TritonAttention(layout, table)


class TritonAttention:
    """`Attention` by Baton's own kernels. It owns their launch parameters.

    Long spans go to a prefill kernel as tiles, and short ones to a decode kernel as splits.
    """

    def __init__(self, layout: PageLayout, table: LaunchTable) -> None:
        self._layout = layout
        self._table = table
        # Each page table has its own problems, since its heads may be of another size.
        layouts = [layout.of_table(index) for index in range(layout.tables)]
        self._prefill = [prefill_problem(table.card, each) for each in layouts]
        self._decode = [decode_problem(table.card, each) for each in layouts]
        # A bundle takes only the rows of a product that one token's heads leave empty.
        bundle_rows = max(1, table[self._decode[0]].rows // layout.group)
        # One plan serves layers of every head size, so its tiles are the tallest that any takes.
        tile_rows = max(table[problem].rows for problem in self._prefill)
        self.tiling = Tiling(tile_rows, bundle_rows)

    def attend(
        self,
        qkv: torch.Tensor,
        pool: torch.Tensor,
        layer: int,
        plan: Plan[torch.Tensor],
        sinks: torch.Tensor | None = None,
    ) -> torch.Tensor:
        place = self._layout.place(layer)
        pool = self._layout.of_table(place.table).view(pool)
        out = qkv.new_empty((len(qkv), query_heads(qkv, pool, place) * place.head_dim))
        if len(plan.tiles):
            with self._table.launching(self._prefill[place.table]) as config:
                prefill_attention(qkv, pool, place, plan, out, self.tiling.tile_rows, config, sinks)
        if len(plan.decodes):
            with self._table.launching(self._decode[place.table]) as config:
                decode_attention(
                    qkv, pool, place, plan, out, self.tiling.bundle_rows, config, sinks
                )
        return out

    def attend_latent(
        self, queries: LatentQueries, pool: torch.Tensor, layer: int, plan: Plan[torch.Tensor]
    ) -> torch.Tensor:
        pages = pool[:, 0, :, 0]
        if not len(plan.tiles):
            return self._absorbed(queries, pages, layer, plan, self.tiling.bundle_rows)
        with self._table.launching(self._prefill[0]) as config:
            out = expanded_attention(queries, pages, layer, plan, config)
        if len(plan.decodes):
            rows = plan.decodes[:, 0].long()
            out[rows] = self._absorbed(queries, pages, layer, plan, self.tiling.bundle_rows, rows)
        return out

    def attend_sparse(
        self,
        queries: LatentQueries,
        latents: torch.Tensor,
        found: torch.Tensor,
        plan: Plan[torch.Tensor],
    ) -> torch.Tensor:
        # `found` serves as a page table of one-token pages, so the dense kernel does the work.
        chosen = plan._replace(decodes=plan.chosen_decodes, splits=plan.chosen_splits, pages=found)
        pages = latents.view(-1, 1, 1, self._layout.head_dim)
        return self._absorbed(queries, pages, 0, chosen, bundle_rows=1)

    def _absorbed(
        self,
        queries: LatentQueries,
        pages: torch.Tensor,
        layer: int,
        plan: Plan[torch.Tensor],
        bundle_rows: int,
        rows: torch.Tensor | None = None,
    ) -> torch.Tensor:
        with self._table.launching(self._decode[0]) as config:
            return absorbed_attention(queries, pages, layer, plan, bundle_rows, config, rows)
