"""The `Kernels` interface on a CPU.

Calling a kernel records an operation; `compile`'s result replays them all.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from baton.engine.cores import CoreShare
from baton.engine.kernels import (
    Activation,
    Forward,
    RecurrentParameters,
    RunStep,
    ShareMemory,
    StepLimits,
)
from baton.engine.kernels.cpu import (
    frames,
    matmul,
    panel_attention,
    panels,
    program,
    recurrence,
    routines,
)
from baton.engine.kernels.cpu.attention import Geometry
from baton.engine.kernels.cpu.checksum import host_checksums
from baton.engine.kernels.cpu.memory import Arena
from baton.engine.kernels.cpu.packed.matrix import PackedMatrix
from baton.engine.kernels.cpu.recorder import CpuRows, Recorder
from baton.engine.kernels.cpu.sampler import CpuSampler
from baton.engine.kernels.cpu.sparse import sparse_tables
from baton.engine.kernels.cpu.target import HAS_BFLOAT16_DOT
from baton.engine.kernels.cpu.team import Team
from baton.engine.kernels.cpu.weights import CpuMatrix, CpuRouter, CpuWeights, address
from baton.engine.kv.hisparse.memory import DeviceBuffers
from baton.engine.kv.layout import PageLayout
from baton.engine.loading.config import Experts
from baton.engine.quantization.packed import FP8
from baton.engine.ranks import ALONE, Ranks
from baton.engine.runner.batch import Batch, Span, make_batch

_ELEMENTS = {
    torch.float32: np.float32,
    torch.bfloat16: np.uint16,
    torch.float16: np.int16,
    FP8: np.uint8,
}
_GATES = {"silu": matmul.SILU, "gelu_tanh": matmul.GELU}


def _wide_fields(weights: torch.Tensor) -> dict[str, int]:
    """Return the fields of `program.OPERATION` that describe a wide matrix."""
    depth = weights.shape[2]
    packing = matmul.packing_for(weights.dtype, depth)
    return {"weights": weights.data_ptr(), "packing": packing, "width": depth}


class CpuKernels(CpuWeights):
    """The CPU back end. It owns the memory of weights and activations, and the recorded program.

    A program refers to weights by address, so the model must be kept for as long as it runs.
    """

    def __init__(
        self,
        layout: PageLayout,
        limits: StepLimits,
        cores: CoreShare,
        ranks: Ranks = ALONE,
        share_memory: ShareMemory | None = None,
    ) -> None:
        super().__init__(layout, share_memory)
        # torch's own threads would spin on cores that belong to another worker.
        torch.set_num_threads(1)
        self.device = torch.device("cpu")
        self.ranks = ranks
        self.row_dtype = torch.float32
        self._limits = limits
        self._cores = cores
        self._recorder = Recorder(self._arena, limits)
        self._rows = self._recorder.rows
        self._record = self._recorder.record
        self._routes: dict[Experts, dict[str, int]] = {}
        self._sampled = np.zeros(limits.logit_rows, np.int32)

    def embed(self, table: CpuMatrix, scale: float, first_token: int = 0) -> CpuRows:
        rounded = float(torch.tensor(scale, dtype=self._layout.dtype))
        fields = {"scale": rounded, "first": first_token, "pieces": table.outputs}
        if isinstance(table.weights, PackedMatrix):
            return table.weights.record_embedding(self._recorder, fields)
        out = self._rows(table.inputs)
        return self._record(program.EMBED, out, out, **fields, **_wide_fields(table.weights))

    def add(self, residual: CpuRows, x: CpuRows) -> None:
        self._record(program.ADD, x, residual, width=x.width)

    def scale(self, x: CpuRows, factor: float) -> None:
        self._run(routines.scaling(), x, x, width=x.width, scale=factor)

    def soft_cap(self, x: CpuRows, cap: float) -> None:
        self._run(routines.soft_capping(), x, x, width=x.width, scale=cap)

    def gate(self, x: CpuRows, logits: CpuRows) -> None:
        self._run(routines.gating(x.narrow), x, x, logits, width=x.width, columns=logits.width)

    def sum_ranks(self, x: CpuRows) -> None:
        if self.ranks.shard.tp_size > 1:
            self._recorder.end_segment(x.buffer)

    def rms_norm(self, x: CpuRows, weight: torch.Tensor, eps: float) -> CpuRows:
        out = self._rows(x.width, x.logit_rows_only)
        return self._record(
            program.RMS_NORM, x, out, weights=weight.data_ptr(), width=x.width, pieces=1, eps=eps
        )

    def layer_norm(
        self, x: CpuRows, weight: torch.Tensor, bias: torch.Tensor, eps: float
    ) -> CpuRows:
        centered = self._record(program.CENTER, x, self._rows(x.width), width=x.width)
        out = self.rms_norm(centered, weight, eps)
        return self._record(program.ADD_BIAS, out, out, weights=bias.data_ptr(), width=x.width)

    def add_rms_norm(self, residual: CpuRows, x: CpuRows, weight: torch.Tensor, eps: float) -> None:
        self._record(
            program.RMS_NORM,
            x,
            residual,
            weights=weight.data_ptr(),
            width=x.width,
            pieces=1,
            eps=eps,
            accumulate=True,
        )

    def norm_heads(self, qkv: CpuRows, weights: torch.Tensor, eps: float, layer: int) -> None:
        dim = self._layout.place(layer).head_dim
        heads = len(weights) // dim
        self._record(
            program.RMS_NORM, qkv, qkv, weights=weights.data_ptr(), width=dim, pieces=heads, eps=eps
        )

    def norm_over_ranks(
        self, parts: Sequence[CpuRows], weights: Sequence[torch.Tensor], eps: float
    ) -> None:
        all_squares = self._rows(len(parts))
        squares = self.split(all_squares, *[1] * len(parts))
        for x, own in zip(parts, squares, strict=True):
            share = 1 / (x.width * self.ranks.shard.tp_size)
            self._run(routines.squaring(), x, own, width=x.width, scale=share)
        self.sum_ranks(all_squares)
        for x, own, weight in zip(parts, squares, weights, strict=True):
            self._run(
                routines.norming_by_squares(),
                own,
                x,
                width=x.width,
                weights=address(weight),
                eps=eps,
            )

    def gated_norm(
        self,
        x: CpuRows,
        gate: CpuRows,
        weight: torch.Tensor,
        eps: float,
        group: int,
        gate_first: bool,
    ) -> CpuRows:
        fields = {
            "width": group,
            "pieces": x.width // group,
            "weights": address(weight),
            "eps": eps,
        }
        return self._run(
            routines.gated_norming(), x, self._rows(x.width), gate, gate=gate_first, **fields
        )

    def linear(self, x: CpuRows, matrix: CpuMatrix) -> CpuRows:
        return self._multiply(x, matrix, self._rows(matrix.outputs, x.logit_rows_only))

    def add_linear(self, residual: CpuRows, x: CpuRows, matrix: CpuMatrix) -> None:
        self._multiply(x, matrix, residual, accumulate=True)

    def _linear_heads(self, x: CpuRows, stack: CpuMatrix) -> CpuRows:
        """Cut each row into one head for each matrix, and multiply each head by its own matrix."""
        assert isinstance(stack.weights, torch.Tensor)
        heads, step, _ = stack.weights.shape
        width = stack.outputs
        spaced = self._multiply(x, stack, self._rows(heads * step))
        if step == width:
            return spaced
        # Each head's outputs were padded to whole tiles, so a copy closes the gaps.
        out = self._rows(heads * width)
        return self._record(
            program.COPY, spaced, out, pieces=heads, width=width, x_step=step, out_step=width
        )

    def mix_experts(
        self,
        x: CpuRows,
        router: CpuRouter,
        gate_up: CpuMatrix,
        down: CpuMatrix,
        activation: Activation = "silu",
        routed_by: CpuRows | None = None,
    ) -> CpuRows:
        experts = router.experts
        routes = self._routes_of(experts)
        logits = self.linear(routed_by or x, router.matrix)
        ranking = self._rows(experts.count + experts.groups)
        self._record(
            program.SELECT_EXPERTS,
            logits,
            ranking,
            weights=address(router.selection_bias),
            width=experts.count,
            groups=experts.groups,
            open_groups=experts.open_groups,
            normalized=experts.normalized,
            scale=experts.scale,
            **routes,
        )
        if router.gains is not None:
            self._run(
                routines.weighing_experts(), x, x, None, weights=address(router.gains), **routes
            )
        self._record(program.SORT_BY_EXPERT, x, x, width=experts.count, **routes)

        sent = self._rows(x.width, copies=experts.chosen)
        self._record(program.TO_EXPERTS, x, sent, width=x.width, **routes)
        gated = self.gated_linear(sent, gate_up, activation, routes["starts"])
        results = self._rows(down.outputs, copies=experts.chosen)
        self._multiply(gated, down, results, starts=routes["starts"])
        out = self._rows(x.width)
        return self._record(program.FROM_EXPERTS, results, out, width=x.width, **routes)

    def split(self, x: CpuRows, *widths: int) -> Sequence[CpuRows]:
        views = x.buffer[:, : x.width].split_with_sizes(widths, 1)
        return [replace(x, buffer=view, width=view.shape[1], whole=x) for view in views]

    def gated_linear(
        self, x: CpuRows, matrix: CpuMatrix, activation: Activation, starts: int = 0
    ) -> CpuRows:
        gate = _GATES.get(activation)
        out = self._rows(matrix.outputs // (1 if activation == "relu2" else 2), copies=x.copies)
        is_plain = isinstance(matrix.weights, torch.Tensor) and matrix.bias is None
        if gate and is_plain and self._suits_panels(x.width, out.width):
            out.narrow = True
            return self._multiply(x, matrix, out, starts=starts, gate=gate, columns=out.width)
        gate_up = self._rows(matrix.outputs, copies=x.copies)
        self._multiply(x, matrix, gate_up, starts=starts)
        if gate:
            return self._record(program.GATE, gate_up, out, width=out.width, gate=gate)
        return self._run(routines.activating(activation), gate_up, out, width=out.width)

    def store_kv(self, qkv: CpuRows, layer: int, rope: torch.Tensor | None) -> None:
        key, value = self._kv_scales[layer]
        fields = self._place(layer) | {"scale": 1 / key, "value_scale": 1 / value}
        fields |= {"weights": address(rope), "columns": 0 if rope is None else rope.shape[1]}
        self._record(program.STORE_KV, qkv, qkv, width=self._query_heads(qkv, layer), **fields)

    def attend(
        self,
        qkv: CpuRows,
        layer: int,
        sinks: torch.Tensor | None = None,
        gate: CpuRows | None = None,
    ) -> CpuRows:
        scale = self._layout.place(layer).head_dim ** -0.5
        out = self._attend(qkv, self._query_heads(qkv, layer), layer, scale, sinks)
        if gate:
            self.gate(out, gate)
        return out

    def recur(
        self,
        qkv: CpuRows,
        steps: CpuRows,
        betas: CpuRows | None,
        layer: int,
        weights: RecurrentParameters,
    ) -> CpuRows:
        assert self._layout.frame
        addresses = {name: address(weight) for name, weight in weights._asdict().items()}
        for name, rows in (("steps", steps), ("betas", betas)):
            if rows:
                addresses |= {name: address(rows.buffer), f"{name}_stride": rows.buffer.stride(0)}
        described = frames.describe(self._layout, layer, **addresses)
        kept = self._arena.take(len(described), torch.int64).copy_(described)
        out = self._rows(steps.width * self._layout.frame.share.value_dim)
        return self._record(
            program.ROUTINE_ON_SPANS, qkv, out, routine=recurrence.recurring(), places=address(kept)
        )

    def rotate(self, x: CpuRows, rope: torch.Tensor, heads: int) -> None:
        table = rope.data_ptr()
        step = x.width // heads
        self._record(
            program.ROTATE, x, x, weights=table, width=rope.shape[1], pieces=heads, x_step=step
        )

    def store_latent(self, latent: CpuRows, rotary: CpuRows, layer: int) -> None:
        key = self._joined(latent, rotary)
        place = self._layout.place(layer)._asdict()
        scale = 1 / self._kv_scales[layer].key
        self._record(program.STORE_LATENT, key, key, width=key.width, scale=scale, **place)

    def store_index_key(self, key: CpuRows, indexer: int) -> None:
        self._record(program.STORE_INDEX_KEY, key, key, layer=indexer)

    def top_k_indices(self, queries: CpuRows, weights: CpuRows, indexer: int) -> CpuRows:
        indices = self._rows(self._layout.top_k)  # The kernel fills this buffer with int32s.
        return self._record(
            program.TOP_K_INDICES,
            queries,
            indices,
            layer=indexer,
            pieces=weights.width,
            weights=weights.buffer.data_ptr(),
            x_step=weights.buffer.stride(0),
        )

    def attend_latent(
        self,
        plain: CpuRows,
        rotary: CpuRows,
        key_up: CpuMatrix,
        value_up: CpuMatrix,
        layer: int,
        scale: float,
        indices: CpuRows | None = None,
    ) -> CpuRows:
        absorbed = self._linear_heads(plain, key_up)
        mixed = self._attend_absorbed(absorbed, rotary, layer, scale, indices)
        return self._linear_heads(mixed, value_up)

    def _attend_absorbed(
        self, queries: CpuRows, rotary: CpuRows, layer: int, scale: float, indices: CpuRows | None
    ) -> CpuRows:
        joined = self._joined(queries, rotary)
        heads = queries.width // self._layout.latent
        if indices is None:
            return self._attend(joined, heads, layer, scale)
        self._record(program.FIND_LATENTS, indices, indices, layer=layer)
        out = self._rows(queries.width)
        scales = self._attention_scales(layer, scale)
        return self._record(program.ATTEND_SPARSE, joined, out, width=heads, heads=1, **scales)

    def logit_rows(self, x: CpuRows) -> CpuRows:
        out = self._rows(x.width, logit_rows_only=True)
        return self._record(program.LOGIT_ROWS, x, out, width=x.width)

    def allocate_pool(self, pages: int) -> torch.Tensor:
        shape = torch.Size((pages, *self._layout.shape))
        return Arena().take(shape.numel(), self._layout.stored_dtype).view(shape)

    def compile(
        self, forward: Forward, pool: torch.Tensor, buffers: DeviceBuffers | None = None
    ) -> RunStep:
        layout = self._layout
        limits = self._limits
        # Scratch is sized by this geometry, and attention then takes its own layer's.
        head_dim = max(layout.of_table(table).head_dim for table in range(layout.tables))
        shape = (layout.kv_heads, layout.shape[1], layout.page_size, head_dim)
        for_frames = recurrence.scratch_floats(layout.frame) if layout.frame else 0
        geometry = Geometry(*shape, limits.context, layout.tables, layout.latent)
        tables = sparse_tables(layout, limits.tokens, pool, buffers, self._arena)
        self._matrices.end_block()
        team = Team(self._cores, np.empty(0, _ELEMENTS[layout.dtype]), geometry, tables, for_frames)
        kv_only, _ = self._recorder.trace(forward, False)
        whole, logits = self._recorder.trace(forward, True)
        elements = pool.view(torch.uint8).numpy().reshape(-1).view(_ELEMENTS[pool.dtype])

        def run(batch: Batch) -> torch.Tensor | None:
            batch = self._with_tokens(batch)
            wanted = len(batch.logit_rows)
            segments = whole if wanted else kv_only
            for operations, summed in segments:
                team.run(operations, batch, elements)
                if summed is not None:
                    self.ranks.sum(summed[: len(batch.tokens)])
            if wanted:
                return self.ranks.gather(logits.buffer[:wanted, : logits.width])
            self.ranks.barrier()
            return None

        # An empty program loads or compiles the kernels, so that the first request does not.
        nothing = Span([0], 0, np.zeros((1, self._layout.tables), np.int32), 0)
        team.run(whole[0].program[:0], make_batch([nothing], self._layout.page_size), elements)
        return run

    def open_sampler(self, vocab_size: int) -> CpuSampler:
        return CpuSampler(self._sampled, self._limits.sequences, vocab_size)

    def warm_up(self) -> None:
        """Do nothing: `compile` has loaded every kernel."""

    def replays_graph(self, batch: Batch) -> bool:
        return False

    def checksums(self, pool: torch.Tensor, pages: Sequence[int]) -> NDArray[np.uint64]:
        return host_checksums(pool, pages)

    def _with_tokens(self, batch: Batch) -> Batch:
        """Fill in the tokens that were last sampled, and take rank 0's."""
        tokens = batch.tokens.copy()
        missing = tokens < 0
        # A row that sampled nothing has -1. What follows it is discarded, so any token will do.
        tokens[missing] = np.maximum(self._sampled[~tokens[missing]], 0)
        self.ranks.broadcast(torch.from_numpy(tokens))
        return batch._replace(tokens=tokens)

    def _run(
        self, routine: int, x: CpuRows, out: CpuRows, second: CpuRows | None = None, **fields: float
    ) -> CpuRows:
        """Record one of `routines.py`."""
        if second:
            fields |= {"shares": address(second.buffer), "x_step": second.buffer.stride(0)}
        return self._record(program.ROUTINE, x, out, routine=routine, **fields)

    def _place(self, layer: int) -> dict[str, int]:
        """Return a layer's `Place` as an operation's fields. Index keys count among the slots."""
        place = self._layout.place(layer)
        return place._asdict() | {"slots": self._layout.of_table(place.table).shape[1]}

    def _query_heads(self, qkv: CpuRows, layer: int) -> int:
        place = self._layout.place(layer)
        return qkv.width // place.head_dim - 2 * self._layout.kv_heads * place.heads

    def _attend(
        self,
        queries: CpuRows,
        heads: int,
        layer: int,
        scale: float,
        sinks: torch.Tensor | None = None,
    ) -> CpuRows:
        layout = self._layout
        head_dim = layout.place(layer).head_dim
        out = self._rows(heads * (layout.latent or head_dim))
        whole_runs = layout.page_size % panel_attention.RUN == 0
        out.narrow = self._suits_panels(head_dim) and whole_runs and not layout.latent
        code = program.ATTEND_IN_PANELS if out.narrow else program.ATTEND
        fields = self._place(layer) | self._attention_scales(layer, scale)
        return self._record(code, queries, out, width=heads, weights=address(sinks), **fields)

    def _attention_scales(self, layer: int, scale: float) -> dict[str, float]:
        key, value = self._kv_scales[layer]
        return {"scale": scale * key, "value_scale": key if self._layout.latent else value}

    def _suits_panels(self, *depths: int) -> bool:
        """Whether products of these depths can run on the CPU's bfloat16 unit."""
        return (
            HAS_BFLOAT16_DOT
            and self._layout.dtype == torch.bfloat16
            and not any(depth % panels.SIDE for depth in depths)
        )

    def _joined(self, plain: CpuRows, rotary: CpuRows) -> CpuRows:
        """Put each head's two parts side by side, as a page has them."""
        heads = plain.width // self._layout.latent
        out = self._rows(plain.width + rotary.width)
        for x, first in ((plain, 0), (rotary, self._layout.latent)):
            width = x.width // heads
            target = replace(out, buffer=out.buffer[:, first:])
            self._record(
                program.COPY,
                x,
                target,
                pieces=heads,
                width=width,
                x_step=width,
                out_step=out.width // heads,
            )
        return out

    def _routes_of(self, experts: Experts) -> dict[str, int]:
        """Return the operation fields for `routing.py`'s tables, which all layers use in turn."""
        if experts not in self._routes:
            entries = self._limits.tokens * experts.chosen
            self._routes[experts] = {
                "shares": self._arena.take(entries, torch.float32).data_ptr(),
                "places": self._arena.take(entries, torch.int64).data_ptr(),
                "starts": self._arena.take(experts.count + 1, torch.int64).data_ptr(),
                "pieces": experts.chosen,
            }
        return self._routes[experts]

    def _multiply(self, x: CpuRows, matrix: CpuMatrix, out: CpuRows, **fields: int) -> CpuRows:
        if isinstance(matrix.weights, PackedMatrix):
            matrix.weights.record_product(self._recorder, x, out, fields)
        else:
            self._multiply_wide(x, matrix.weights, out, fields)
        bias = {"weights": address(matrix.bias), "width": matrix.outputs}
        if matrix.bias is not None and fields.get("starts"):
            self._run(routines.biasing_experts(), out, out, None, starts=fields["starts"], **bias)
        elif matrix.bias is not None:
            self._record(program.ADD_BIAS, out, out, **bias)
        return out

    def _multiply_wide(
        self, x: CpuRows, weights: torch.Tensor, out: CpuRows, fields: dict[str, int]
    ) -> None:
        own = _wide_fields(weights)
        if own["packing"] == matmul.PAIRED_DEPTHS and not x.narrow:
            narrow = self._rows(x.width, x.logit_rows_only, x.copies)
            x = self._record(program.TO_BFLOAT16, x, narrow, width=x.width)
        pieces, columns, _ = weights.shape
        own |= {"pieces": pieces, "columns": columns, "matrix_step": weights.stride(0)}
        self._record(program.MATMUL, x, out, **(own | fields))
