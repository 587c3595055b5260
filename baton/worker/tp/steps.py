"""A step's `ModelInput` on its way to the followers."""

import numpy as np

from baton.engine.kv.recurrent import FRAMES
from baton.engine.runner.batch import BufferLease, Indices
from baton.engine.step import ModelInput, NewPages
from baton.protocol.orders import Compute


def pack(step: ModelInput) -> Compute:
    return Compute(
        slots=step.slots.astype(np.int32).tobytes(),
        starts=step.starts.tobytes(),
        lengths=step.lengths.tobytes(),
        logit_counts=step.logit_counts.tobytes(),
        tokens=step.tokens.tobytes(),
        leases=step.leases.tobytes(),
        new_pages=[
            (slot, first, pages.tobytes(), frames.tobytes())
            for slot, first, pages, frames in step.new_pages
        ],
    )


def unpack(order: Compute, tables: int) -> ModelInput:
    return ModelInput(
        slots=_indices(order.slots).astype(np.intp),
        starts=_indices(order.starts),
        lengths=_indices(order.lengths),
        logit_counts=_indices(order.logit_counts),
        tokens=_indices(order.tokens),
        leases=_indices(order.leases).reshape(-1, len(BufferLease._fields)),
        new_pages=[
            NewPages(
                slot,
                first,
                _indices(pages).reshape(-1, tables),
                _indices(frames).reshape(FRAMES, -1),
            )
            for slot, first, pages, frames in order.new_pages
        ],
    )


def _indices(packed: bytes) -> Indices:
    return np.frombuffer(packed, np.int32)
