"""Executing a `StepInput`: the forward pass on every rank, then sampling on rank 0.

On a GPU the host waits once a step, and by then the next forward pass is queued:

    host      launch forward 2 │ wait for 1 │ report 1, masks, launch sampling 2 │ launch forward 3
    device    ── forward 1 ─── sampling 1 ──┴── forward 2 ──────────────────────────── sampling 2 ──

A forward pass needs only the last tokens, which it finds on the device. Sampling needs far more
(masks, counts, which drafts were right), but has a whole forward pass in which to get it.
"""

from collections.abc import Callable

import numpy as np

from baton.engine.runner.batch import Batch, Indices, lay_out
from baton.engine.runner.drafts import DraftRunner
from baton.engine.runner.model import Model, WaitForDevice
from baton.engine.runner.tokens import TokenSelector
from baton.engine.step import LAST_SAMPLED, ModelInput, StepInput, StepOutput

OnOutput = Callable[[StepOutput], object]


class Runner:
    """Runs steps one after another on the step thread, and owns what lasts from one to the next.

    That is each slot's page table and frames and, through the `TokenSelector`, its last token, its
    sampling parameters, its penalty counts and its grammar. It knows slots, and never sees a
    sequence.
    """

    def __init__(
        self,
        model: Model,
        selector: TokenSelector,
        slots: int,
        page_size: int,
        drafts: DraftRunner | None = None,
    ) -> None:
        self._drafts = drafts
        self._model = model
        self._selector = selector
        self._page_size = page_size
        self._page_tables = np.empty(slots, object)
        self._frames: dict[int, Indices] = {}
        self._unfinished: tuple[StepInput, WaitForDevice, OnOutput] | None = None

    def launch(self, step: StepInput, on_output: OnOutput) -> None:
        """Start a step on rank 0. Its output comes during the next `launch`, or at `finish`."""
        batch = self._prepare(step.model)
        if not self._model.starts_at_once(batch):
            # The last output must not wait for much of this step. Nor should it go any sooner than
            # this, or the loop would take the GIL while the device has nothing to do.
            self.finish()
        logits = self._model.run_batch(batch)
        self.finish()
        self._selector.launch(step, batch, logits)
        self._unfinished = step, self._model.mark(), on_output

    def finish(self) -> None:
        """Wait for the step that was launched last and report its output, unless that is done."""
        if self._unfinished is not None:
            (step, wait, on_output), self._unfinished = self._unfinished, None
            wait()
            output = self._selector.collect()
            if self._drafts and step.draft_spans:
                output = output._replace(guesses=self._drafts.run(step, output))
            on_output(output)

    def follow(self, step: ModelInput) -> None:
        """Start a step on any other rank. Its device gets the tokens from rank 0's."""
        self._model.run_batch(self._prepare(step))

    def _prepare(self, step: ModelInput) -> Batch:
        for slot, first_block, pages, frames in step.new_pages:
            if first_block:
                pages = np.concatenate([self._page_tables[slot][:first_block], pages])
            self._page_tables[slot] = pages
            if frames.size:
                self._frames[slot] = frames

        last_tokens = self._selector.last_tokens(step.slots).repeat(step.lengths)
        return lay_out(
            tokens=np.where(step.tokens == LAST_SAMPLED, last_tokens, step.tokens),
            starts=step.starts,
            lengths=step.lengths,
            logit_counts=step.logit_counts,
            page_tables=self._page_tables[step.slots].tolist(),
            leases=step.leases.copy(),  # Numba would compile anew for a read-only array.
            page_size=self._page_size,
            frames=[self._frames[slot] for slot in step.slots.tolist()] if self._frames else (),
        )
