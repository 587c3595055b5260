"""As cases.py, for latent attention and routed experts."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch.nn.functional import linear, rms_norm, silu

from baton.engine.kernels import RouterWeights, StepLimits
from baton.engine.kernels.gpu.backend import GpuKernels
from baton.engine.kernels.gpu.launch_table import LaunchTable
from baton.engine.kv.layout import PageLayout
from baton.engine.loading.config import Experts, Latent, ModelConfig, Rope
from baton.engine.loading.weights import Weights
from baton.engine.models.rope import rope_table
from benchmarks.gpu.cases import PagedCase, rotated, row_error

DEEPSEEK_RANK = ModelConfig(
    *(16160, 7168, 2304, 61, 16, 1, 576, 163840, Rope("yarn", 1e4, 40, 1, 32, 4096)),
    family="deepseek_v3",
    score_divisor=54.7,
    latent=Latent(512, 1536, 128, 64, 128, interleaved=True),
    experts=Experts(256, 8, 256, tuple(range(3, 61)), True, 2.5, sigmoid=True, groups=8, open_groups=4, shared=1),
)
"""What each of 8 ranks has of DeepSeek V3."""
QWEN_30B = ModelConfig(
    *(151936, 2048, 6144, 48, 32, 4, 128, 40960, Rope("default", 1e6)),
    family="qwen3_moe",
    experts=Experts(128, 8, 768, tuple(range(48)), normalized=True),
)


def causal(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float) -> torch.Tensor:
    """Attention on [tokens, heads, dims] for the last tokens' queries. Keys and values may have one head for all."""
    scores = queries.transpose(0, 1) @ keys.permute(1, 2, 0) * scale
    unseen = torch.ones_like(scores[0], dtype=torch.bool).triu(len(keys) - len(queries) + 1)
    return (scores.masked_fill(unseen, -torch.inf).softmax(-1) @ values.transpose(0, 1)).transpose(0, 1).flatten(1)


def mixture(
    experts: Experts,
    x: torch.Tensor,
    router: torch.Tensor,
    bias: torch.Tensor | None,
    expert: Callable[[int, torch.Tensor], torch.Tensor],
) -> torch.Tensor:
    logits = linear(x, router.to(x.dtype))
    scores = logits.sigmoid() if experts.sigmoid else logits.softmax(1)
    ranking = (scores if bias is None else scores + bias).unflatten(1, (experts.groups, -1))
    places = ranking.topk(2).values.sum(2).argsort(1, descending=True).argsort(1)
    chosen = (
        ranking.masked_fill(places[..., None] >= experts.open_groups, -torch.inf).flatten(1).topk(experts.chosen)[1]
    )
    shares = scores.gather(1, chosen)
    shares = experts.scale * (shares / shares.sum(1, keepdim=True) if experts.normalized else shares)
    result = torch.zeros_like(x)
    for index in chosen.unique().tolist():
        rows, turns = (chosen == index).nonzero().T
        result[rows] += shares[rows, turns, None] * expert(index, x[rows])
    return result


