"""What the engine knows of a model, whichever family it is of.

The field names of `Latent`, `Indexer` and `Experts` are part of `ModelConfig.architecture`, which
workers compare before they pair.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from baton.engine.loading.config.rope import Rope
from baton.engine.loading.config.schemes import Quantization
from baton.engine.loading.config.state import IndexKeys, Kv, Latents, Recurrence, State
from baton.protocol.ranks import valid_tp_sizes

GATED = ("gate_proj", "up_proj", "down_proj")
"""Most families give a feed-forward network's matrices these names."""
Matrices = dict[str, int]
"""Each module's name, with how many of its numbers one rank has."""
CountMatrices = Callable[["ModelConfig", int, int], Matrices]
"""Given a layer's number and the number of ranks, this counts that layer's matrices."""
_ROW_PARALLEL = (".o_proj", ".down_proj", ".out_proj", ".w2")


@dataclass(frozen=True)
class Latent:
    """The sizes of latent attention (MLA).

    Every head's key and value are projections of one vector, the latent, so a page keeps only that
    and a rotary key.
    """

    rank: int
    """The latent has this many dimensions (`kv_lora_rank`)."""
    query_rank: int
    """Queries are first compressed to this size (`q_lora_rank`). With 0, they are not."""
    plain_dim: int
    rotary_dim: int
    """A query head has a plain part (`qk_nope_head_dim`) and a rotary part (`qk_rope_head_dim`).

    All heads share the rotary part of a key.
    """
    value_dim: int
    interleaved: bool
    """If set, RoPE pairs neighbouring dimensions."""


@dataclass(frozen=True)
class Indexer:
    """The sizes of sparse attention's indexer.

    It is a small attention of its own that scores every earlier token. The layer then sees only the
    `top_k` best.
    """

    heads: int
    dim: int
    top_k: int
    interleaved: bool
    layers: tuple[int, ...]
    """These layers have an indexer. Any other sees the same tokens as the layer before it."""


@dataclass(frozen=True)
class Experts:
    """The sizes of a mixture of experts, and how a token is routed among them."""

    count: int
    chosen: int
    """Each token is routed to this many experts (`num_experts_per_tok`)."""
    intermediate: int
    layers: tuple[int, ...]
    normalized: bool
    """If set, a token's routing weights are made to sum to 1 before `scale` multiplies them."""
    scale: float = 1.0
    sigmoid: bool = False
    """If set, scores are sigmoids and not a softmax.

    A bias then affects which experts are selected, but not their routing weights.
    """
    groups: int = 1
    open_groups: int = 1
    """A token's experts come from this many groups (`topk_group`).

    They are the groups whose two best experts score highest together.
    """
    shared: int = 0
    """Every token also goes through this many shared experts."""


