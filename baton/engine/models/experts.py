"""A mixture of experts: its keys in config.json, and its weights.

Every rank has a slice of every expert, so all ranks do the same work whichever experts are
selected.
"""

from collections.abc import Sequence
from dataclasses import replace

from baton.engine.kernels import Activation, Matrix, RouterWeights, Rows, Stack
from baton.engine.loading.config import GATED, Experts
from baton.engine.loading.config.keys import Keys, flag, positive, size
from baton.engine.models.layers import FeedForward, Mlp
from baton.engine.models.loader import Loader, ShardedDimension


def read_experts(
    raw: Keys, count_key: str, layers: Sequence[int], least: int = 0
) -> Experts | None:
    """Read experts that a softmax routes to. A model may have none, unless `least` is 1."""
    count = size(raw, "num_local_experts" if "num_local_experts" in raw else count_key, least=least)
    if not count or not layers:
        return None
    chosen = size(raw, "num_experts_per_tok")
    if chosen > count:
        raise ValueError(f"num_experts_per_tok must be at most {count_key}")
    intermediate = size(raw, "moe_intermediate_size")
    return Experts(count, chosen, intermediate, tuple(layers), flag(raw, "norm_topk_prob"))


def read_grouped_experts(raw: Keys, layers: Sequence[int]) -> Experts | None:
    """Read experts that are routed to as in DeepSeek V3: by sigmoids, and among the best groups."""
    experts = read_experts(raw, "n_routed_experts", layers)
    if experts is None:
        return None
    groups = size(raw, "n_group")
    open_groups = size(raw, "topk_group")
    members, rest = divmod(experts.count, groups)
    if rest or members < 2 or open_groups > groups or experts.chosen > open_groups * members:
        raise ValueError(
            "n_group must make even groups of 2 or more, and topk_group of them must hold the choice"
        )
    scale = positive(raw, "routed_scaling_factor")
    return replace(experts, sigmoid=True, scale=scale, groups=groups, open_groups=open_groups)


def feed_forward(load: Loader, layer: int) -> FeedForward:
    """Load a layer's dense network or its mixture, under the names that most families use."""
    module, experts = f"model.layers.{layer}.mlp", load.config.experts
    if experts is None or layer not in experts.layers:
        return Mlp(load, module)
    bias = f"{module}.gate.e_score_correction_bias" if experts.sigmoid else None
    routed = RoutedExperts(load, f"{module}.experts", router_weights(load, f"{module}.gate", bias))
    width = experts.shared * experts.intermediate
    return Mixture(
        load, routed, Mlp(load, f"{module}.shared_experts", width=width) if width else None
    )


def router_weights(load: Loader, module: str, selection_bias: str | None = None) -> RouterWeights:
    """Read a router's matrix, and the tensor of that name if one is given."""
    assert load.config.experts
    count = load.config.experts.count
    bias = load.weights.get(selection_bias, count) if selection_bias else None
    return RouterWeights(load.weights.get(f"{module}.weight", count, load.config.hidden), bias)


class RoutedExperts:
    """Owns one layer's router, and this rank's slices of the experts that it routes to."""

    def __init__(
        self,
        load: Loader,
        module: str,
        router: RouterWeights,
        activation: Activation = "silu",
        names: Sequence[str] = GATED,
    ) -> None:
        """`names` are those of an expert's matrices. The last leads back to the hidden size."""
        assert load.config.experts
        self.sizes = load.config.experts
        self._kernels = load.kernels
        self._activation = activation
        self._names = names
        self._router = load.kernels.router(self.sizes, router)
        self._gate_up, self._down = self.load_stacks(load, module)

    def load_stacks(self, load: Loader, module: str) -> tuple[Stack, Stack]:
        hidden, inner = load.config.hidden, ShardedDimension(self.sizes.intermediate)
        *firsts, last = self._names
        experts = [f"{module}.{index}" for index in range(self.sizes.count)]
        outputs = dict.fromkeys(firsts, inner)
        gates_ups = [load.rows(expert, "weight", hidden, **outputs) for expert in experts]
        gate_up = load.kernels.stack(len(firsts) * load.own(inner), hidden, gates_ups)
        downs = [load.columns(f"{expert}.{last}", inner) for expert in experts]
        return gate_up, load.kernels.stack(hidden, load.own(inner), downs)

    def __call__(self, x: Rows, routed_by: Rows = None) -> Rows:
        """Return this rank's term of the result."""
        return self._kernels.mix_experts(
            x, self._router, self._gate_up, self._down, self._activation, routed_by
        )


class Mixture:
    """Routed experts and any shared one, whose result the sigmoid of `shared_gate` may scale."""

    def __init__(
        self,
        load: Loader,
        routed: RoutedExperts,
        shared: Mlp | None = None,
        shared_gate: Matrix = None,
    ) -> None:
        self._kernels = load.kernels
        self._routed = routed
        self._shared = shared
        self._shared_gate = shared_gate

    def add_to(self, residual: Rows, x: Rows) -> None:
        k = self._kernels
        result = self._routed(x)
        # This rank's term of the shared expert is added here, so that one all-reduce serves both.
        if self._shared and self._shared_gate is not None:
            shared = k.linear(self._shared.gated(x), self._shared.down.matrix)
            k.gate(shared, k.linear(x, self._shared_gate))
            k.add(result, shared)
        elif self._shared:
            k.add_linear(result, self._shared.gated(x), self._shared.down.matrix)
        k.sum_ranks(result)
        k.add(residual, result)
