"""What the scheduler reports to a worker's prefill and decode halves after a step."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from baton.engine.runner.batch import Indices
from baton.engine.sequence import Sequence
from baton.engine.step import SlotNumbers, StepInput, StepOutput
from baton.protocol.requests import Token


@dataclass(slots=True)
class TokenNote:
    """What there is to say about a new token beyond its id."""

    sequence: Sequence
    token: Token
    first: bool = False
    """Whether it is the sequence's first since it was last admitted."""
    finish_reason: str | None = None


@dataclass(slots=True)
class Progress:
    """What a step did for the sequences that are still live."""

    token_ids: Indices
    slots: SlotNumbers
    """The slot that each of `token_ids` belongs to."""
    notes: dict[int, TokenNote]
    """The tokens that come first or last or have logprobs, in order, by index in `token_ids`."""
    prefilled: list[tuple[Sequence, int]]
    """Each sequence that had a chunk of known tokens computed, with the chunk's first position."""
    failed: list[Sequence]
    """The sequences for which no token could be sampled."""


def token_notes(
    step: StepInput,
    output: StepOutput,
    owners: NDArray[np.object_],
    token_slots: SlotNumbers,
    finish_reasons: dict[int, str],
) -> dict[int, TokenNote]:
    """Note the few tokens that call for more than being passed on. `owners` are by slot."""
    logprobs = {index: token for index, token in enumerate(output.logprobs) if token}
    started = [span for span in step.prefill_spans if output.accepted[span]]
    firsts = {int(output.accepted[:span].sum()) for span in started}
    notes = {}
    for index in sorted({*firsts, *finish_reasons, *logprobs}):
        sequence = owners[token_slots[index]]
        token = logprobs.get(index) or Token(int(output.token_ids[index]))
        notes[index] = TokenNote(sequence, token, index in firsts, finish_reasons.get(index))
    return notes
