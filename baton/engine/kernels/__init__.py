"""The kernels that models are written against, and the choice of a back end for a device."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from baton.engine.cores import CoreShare
from baton.engine.kernels.sampling import SamplingKernels
from baton.engine.kv.hisparse.memory import DeviceBuffers
from baton.engine.kv.layout import PageLayout
from baton.engine.loading.config import Experts
from baton.engine.quantization.packed import Blocks
from baton.engine.ranks import ALONE, Ranks
from baton.engine.runner.batch import Batch

# Each back end has its own types for these. A model only passes them from one kernel to the next.
Rows: TypeAlias = Any
"""Activations have one row for each token of the batch being run."""
Matrix: TypeAlias = Any
Stack: TypeAlias = Any
"""A stack holds matrices of one shape: one for each expert, or for each head."""
Router: TypeAlias = Any
Vector: TypeAlias = Any
RecurrentWeights: TypeAlias = Any
TopKIndices: TypeAlias = Any
"""Under sparse attention, these are the positions that each row attends to."""

Activation = Literal["silu", "gelu_tanh", "clamped_swiglu", "relu2"]
"""How a feed-forward network gates. The first product's outputs are a gate g, then as many u.

    silu, gelu_tanh   activation(g) * u
    clamped_swiglu    g * sigmoid(SWIGLU_SLOPE * g) * (u + 1), where g is first clamped to at most
                      SWIGLU_LIMIT, and u to within plus and minus that
    relu2             max(g, 0) ** 2, and there is no u
"""
SWIGLU_SLOPE = 1.702
SWIGLU_LIMIT = 7.0
UNIT_LENGTH_EPS = 1e-6
"""The delta rule divides queries and keys by the square root of this plus their squares' sum."""
GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR
"""gelu_tanh(x) = x * sigmoid(GELU_LINEAR * x + GELU_CUBIC * x**3)"""

Forward = Callable[[bool], Rows | None]
"""A model's forward pass. Given False, it stops once the KV is written and returns no logits."""
RunStep = Callable[[Batch], torch.Tensor | None]
"""This starts a batch on one rank. Every rank runs it on rank 0's tokens.

On rank 0 it returns float32 logits for the batch's `logit_rows`, if it has any, over the whole
padded vocabulary. They last until the next call. Once rank 0's device has done the work, the KV is
in the pages on every rank.
"""


ShareMemory = Callable[[int, int], object]
"""Given the address and size of weights on the host that are final, this may share their memory."""


class KvScales(NamedTuple):
    """An FP8 page holds a layer's keys and values divided by these. A latent counts as a key."""

    key: float = 1.0
    value: float = 1.0


class RouterWeights(NamedTuple):
    """What decides a token's experts and their shares. The vectors have a number an expert."""

    weight: torch.Tensor
    """This gives each expert's logit, as float32."""
    selection_bias: torch.Tensor | None = None
    """This affects which experts are selected, but not how their outputs are weighted."""
    logit_bias: torch.Tensor | None = None
    gains: torch.Tensor | None = None
    """A selected expert's routing weight is multiplied by its gain, after any normalizing."""


class RecurrentParameters(NamedTuple):
    """A recurrent layer's small weights for this rank's heads, as `Kernels.recur` names them."""

    conv: torch.Tensor
    """[channels, conv_width], where the last column is for the current token."""
    conv_bias: torch.Tensor | None
    rate: torch.Tensor
    """This and the next two have a number for each value head. The rates are positive."""
    step_bias: torch.Tensor
    skip: torch.Tensor | None = None


@dataclass(frozen=True)
class StepLimits:
    """The largest step that a back end sizes its buffers for.

    In vLLM's terms, the fields are `max_num_batched_tokens`, `max_num_seqs` and `max_model_len`.
    """

    tokens: int
    sequences: int
    context: int

    @property
    def logit_rows(self) -> int:
        """The most rows of logits in one step.

        Prompt logprobs are computed this many at a time, so a prompt's logits are never held whole.
        """
        return max(self.sequences, min(self.tokens, 64))


