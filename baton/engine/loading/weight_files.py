"""Which files of a folder hold a checkpoint's weights."""

import os
import re
from pathlib import Path

import msgspec

from baton.engine.loading.config.keys import blaming, read_json
from baton.protocol.errors import StartupError

INDEX = "model.safetensors.index.json"
_SHARD = re.compile(r"(.+)-(\d+)-of-(\d{1,6})\.safetensors")


class MissingWeights(StartupError):
    """Some weight files are not there, which a download may mend."""


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def weight_files(folder: Path) -> list[Path]:
    if os.path.lexists(folder / INDEX):
        with blaming(folder / INDEX):
            names = set(msgspec.convert(read_json(folder / INDEX), _Index).weight_map.values())
            if not names:
                raise ValueError("weight_map is empty")
    else:
        names = _with_all_shards({path.name for path in folder.glob("*.safetensors")})
    files = [folder / name for name in sorted(names)]
    missing = [path.name for path in files if not path.exists()]
    if missing or not files:
        name = missing[0] if missing else ".safetensors file"
        raise MissingWeights(
            f"{folder} has no {name}; download the whole model in safetensors format"
        )
    return files


def _with_all_shards(names: set[str]) -> set[str]:
    """Add the other shards that names such as model-00001-of-00003.safetensors promise."""
    promised = set()
    for shard in filter(None, map(_SHARD.fullmatch, names)):
        stem, number, count = shard.groups()
        # A few checkpoints count from 0, and they do not agree on what the last number is.
        if f"{stem}-{'0' * len(number)}-of-{count}.safetensors" not in names:
            numbers = (str(each).zfill(len(number)) for each in range(1, int(count) + 1))
            promised |= {f"{stem}-{each}-of-{count}.safetensors" for each in numbers}
    return names | promised
