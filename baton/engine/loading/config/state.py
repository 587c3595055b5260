"""What a layer keeps of a sequence's earlier tokens.

A model declares this layer by layer. `kv/layout.py` turns the declarations into pages, and the
pool, the cache and the hand-off know nothing else of the model.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Kv:
    """A key and a value for each token and head, in the model's dtype or in FP8."""

    heads: int
    dim: int
    window: int = 0
    """Unless this is 0, the query at position p sees only positions p - window + 1 to p."""


@dataclass(frozen=True)
class Latents:
    """A latent and a rotary key for each token, which all heads share, in the KV's dtype."""

    rank: int
    rotary_dim: int


@dataclass(frozen=True)
class IndexKeys:
    """One key for each token, by which sparse attention picks the `top_k` tokens that it sees."""

    dim: int
    top_k: int


@dataclass(frozen=True)
class Recurrence:
    """A [key_dim, value_dim] matrix for each value head, and the tail of a convolution, in float32.

    Its size does not depend on the number of tokens. `Kernels.recur` says how it changes.
    """

    key_heads: int
    value_heads: int
    """Neighbouring value heads share a key head."""
    key_dim: int
    value_dim: int
    conv_width: int
    """The convolution sees this many tokens, the current one included."""

    @property
    def channels(self) -> int:
        """The convolution runs over the queries, the keys and the values."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


State = Kv | Latents | IndexKeys | Recurrence
