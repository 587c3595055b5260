"""The kernels of models whose layers differ from each other, against plain torch, at published shapes."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch.nn import functional

from baton.engine.kernels import Activation, RecurrentParameters, RouterWeights, StepLimits
from baton.engine.kernels.gpu.backend import GpuKernels
from baton.engine.kernels.gpu.launch_table import LaunchTable
from baton.engine.kv.layout import layout_for
from baton.engine.loading.config import Experts, ModelConfig, Recurrence, Rope
from baton.engine.models.rope import rope_table
from baton.engine.runner.batch import Span, make_batch
from benchmarks.gpu.cases import rotated, row_error

QWEN35_27B = ModelConfig(
    *(248320, 5120, 17408, 4, 24, 4, 256, 262144, Rope("default", 1e7, share=0.25)),
    family="qwen3_5",
    recurrence=Recurrence(16, 48, 128, 128, 4),
    recurrent_layers=(0, 1, 2),
)
NEMOTRON_NANO = ModelConfig(
    *(131072, 2688, 1856, 3, 32, 2, 128, 262144, Rope("none", 0)),
    family="nemotron_h",
    recurrence=Recurrence(8, 64, 128, 64, 4),
    recurrent_layers=(0, 1),
    experts=Experts(128, 6, 1856, (), True),
)
GPT_OSS_20B = ModelConfig(
    *(201088, 2880, 2880, 2, 64, 8, 64, 131072, Rope("default", 1.5e5)),
    family="gpt_oss",
    window=128,
    window_layers=(0,),
    experts=Experts(32, 4, 2880, (), True),
)
GEMMA4_26B = ModelConfig(
    *(262144, 2816, 2112, 30, 16, 2, 512, 262144, Rope("proportional", 1e6, share=0.25)),
    family="gemma4",
    window=1024,
    window_layers=tuple(layer for layer in range(30) if layer % 6 != 5),
    window_rope=Rope("default", 1e4),
    window_kv=(8, 256),
    experts=Experts(128, 8, 704, (), True),
)
"""All but the last have only enough layers for one of each kind."""
PUBLISHED = (QWEN35_27B, NEMOTRON_NANO, GPT_OSS_20B, GEMMA4_26B)
_ACTIVATIONS: dict[str, Activation] = {"nemotron_h": "relu2", "gpt_oss": "clamped_swiglu", "gemma4": "gelu_tanh"}


def shrunk(config: ModelConfig) -> ModelConfig:
    return replace(
        config,
        hidden=16,
        heads=2,
        kv_heads=1,
        head_dim=32 if config.window_kv else 16,
        window=min(config.window, 3),
        window_kv=config.window_kv and (2, 16),
        recurrence=config.recurrence and Recurrence(1, 2, 8, 8, 4),
        experts=config.experts and Experts(3, 2, 8, (), True),
    )


class LayeredCase:
    """Sequences that go through one kernel in chunks, over shuffled pages of a pool that starts as NaN."""

    def __init__(
        self,
        device: torch.device,
        config: ModelConfig,
        dtype: torch.dtype,
        ends: Sequence[int],
        sequences: int = 1,
        table: LaunchTable | None = None,
    ) -> None:
        """The chunks end at `ends`."""
        self.config, self._chunks = config, list(zip([0, *ends], ends, strict=False))
        self.layout = layout = layout_for(config, config.context, 16, dtype, False)
        self._tokens = ends[-1]
        self.kernels = GpuKernels(
            device, layout, StepLimits(sequences * ends[-1], sequences, ends[-1]), launch_table=table
        )
        in_tables = layout.pages_for(ends[-1]) * layout.tables
        self.pool = self.kernels.allocate_pool(sequences * (in_tables + layout.frame_pages)).fill_(torch.nan)
        shares = np.random.default_rng(0).permutation(len(self.pool)).astype(np.int32).reshape(sequences, -1)
        self._tables = [share[:in_tables].reshape(-1, layout.tables) for share in shares]
        self._frames = [share[in_tables:].reshape(2, -1) if layout.frame else None for share in shares]
        snapshot = layout.frame.snapshot_pages if layout.frame else 0
        self.pool[shares[:, in_tables : in_tables + snapshot].ravel().tolist()] = 0
        self._noise = partial(torch.randn, generator=torch.Generator(device).manual_seed(0), device=device)

    def errors(self) -> dict[str, float]:
        """Check each kernel that is new in this family."""
        config = self.config
        attending = [layer for layer in range(config.layers) if layer not in config.recurrent_layers]
        # Gemma 4's third window layer goes on in a second table.
        layers = {
            "window" if layer in config.window_layers else "full": layer for layer in [*attending[::-1], *attending[:3]]
        }
        errors = {f"{kind} attention": self._attention_error(layer) for kind, layer in layers.items()}
        if config.recurrence:
            errors |= {"recurrence": self._recurrence_error(), "gated norm": self._norm_error()}
        if config.experts:
            errors["experts"] = self._experts_error()
        return errors

    def bind(self, start: int, end: int) -> None:
        """Make a step of every sequence's tokens from `start` to `end`."""
        owned = zip(self._tables, self._frames, strict=True)
        spans = [Span([0] * (end - start), start, pages, 0, frames=frames) for pages, frames in owned]
        self.kernels.bind(self.pool, self.kernels.planner.upload(make_batch(spans, 16)))

    def rows(self, width: int, tokens: int = 0) -> torch.Tensor:
        return self._noise(tokens or self._tokens, width).to(self.layout.dtype)

    def recurrent_parameters(self) -> RecurrentParameters:
        sizes, mamba = self.config.recurrence, self.config.family == "nemotron_h"
        assert sizes
        by_head = partial(self._noise, sizes.value_heads)
        conv, bias = self._noise(sizes.channels, sizes.conv_width) / 2, self._noise(sizes.channels)
        # The rates are low, so that a token is still felt many blocks later.
        return RecurrentParameters(
            conv, bias if mamba else None, (by_head() - 4).exp(), by_head(), by_head() if mamba else None
        )

    def _attention_error(self, layer: int) -> float:
        config, kv, k = self.config, self.config.kv_of(layer), self.kernels
        turned = config.rotary_dim_of(layer)
        rope = k.vector(rope_table(config.rope_of(layer), turned, self._tokens)) if turned else None
        sinks = self._noise(config.heads) if config.family == "gpt_oss" else None
        gates, qkv = self.rows(config.heads * kv.dim), self.rows((config.heads + 2 * kv.heads) * kv.dim)
        gated = config.family == "qwen3_5"
        results = []
        for start, end in self._chunks:
            self.bind(start, end)
            gate, own = k.split(torch.cat([gates, qkv], 1)[start:end], gates.shape[1], qkv.shape[1])
            k.store_kv(own, layer, rope)
            results.append(k.attend(own, layer, sinks, gate if gated else None))

        heads = qkv.double().unflatten(1, (-1, kv.dim)).split([config.heads + kv.heads, kv.heads], 1)
        if rope is not None:
            heads[0][..., :turned] = rotated(heads[0][..., :turned], rope)
        queries, keys = heads[0].split([config.heads, kv.heads], 1)
        keys, values = (each.repeat_interleave(config.heads // kv.heads, 1) for each in (keys, heads[1]))
        positions = torch.arange(self._tokens, device=qkv.device)
        ages = positions[:, None] - positions
        scores = torch.einsum("qhd,khd->hqk", queries, keys) * kv.dim**-0.5
        scores = scores.masked_fill((ages < 0) | (ages >= (kv.window or self._tokens)), -torch.inf)
        totals = scores.logsumexp(2, keepdim=True)
        totals = totals if sinks is None else totals.logaddexp(sinks.double()[:, None, None])
        expected = torch.einsum("hqk,khd->qhd", (scores - totals).exp(), values).flatten(1)
        return row_error(torch.cat(results), expected * gates.double().sigmoid() if gated else expected)

    def _recurrence_error(self) -> float:
        sizes, parameters = self.config.recurrence, self.recurrent_parameters()
        assert sizes
        weights = self.kernels.recurrent_weights(parameters)
        rows, widths = self.rows(sizes.channels + 2 * sizes.value_heads), (sizes.channels, *[sizes.value_heads] * 2)
        results = []
        for start, end in self._chunks:
            self.bind(start, end)
            qkv, steps, betas = self.kernels.split(rows[start:end], *widths)
            betas = betas if parameters.skip is None else None
            results.append(self.kernels.recur(qkv, steps, betas, self.config.recurrent_layers[-1], weights))
        return row_error(torch.cat(results), plain_recurrence(sizes, parameters, *rows.double().split(list(widths), 1)))

    def _norm_error(self) -> float:
        sizes, gate_first = self.config.recurrence, self.config.family == "nemotron_h"
        assert sizes
        width = sizes.value_heads * sizes.value_dim
        group = width // sizes.key_heads if gate_first else sizes.value_dim
        (x, gate), weight = self.rows(2 * width, 3).chunk(2, 1), self._noise(width)
        gated = x.double() * functional.silu(gate.double())
        squares = (gated if gate_first else x.double()).unflatten(1, (-1, group)).square().mean(2)
        expected = gated * (squares + 1e-6).rsqrt().repeat_interleave(group, 1) * weight
        return row_error(self.kernels.gated_norm(x, gate, weight, 1e-6, group, gate_first), expected)

    def _experts_error(self) -> float:
        sizes, hidden, k = self.config.experts, self.config.hidden, self.kernels
        assert sizes
        activation = _ACTIVATIONS[self.config.family]
        outputs = sizes.intermediate * (1 if activation == "relu2" else 2)
        count = min(sizes.count, 2 * sizes.chosen)  # The others would only take memory.
        router = RouterWeights(self._noise(count, hidden) / hidden**0.5, None, self._noise(count), self._noise(count))
        first = [self.rows(hidden, outputs) / hidden**0.5 for _ in range(count)]
        last = [self.rows(sizes.intermediate, hidden) / sizes.intermediate**0.5 for _ in range(count)]
        first_biases, last_biases = 4 * self._noise(count, outputs), self._noise(count, hidden)
        stacks = (
            k.stack(outputs, hidden, [[each] for each in first], first_biases),
            k.stack(hidden, sizes.intermediate, [[each] for each in last], last_biases),
        )
        x, routed_by = self.rows(hidden), self.rows(hidden)
        result = k.mix_experts(x, k.router(replace(sizes, count=count), router), *stacks, activation, routed_by)

        best = functional.linear(routed_by.float(), router.weight, router.logit_bias).topk(sizes.chosen)
        shares = torch.zeros_like(x[:, :count], dtype=torch.float64).scatter(
            1, best.indices, best.values.double().softmax(1)
        )
        expected = torch.zeros_like(x, dtype=torch.float64)
        for expert, share in enumerate((shares * router.gains).T):
            inner = _activated(x.double() @ first[expert].double().T + first_biases[expert], activation)
            expected += share[:, None] * (inner @ last[expert].double().T + last_biases[expert])
        return row_error(result, expected)


def plain_recurrence(
    sizes: Recurrence, parameters: RecurrentParameters, qkv: torch.Tensor, steps: torch.Tensor, betas: torch.Tensor
) -> torch.Tensor:
    """Go token by token. With a `skip` it is Mamba-2, and otherwise the delta rule."""
    conv, bias, rate, step_bias, skip = parameters
    windows = functional.pad(qkv.T, (sizes.conv_width - 1, 0)).unfold(1, sizes.conv_width, 1)
    mixed = functional.silu((windows * conv[:, None]).sum(2).T + (0 if bias is None else bias))
    keys_end = 2 * sizes.key_heads * sizes.key_dim
    both = mixed[:, :keys_end].unflatten(1, (2, -1, sizes.key_dim))
    if skip is None:
        both = both * (both.square().sum(3, keepdim=True) + 1e-6).rsqrt()
    queries, keys = both.repeat_interleave(sizes.value_heads // sizes.key_heads, 2).unbind(1)
    values, steps = mixed[:, keys_end:].unflatten(1, (-1, sizes.value_dim)), functional.softplus(steps + step_bias)
    state, outputs = qkv.new_zeros(sizes.value_heads, sizes.key_dim, sizes.value_dim), []
    for query, key, value, step, beta in zip(queries, keys, values, steps, betas.sigmoid(), strict=True):
        state = state * (-rate * step).exp()[:, None, None]
        update = step[:, None] * value
        if skip is None:
            update = beta[:, None] * (value - torch.einsum("hk,hkv->hv", key, state))
        state = state + key[:, :, None] * update[:, None]
        output = torch.einsum("hk,hkv->hv", query, state)
        outputs.append(output * sizes.key_dim**-0.5 if skip is None else output + skip[:, None] * value)
    return torch.stack(outputs).flatten(1)


def _activated(x: torch.Tensor, activation: Activation) -> torch.Tensor:
    if activation == "relu2":
        return x.relu().square()
    gate, up = x.chunk(2, 1)
    if activation == "gelu_tanh":
        return functional.gelu(gate, approximate="tanh") * up
    gate = gate.clamp(max=7)
    return gate * (1.702 * gate).sigmoid() * (up.clamp(-7, 7) + 1)