@dataclass(frozen=True)
class ModelConfig:
    """A whole model's sizes and options, before any sharding."""

    vocab_size: int
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    """A key in a page has this size. With latent attention, that is latent plus rotary key."""
    context: int
    rope: Rope
    norm_eps: float = 1e-6
    tied_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    dtype: str = "float32"
    family: str = "llama"
    window: int = 0
    window_layers: tuple[int, ...] = ()
    window_rope: Rope | None = None
    """The window layers use this RoPE, if they have one of their own."""
    score_divisor: float | None = None
    """Attention scores are divided by the square root of this, or by default of `head_dim`."""
    latent: Latent | None = None
    indexer: Indexer | None = None
    experts: Experts | None = None
    quantization: Quantization | None = None
    window_kv: tuple[int, int] | None = None
    """The window layers' KV heads and their size, if they have their own.

    `kv_heads` and `head_dim` are then the full layers', whose number of heads divides this one.
    """
    recurrence: Recurrence | None = None
    recurrent_layers: tuple[int, ...] = ()
    stateless_layers: tuple[int, ...] = ()
    """These layers have neither attention nor a recurrence."""
    own: Any = None
    """A family may keep sizes and options that only it knows of in a named tuple here."""
    count_matrices: CountMatrices | None = field(default=None, compare=False, repr=False)

    def state_of(self, layer: int) -> tuple[State, ...]:
        """Declare what a layer keeps of a sequence's earlier tokens."""
        if layer in self.stateless_layers:
            return ()
        if self.recurrence and layer in self.recurrent_layers:
            return (self.recurrence,)
        if self.latent:
            latents = Latents(self.latent.rank, self.latent.rotary_dim)
            if self.indexer and layer in self.indexer.layers:
                return latents, IndexKeys(self.indexer.dim, self.indexer.top_k)
            return (latents,)
        return (self.kv_of(layer),)

    def kv_of(self, layer: int) -> Kv:
        if layer in self.window_layers:
            heads, dim = self.window_kv or (self.kv_heads, self.head_dim)
            return Kv(heads, dim, self.window)
        return Kv(self.kv_heads, self.head_dim)

    def has_experts(self, layer: int) -> bool:
        return self.experts is not None and layer in self.experts.layers

    @property
    def tp_sizes(self) -> list[int]:
        """The numbers of ranks that the model can be sharded over."""
        sizes = valid_tp_sizes(self.heads, self.kv_heads)
        if self.window_kv and self.window_kv[0] != self.kv_heads:
            # Ranks that share a head of a page would each need other window heads in it.
            return [size for size in sizes if size <= self.kv_heads]
        return sizes

    @property
    def parameters(self) -> int:
        return self.parameters_of_rank(1)

    def parameters_of_rank(self, tp_size: int) -> int:
        """Count the numbers in the matrices of one of `tp_size` ranks."""
        return sum(count for _, count in self._matrices(tp_size))

    @property
    def active_share(self) -> float:
        """The share of the parameters that one token uses."""
        experts = self.experts
        if experts is None:
            return 1.0
        routed = sum(count for module, count in self._matrices(1) if ".experts." in module)
        return 1 - (1 - experts.chosen / experts.count) * routed / self.parameters

    def weight_bytes(self, tp_size: int, wide_bytes: int) -> int:
        """Return the size of one rank's matrices. A number that is not packed has `wide_bytes`."""
        # Which matrices are spared makes no difference to their size.
        quantization = self.quantization and self.quantization.sparing(self.down_projections)
        total = 0.0
        for module, count in self._matrices(tp_size):
            scheme = quantization.scheme_of(module) if quantization else None
            column_shards = tp_size if module.endswith(_ROW_PARALLEL) else 1
            total += count * (scheme.bytes_per_weight(column_shards) if scheme else wide_bytes)
        return int(total)

    @property
    def down_projections(self) -> list[str]:
        """The modules that end the dense feed-forward networks."""
        return [module for module, _ in self._matrices(1) if module.endswith(".mlp.down_proj")]

    def _matrices(self, tp_size: int) -> Iterator[tuple[str, int]]:
        """Yield each module's name, and how many of its numbers one rank has."""
        vocabulary = self.vocab_size * self.hidden // tp_size
        yield "model.embed_tokens", vocabulary
        yield "lm_head", 0 if self.tied_embeddings else vocabulary
        count = self.count_matrices or ModelConfig._usual_matrices
        for layer in range(self.layers):
            yield from count(self, layer, tp_size).items()

    def attention_matrices(self, layer: int, tp_size: int, module: str | None = None) -> Matrices:
        module = module or f"model.layers.{layer}.self_attn"
        return {
            f"{module}.{name}": count for name, count in self._attention(layer, tp_size).items()
        }

    def mlp_matrices(
        self, module: str, width: int, tp_size: int, names: Sequence[str] = GATED
    ) -> Matrices:
        return {f"{module}.{name}": width * self.hidden // tp_size for name in names}

    def expert_matrices(
        self, router: str, module: str, tp_size: int, names: Sequence[str] = GATED
    ) -> Matrices:
        """Count a router and its experts, of which the first stands for all."""
        assert self.experts
        width = self.experts.count * self.experts.intermediate
        return {router: self.experts.count * self.hidden} | self.mlp_matrices(
            f"{module}.0", width, tp_size, names
        )

    def _usual_matrices(self, layer: int, tp_size: int) -> Matrices:
        module = f"model.layers.{layer}.mlp"
        counts = self.attention_matrices(layer, tp_size)
        if self.experts is None or layer not in self.experts.layers:
            return counts | self.mlp_matrices(module, self.intermediate, tp_size)
        counts |= self.expert_matrices(f"{module}.gate", f"{module}.experts", tp_size)
        shared = self.experts.shared * self.experts.intermediate
        return counts | self.mlp_matrices(f"{module}.shared_experts", shared, tp_size)

    def _attention(self, layer: int, tp_size: int) -> Matrices:
        hidden, latent = self.hidden, self.latent
        heads = self.heads // tp_size
        if latent is None:
            kv = self.kv_of(layer)
            queries = heads * kv.dim * hidden
            keys = max(1, kv.heads // tp_size) * kv.dim * hidden
            return {"q_proj": queries, "k_proj": keys, "v_proj": keys, "o_proj": queries}
        query_width = heads * (latent.plain_dim + latent.rotary_dim)
        counts = {
            "q_a_proj": latent.query_rank * hidden,
            "q_b_proj": query_width * (latent.query_rank or hidden),
            "kv_a_proj_with_mqa": self.head_dim * hidden,
            "kv_b_proj": heads * (latent.plain_dim + latent.value_dim) * latent.rank,
            "o_proj": heads * latent.value_dim * hidden,
        }
        if self.indexer and layer in self.indexer.layers:
            counts["indexer.wq_b"] = self.indexer.heads * self.indexer.dim * latent.query_rank
            counts["indexer.wk"] = self.indexer.dim * hidden
            counts["indexer.weights_proj"] = self.indexer.heads * hidden
        return counts

    @property
    def architecture(self) -> str:
        """Describe everything but `rope` and `quantization` that decides what the same weights compute."""
        sizes = (
            self.layers,
            self.hidden,
            self.intermediate,
            self.heads,
            self.kv_heads,
            self.head_dim,
            self.vocab_size,
        )
        words = [self.family, "x".join(map(str, sizes)), f"eps={self.norm_eps}"]
        if self.window_layers:
            full = self._layers_without(self.window_layers)
            words.append(f"window={self.window} full-layers=[{full}]")
        if self.window_rope:
            words.append(f"window-rope=[{self.window_rope}]")
        if self.score_divisor:
            words.append(f"score-divisor={self.score_divisor:.9g}")
        if self.latent:
            words.append(f"latent=[{_described(self.latent)}]")
        if self.indexer:
            sharing = self._layers_without(self.indexer.layers)
            words.append(f"indexer=[{_described(self.indexer)}] sharing-layers=[{sharing}]")
        if self.experts:
            dense = self._layers_without(self.experts.layers)
            words.append(f"experts=[{_described(self.experts)}] dense-layers=[{dense}]")
        if self.window_kv:
            words.append("window-heads={}x{}".format(*self.window_kv))
        if self.recurrence:
            attending = self._layers_without(self.recurrent_layers + self.stateless_layers)
            words.append(
                f"recurrence=[{_described(self.recurrence)}] attention-layers=[{attending}]"
            )
        if self.stateless_layers:
            words.append(f"layers-with-state=[{self._layers_without(self.stateless_layers)}]")
        if self.own:
            words += [f"{name}={value}" for name, value in self.own._asdict().items()]
        return " ".join(words)

    def rotary_dim_of(self, layer: int) -> int:
        """How many dimensions of a layer's heads its RoPE table covers."""
        if self.latent:
            return self.latent.rotary_dim
        return self.rope_of(layer).dimensions(self.kv_of(layer).dim)

    def with_random_weights(self) -> "ModelConfig":
        """Random weights come wide, so they are quantized to the checkpoint's forms as they load."""
        quantization = self.quantization and replace(self.quantization, at_load=True)
        return replace(self, quantization=quantization)

    def rope_of(self, layer: int) -> Rope:
        return self.window_rope if self.window_rope and layer in self.window_layers else self.rope

    def _layers_without(self, these: tuple[int, ...]) -> str:
        return ",".join(str(layer) for layer in range(self.layers) if layer not in these)


def _described(part: Latent | Indexer | Experts | Recurrence) -> str:
    names = [each.name for each in fields(part) if each.name != "layers"]
    return " ".join(f"{name}={getattr(part, name)}" for name in names)
