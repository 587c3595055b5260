"""The ways to share this machine among prefill and decode workers."""

from collections.abc import Sequence
from typing import NamedTuple

from baton.engine.cores import usable_cores
from baton.protocol.errors import StartupError
from baton.worker.tp.settings import RankSettings

_CHUNKS = {"cpu": (32, 64, 128, 512), "cuda": (256, 512, 1024, 2048)}
"""The values of --max-num-batched-tokens that a baseline is tried with, beside its default."""


class Split(NamedTuple):
    """How many workers of each role a server has."""

    prefill: int
    decode: int
    flex: int = 0
    chunk: int = 0
    """Its --max-num-batched-tokens, or 0 for the default."""

    @property
    def flags(self) -> dict[str, int]:
        """As keyword arguments of `Cluster`."""
        if self.flex:
            return {"flex": self.flex}
        chunk = {"max_num_batched_tokens": self.chunk} if self.chunk else {}
        return {"prefill": self.prefill, "decode": self.decode} | chunk

    @property
    def name(self) -> str:
        return " ".join(f"--{key.replace('_', '-')} {value}" for key, value in self.flags.items())


def with_chunk_sizes(splits: Sequence[Split], device: str) -> list[Split]:
    """Add each split that has no prefill worker at other chunk sizes, since those decide its gaps."""
    chunks = _CHUNKS["cuda" if _count_gpus(device) else "cpu"]
    return [
        split._replace(chunk=chunk)
        for split in splits
        for chunk in ((0,) if split.prefill else (0, *chunks))
    ]


def chunks_near(best: Split) -> list[Split]:
    """The chunk sizes on either side of a baseline's best so far, since the first tries are coarse."""
    return [best._replace(chunk=best.chunk * quarters // 4) for quarters in (3, 6) if best.chunk]


def flex_splits(device: str, ranks: RankSettings) -> list[Split]:
    """Flex workers on every GPU. On a CPU, one with all of the cores, and two that share them."""
    tp_size = ranks.tp_size("flex")
    if gpus := _count_gpus(device):
        return [Split(0, 0, max(1, gpus // tp_size))]
    return [
        Split(0, 0, count) for count in (1, 2) if count == 1 or count * tp_size <= usable_cores()
    ]


def choose_splits(
    device: str, ranks: RankSettings, given: Sequence[tuple[int, int]]
) -> list[Split]:
    """Return the splits to compare. Those with no prefill worker come first, and there is one."""
    prefill_tp_size = ranks.tp_size("prefill")
    decode_tp_size = ranks.tp_size("decode")
    gpus = _count_gpus(device)
    if gpus:
        splits = gpu_splits(gpus, prefill_tp_size, decode_tp_size)
    else:
        splits = cpu_splits(usable_cores(), prefill_tp_size, decode_tp_size)
    if given:
        baseline = splits[0]
        splits = [Split(*each) for each in given]
        if all(split.prefill for split in splits):
            splits.append(baseline)
    elif len(splits) < 2:
        raise StartupError(
            f"{gpus} GPUs cannot hold a prefill worker of {prefill_tp_size} ranks "
            f"beside a decode worker of {decode_tp_size}, "
            "so there is nothing to compare; lower --tensor-parallel-size"
        )
    return sorted(set(splits))


def gpu_splits(gpus: int, prefill_tp_size: int, decode_tp_size: int) -> list[Split]:
    """Return the split with no prefill worker, and each that leaves no room for another worker."""
    splits = [Split(0, max(1, gpus // decode_tp_size))]
    if gpus == prefill_tp_size == decode_tp_size == 1:
        return [*splits, Split(1, 1)]  # The two workers share the card.
    for prefill in range(1, (gpus - decode_tp_size) // prefill_tp_size + 1):
        decode, spare = divmod(gpus - prefill * prefill_tp_size, decode_tp_size)
        if spare < prefill_tp_size:
            splits.append(Split(prefill, decode))
    return splits


def cpu_splits(cores: int, prefill_tp_size: int, decode_tp_size: int) -> list[Split]:
    """Return a few ratios of workers. Only the ratio matters, as busy ranks share the cores evenly.

    Beyond the two smallest, a split must have a core for each rank.
    """
    splits = [Split(0, 1), Split(1, 1)]
    for split in (Split(0, 2), Split(1, 2), Split(2, 1), Split(1, 3), Split(3, 1)):
        if split.prefill * prefill_tp_size + split.decode * decode_tp_size <= cores:
            splits.append(split)
    return splits


def _count_gpus(device: str) -> int:
    if device == "cpu":
        return 0
    import torch

    count = torch.cuda.device_count()
    return min(1, count) if device.startswith("cuda:") else count
