"""Finding a checkpoint's tensors in its safetensors files, and mapping some of their rows."""

import json
import math
import mmap
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from baton.engine.loading.hub import weight_files
from baton.protocol.errors import StartupError

WIDE_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
DTYPES = WIDE_DTYPES | {
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.uint8,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I32": torch.int32,
    "I64": torch.int64,
}
_TEXT_HALF = re.compile(r"^(model\.)?language_model\.(?(1)(model\.)?)")
"""A model that also takes images puts this prefix in the names of its text model's tensors."""
_STACKED_EXPERTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


class Stored(NamedTuple):
    """Where one tensor lies in a file."""

    path: Path
    offset: int
    dtype: str
    """The dtype is spelled as in safetensors, such as "BF16"."""
    shape: tuple[int, ...]
    """A single number has the shape (1,)."""

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * DTYPES[self.dtype].itemsize

    def rows(self, first: int, end: int) -> torch.Tensor:
        """Map only these rows, so that no more of the file is in memory.

        The mapping lasts as long as the result.
        """
        position = self.offset + first * self.row_bytes
        slack = position % mmap.ALLOCATIONGRANULARITY
        length = slack + (end - first) * self.row_bytes
        with self.path.open("rb") as file:
            view = mmap.mmap(
                file.fileno(), length, access=mmap.ACCESS_COPY, offset=position - slack
            )
        flat = torch.frombuffer(view, dtype=DTYPES[self.dtype], offset=slack)
        return flat.view(end - first, *self.shape[1:])


def stored_tensors(folder: Path) -> dict[str, Stored]:
    """List a checkpoint's tensors, under the names that published text models give them."""
    tensors: dict[str, Stored] = {}
    for path in weight_files(folder):
        try:
            # The library checks the header against the file, but keeps the offsets to itself.
            with safe_open(path, "pt"), path.open("rb") as file:
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                start = file.tell()
        except (SafetensorError, OSError) as error:
            raise StartupError(f"cannot read {path} ({error}); download the model again") from None
        header.pop("__metadata__", None)
        for name, entry in header.items():
            offset = start + entry["data_offsets"][0]
            stored = Stored(path, offset, entry["dtype"], tuple(entry["shape"]) or (1,))
            tensors.update(_unstacked(_TEXT_HALF.sub(r"\1", name), stored))
    return tensors


def _unstacked(name: str, stored: Stored) -> Iterator[tuple[str, Stored]]:
    """Yield the tensor, or if it is a stack of experts, each expert's own tensors.

    transformers may save all of a layer's experts as one tensor, as it holds them in memory.
    """
    module, _, last = name.rpartition(".")
    if last not in _STACKED_EXPERTS or len(stored.shape) != 3 or stored.dtype not in DTYPES:
        yield name, stored
        return
    experts, rows, columns = stored.shape
    parts = _STACKED_EXPERTS[last]
    for expert in range(experts):
        for index, part in enumerate(parts):
            start = stored.offset + expert * stored.row_bytes
            offset = start + index * stored.row_bytes // len(parts)
            own = stored._replace(offset=offset, shape=(rows // len(parts), columns))
            yield f"{module}.{expert}.{part}.weight", own
