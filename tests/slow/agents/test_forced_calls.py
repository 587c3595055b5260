"""Random walks through the grammar of a forced call, in every family's format."""

import pytest

from tests.support.chat_models import TOOLS, job
from tests.support.families import FAMILIES, model_of, wander
from tests.support.trip import TRIP, assert_valid, tool


@pytest.mark.parametrize("family", [*FAMILIES, "smollm2"])
def test_a_forced_call_is_a_valid_call_on_any_model(family):
    def replies(seeds, **body):
        made = job(model_of(family), tools=[*TOOLS, tool("trip", TRIP)], **body)
        return [wander(made, seed)[1:] for seed in range(seeds)]

    required = replies(30, tool_choice="required")
    named = replies(3, tool_choice=TOOLS[0])
    single = replies(5, tool_choice="required", parallel_tool_calls=False)
    for content, calls in required + named + single:
        assert content == "" and calls
        assert_valid(calls)
    assert {name for _, calls in required for name, _ in calls} >= {"weather", "trip"}
    assert {(len(calls), calls[0][0]) for _, calls in named} == {(1, "weather")}
    assert {len(calls) for _, calls in single} == {1}
