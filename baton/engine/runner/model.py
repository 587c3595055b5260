"""What a runner needs of a model."""

from collections.abc import Callable
from typing import Protocol

import torch

from baton.engine.runner.batch import Batch

WaitForDevice = Callable[[], object]


class Model(Protocol):
    """An `Engine` is one. The simulator has a stand-in."""

    def starts_at_once(self, batch: Batch, /) -> bool:
        """Whether `run_batch` would return long before the device has done the work."""

    def run_batch(self, batch: Batch, /) -> torch.Tensor | None:
        """Write the batch's KV. On rank 0, return the logits of its `logit_rows`, if it has any."""

    def mark(self) -> WaitForDevice:
        """Return a call that waits for the work that the device has now, and for none after it."""
