"""Random schemas, whose grammars are compared with exact arithmetic, with `re` and with jsonschema."""

import itertools
import json
import random
import re
from decimal import Decimal
from fractions import Fraction

import jsonschema

from baton.router.grammar.constraint import REFUSAL, json_constraint
from baton.router.grammar.schema.validation import find_fault
from tests.support.grammars import Grammar

STEPS = [0.001, 0.01, 0.1, 0.125, 0.25, 0.3, 0.5, 1, 1.5, 2, 3, 5, 7, 16, 20, 25, 60, 100, 5e-7]
COMPARISONS = {
    "minimum": lambda value, bound: value >= bound,
    "maximum": lambda value, bound: value <= bound,
    "exclusiveMinimum": lambda value, bound: value > bound,
    "exclusiveMaximum": lambda value, bound: value < bound,
    "multipleOf": lambda value, step: value % step == 0,
}


def grammar_or_none(schema):
    """Return None for a schema that is refused because nothing can match it."""
    return None if f"{REFUSAL}nothing" in json_constraint("", schema).rule else Grammar(schema)


def number_conforms(schema, text):
    value = Fraction(text)
    met = all(COMPARISONS[key](value, Fraction(repr(bound))) for key, bound in schema.items() if key != "type")
    return met and (schema["type"] == "number" or value.denominator == 1)


def test_a_number_is_allowed_if_and_only_if_it_conforms():
    pick = random.Random(0)

    def some_number():
        digits = pick.choice([0, 1, 5, 9, 12, 99, 101, 125, 750, 999])
        return Decimal(digits * pick.choice([1, -1])).scaleb(pick.choice([-12, -7, -3, -2, -1, 0, 0, 1, 2, 9]))

    for _ in range(400):
        schema = {key: float(some_number()) for key in pick.sample(list(COMPARISONS)[:4], pick.randrange(3))}
        values = [some_number() for _ in range(30)] + [Decimal(repr(bound)) for bound in schema.values()]
        schema["type"] = pick.choice(["number", "number", "integer"])
        if pick.random() < 0.5:
            schema["multipleOf"] = pick.choice(STEPS)
        grammar = grammar_or_none(schema)
        for value in values:
            texts = [f"{value.normalize():f}"] + [f"{value.normalize():e}"] * (schema["type"] == "number")
            for text in texts:
                conforms, allowed = number_conforms(schema, text), bool(grammar and grammar.accepts(text))
                assert allowed == conforms or (allowed and grammar.unenforced), (schema, text)
                assert conforms == (not find_fault(schema, text)), (schema, text)
        for text in filter(None, [grammar.wander(seed, 40) for seed in range(10)] if grammar else []):
            assert grammar.unenforced or not find_fault(schema, text), (schema, text)


def some_pattern(pick, depth=2):
    items = []
    for _ in range(pick.randrange(4)):
        if depth and pick.random() < 0.3:
            opening = pick.choice(["(", "(?:", "(?=", "(?!"])
            inner = "|".join(some_pattern(pick, depth - 1) for _ in range(pick.randint(1, 2)))
            items.append(f"{opening}{inner})" + pick.choice(["", "?", "*"]) * (opening == "("))
        elif pick.random() < 0.3:
            items.append(pick.choice(["^", "$", r"\b", "(?<=a)"]))
        else:
            items.append(pick.choice(["a", "é", ".", "[^a]", r"\w", "/"]) + pick.choice(["", "", "*", "+?", "{0,2}"]))
    return "".join(items)


def test_a_pattern_allows_every_string_that_matches_and_others_only_if_it_says_so():
    pick = random.Random(0)
    strings = ["".join(letters) for length in range(4) for letters in itertools.product("aé/", repeat=length)]
    for _ in range(500):
        schema = {"type": "string", "pattern": some_pattern(pick)}
        grammar = Grammar({"anyOf": [schema, {"type": "null"}]})
        for string in strings:
            text = json.dumps(string, ensure_ascii=pick.random() < 0.5)
            matches, allowed = bool(re.search(schema["pattern"], string, re.ASCII)), grammar.accepts(text)
            assert allowed == matches or (allowed and grammar.unenforced), (schema, text)
            assert matches == (not find_fault(schema, text)), (schema, text)


def some_value(pick, depth=2):
    kind = pick.randrange(3 if depth else 1)
    if kind == 0:
        return pick.choice([None, True, 0, 1, 2, 0.5, "", "a", "ab"])
    if kind == 1:
        return [some_value(pick, depth - 1) for _ in range(pick.randrange(4))]
    return {name: some_value(pick, depth - 1) for name in "abc" if pick.random() < 0.5}


def some_schema(pick, depth=3):
    def inner():
        return some_schema(pick, depth - 1) if pick.random() < 0.9 else pick.random() < 0.5

    makers = {
        "type": lambda: pick.sample(["object", "array", "string", "integer", "number", "null"], 2),
        "enum": lambda: [some_value(pick, 1) for _ in range(3)],
        "required": lambda: ["a", "b"][: pick.randrange(3)],
        "uniqueItems": lambda: True,
        "minimum": lambda: 1,
    }
    for name in itertools.product(["min", "max"], ["Length", "Items", "Properties"]):
        makers["".join(name)] = lambda: pick.randrange(3)
    if depth:
        makers |= dict.fromkeys(["items", "additionalProperties", "propertyNames", "not"], inner)
        makers |= dict.fromkeys(["anyOf", "oneOf", "allOf", "prefixItems"], lambda: [inner(), inner()])
        makers["properties"] = lambda: {"a": inner(), "b": inner()}
        makers["patternProperties"] = lambda: {"^[bc]": inner()}
    return {key: makers[key]() for key in pick.sample(list(makers), pick.randint(1, 4))}


def orders(value):
    """Return `value` with the properties of its objects in every order."""
    if isinstance(value, list):
        return list(map(list, itertools.product(*map(orders, value))))
    if not isinstance(value, dict):
        return [value]
    return [
        dict(zip(names, items, strict=True))
        for names in itertools.permutations(value)
        for items in itertools.product(*(orders(value[name]) for name in names))
    ]


def test_a_schema_allows_every_valid_value_and_others_only_if_it_says_so():
    pick = random.Random(0)
    for _ in range(1000):
        schema = some_schema(pick)
        grammar, reference = grammar_or_none(schema), jsonschema.Draft202012Validator(schema)
        for value in (some_value(pick) for _ in range(20)):
            text, valid = json.dumps(value), reference.is_valid(value)
            assert valid == (not find_fault(schema, text)), (schema, text)
            if valid:
                assert grammar and any(grammar.accepts(json.dumps(each)) for each in orders(value)), (schema, text)
            elif grammar and not grammar.unenforced:
                assert not grammar.accepts(text), (schema, text)
        for text in filter(None, [grammar.wander(seed, 100) for seed in range(3)] if grammar else []):
            assert grammar.unenforced or not find_fault(schema, text), (schema, text)
