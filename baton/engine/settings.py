"""What the user may choose about an engine. None leaves the choice to Baton."""

from dataclasses import dataclass, replace

from baton.protocol.ranks import Shard
from baton.settings import Group, commands, flag, switch, values

_DEVICE = values.matching(r"auto|cpu|cuda(:\d{1,3})?", "auto, cpu, cuda or cuda:N")
_PAGE_SIZES = [2**power for power in range(9)]
_PAGE_SIZE = values.checked(int, lambda size: size in _PAGE_SIZES, "a power of two from 1 to 256")
_SHARE = values.checked(float, lambda share: 0 < share <= 1, "above 0 and at most 1")


@dataclass(frozen=True)
class EngineSettings:
    """An engine's device, its batch limits, and the sizes of its KV memory."""

    dtype: str = flag(
        default="auto",
        parse=values.one_of("auto", "float32", "bfloat16", "float16"),
        metavar="DTYPE",
        help="auto (the checkpoint's), float32, bfloat16 or float16",
        group=Group.MODEL,
        commands=commands.WITH_WORKERS,
    )
    quantization: str | None = flag(
        default=None,
        parse=values.one_of("int8", "int4", "fp8"),
        metavar="FORM",
        help="int8, int4 or fp8: quantize a 16-bit checkpoint as it loads; a quantized one needs no flag",
        group=Group.MODEL,
        commands=commands.WITH_WORKERS,
    )
    kv_cache_dtype: str = flag(
        default="auto",
        parse=values.one_of("auto", "fp8", "fp8_e4m3"),
        metavar="DTYPE",
        help="auto (as --dtype), or fp8 for twice the tokens in a 16-bit model's pool",
        group=Group.MODEL,
        commands=commands.WITH_WORKERS,
    )
    share_weights: bool = switch(
        default=True,
        help="on a CPU, keep one copy of the weights for all of this host's workers",
        group=Group.MODEL,
        commands=commands.WITH_WORKERS,
    )
    device: str = flag(
        default="auto",
        parse=_DEVICE,
        metavar="DEVICE",
        help="auto (a GPU if there is one), cpu, cuda or cuda:N",
        group=Group.MODEL,
        commands=commands.WITH_WORKERS,
    )
    max_model_len: int | None = flag(
        default=None,
        parse=values.tokens(2),
        metavar="N",
        help="longest prompt plus output (default: the model's own)",
        group=Group.MODEL,
        commands=commands.WITH_WORKERS,
    )
    max_num_seqs: int | None = flag(
        default=None,
        parse=values.whole(1, 8192),
        metavar="N",
        help="sequences running at once (default: 64 on a CPU, 256 on a GPU)",
        group=Group.BATCHING,
        commands=commands.WITH_WORKERS,
    )
    max_num_batched_tokens: int | None = flag(
        default=None,
        parse=values.tokens(1),
        metavar="N",
        help="tokens in one step; longer prompts go in chunks (default: 256 on a CPU, 8192 on a GPU)",
        group=Group.BATCHING,
        commands=commands.WITH_WORKERS,
    )
    block_size: int = flag(
        default=16,
        parse=_PAGE_SIZE,
        metavar="N",
        help="tokens in a KV page",
        group=Group.BATCHING,
        commands=commands.WITH_WORKERS,
    )
    kv_cache_tokens: int | None = flag(
        default=None,
        parse=values.tokens(1),
        metavar="N",
        help="size of the page pool (default: from free memory)",
        group=Group.BATCHING,
        commands=commands.WITH_WORKERS,
    )
    gpu_memory_utilization: float = flag(
        default=0.9,
        parse=_SHARE,
        metavar="SHARE",
        help="share of a GPU's memory for the workers on it",
        group=Group.BATCHING,
        commands=commands.WITH_WORKERS,
    )
    host_cache_tokens: int = flag(
        default=0,
        parse=values.tokens(0),
        metavar="N",
        help="host memory for pages that the pool evicts, or with HiSparse for all of decode's pages",
        group=Group.PREFIX_CACHE,
        commands=commands.WITH_WORKERS,
    )
    enable_hisparse: bool = switch(
        default=False,
        help="with a sparse-attention model, keep decode's pages on the host, and on the device only what is chosen",
        group=Group.HISPARSE,
        commands=commands.WITH_DECODE,
    )
    hisparse_buffer_tokens: int | None = flag(
        default=None,
        parse=values.whole(1),
        metavar="N",
        help="size of each sequence's device buffer (default: twice the model's top-k)",
        group=Group.HISPARSE,
        commands=commands.WITH_DECODE,
    )
    workers_here: int = flag(
        default=1,
        parse=values.whole(1),
        metavar="N",
        help=None,
        group=Group.LAUNCHER,
        commands=commands.ONE_WORKER,
    )
    """How many workers the launcher runs on this machine."""
    workers_alike: int = flag(
        default=1,
        parse=values.whole(1),
        metavar="N",
        help=None,
        group=Group.LAUNCHER,
        commands=commands.ONE_WORKER,
    )
    """How many of those have as many ranks as this one, and so the same weights on each."""
    places: int = flag(
        default=1,
        parse=values.whole(1),
        metavar="N",
        help=None,
        group=Group.LAUNCHER,
        commands=commands.ONE_WORKER,
    )
    """How many ranks, of all those workers, share this machine's memory and GPUs."""
    place: int = flag(
        default=0,
        parse=values.whole(0),
        metavar="N",
        help=None,
        group=Group.LAUNCHER,
        commands=commands.ONE_WORKER,
    )
    """The index, among those ranks, of this worker's first one."""
    memory_at_launch: int | None = flag(
        default=None,
        parse=values.whole(0, 2**63),
        metavar="BYTES",
        help=None,
        group=Group.LAUNCHER,
        commands=commands.ONE_WORKER,
    )
    """The host memory that was available before the launcher started any worker."""

    def check(self, enable_prefix_caching: bool) -> None:
        """Raise ValueError if a size was given for memory that nothing would use."""
        if self.enable_hisparse:
            return
        if self.hisparse_buffer_tokens:
            raise ValueError("--hisparse-buffer-tokens needs --enable-hisparse")
        if self.host_cache_tokens and not enable_prefix_caching:
            raise ValueError(
                "--host-cache-tokens is for the prefix cache, which --no-enable-prefix-caching turns off"
            )

    def for_role(self, role: str) -> "EngineSettings":
        """Return the settings of one role's workers, given those of a whole cluster."""
        if role == "prefill" and self.enable_hisparse:
            # HiSparse is for decode alone. With it, `host_cache_tokens` is the room for decode's
            # pages, so it must not give prefill a cache tier of that size.
            return replace(
                self, enable_hisparse=False, hisparse_buffer_tokens=None, host_cache_tokens=0
            )
        return self

    def for_rank(self, on_this_node: Shard) -> "EngineSettings":
        """Return the settings of one rank, given those of its worker."""
        kind, _, first = self.device.partition(":")
        device = f"{kind}:{int(first) + on_this_node.rank}" if first else kind
        places = max(self.places, on_this_node.tp_size)
        return replace(self, device=device, place=self.place + on_this_node.rank, places=places)
