"""What the grammar of a JSON schema allows, and what is left to the validator."""

import json

import pytest
from llguidance import LLMatcher, LLTokenizer

from baton.router.grammar.constraint import json_constraint
from baton.router.grammar.schema.validation import find_fault
from tests.support.grammars import Grammar


def typed(name):
    return lambda **keywords: {"type": name} | keywords


string, number, integer, array, obj = map(typed, ["string", "number", "integer", "array", "object"])
NULL = {"type": "null"}
ABC = dict.fromkeys("abc", NULL)
CAT = obj(properties={"kind": {"const": "cat"}, "x": NULL})
DOG = obj(properties={"kind": {"const": "dog"}, "y": NULL})
TAG = {"required": ["kind"]}
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}


def having(*names):
    return json.dumps(dict.fromkeys(names))


# Each has a schema, texts that are valid, and texts that are not.
ENFORCED = {
    "escapes": (string(), [r'"Z\u00fcrich"', r'"\ud83d\uDE00"', r'"\u0061\/b"', '"\x7f"'], [r'"\x41"', '"\n"']),
    "escapes in any object": (obj(), [r'{"\u00fc\/": ["\u00FC", 1e-05]}'], ["[]"]),
    "an escape counts once": (string(maxLength=1), [r'"\ud83d\ude00"', r'"\/"'], [r'"\u00fc\u00fc"']),
    "escapes in an enum": ({"enum": ["ü/", "a<"]}, [r'"\u00fc\/"', '"ü/"', r'"a\u003c"'], [r'"\u00fd/"']),
    "escapes in a pattern": (string(pattern="^[à-ü😀]+$"), [r'"\u00fc\ud83d\ude00"'], [r'"\u00fd"']),
    "escapes in a format": (string(format="uri"), [r'"http:\/\/a\/?b\u0026c"'], ['"a"']),
    "an escaped name": (obj(properties={"ü": NULL}), [r'{"\u00fc": null}', '{"u": 1}'], [r'{"\u00fc": 1}']),
    "a name in disguise": (obj(properties=ABC), ['{"d": 1}'], [r'{"\u0061": 1}']),
    "a match in disguise": (obj(patternProperties={"^a": NULL}), ['{"d": 1}'], [r'{"\u0061": 1}']),
    "a long enum": ({"enum": [f"é{n}" for n in range(3000)]}, ['"é7"', r'"\u00e92999"'], ['"é3000"']),
    "bounds": (number(minimum=-1, maximum=1), ["1e-05", "-0.5", "-0.0", "1.0E+0"], ["1.01", "2e0", "-1e1"]),
    "open bounds": (number(exclusiveMinimum=0, exclusiveMaximum=1e-3), ["9.9e-4"], ["0", "0e1", "1e-3"]),
    "draft 4's bounds": (DRAFT_4 | integer(minimum=1, exclusiveMinimum=True), ["2"], ["1"]),
    "int64": (integer(minimum=-(2**63), maximum=2**63 - 1), [str(-(2**63)), str(2**63 - 1)], [str(2**63)]),
    "double": (number(maximum=1.7976931348623157e308), ["1.7976931348623157e+308"], ["1.8e308", "9" * 309]),
    "cents": (number(multipleOf=0.01), ["0.07", "1.500", "5e-2", "1.23e0"], ["0.001", "5e-3", "9.e-2"]),
    "quarters": (number(multipleOf=0.25), ["-1.5", "10.0", "7.5e-1"], ["1.3", "1.3e0"]),
    "threes": (number(multipleOf=3), ["6.0", "-3003", "1.2e1"], ["4", "1e5"]),
    "listed numbers": (number(enum=[1, 1e-05, 7], maximum=5), ["1.0", "1e-05", "0.00001"], ["7", "2"]),
    "leap years": (string(format="date"), ['"2024-02-29"', '"2000-02-29"'], ['"2023-02-29"', '"1900-02-29"']),
    "a leap day's time": (string(format="date-time"), ['"2024-02-29T00:00:00Z"'], ['"2023-02-29T00:00:00Z"']),
    "uuid4": (string(format="uuid4"), ['"00000000-0000-4000-8000-000000000000"'], ['"0"']),
    "an unknown format": (string(format="path", maxLength=2), ['"/a"'], ['"/ab"']),
    "Decimal": (string(pattern=r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"), ['"1.50"', '"-.5"'], ['""', '"-."', r'"\u002e"']),
    "look-aheads": (string(pattern=r"^(?=.*\d)(?!.*x).+$"), ['"a1"'], ['"a"', '"x1"']),
    "anchors in options": (string(pattern="(^|,)a($|,)"), ['"a"', '"b,a,c"'], ['"ba"', '"ab"']),
    "ASCII classes": (string(pattern=r"^\d\w$"), ['"1a"'], ['"٣a"', '"1é"', r'"1a\n"']),
    "ECMA's classes": (string(pattern=r"^(?<n>\p{L})\s[^].$"), [r'"é\ufeff\n😀"'], ['"1 ab"', r'"a a\r"']),
    "Rust's spellings": (string(pattern=r"(?ix) \A [[:alpha:]] \x{e9} \z"), ['"aÉ"'], ['"1é"']),
    "a tag": ({"oneOf": [CAT | TAG, DOG | TAG]}, ['{"kind": "dog"}'], ["{}", '{"kind": "dog", "y": 1}']),
    "a tag beside a type": (obj(oneOf=[CAT, DOG], **TAG), ['{"kind": "cat"}'], ["{}", "1"]),
    "a tag with a default": (
        {"oneOf": [CAT, DOG], "discriminator": {"propertyName": "kind"}},
        ['{"kind": "cat"}'],
        ["{}"],
    ),
    "different types": ({"oneOf": [string(), integer(), {"const": 0.5}]}, ['""', "1", "0.5"], ["1.5"]),
    "never": (obj(properties={"a": {"not": {}}, "b": NULL}), [having("b")], [having("a")]),
    "never, by reference": (
        array(items={"$ref": "#/$defs/a"}) | {"$defs": {"a": obj(required=["b"], properties={"b": False})}},
        ["[]"],
        ["[{}]"],
    ),
    "an option with no value": ({"anyOf": [integer(minimum=0.2, maximum=0.8), NULL]}, ["null"], ["0"]),
    "not a type": ({"not": {"type": ["null", "number"]}}, ['""'], ["null", "1"]),
    "a set of an enum": (
        array(items={"enum": [1, "a", None]}, uniqueItems=True, minItems=2, maxItems=2),
        ['["a", 1]'],
        ["[1, 1]", "[1]", '[1, "a", null]'],
    ),
    "a tuple": (array(prefixItems=[NULL, integer()], items=False, minItems=1), ["[null]"], ["[]", "[null, 1, 1]"]),
    "draft 7's tuple": (array(items=[NULL], additionalItems=integer()), ["[null, 1]"], ["[null, null]"]),
    "names": (obj(propertyNames={"pattern": "^x"}), [having("xa")], [having("a")]),
    "names by pattern": (
        obj(patternProperties={"^x": NULL}, additionalProperties=integer()),
        ['{"x": null, "y": 1}'],
        ['{"x": 1}', having("y")],
    ),
    "counted properties": (
        obj(properties=ABC, minProperties=2, maxProperties=2, additionalProperties=False),
        [having("a", "c")],
        ["{}", having("b"), having("a", "b", "c")],
    ),
    "allOf": ({"allOf": [obj(properties=ABC), {"required": ["b"]}]}, [having("a", "b")], [having("a")]),
    "a listed object": ({"const": {"a": [1, {}]}}, ['{"a": [1, {}]}'], ['{"a": [1]}', "{}"]),
    "recursion with a sibling": (array(items={"$ref": "#", "maxItems": 1}), ["[[[]], []]"], ["[[[], []]]"]),
    "ids and anchors": (
        {"$id": "urn:a", "$ref": "urn:b#c", "$defs": {"b": {"$id": "urn:b", "$defs": {"c": NULL | {"$anchor": "c"}}}}},
        ["null"],
        ["1"],
    ),
    "an escaped pointer": ({"$ref": "#/x/a~1%20b", "x": {"a/ b": NULL}}, ["null"], ["1"]),
    "another type's keyword": (string(required=True), ['""'], ["1"]),
    "x-guidance": (array(maxItems=1) | {"x-guidance": {"whitespace_flexible": True}}, ["[1]"], ["[1, 2]"]),
}


@pytest.mark.parametrize(("schema", "valid", "invalid"), ENFORCED.values(), ids=ENFORCED)
def test_a_grammar_and_the_validator_allow_what_the_schema_does(schema, valid, invalid):
    grammar = Grammar(schema)
    assert grammar.unenforced is None
    assert [text for text in valid + invalid if grammar.accepts(text)] == valid
    assert [text for text in valid + invalid if not find_fault(schema, text)] == valid
    assert [text for text in map(grammar.wander, range(3)) if text and find_fault(schema, text)] == []


# Each has a schema, a valid text, one that only the validator refuses, its keyword, and one that the grammar does.
VALIDATED = {
    "a set": (array(items=number(), uniqueItems=True), "[1, 2]", "[1, 1.0]", "uniqueItems", "[true]"),
    "lenient": ({"uniqueItems": True, "x-guidance": {"lenient": True}}, "[1, true]", "[{}, {}]", "uniqueItems", "x"),
    "options that overlap": ({"oneOf": [CAT, DOG]}, '{"kind": "cat"}', "{}", "oneOf", '{"kind": "cow"}'),
    "not": (string(**{"not": {"const": "a"}}), '"b"', '"a"', "not", "1"),
    "not an integer": ({"not": integer()}, "1.5", "1.0", "not", "x"),
    "if": (integer(**{"if": {"minimum": 5}, "then": {"const": 7}}), "7", "6", "const", "0.5"),
    "contains": (array(contains=NULL, maxItems=1), "[null]", "[1]", "contains", "[null, 1]"),
    "dependencies": (obj(dependencies={"a": ["b"]}), having("a", "b"), having("a"), "required", "1"),
    "unevaluated": (obj(properties=ABC, unevaluatedProperties=False), "{}", having("d"), "unevaluatedProperties", "1"),
    "a name twice": (obj(minProperties=2), having("a", "b"), '{"a": 1, "a": 1}', "minProperties", having("a")),
    "two patterns": (
        obj(patternProperties={r"^\p{Lu}": integer(), "z$": integer(minimum=1)}),
        '{"Éz": 1}',
        '{"Éz": 0}',
        "minimum",
        having("É"),
    ),
    "a look-behind": (string(pattern="^[ab]+(?<!ab+)$"), '"ba"', '"abb"', "pattern", '"c"'),
    "a backreference": (string(pattern=r"^(a|b)?c\1$"), '"c"', '"acb"', "pattern", '"acc"'),
    "a negated boundary": (string(pattern=r"^(?!a\b)[a ]+$"), '"aa"', '"a a"', "pattern", '"b"'),
    "a counted look-ahead": (string(pattern=r"^(?=.*\d)\w{1,64}$"), '"a1"', '"a"', "pattern", '"1 "'),
    "an odd step": (number(multipleOf=0.07), "0.21", "0.22", "multipleOf", "0.211"),
}


@pytest.mark.parametrize(("schema", "valid", "caught", "keyword", "masked"), VALIDATED.values(), ids=VALIDATED)
def test_only_what_no_grammar_can_hold_is_left_to_the_validator(schema, valid, caught, keyword, masked):
    grammar = Grammar(schema)
    assert grammar.unenforced is schema
    assert [grammar.accepts(text) for text in (valid, caught, masked)] == [True, True, False]
    assert find_fault(schema, valid) == ""
    assert f'does not meet "{keyword}"' in find_fault(schema, caught)


def test_json_is_on_one_line_in_the_schemas_order_and_an_integer_is_only_digits():
    grammar = Grammar(obj(properties={"a": integer(), "b": NULL}) | {"x-guidance": {"whitespace_flexible": True}})
    assert grammar.accepts('{"a":1,"b": null}')
    others = ['{"a":  1}', '{\n"a": 1}', '{"b": null, "a": 1}', '{"a": 1.0}', '{"a": 1e3}']
    assert list(filter(grammar.accepts, others)) == []


def test_a_model_that_is_at_a_loss_cannot_escape_plain_letters_or_write_a_mantissa_forever():
    grammar = Grammar(obj(properties={"a": number(maximum=1)}, additionalProperties=False))
    assert grammar.accepts('{"a": 5.5555555555555555e-001}')
    others = [r'{"\u0061": 1}', '{"a": 5.55555555555555555e-1}', '{"a": 5e-0001}', '{"a": 1e-324}']
    assert list(filter(grammar.accepts, others)) == []


def test_an_object_whose_names_are_all_taken_allows_no_comma():
    grammar = Grammar(obj(propertyNames={"enum": ["a"]}, required=["a"], additionalProperties=NULL))
    assert [json.loads(grammar.wander(seed)) for seed in range(10)] == [{"a": None}] * 10


def test_rules_can_be_options_of_a_larger_grammar_with_text_around_them():
    schemas = [CAT | TAG, DOG | TAG, integer(multipleOf=7), array(items={"enum": [1, 2]}, uniqueItems=True)]
    options = " | ".join(json_constraint("", schema).rule for schema in schemas)
    matcher = LLMatcher(LLTokenizer("byte"), f'start: ("<a>" value "</a>")+\nvalue: {options}', log_level=0)
    text = b'<a>{"kind": "dog"}</a><a>{"kind": "cat"}</a><a>14</a><a>[2, 1]</a><a>[1, 1'
    assert matcher.try_consume_tokens(list(text)) == len(text) - 1


def test_unions_that_would_multiply_without_end_are_relaxed():
    schema = obj(allOf=[{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(30)])
    assert json_constraint("", schema).unenforced is schema


def test_a_grammar_grows_in_step_with_its_schema():
    def size(count):
        properties = {f"p{n:04}": {"$ref": "#/$defs/a"} for n in range(count)}
        return len(json_constraint("", obj(properties=properties) | {"$defs": {"a": obj(properties=ABC)}}).rule)

    assert 5 * size(100) < size(1000) < 12 * size(100)
