"""The `Kernels` interface on a CPU. Calling a kernel records an operation; `compile`'s result replays them all."""

import weakref
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from engine.batch import Batch, Span, make_batch
from engine.cores import CoreShare
from engine.kernels import Activation, Draws, Forward, RunStep, StepLimits
from engine.kernels.cpu import matmul, program
from engine.kernels.cpu.attention import Geometry
from engine.kernels.cpu.checksum import checksum
from engine.kernels.cpu.draw import draw
from engine.kernels.cpu.memory import Arena
from engine.kernels.cpu.team import Team
from engine.layout import PageLayout
from engine.ranks import ALONE, Ranks

_ELEMENTS = {torch.float32: np.float32, torch.bfloat16: np.uint16, torch.float16: np.int16}
_GATES = {"silu": program.SILU_GATE, "gelu_tanh": program.GELU_GATE}


@dataclass(frozen=True)
class _Matrix:
    packed: torch.Tensor
    bias: torch.Tensor | None
    outputs: int
    inputs: int

    @property
    def fields(self) -> dict[str, int]:
        packing = matmul.packing_for(self.packed.dtype, self.inputs)
        return {"weights": self.packed.data_ptr(), "packing": packing, "width": self.inputs}


@dataclass(eq=False)
class _Rows:
    buffer: torch.Tensor
    width: int
    logit_rows_only: bool


class _Stretch(NamedTuple):
    """Operations that run in one compiled call, and the buffer that the ranks then sum, if any."""

    program: NDArray[Any]
    summed: torch.Tensor | None


