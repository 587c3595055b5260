"""Finding a checkpoint's tensors in its safetensors files, and mapping some of their rows."""

import json
import math
import mmap
import re
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from baton.engine.loading.weight_files import weight_files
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
_BLOCKS = re.compile(r"^model\.blocks\.")
"""transformers saves Kimi K2.5's layers under this name."""
_STACKED_EXPERTS = re.compile(r"(.*)\.(gate_up_proj|down_proj)(|_blocks|_scales)")


class Stored(NamedTuple):
    """Where one tensor lies in a file."""

    path: Path
    offset: int
    dtype: str
    """The dtype is spelled as in safetensors, such as "BF16"."""
    shape: tuple[int, ...]
    """A single number has the shape (1,)."""
    columns_of: tuple[int, int] | None = None
    """If set, its rows lie in the file as columns of a matrix: so wide, and from this column on."""

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * DTYPES[self.dtype].itemsize

    def rows(self, first: int, end: int) -> torch.Tensor:
        """Map only these rows, so that no more of the file is in memory.

        The mapping lasts as long as the result.
        """
        if self.columns_of:
            width, skipped = self.columns_of
            whole = Stored(self.path, self.offset, self.dtype, (self.shape[1], width))
            return whole.rows(0, self.shape[1])[:, skipped + first : skipped + end].T.contiguous()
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
            tensors[_BLOCKS.sub("model.layers.", _TEXT_HALF.sub(r"\1", name))] = stored
    for name in list(tensors):
        tensors.update(_unstacked(name, tensors))
    return tensors


def _unstacked(name: str, tensors: dict[str, Stored]) -> Iterator[tuple[str, Stored]]:
    """If a tensor is a stack of all of a layer's experts, yield each expert's own tensors."""
    stored, match = tensors[name], _STACKED_EXPERTS.fullmatch(name)
    if not match or len(stored.shape) < 3 or stored.dtype not in DTYPES:
        return
    module, projection, suffix = match.groups()
    # Where experts have biases, as in gpt-oss, gate's and up's rows alternate and stay together.
    halves = projection == "gate_up_proj" and f"{module}.gate_up_proj_bias" not in tensors
    parts = ("gate_proj", "up_proj") if halves else (projection,)
    kind = "weight_scale" if suffix == "_scales" else "weight"
    transposed = not suffix and _has_inputs_first(module, tensors)
    outputs, inputs = stored.shape[1], math.prod(stored.shape[2:])
    if transposed:
        outputs, inputs = inputs, outputs
    height = outputs // len(parts)
    for expert, (index, part) in product(range(stored.shape[0]), enumerate(parts)):
        own = stored._replace(
            offset=stored.offset + expert * stored.row_bytes, shape=(height, inputs)
        )
        if transposed:
            own = own._replace(columns_of=(outputs, index * height))
        else:
            own = own._replace(offset=own.offset + index * height * own.row_bytes)
        yield f"{module}.{expert}.{part}.{kind}", own


def _has_inputs_first(module: str, tensors: dict[str, Stored]) -> bool:
    """Whether a layer's stacks are [experts, inputs, outputs]. Only then do these sizes agree."""
    first, last = tensors.get(f"{module}.gate_up_proj"), tensors.get(f"{module}.down_proj")
    return first is not None and last is not None and first.shape[1:2] == last.shape[2:3]