class LatentCase(PagedCase):
    """A row of `qkv` is the heads' parts for the latent, their rotary parts, the latent and the rotary key."""

    SCALE = 0.07

    def __init__(
        self, device: torch.device, layout: PageLayout, heads: int, spans: Sequence[tuple[int, int]], skip: int = 0
    ) -> None:
        super().__init__(device, layout, heads, spans, skip)
        rank, rotary = layout.latent, layout.head_dim - layout.latent
        self.rope = self.kernels.vector(rope_table(DEEPSEEK_RANK.rope, rotary, len(self.rope)))
        plain, self.rotary, self.latent, self.key = self.qkv.split([heads * rank, heads * rotary, rank, rotary], 1)
        # DeepSeek's sizes, or for a tiny latent, sizes that differ from each other.
        plain_dim, value_dim = min(rank - 1, 128), min(rank - 2, 128)
        self.plain = plain[:, : heads * plain_dim]
        options = {"generator": torch.Generator(device).manual_seed(2), "device": device, "dtype": layout.dtype}
        self.key_up = torch.randn(heads, rank, plain_dim, **options) * plain_dim**-0.5
        self.value_up = torch.randn(heads, value_dim, rank, **options) * rank**-0.5

    def attend(self, choice: torch.Tensor | None = None) -> torch.Tensor:
        ups = self.key_up, self.value_up
        return self.kernels.attend_latent(self.plain, self.rotary, *ups, self.layer, self.SCALE, choice)

    def absorbed_queries(self) -> torch.Tensor:
        """As [rows, heads, head_dim], to meet what the pages hold."""
        plain, rotary = (part.unflatten(1, (self.heads, -1)).double() for part in (self.plain, self.rotary))
        return torch.cat([torch.einsum("qhp,hlp->qhl", plain, self.key_up.double()), rotary], 2)

    def values_of(self, mixed: torch.Tensor) -> torch.Tensor:
        """The results for rows that have each head's mean of the latents."""
        return torch.einsum("qhl,hvl->qhv", mixed.unflatten(1, (self.heads, -1)), self.value_up.double()).flatten(1)

    def attention_error(self) -> float:
        queries, expected = self.absorbed_queries(), []
        for own, span in zip(queries.split([len(span.tokens) for span in self.spans]), self.spans, strict=True):
            keys = self.context(span)[0].double()
            expected.append(causal(own, keys, keys[..., : self.layout.latent], self.SCALE))
        return row_error(self.attend(), self.values_of(torch.cat(expected)))

    def write_error(self) -> float:
        rope, both = self.rope[self.batch.positions.tolist()], torch.cat([self.rotary, self.key], 1).double()
        turned = rotated(both.unflatten(1, (self.heads + 1, -1)), rope)
        expected = torch.cat([turned[:, :-1].flatten(1), self.latent, turned[:, -1]], 1)
        self.used_pool.fill_(torch.nan)
        self.kernels.rotate(self.rotary, self.rope, self.heads)
        self.kernels.rotate(self.key, self.rope, 1)
        self.kernels.store_latent(self.latent, self.key, self.layer)
        if self.numbers_in_pool() != self.latent.numel() + self.key.numel():
            return torch.inf
        written = torch.cat([self.context(span)[0][-len(span.tokens) :, 0] for span in self.spans])
        return row_error(torch.cat([self.rotary, written], 1), expected)


class ExpertCase:
    """One layer's routed experts, with random weights."""

    def __init__(self, device: torch.device, config: ModelConfig, dtype: torch.dtype) -> None:
        assert config.experts
        self.experts, self._hidden, self._dtype = config.experts, config.hidden, dtype
        self._generator = torch.Generator(device).manual_seed(0)
        self.kernels = GpuKernels(device, PageLayout(1, 1, 16, 16, dtype, False), StepLimits(1, 1, 16))
        count, inner, hidden = self.experts.count, self.experts.intermediate, config.hidden
        bias = 0.1 * self._noise(count) if self.experts.sigmoid else None
        self.router = self.kernels.router(self.experts, RouterWeights(self._noise(count, hidden) * hidden**-0.5, bias))
        self.gate_up = self._noise(count, 2 * inner, hidden).mul_(hidden**-0.5)
        self.down = self._noise(count, hidden, inner).mul_(inner**-0.5)

    def use(self, table: LaunchTable) -> None:
        """Launches with these parameters from now on."""
        self.kernels.launch_table = table

    def rows(self, count: int) -> torch.Tensor:
        return self._noise(count, self._hidden)

    def mix(self, x: torch.Tensor) -> torch.Tensor:
        return self.kernels.mix_experts(x, self.router, self.gate_up, self.down)

    def error(self, rows: int) -> float:
        x = self.rows(rows)
        return row_error(self.mix(x), self.expected(x))

    def expected(self, x: torch.Tensor) -> torch.Tensor:
        def expert(index: int, x: torch.Tensor) -> torch.Tensor:
            gate, up = linear(x, self.gate_up[index].double()).chunk(2, 1)
            return linear(silu(gate) * up, self.down[index].double())

        return mixture(self.experts, x.double(), self.router.weight, self.router.bias, expert)

    def _noise(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self._generator, device=self._generator.device, dtype=self._dtype)


