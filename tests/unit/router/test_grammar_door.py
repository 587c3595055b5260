"""The router's checks of a grammar and of a finished reply, in their real processes."""

import json

import pytest

from baton.router.errors import ApiError
from baton.router.grammar import door as door_module
from baton.router.grammar.constraint import json_constraint
from baton.router.grammar.door import GrammarDoor
from baton.router.tenants.tenant import Tenant
from baton.router.tenants.turns import Turns
from tests.support.grammars import BACKTRACKS, door_loop

pytestmark = pytest.mark.slow

TENANT = Tenant()
TAGS = {"properties": {"tags": {"items": {"uniqueItems": True}}}}


@pytest.fixture(scope="module")
def run():
    with door_loop() as run:
        yield run


@pytest.fixture(scope="module")
def door():
    return GrammarDoor()


def grammar(schema):
    return f'start: "a" | {json_constraint("", schema).rule}'


def chain(length, link):
    definitions = {str(n): link({"$ref": f"#/$defs/{n + 1}"}) for n in range(length)}
    return {"$ref": "#/$defs/0", "$defs": definitions | {str(length): {}}}


REFUSED = {
    "type": ({"uniqueItems": True, "items": {"type": "`wizard`"}}, "Invalid type: 'wizard'"),
    "count": ({"not": {"minLength": -1}}, "minLength must be an integer that is not negative"),
    "step": ({"multipleOf": 0}, "multipleOf must be greater than 0"),
    "infinity": ({"maximum": float("inf")}, "inf is not a JSON number"),
    "subschema": ({"items": 1}, "a schema must be an object or a boolean"),
    "pattern": ({"pattern": "(a"}, "the pattern '(a' cannot be read: a ( is not closed"),
    "remote": ({"if": {"$ref": "other.json"}}, "$ref other.json is remote, and Baton does not fetch schemas"),
    "dangling": ({"$ref": "#/$defs/a"}, "$ref #/$defs/a points to nothing"),
    "circular": ({"allOf": [{"$ref": "#"}]}, "a $ref leads back to itself"),
    "endless": ({"type": "array", "items": {"$ref": "#"}, "minItems": 1}, "nothing can match it"),
    "deep": (chain(200, dict), "it is too deeply nested"),
    "large": ({"anyOf": [{"multipleOf": n} for n in range(1, 200)]}, "it is too large"),
}


@pytest.mark.parametrize(("schema", "verdict"), REFUSED.values(), ids=REFUSED)
def test_a_bad_schema_spoils_any_grammar_that_holds_it_and_the_verdict_says_why(run, door, schema, verdict):
    assert run(door.verdict(grammar(schema), TENANT)) == verdict


def test_a_schema_as_deep_as_a_request_can_be_compiles(run, door):
    schema = chain(64, lambda inner: {"type": "object", "properties": {"a": inner, "b": {}}})
    assert run(door.verdict(grammar(schema), TENANT)) == ""


@pytest.mark.parametrize(
    ("schema", "text", "fault"),
    [
        (TAGS, '{"tags": [[1, 2]]}', ""),
        (TAGS, '{"tags": [[], [1, 2, 1]]}', '$.tags[1] does not meet "uniqueItems": items 0 and 2 are equal'),
        ({"oneOf": [{}, {}]}, "1", '$ does not meet "oneOf": it matches more than one option'),
        ({}, "NaN", "it is not JSON: NaN is not a number"),
        ({"multipleOf": 0.1, "exclusiveMinimum": 0}, "3e999999999", ""),
        ({"multipleOf": 0.1}, "3e-999999999", '$ does not meet "multipleOf"'),
        ({"uniqueItems": True}, json.dumps([{"a": n} for n in range(20_000)]), ""),
        ({"items": {"$ref": "#"}}, "[" * 500 + "]" * 500, ""),
    ],
    ids=["valid", "twice", "both options", "not JSON", "huge", "tiny", "long", "deep"],
)
def test_a_fault_names_its_place_and_its_keyword(run, door, schema, text, fault):
    assert run(door.validate(schema, text, TENANT)) == fault


def test_a_reply_is_validated_while_no_grammar_can_be_compiled(run, door, monkeypatch):
    monkeypatch.setattr(door_module, "MAX_WAITING_GRAMMARS", 0)
    monkeypatch.setattr(door._compilers, "_turns", Turns(0))
    with pytest.raises(ApiError, match="waiting to be compiled"):
        run(door.verdict('start: "new"', TENANT))
    assert run(door.validate(TAGS, "{}", TENANT)) == ""


def test_a_reply_that_cannot_be_validated_is_not_passed(run, door):
    with pytest.raises(ApiError, match="could not be checked") as raised:
        run(door.validate({"$ref": "other.json"}, "1", TENANT))
    assert raised.value.failure.status == 503


def test_a_validation_that_passes_its_deadline_leaves_no_answer_for_the_next(run, door, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ApiError, match="no validator answered"):
        patch.setattr(door_module, "_VALIDATION_SECONDS", 0.1)
        run(door.validate(*BACKTRACKS, TENANT))
    assert run(door.validate(TAGS, "{}", TENANT)) == ""
