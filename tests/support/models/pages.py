"""How much of its pages a model's state fills."""

from baton.engine.loading.config import IndexKeys, Kv, Latents


def wasted_share(config, layout):
    """The worst share of unused bytes among a model's kinds of page: full, window and recurrent."""
    numbers = {"full": 0, "window": 0}
    for state in (state for layer in range(config.layers) for state in config.state_of(layer)):
        match state:
            case Kv(heads, dim, window):
                numbers["window" if window else "full"] += 2 * heads * dim
            case Latents(rank, rotary_dim):
                numbers["full"] += rank + rotary_dim
            case IndexKeys(dim, _):
                numbers["full"] += dim
    a_number = layout.page_size * layout.stored_dtype.itemsize
    kinds = [(numbers["full"] * a_number, layout.full_tables), (numbers["window"] * a_number, layout.window_tables)]
    if layout.frame:
        kinds.append((4 * layout.frame.floats * layout.kv_heads, layout.frame.pages))
    return max(1 - used / (pages * layout.page_bytes) for used, pages in kinds if pages)
