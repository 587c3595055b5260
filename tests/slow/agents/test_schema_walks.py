"""Random walks through the grammars of generated schemas, judged by the libraries themselves.

With -s, it prints how many replies Baton's validator refused.
"""

import json
import math
import unicodedata
from collections import Counter
from decimal import Decimal

import pytest

from baton.router.grammar.schema.validation import find_fault
from tests.support import schemas
from tests.support.grammars import Grammar

WALKS = 100


def why_stricter(name, text, fault):
    """Say why a library refuses a reply that its own schema allows, or return None."""
    numbers = []
    value = json.loads(text, parse_float=numbers.append)
    if any(math.isinf(float(each)) or (Decimal(each) and not float(each)) for each in numbers):
        return "a double holds the number only as infinity or as 0"
    if name == "decimal" and isinstance(value, str):
        return "Decimal's schema allows any string"
    if name == "duration" and "valid duration" in fault and ("too large" in fault or "exceed" in fault):
        return "a timedelta has a largest value, and the format has none"
    if name in ("letters", "emoji") and any(unicodedata.category(letter) == "Cn" for letter in value):
        return "its Unicode is older than Baton's"
    return None


@pytest.mark.parametrize("library", ["pydantic", "zod"])
def test_every_finished_reply_validates_in_the_library_or_is_refused(library):
    passed, refused, stricter = [], Counter(), Counter()
    for name, schema in getattr(schemas, f"{library}_schemas")().items():
        grammar = Grammar(schema)
        texts = list(filter(None, map(grammar.wander, range(WALKS))))
        assert len(texts) > WALKS / 2, name
        for text in texts:
            if fault := find_fault(schema, text):
                assert grammar.unenforced, (name, text, fault)
                refused[name] += 1
            else:
                passed.append((name, text))
    for (name, text), fault in zip(passed, getattr(schemas, f"{library}_faults")(passed), strict=True):
        if fault:
            reason = why_stricter(name, text, fault)
            assert reason, (name, text, fault)
            stricter[reason] += 1
    finished = len(passed) + refused.total()
    print(f"\n{library}: {finished} replies. Refused: {dict(refused)}. The library is stricter: {dict(stricter)}")
    assert refused.total() < finished / 20
