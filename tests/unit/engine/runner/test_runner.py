"""The runner on a real tiny model, given steps by hand."""

import numpy as np
import pytest

from baton.engine.kernels.cpu import penalties, program, sample
from baton.engine.runner.batch import NO_LEASES
from baton.engine.sequence import NO_PAGES
from baton.engine.step import LAST_SAMPLED, ModelInput, NewPages, NewSlot, SlotStatus, StepInput
from baton.protocol.requests import Sampling
from baton.worker.tp.steps import pack, unpack
from tests.support.checkpoints import VOCAB_SIZE, random_prompt, reference_logprobs
from tests.support.models.forward import load

PROMPT = random_prompt(20)
SLOT = 3


class LateOnce:
    """A guide that allows every token, but is not ready for its second mask in the step that first wants it."""

    def __init__(self):
        self.accepted, self._steps = [], 0
        self.accept = self.accepted.extend

    def prepare(self):
        self._steps += 1

    def mask(self, patience):
        return None if self._steps == 2 else np.full(-(-VOCAB_SIZE // 8), 255, np.uint8)


def step(tokens, start, draft=(), new_slots=()):
    def one(value):
        return np.array([value], np.int32)

    tokens, samples = [*tokens, *draft], one(1 + len(draft))
    pages = [NewPages(SLOT, 0, np.arange(4, dtype=np.int32)[:, None], NO_PAGES)] if new_slots else []
    model = ModelInput(one(SLOT), one(start), one(len(tokens)), samples, np.array(tokens, np.int32), NO_LEASES, pages)
    # As a follower gets it, which is read-only like the scheduler's own.
    return StepInput(
        unpack(pack(model), 1), samples, range(int(not new_slots), 1), new_slots, {0: draft} if draft else {}, {}
    )


def overlapped(runner, *steps):
    """Each step is laid out before the one before it has been collected."""
    outputs = []
    for each in steps:
        runner.launch(each, outputs.append)
    runner.finish()
    return outputs


def execute(runner, step):
    (output,) = overlapped(runner, step)
    return output


def started(tiny, guide=None, **sampling):
    runner = load(tiny).make_runner()
    new = NewSlot(SLOT, Sampling(temperature=0, **sampling), PROMPT, len(PROMPT), guide)
    return runner, execute(runner, step(PROMPT, 0, new_slots=[new]))


def ids(output):
    return output.token_ids.tolist()


@pytest.fixture(scope="module")
def greedy(tiny):
    tokens = list(PROMPT)
    for _ in range(5):
        tokens.append(int(reference_logprobs(tiny, tokens)[-1].argmax()))
    return tokens[len(PROMPT) :]


@pytest.mark.parametrize("right", [0, 1, 3])
def test_a_draft_is_accepted_as_far_as_it_is_right_and_the_next_step_goes_on_from_there(tiny, greedy, right):
    runner, first = started(tiny)
    draft = [token if index != right else token ^ 1 for index, token in enumerate(greedy[1:4])]
    second = execute(runner, step([LAST_SAMPLED], 20, draft))
    assert (ids(first) + ids(second), second.accepted.tolist()) == (greedy[: 2 + right], [1 + right])
    if right < 3:
        assert ids(execute(runner, step([LAST_SAMPLED], 21 + right))) == [greedy[2 + right]]


def test_a_step_is_fed_the_token_that_the_host_had_not_read_yet(tiny, greedy):
    runner, first = started(tiny)
    outputs = overlapped(runner, *(step([LAST_SAMPLED], start) for start in range(20, 24)))
    assert [token for output in (first, *outputs) for token in ids(output)] == greedy


def test_a_late_mask_voids_the_step_that_was_planned_behind_it(tiny, greedy):
    runner, first = started(tiny, guide := LateOnce())
    steps = [step([LAST_SAMPLED], start) for start in (20, 21)]
    outputs = overlapped(runner, *steps) + overlapped(runner, *steps)
    assert [output.statuses[0] for output in outputs] == [SlotStatus.MASK_LATE, SlotStatus.DISCARDED, 0, 0]
    assert [token for output in (first, *outputs) for token in ids(output)] == guide.accepted == greedy[:3]


def test_no_kernel_compiles_under_a_request(tiny):
    def compiled():
        return [
            len(kernel.signatures)
            for kernel in (program.run_program, sample.sample, penalties.penalize, penalties.count_tokens)
        ]

    load(tiny)
    before = compiled()
    runner, _ = started(tiny, repetition_penalty=1.5)
    execute(runner, step([LAST_SAMPLED], 20, [5, 6]))
    assert compiled() == before and all(before)