def with_experts(config: ModelConfig, **changes: object) -> ModelConfig:
    return replace(config, experts=replace(config.experts, **changes))


def plain_deepseek_logits(
    config: ModelConfig, weights: Weights, tokens: list[int], rows: slice, dtype: torch.dtype
) -> torch.Tensor:
    """With keys and values made in full, not absorbed."""
    sizes, experts, heads = config.latent, config.experts, config.heads

    def project(x: torch.Tensor, name: str, outputs: int) -> torch.Tensor:
        return linear(x, weights.get(f"{name}.weight", outputs, x.shape[1]).to(dtype))

    def norm(x: torch.Tensor, name: str) -> torch.Tensor:
        return rms_norm(x, x.shape[1:], weights.get(f"{name}.weight", x.shape[1]).to(dtype), 1e-6)

    def mlp(x: torch.Tensor, name: str, inner: int) -> torch.Tensor:
        gated = silu(project(x, f"{name}.gate_proj", inner)) * project(x, f"{name}.up_proj", inner)
        return project(gated, f"{name}.down_proj", config.hidden)

    def turned(x: torch.Tensor) -> torch.Tensor:
        return rotated(torch.cat([x[..., 0::2], x[..., 1::2]], -1), rope)

    def attention(x: torch.Tensor, name: str) -> torch.Tensor:
        plain = sizes.plain_dim
        q = norm(project(x, f"{name}.q_a_proj", sizes.query_rank), f"{name}.q_a_layernorm")
        q = project(q, f"{name}.q_b_proj", heads * (plain + sizes.rotary_dim)).unflatten(1, (heads, -1))
        latent, key = project(x, f"{name}.kv_a_proj_with_mqa", config.head_dim).split([sizes.rank, sizes.rotary_dim], 1)
        kv = project(norm(latent, f"{name}.kv_a_layernorm"), f"{name}.kv_b_proj", heads * (plain + sizes.value_dim))
        k, v = kv.unflatten(1, (heads, -1)).split([plain, sizes.value_dim], 2)
        q = torch.cat([q[..., :plain], turned(q[..., plain:])], 2)
        k = torch.cat([k, turned(key[:, None]).expand(-1, heads, -1)], 2)
        return project(causal(q, k, v, config.score_divisor**-0.5), f"{name}.o_proj", config.hidden)

    def mixed(x: torch.Tensor, name: str) -> torch.Tensor:
        router = weights.get(f"{name}.gate.weight", experts.count, config.hidden)
        bias, inner = weights.get(f"{name}.gate.e_score_correction_bias", experts.count), experts.intermediate
        routed = mixture(experts, x, router, bias, lambda index, own: mlp(own, f"{name}.experts.{index}", inner))
        return routed + mlp(x, f"{name}.shared_experts", experts.shared * inner)

    hidden = weights.get("model.embed_tokens.weight", config.vocab_size, config.hidden)[tokens].to(dtype)
    rope = rope_table(config.rope, sizes.rotary_dim, len(tokens)).to(hidden.device)
    for index in range(config.layers):
        layer = f"model.layers.{index}"
        hidden += attention(norm(hidden, f"{layer}.input_layernorm"), f"{layer}.self_attn")
        x = norm(hidden, f"{layer}.post_attention_layernorm")
        hidden += mixed(x, f"{layer}.mlp") if index in experts.layers else mlp(x, f"{layer}.mlp", config.intermediate)
    return project(norm(hidden[rows], "model.norm"), "lm_head", config.vocab_size).float()
