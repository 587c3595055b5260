"""The schemas that pydantic and zod generate. tests/slow/agents also walks through their grammars."""

import json

import pytest

from baton.router.grammar.schema.validation import find_fault
from tests.support import schemas
from tests.support.grammars import Grammar


@pytest.mark.parametrize("library", ["pydantic", "zod"])
def test_a_value_that_the_library_accepts_can_be_written_and_is_valid(library):
    generated, values = getattr(schemas, f"{library}_schemas")(), getattr(schemas, f"{library}_values")()
    assert len(generated) >= 40
    replies = []
    for name, schema in generated.items():
        grammar = Grammar(schema)
        for value in values[name]:
            compact = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
            for text in (json.dumps(value).replace("/", r"\/"), compact):
                assert grammar.accepts(text) and find_fault(schema, text) == "", (name, text)
                replies.append((name, text))
    assert set(getattr(schemas, f"{library}_faults")(replies)) == {""}
