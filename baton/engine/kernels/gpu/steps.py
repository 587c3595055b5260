"""Running a forward pass on a GPU, without waiting for it.

A batch of short spans replays a CUDA graph, whether they decode, verify drafts or end a prompt. Any
other launches its kernels one by one.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import triton
import triton.language as tl

from baton.engine.kernels import StepLimits
from baton.engine.kernels.gpu.graphs import Graphs, Work, on_device
from baton.engine.kernels.gpu.plan import PAD_SLOT, SHORT_SPAN, Plan, Planner
from baton.engine.ranks import Ranks
from baton.engine.runner.batch import Batch, BufferLease, Indices

_LARGEST_GRAPH = 512
"""Beyond this many rows, the kernels take longer to run than to launch."""
_TOKENS_AT_ONCE = 512

RunForward = Callable[[Plan[torch.Tensor], bool], torch.Tensor | None]
"""This runs a model's `Forward` on a given plan."""


def graph_sizes(limits: StepLimits) -> list[int]:
    """Return the numbers of rows to capture a graph for, in ascending order."""
    # A full batch of streams has room for one short prompt among them.
    largest = min(limits.sequences + SHORT_SPAN, limits.tokens, _LARGEST_GRAPH)
    candidates = (1, 2, 4, *range(8, 128, 8), *range(128, largest, 32))
    return [size for size in candidates if size < largest] + [largest]


class ForwardRunner:
    """The GPU's `RunStep`. It owns the forward pass's graphs, and the buffers that sampling shares.

    A graph reads the planner's buffer and `sampled`, and writes `logits`.
    """

    def __init__(
        self,
        device: torch.device,
        limits: StepLimits,
        planner: Planner,
        ranks: Ranks,
        forward: RunForward,
    ) -> None:
        self._device = device
        self._limits = limits
        self._planner = planner
        self._ranks = ranks
        self._forward = forward
        self.sampled = torch.zeros(limits.logit_rows, dtype=torch.int32, device=device)
        own_logits = forward(planner.upload(self._padding([1])), True)
        assert own_logits is not None
        vocabulary = own_logits.shape[1] * ranks.shard.tp_size
        self.logits = own_logits.new_zeros((limits.logit_rows, vocabulary), dtype=torch.float32)
        self._graphs = Graphs(device, graph_sizes(limits), self._prepare_graph)

    def run_largest_steps(self) -> None:
        """Run a full step of long spans and one of short spans, which take different kernels."""
        limits = self._limits
        for longest in (limits.context, min(SHORT_SPAN, limits.context)):
            tokens = min(limits.tokens, limits.sequences * longest)
            lengths = [min(longest, tokens - first) for first in range(0, tokens, longest)]
            self.without_graphs(self._padding(lengths))

    def graph_for(self, batch: Batch) -> int | None:
        """Return the size of the graph that runs `batch`, if any does."""
        if not len(batch.logit_rows) or _longest_span(batch) > SHORT_SPAN:
            return None
        return self._graphs.size_for(len(batch.tokens))

    def __call__(self, batch: Batch) -> torch.Tensor | None:
        size = self.graph_for(batch)
        if size is None:
            return self.without_graphs(batch)
        with on_device(self._device):
            self._planner.upload(_padded(batch, size, self._logit_rows_of(size)))
            self._graphs.replay(size)
        return self._logits_of(batch)

    def without_graphs(self, batch: Batch) -> torch.Tensor | None:
        with on_device(self._device):
            self._run(self._planner.upload(batch))
        return self._logits_of(batch)

    def _run(self, plan: Plan[torch.Tensor]) -> None:
        rows = len(plan.tokens)
        grid = (triton.cdiv(rows, _TOKENS_AT_ONCE),)
        _fill_in_tokens[grid](plan.tokens, self.sampled, rows, BLOCK=_TOKENS_AT_ONCE)
        self._ranks.broadcast(plan.tokens)
        own_logits = self._forward(plan, len(plan.logit_rows) > 0)
        if own_logits is None:
            self._ranks.barrier()
            return
        # They cross between the ranks in the model's dtype, and are widened only here.
        logits = self._ranks.gather(own_logits)
        if logits is not None:
            self.logits[: len(logits)].copy_(logits)

    def _logits_of(self, batch: Batch) -> torch.Tensor | None:
        wanted = len(batch.logit_rows)
        return self.logits[:wanted] if wanted and not self._ranks.shard.rank else None

    def _logit_rows_of(self, rows: int) -> int:
        return min(rows, self._limits.logit_rows)

    def _prepare_graph(self, size: int) -> Work:
        return partial(self._run, self._planner.upload(self._padding([1] * size)))

    def _padding(self, span_lengths: list[int]) -> Batch:
        """Make a batch whose spans write no KV and read none, with all the logits it may have."""
        tables = self._planner.page_tables
        row_starts = np.cumsum([0, *span_lengths], dtype=np.int32)
        rows = int(row_starts[-1])
        return Batch(
            tokens=np.zeros(rows, np.int32),
            positions=np.concatenate([np.arange(each, dtype=np.int32) for each in span_lengths]),
            slot_mapping=np.full((rows, tables), PAD_SLOT, np.int32),
            row_starts=row_starts,
            page_starts=np.zeros_like(row_starts),
            pages=np.zeros((1, tables), np.int32),
            logit_rows=np.arange(self._logit_rows_of(rows), dtype=np.int32),
            leases=np.zeros((len(span_lengths), len(BufferLease._fields)), np.int32),
        )


def _longest_span(batch: Batch) -> int:
    return int((batch.row_starts[1:] - batch.row_starts[:-1]).max())


def _padded(batch: Batch, rows: int, logit_rows: int) -> Batch:
    """Pad a batch to a graph's shape, with spans of one token that write no KV."""

    def extended(column: Indices, length: int, filler: int) -> Indices:
        padding = np.full((length - len(column), *column.shape[1:]), filler, np.int32)
        return np.concatenate([column, padding])

    more_starts = np.arange(len(batch.tokens) + 1, rows + 1, dtype=np.int32)
    row_starts = np.concatenate([batch.row_starts, more_starts])
    return Batch(
        tokens=extended(batch.tokens, rows, 0),
        positions=extended(batch.positions, rows, 0),
        slot_mapping=extended(batch.slot_mapping, rows, PAD_SLOT),
        row_starts=row_starts,
        page_starts=extended(batch.page_starts, len(row_starts), len(batch.pages)),
        pages=batch.pages,
        logit_rows=extended(batch.logit_rows, logit_rows, 0),
        leases=extended(batch.leases, len(row_starts) - 1, 0),
        frames=batch.frames,
    )


@triton.jit(do_not_specialize=["rows"])
def _fill_in_tokens(
    tokens: tl.tensor, sampled: tl.tensor, rows: tl.int32, BLOCK: tl.constexpr
) -> None:
    """Replace each negative token by the one that it stands for, as `Batch.tokens` says."""
    own = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    token = tl.load(tokens + own, mask=own < rows, other=0)
    last = tl.load(sampled + (-1 - token), mask=token < 0, other=0)
    # A row that sampled nothing has -1. What follows it is discarded, so any token will do.
    tl.store(tokens + own, tl.maximum(last, 0), mask=token < 0)
