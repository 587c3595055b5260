"""Latent attention in its expanded form, for long spans.

Keys and values are made from the latents. A pair of a query and a key then costs 320 products a
head at DeepSeek's sizes, where the absorbed form takes 1088.

The contexts of a step's long spans lie end to end, and are expanded a piece at a time, so the
memory does not grow with them. A tile carries its softmax from one piece to the next:

    contexts    | span A                            | span B  | span C      |
    pieces      | 0                   | 1                   | 2             |
"""

import torch
import triton
import triton.language as tl

from baton.engine.kernels.gpu.fp8 import widened
from baton.engine.kernels.gpu.latent_attention import LatentQueries
from baton.engine.kernels.gpu.launch_configs import LaunchConfig, padded_dims
from baton.engine.kernels.gpu.paging import LOG2_E, NO_SCORE, normalized, online_softmax, product
from baton.engine.kernels.gpu.plan import EXPANDED_KEYS, Plan
from baton.engine.kernels.gpu.splits import store_partials

_GATHERED_AT_ONCE = 4096
_USUAL_DIMS = 256
"""Launch parameters are for a plain key and a value of this many dimensions together."""


def expanded_attention(
    queries: LatentQueries,
    pages: torch.Tensor,
    layer: int,
    plan: Plan[torch.Tensor],
    config: LaunchConfig,
) -> torch.Tensor:
    """Return a result for every row, filled in only where `plan.tiles` covers it.

    `pages` is a view as [page, layer, token, dim].
    """
    heads, rank, plain_dim = queries.key_up.shape
    value_dim = queries.value_up.shape[1]
    _, _, page_size, dim = pages.shape
    rows = len(queries.plain)
    out = queries.plain.new_empty((rows, heads * value_dim))
    means = queries.plain.new_empty((rows, heads, padded_dims(value_dim)), dtype=torch.float32)
    log_totals = means.new_empty((rows, heads))
    piece = _Piece(queries, pages)
    dims = max(_USUAL_DIMS, padded_dims(plain_dim + value_dim))
    for first_page in range(0, len(plan.long_pages), piece.most_pages):
        latents, keys, values = piece.expand(plan.long_pages, first_page, layer)
        _attend_to_expanded[(heads, len(plan.tiles))](
            queries.plain,
            queries.rotary,
            latents,
            keys,
            values,
            plan.tiles,
            means,
            log_totals,
            out,
            first_page,
            len(latents),
            ROWS=config.rows,
            KEYS=max(16, config.step * _USUAL_DIMS // dims),
            HEADS=heads,
            PLAIN_ROW=queries.plain.stride(0),
            ROTARY_ROW=queries.rotary.stride(0),
            SCALE=queries.scale,
            PAGE_SIZE=page_size,
            RANK=rank,
            PLAIN=plain_dim,
            PLAIN_DIMS=padded_dims(plain_dim),
            ROTARY=dim - rank,
            ROTARY_DIMS=padded_dims(dim - rank),
            VALUE=value_dim,
            VALUE_DIMS=padded_dims(value_dim),
            **config.options,
        )
    return out


class _Piece:
    """Owns the memory of one piece's latents, keys and values.

    It is of full size however short the contexts are, so that warm-up meets any lack of memory.
    """

    def __init__(self, queries: LatentQueries, pages: torch.Tensor) -> None:
        _, _, page_size, dim = pages.shape
        self.most_pages = max(1, EXPANDED_KEYS // page_size)
        self._pages = pages
        self._latents = queries.plain.new_empty((self.most_pages, page_size, dim))
        self._ups = queries.key_up, queries.value_up.mT
        tokens = self.most_pages * page_size
        self._products = [
            queries.plain.new_empty(len(up) * tokens * up.shape[2]) for up in self._ups
        ]

    def expand(self, page_list: torch.Tensor, first: int, layer: int) -> list[torch.Tensor]:
        """Return the piece's latents as [tokens, dim], and its keys and values by head."""
        gathered = self._latents[: len(page_list) - first]
        size = gathered.stride(0)
        _gather_latents[(len(gathered), triton.cdiv(size, _GATHERED_AT_ONCE))](
            self._pages,
            page_list,
            gathered,
            first,
            layer,
            PAGE_STRIDE=self._pages.stride(0),
            SIZE=size,
            BLOCK=_GATHERED_AT_ONCE,
        )
        latents = gathered.flatten(0, 1)
        expanded = [latents]
        for up, memory in zip(self._ups, self._products, strict=True):
            heads, rank, dim = up.shape
            by_head = memory[: heads * len(latents) * dim].view(heads, -1, dim)
            expanded.append(torch.bmm(latents[:, :rank].expand(heads, -1, -1), up, out=by_head))
        return expanded


@triton.jit(do_not_specialize=["first", "layer"])
def _gather_latents(
    pool: tl.tensor,
    page_list: tl.tensor,
    gathered: tl.tensor,
    first: tl.int32,
    layer: tl.int32,
    PAGE_STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    page = tl.load(page_list + first + index).to(tl.int64)
    offsets = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    block = tl.load(pool + page * PAGE_STRIDE + layer * SIZE + offsets, mask=offsets < SIZE)
    block = widened(block, gathered.dtype.element_ty)
    tl.store(gathered + index * SIZE + offsets, block, mask=offsets < SIZE)


@triton.jit
def _load_rows(
    starts: tl.tensor, present: tl.tensor, WIDTH: tl.constexpr, DIMS: tl.constexpr
) -> tl.tensor:
    """Load WIDTH numbers from each start, padded with zeros to DIMS."""
    dims = tl.arange(0, DIMS)[None, :]
    return tl.load(starts[:, None] + dims, mask=present[:, None] & (dims < WIDTH), other=0.0)


@triton.jit(do_not_specialize=["first_page", "piece_keys"])
def _attend_to_expanded(
    plain: tl.tensor,
    rotary: tl.tensor,
    latents: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    tiles: tl.tensor,
    means: tl.tensor,
    log_totals: tl.tensor,
    out: tl.tensor,
    first_page: tl.int32,
    piece_keys: tl.int32,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    HEADS: tl.constexpr,
    PLAIN_ROW: tl.constexpr,
    ROTARY_ROW: tl.constexpr,
    SCALE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    RANK: tl.constexpr,
    PLAIN: tl.constexpr,
    PLAIN_DIMS: tl.constexpr,
    ROTARY: tl.constexpr,
    ROTARY_DIMS: tl.constexpr,
    VALUE: tl.constexpr,
    VALUE_DIMS: tl.constexpr,
) -> None:
    """Attend to the keys of one piece, for one head of one tile.

    Keys are numbered within the piece, so a context that began in an earlier one begins below 0.
    """
    head = tl.program_id(0)
    tile = tiles + 5 * tl.program_id(1)
    context_begin = (tl.load(tile + 4) - first_page) * PAGE_SIZE
    context_end = context_begin + tl.load(tile + 3)
    # Padding has no keys, and gets its zeros from the piece that it begins in.
    if (context_begin < piece_keys) & ((context_end > 0) | (context_begin == 0)):
        first_own = context_begin + tl.load(tile + 2)
        within = tl.arange(0, ROWS)
        present = within < tl.load(tile + 1)
        rows = (tl.load(tile) + within).to(tl.int64)
        places = rows * HEADS + head
        queries = _load_rows(plain + rows * PLAIN_ROW + head * PLAIN, present, PLAIN, PLAIN_DIMS)
        rotary_queries = _load_rows(
            rotary + rows * ROTARY_ROW + head * ROTARY, present, ROTARY, ROTARY_DIMS
        )
        # A mean is the softmax's state with a sum of 1, and with its log-sum as the maximum.
        resumed = present & (context_begin < 0)
        row_max = tl.load(log_totals + places, mask=resumed, other=NO_SCORE)
        row_sum = resumed.to(tl.float32)
        acc = _load_rows(means + places * VALUE_DIMS, resumed, VALUE_DIMS, VALUE_DIMS)
        tl.debug_barrier()  # The state is stored in place, and all threads must have read it.

        # Every row sees the whole blocks before the tile's own first key, which need no mask.
        begin = tl.maximum(context_begin, 0)
        end = tl.minimum(context_end, piece_keys)
        diagonal = begin + tl.maximum(tl.minimum(first_own, end) - begin, 0) // KEYS * KEYS
        bounds = (begin, diagonal, end)
        last_visible = tl.minimum(first_own + within, end - 1)
        head_keys = keys + head * piece_keys * PLAIN
        head_values = values + head * piece_keys * VALUE
        for masked in tl.static_range(2):
            for start in range(bounds[masked], bounds[masked + 1], KEYS):
                numbers = start + tl.arange(0, KEYS)
                # Beyond `end` a page may hold NaN, which a weight of 0 would not cancel.
                written = numbers < end if masked else tl.full([KEYS], True, tl.int1)
                block = _load_rows(head_keys + numbers * PLAIN, written, PLAIN, PLAIN_DIMS)
                rotary_keys = _load_rows(
                    latents + numbers * (RANK + ROTARY) + RANK, written, ROTARY, ROTARY_DIMS
                )
                scores = product(rotary_queries, tl.trans(rotary_keys), None)
                scores = product(queries, tl.trans(block), scores) * (LOG2_E * SCALE)
                if masked:
                    seen = numbers[None, :] <= last_visible[:, None]
                    scores = tl.where(seen, scores, float("-inf"))
                own_values = _load_rows(head_values + numbers * VALUE, written, VALUE, VALUE_DIMS)
                row_max, row_sum, acc = online_softmax(scores, own_values, row_max, row_sum, acc)

        if context_end > piece_keys:
            store_partials(means, log_totals, places, present, row_max, row_sum, acc)
        else:
            dims = tl.arange(0, VALUE_DIMS)[None, :]
            mean, _ = normalized(row_max, row_sum, acc)
            tl.store(out + places[:, None] * VALUE + dims, mean, present[:, None] & (dims < VALUE))
