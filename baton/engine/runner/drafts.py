"""Running a draft model at the end of a step. `scheduler/model_drafter.py` plans its work."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from baton.engine.runner.batch import Span, make_batch
from baton.engine.runner.model import Model
from baton.engine.runner.tokens import TokenSampler
from baton.engine.sampling.rows import SampleRows
from baton.engine.step import DraftSpan, NewSlot, StepInput, StepOutput


class DraftRunner:
    """Owns the draft model and its sampler. It keeps nothing from one step to the next but KV."""

    def __init__(
        self,
        model: Model,
        sampler: TokenSampler,
        page_size: int,
        vocab_size: int,
        clear_pages: Callable[[list[int]], None],
    ) -> None:
        self._clear_pages = clear_pages
        self._model = model
        self._sampler = sampler
        self._page_size = page_size
        self._vocab_size = vocab_size

    def run(self, step: StepInput, output: StepOutput) -> dict[int, list[int]]:
        """Take up the given tokens and the step's own, and return the guesses by span."""
        sampled = np.split(output.token_ids, output.accepted.cumsum())
        spans = []
        guessing: list[DraftSpan] = []
        for work in step.draft_spans:
            guesses = work.guesses > 0 and len(sampled[work.span]) > 0
            tokens = [*work.tokens, *(sampled[work.span].tolist() if guesses else ())]
            if work.frames is not None and not work.start:
                self._clear_pages(work.frames.ravel().tolist())  # A recurrence starts from zeros.
            if tokens:
                # The larger model may have more padding, which no text has.
                tokens = [min(token, self._vocab_size - 1) for token in tokens]
                spans.append(Span(tokens, work.start, work.pages, int(guesses), frames=work.frames))
            if guesses:
                self._start(len(guessing), work)
                guessing.append(work)
        made = self._guess(spans, [work.guesses for work in guessing])
        return {work.span: guess for work, guess in zip(guessing, made, strict=True)}

    def _start(self, slot: int, work: DraftSpan) -> None:
        bias = work.sampling.logit_bias.items()
        stops = work.sampling.stop_token_ids
        sampling = replace(
            work.sampling,
            logit_bias={token: amount for token, amount in bias if token < self._vocab_size},
            stop_token_ids=tuple(token for token in stops if token < self._vocab_size),
        )
        self._sampler.start(NewSlot(slot, sampling, (), work.prompt_length))

    def _guess(self, spans: list[Span], counts: list[int]) -> list[list[int]]:
        """Run `spans`, and go on from those that have logits for so many tokens each."""
        guesses: list[list[int]] = [[] for _ in counts]
        slots = list(range(len(counts)))
        while spans:
            logits = self._model.run_batch(make_batch(spans, self._page_size))
            if logits is None:
                break
            asked = [span for span in spans if span.logit_rows]
            ends = [span.start + len(span.tokens) for span in asked]
            rows = SampleRows(np.array(slots, np.intp), np.array(ends, np.int32), {}, {})
            read = self._sampler.sample(logits, rows)
            wait = self._model.mark()
            wait()
            tokens = read()[0].tolist()
            spans, going_on = [], []
            for slot, span, end, token in zip(slots, asked, ends, tokens, strict=True):
                if token < 0:
                    continue  # Its logits were not numbers.
                guesses[slot].append(token)
                if len(guesses[slot]) < counts[slot]:
                    spans.append(replace(span, tokens=[token], start=end))
                    going_on.append(slot)
            slots = going_on
        return guesses
