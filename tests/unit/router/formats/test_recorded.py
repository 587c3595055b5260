"""Replies that others recorded from real models, read with no process. tests/slow/agents sends them through the API."""

import pytest

from tests.support.recorded import FIXTURES, MISSES, MODELS, assert_read_as_expected


@pytest.mark.parametrize("model", MODELS)
def test_recorded_replies_are_read_as_expected_whole_and_a_character_at_a_time(model):
    assert_read_as_expected(model, lambda text: [list(text)])


def test_the_misses_are_few_and_none_of_them_has_a_call():
    missed = [fixture for fixture in FIXTURES if fixture.id in MISSES]
    assert len(missed) == len(MISSES) <= 0.02 * len(FIXTURES)
    assert not [fixture.id for fixture in missed if fixture.expected and fixture.expected.tool_calls]
