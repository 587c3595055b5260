import threading

import numpy as np
import pytest

from baton.decode import grammars
from baton.decode.threads import TenantThreads
from baton.protocol.requests import Prompt
from tests.support.chat_models import marked_tokenizer, served
from tests.support.checkpoints import EOS

A, B = marked_tokenizer().encode("ab").ids
OWNER = Prompt([])


@pytest.fixture
def woken():
    return threading.Event()


@pytest.fixture
def made(woken):
    return grammars.Grammars(served().card, 300, woken.set)


def allowed(guide):
    guide.prepare()
    return np.flatnonzero(np.unpackbits(guide.mask(60), bitorder="little")).tolist()


def test_guides_of_one_grammar_go_their_own_ways_from_where_their_streams_are(made):
    new_guide = made('start: "ab"', OWNER)
    fresh, resumed = new_guide([]), new_guide([A])
    assert (allowed(fresh), allowed(resumed)) == ([A], [B])
    resumed.accept([B])
    assert (allowed(fresh), allowed(resumed)) == ([A], [EOS])


def test_a_guide_looks_along_a_draft_as_far_as_it_is_allowed_and_stays_where_it_was(made):
    guide = made('start: "aab"', OWNER)([])
    assert allowed(guide) == [A]
    masks = guide.masks_along([A, A, A, B])
    assert [np.flatnonzero(np.unpackbits(mask, bitorder="little")).tolist() for mask in masks] == [[A], [B]]
    guide.accept([A, A])
    assert allowed(guide) == [B]


def test_a_grammar_that_was_slow_once_is_never_again_worked_out_by_a_step(made, woken, monkeypatch):
    monkeypatch.setattr(grammars, "_SLOW_MASK_SECONDS", -1)
    made.slow, free = TenantThreads(1, "test"), threading.Event()
    made.slow.submit(OWNER, lambda: free.wait(60))
    guide = made('start: "ab"', OWNER)([])
    assert allowed(guide) == [A]
    guide.accept([A])
    guide.prepare()
    assert guide.mask(0) is None and guide.behind and not woken.is_set()
    free.set()
    assert woken.wait(60) and not guide.behind and allowed(guide) == [B]


def test_a_grammar_that_fails_allows_nothing_and_says_why(made):
    guide = made("start: missing", OWNER)([])
    assert allowed(guide) == [] and "missing" in guide.error


@pytest.mark.parametrize("missing", [1, 2, 7])
def test_a_tokenizer_with_more_tokens_than_the_model_allows_only_the_models(missing):
    vocab_size = marked_tokenizer().get_vocab_size() - missing
    made = grammars.Grammars(served().card, vocab_size, lambda: None)
    guide = made(f'start: "a" <[{vocab_size - 1}-{vocab_size}]>', OWNER)([])
    assert allowed(guide) == [A]
    guide.accept([A])
    assert allowed(guide) == [vocab_size - 1] and len(guide.mask(0)) == len(made.nothing_allowed)