class Kernels(Protocol):
    """A back end: all that a model can compute, on one rank's device.

    It owns the weights, in a format of its choosing, and the memory for activations. Its methods
    come in three groups:

    - `matrix` to `vector` load weights.
    - `embed` to `logit_rows` make up a forward pass. They take no batch, since they work on the
      one that `compile`'s result is running. A back end may record these calls once and replay
      them, so a model must not branch on the contents of `Rows`.
    - `allocate_pool` to `checksums` serve the runner.
    """

    device: torch.device
    ranks: Ranks
    row_dtype: torch.dtype
    """Activations are rounded to this dtype between kernels."""

    def matrix(
        self, outputs: int, inputs: int, weight: Blocks, bias: torch.Tensor | None = None
    ) -> Matrix:
        """Take a checkpoint's [outputs, inputs] weight into the back end's own memory.

        A wide weight is kept in the model's dtype, and a packed one stays packed.
        """

    def table(self, tokens: int, width: int, weight: Blocks) -> Matrix:
        """Load a matrix for `embed` or `linear`. Its rows beyond those that come are zeros."""

    def stack(
        self,
        outputs: int,
        inputs: int,
        weights: Sequence[Blocks],
        biases: torch.Tensor | None = None,
    ) -> Stack:
        """Load several [outputs, inputs] weights, for `mix_experts` or `attend_latent`.

        They stay packed if all have one form. Those for `attend_latent` must be wide, and have no
        `biases`, which are [matrices, outputs].
        """

    def router(self, experts: Experts, weights: RouterWeights) -> Router:
        """Load a mixture's router."""

    def recurrent_weights(self, parameters: RecurrentParameters) -> RecurrentWeights:
        """Load what `recur` needs, in float32."""

    def scale_kv(self, layer: int, scales: KvScales) -> None:
        """Set a layer's scales. They have no effect unless the pages are FP8."""

    def vector(self, weight: torch.Tensor) -> Vector:
        """Load a norm's weight or a RoPE table, which stay float32."""

    def embed(self, table: Matrix, scale: float, first_token: int = 0) -> Rows:
        """Return each token's row times `scale`.

        As in transformers, `scale` is first rounded to the model's dtype. The table's rows start at
        `first_token`, and a token that has none gets zeros.
        """

    def add(self, residual: Rows, x: Rows) -> None: ...

    def scale(self, x: Rows, factor: float) -> None:
        """Multiply `x` in place."""

    def soft_cap(self, x: Rows, cap: float) -> None:
        """Replace `x` by cap * tanh(x / cap), in place."""

    def gate(self, x: Rows, logits: Rows) -> None:
        """Multiply `x` by sigmoid(logits), in place. `logits` is as wide as `x`, or 1 wide."""

    def sum_ranks(self, x: Rows) -> None:
        """All-reduce `x` over the TP group, in place and in order with the other kernels."""

    def rms_norm(self, x: Rows, weight: Vector, eps: float) -> Rows: ...

    def layer_norm(self, x: Rows, weight: Vector, bias: Vector, eps: float) -> Rows: ...

    def add_rms_norm(self, residual: Rows, x: Rows, weight: Vector, eps: float) -> None:
        """Add `rms_norm(x, weight, eps)` to `residual`, in place."""

    def norm_heads(self, qkv: Rows, weights: Vector, eps: float, layer: int) -> None:
        """RMS-norm the first heads of each row in place.

        `weights` has the layer's head_dim numbers for each of them.
        """

    def norm_over_ranks(self, parts: Sequence[Rows], weights: Sequence[Vector], eps: float) -> None:
        """RMS-norm each part in place, by the mean of all ranks' mean squares of that part.

        One all-reduce, in float32, serves all parts.
        """

    def gated_norm(
        self, x: Rows, gate: Rows, weight: Vector, eps: float, group: int, gate_first: bool
    ) -> Rows:
        """Return rms_norm(x) * silu(gate), or with `gate_first` rms_norm(x * silu(gate)).

        Each run of `group` columns is normed by itself. `weight` is as wide as `x`.
        """

    def linear(self, x: Rows, matrix: Matrix) -> Rows: ...

    def add_linear(self, residual: Rows, x: Rows, matrix: Matrix) -> None:
        """Add `linear(x, matrix)` to `residual`, in place."""

    def mix_experts(
        self,
        x: Rows,
        router: Router,
        gate_up: Stack,
        down: Stack,
        activation: Activation = "silu",
        routed_by: Rows = None,
    ) -> Rows:
        """Run a mixture of experts: each row gets the weighted sum of its top-k experts' outputs.

        An expert computes down(gated_linear(row, gate_up, activation)). The router reads
        `routed_by`, or else `x`. Of experts or groups that score alike, the first is selected. No
        other expert's weights are read.
        """

    def split(self, x: Rows, *widths: int) -> Sequence[Rows]:
        """Cut `x` into views of neighbouring columns.

        Any kernel that takes rows may be given one, but for `sum_ranks`, `add` and `mix_experts`.
        """

    def gated_linear(self, x: Rows, matrix: Matrix, activation: Activation) -> Rows:
        """Return the `Activation` of `linear(x, matrix)`.

        Only a matrix product may read the result, since a back end may keep it in a narrower dtype.
        """

    def store_kv(self, qkv: Rows, layer: int, rope: Vector | None) -> None:
        """Rotate the queries in place, and write the rotated keys and the values to their pages.

        A row of `qkv` is its query heads, then its key heads, then its value heads. A row of `rope`
        is one position's n cosines, then its n sines. Dimension i of a head is paired with
        dimension i + n, and those from 2 * n on do not turn.
        """

    def attend(self, qkv: Rows, layer: int, sinks: Vector = None, gate: Rows = None) -> Rows:
        """Attend causally over each sequence's pages, with scores scaled by 1 / sqrt(head_dim).

        Here and in `store_kv`, `layer` is the model's own number. The layout gives its heads,
        their place and any window. Only a matrix product may read the result.

        `sinks` has one more score for each query head, which joins the softmax as it is, and has no
        value. With `gate`, the result is multiplied by sigmoid(gate).
        """

    def recur(
        self, qkv: Rows, steps: Rows, betas: Rows | None, layer: int, weights: RecurrentWeights
    ) -> Rows:
        """Advance each sequence's recurrent state by its rows, and return each value head's output.

        A row of `qkv` is all query heads, all key heads, then all value heads. The rank has one
        `layout.frame.share` of them for each head of its pages. `steps` and `betas` have a column
        for each value head. For each token and value head, with S its [key_dim, value_dim] matrix:

            q, k, v = silu(the convolution of qkv over the sequence's last tokens + conv_bias)
            step = softplus(steps + step_bias)
            S = S * exp(-rate * step)
            S = S + outer(k, update)
            output = q @ S + skip * v

        With `betas`, this is the gated delta rule: q and k are first scaled to unit length, q is
        divided by sqrt(key_dim), and update = sigmoid(betas) * (v - k @ S). Without, it is Mamba-2:
        update = step * v.

        The state is in `Batch.frames`, as `kv/recurrent.py` says. A sequence starts from a snapshot
        of zeros. A span reads the snapshot of its first token's block, and the records before that
        token. It writes its tokens' records, and the snapshot that follows each block that it
        completes. Only what no later block of the span writes over has to be written.
        """

    def rotate(self, x: Rows, rope: Vector, heads: int) -> None:
        """Apply RoPE in place, as in `store_kv`.

        Only each head's first dimensions turn: as many as a row of `rope` has.
        """

    def store_latent(self, latent: Rows, rotary: Rows, layer: int) -> None:
        """Write the two parts of each token's key to its page."""

    def store_index_key(self, key: Rows, indexer: int) -> None:
        """Write each token's index key to its page, and to the device's copy if there is one.

        `indexer` counts only the layers that have an indexer, from 0.
        """

    def top_k_indices(self, queries: Rows, weights: Rows, indexer: int) -> TopKIndices:
        """Return each row's `top_k` best positions up to its own, in ascending order.

        The layout gives `top_k`. A position's score is the sum, over the heads, of
        weight * max(0, query . index key). Of equal scores, the earlier position wins. Even if
        scores are NaN, the result names that many positions of the sequence.
        """

    def attend_latent(
        self,
        plain: Rows,
        rotary: Rows,
        key_up: Stack,
        value_up: Stack,
        layer: int,
        scale: float,
        indices: TopKIndices = None,
    ) -> Rows:
        """Attend causally to keys and values that are projections of the latents (MLA).

        A head's key is latent @ its `key_up`, followed by the rotary key, and its value is its
        `value_up` @ latent. A row of `plain` has each head's query for the key's first part, and
        one of `rotary` for the second. Scores are multiplied by `scale`. With top-k `indices`, a
        row sees only those positions.

        A back end may make the keys and values, or absorb the two matrices into the queries and
        the results.

        With `DeviceBuffers` (HiSparse), latents are read only from those buffers, which never
        changes the result. For each span:

        1. Its buffer forgets positions from the span's first on, since a rejected draft may have
           left them.
        2. The first row's misses, in ascending order, replace the least recently used slots that
           are not among its indices. The new LRU order is the untouched slots, the hits, then the
           refilled slots, each group in its old order.
        3. The other rows' latents are read from the buffer if they are there, and otherwise
           through the span's scratch.
        """

    def logit_rows(self, x: Rows) -> Rows:
        """Keep only the rows that logits are wanted for."""

    def allocate_pool(self, pages: int) -> torch.Tensor:
        """Return a new [pages, *layout.shape] tensor. Unwritten KV may be anything, even NaN."""

    def compile(
        self, forward: Forward, pool: torch.Tensor, buffers: DeviceBuffers | None = None
    ) -> RunStep:
        """Prepare to run `forward` over `pool`, without writing to any page.

        With `buffers`, the pool is in host memory.
        """

    def open_sampler(self, vocab_size: int) -> SamplingKernels:
        """Prepare to sample from the logits of `compile`'s result. Call this once, after that."""

    def warm_up(self) -> None:
        """On a GPU, run the steps that take the most memory, and compile what only they use.

        They write to no page. Call this when all lasting memory has been taken.
        """

    def replays_graph(self, batch: Batch) -> bool:
        """Whether one call launches the whole batch.

        Launching kernels one by one takes milliseconds, and CUDA blocks once its queue is full.
        """

    def checksums(self, pool: torch.Tensor, pages: Sequence[int]) -> NDArray[np.uint64]:
        """Return [pages, kv_heads] checksums. Another thread may call this while a step runs.

        Over a head's little-endian 64-bit words w[0], w[1], ..., modulo 2**64:

            x = w[i] ^ ((i + 1) * 0x9E3779B97F4A7C15)
            checksum = sum of (low half of x) * (high half of x) + (w[i] with its halves swapped)
        """


def open_kernels(
    device: torch.device,
    layout: PageLayout,
    limits: StepLimits,
    cores: CoreShare,
    ranks: Ranks = ALONE,
    share_memory: ShareMemory | None = None,
) -> Kernels:
    # The imports are here because each back end needs a compiler that the other's machine may lack.
    if device.type == "cuda":
        from baton.engine.kernels.gpu.backend import GpuKernels

        return GpuKernels(device, layout, limits, ranks)
    from baton.engine.kernels.cpu.backend import CpuKernels

    return CpuKernels(layout, limits, cores, ranks, share_memory)