class CpuKernels:
    def __init__(self, layout: PageLayout, limits: StepLimits, cores: CoreShare, ranks: Ranks = ALONE) -> None:
        torch.set_num_threads(1)  # torch's own threads would spin on cores that belong to another worker
        self.device = torch.device("cpu")
        self.ranks = ranks
        self.row_dtype = torch.float32
        self._layout = layout
        self._limits = limits
        self._arena = Arena()
        shape = (layout.kv_heads, layout.layers, layout.page_size, layout.head_dim)
        self._team = Team(cores, Geometry(*shape, limits.context, layout.tables))
        self._recorded: list[tuple[float, ...]] = []
        self._stretches: list[_Stretch] = []
        self._spare: dict[tuple[int, int], list[torch.Tensor]] = defaultdict(list)

    def matrix(self, weight: torch.Tensor, bias: torch.Tensor | None = None) -> _Matrix:
        outputs, inputs = weight.shape
        packed = self._arena.take(matmul.padded(outputs) * inputs, self._layout.dtype)
        matmul.pack(weight, packed)
        return _Matrix(packed, None if bias is None else self.vector(bias), outputs, inputs)

    def vector(self, weight: torch.Tensor) -> torch.Tensor:
        return self._arena.take(weight.numel(), torch.float32).copy_(weight.flatten())

    def embed(self, table: _Matrix, scale: float, first_token: int = 0) -> _Rows:
        out = self._rows(table.inputs, False)
        rounded = float(torch.tensor(scale, dtype=self._layout.dtype))
        return self._record(
            program.EMBED, out, out, scale=rounded, first=first_token, pieces=table.outputs, **table.fields
        )

    def add(self, residual: _Rows, x: _Rows) -> None:
        self._record(program.ADD, x, residual, width=x.width)

    def sum_ranks(self, x: _Rows) -> None:
        if self.ranks.shard.width > 1:
            self._end_stretch(x.buffer)

    def rms_norm(self, x: _Rows, weight: torch.Tensor, eps: float) -> _Rows:
        out = self._rows(x.width, x.logit_rows_only)
        return self._record(program.RMS_NORM, x, out, weights=weight.data_ptr(), width=x.width, pieces=1, eps=eps)

    def add_rms_norm(self, residual: _Rows, x: _Rows, weight: torch.Tensor, eps: float) -> None:
        address = weight.data_ptr()
        self._record(program.RMS_NORM, x, residual, weights=address, width=x.width, pieces=1, eps=eps, accumulate=True)

    def norm_heads(self, qkv: _Rows, weights: torch.Tensor, eps: float) -> None:
        dim = self._layout.head_dim
        heads = len(weights) // dim
        self._record(program.RMS_NORM, qkv, qkv, weights=weights.data_ptr(), width=dim, pieces=heads, eps=eps)

    def linear(self, x: _Rows, matrix: _Matrix) -> _Rows:
        return self._multiply(x, matrix, self._rows(matrix.outputs, x.logit_rows_only), accumulate=False)

    def add_linear(self, residual: _Rows, x: _Rows, matrix: _Matrix) -> None:
        self._multiply(x, matrix, residual, accumulate=True)

    def gate(self, gate_up: _Rows, activation: Activation) -> _Rows:
        out = self._rows(gate_up.width // 2, gate_up.logit_rows_only)
        return self._record(_GATES[activation], gate_up, out, width=out.width)

    def store_kv(self, qkv: _Rows, layer: int, rope: torch.Tensor) -> None:
        place = self._layout.place(layer)._asdict()
        self._record(program.STORE_KV, qkv, qkv, weights=rope.data_ptr(), width=self._query_heads(qkv), **place)

    def attend(self, qkv: _Rows, layer: int) -> _Rows:
        heads = self._query_heads(qkv)
        out = self._rows(heads * self._layout.head_dim, False)
        return self._record(program.ATTEND, qkv, out, width=heads, **self._layout.place(layer)._asdict())

    def logit_rows(self, x: _Rows) -> _Rows:
        return self._record(program.LOGIT_ROWS, x, self._rows(x.width, True), width=x.width)

    def allocate_pool(self, pages: int) -> torch.Tensor:
        shape = torch.Size((pages, *self._layout.shape))
        return Arena().take(shape.numel(), self._layout.dtype).view(shape)

    def compile(self, forward: Forward, pool: torch.Tensor) -> RunStep:
        kv_only, _ = self._trace(forward, False)
        whole, logits = self._trace(forward, True)
        elements = pool.view(torch.uint8).numpy().reshape(-1).view(_ELEMENTS[pool.dtype])

        def run(batch: Batch) -> torch.Tensor | None:
            wanted = len(batch.logit_rows)
            for operations, summed in whole if wanted else kv_only:
                self._team.run(operations, batch, elements)
                if summed is not None:
                    self.ranks.sum(summed[: len(batch.tokens)])
            return logits.buffer[:wanted, : logits.width] if wanted else None

        # An empty program loads or compiles the kernels, so that the first request does not.
        nothing = Span([0], 0, np.zeros((1, self._layout.tables), np.int32), 0)
        self._team.run(whole[0].program[:0], make_batch([nothing], self._layout.page_size), elements)
        return run

    def draw(self, logits: torch.Tensor, draws: Draws) -> list[int]:
        tokens = np.empty(len(logits), np.int64)
        draw(logits.data_ptr(), logits.stride(0), draws, np.empty(logits.shape[1], np.float32), tokens)
        return [int(token) for token in tokens]

    def checksums(self, pool: torch.Tensor, pages: Sequence[int]) -> NDArray[np.uint64]:
        sums = np.empty((len(pages), self._layout.kv_heads), np.uint64)
        checksum(pool.flatten(2).view(torch.uint8).numpy().view(np.uint64), np.array(pages, np.int64), sums)
        return sums

    def _query_heads(self, qkv: _Rows) -> int:
        return qkv.width // self._layout.head_dim - 2 * self._layout.kv_heads

    def _multiply(self, x: _Rows, matrix: _Matrix, out: _Rows, accumulate: bool) -> _Rows:
        if matrix.fields["packing"] == matmul.PAIRED_DEPTHS:
            x = self._record(program.TO_BFLOAT16, x, self._rows(x.width, x.logit_rows_only), width=x.width)
        self._record(program.MATMUL, x, out, accumulate=accumulate, **matrix.fields)
        if matrix.bias is not None:
            self._record(program.ADD_BIAS, out, out, weights=matrix.bias.data_ptr(), width=matrix.outputs)
        return out

    def _rows(self, width: int, logit_rows_only: bool) -> _Rows:
        shape = (self._limits.logit_rows if logit_rows_only else self._limits.tokens, matmul.padded(width))
        spare = self._spare[shape]
        buffer = spare.pop() if spare else self._arena.take(shape[0] * shape[1], torch.float32).view(shape)
        rows = _Rows(buffer, width, logit_rows_only)
        # Operations run in the order recorded, so a buffer is free for later ones once the model lets go of it.
        weakref.finalize(rows, spare.append, buffer)
        return rows

    def _record(self, code: int, x: _Rows, out: _Rows, **fields: float) -> _Rows:
        fields |= {"code": code, "logit_rows_only": out.logit_rows_only}
        fields |= {"x": x.buffer.data_ptr(), "x_stride": x.buffer.stride(0)}
        fields |= {"out": out.buffer.data_ptr(), "out_stride": out.buffer.stride(0)}
        self._recorded.append(tuple(fields.get(name, 0) for name in program.OPERATION.names or ()))
        return out

    def _end_stretch(self, summed: torch.Tensor | None) -> None:
        self._stretches.append(_Stretch(np.array(self._recorded, program.OPERATION), summed))
        self._recorded = []

    def _trace(self, forward: Forward, with_logits: bool) -> tuple[list[_Stretch], Any]:
        self._recorded, self._stretches = [], []
        result = forward(with_logits)
        self._end_stretch(None)
        return self._stretches, result
