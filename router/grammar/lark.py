"""What a request demands of its output, written as one grammar in llguidance's Lark."""

import json
import re
from collections.abc import Callable, Mapping, Sequence

from baton.router.chat.message import END_THINK, THINK
from baton.router.chat.tool_formats import CallFormat
from baton.router.grammar.constraint import Constraint, Json, json_constraint

_NO_FORCING = '%llguidance {"no_forcing": true}'
"""Otherwise llguidance tokenizes forced text, turning a special token's spelling into the token."""


class GrammarWriter:
    """Collects the rules of one grammar.

    Each method adds rules and returns an expression that uses them. `finish` makes such an
    expression the start rule, and returns the grammar's text.
    """

    def __init__(self, token_of: Callable[[str], int | None]) -> None:
        self._token_of = token_of
        self._rules: list[str] = []

    def finish(self, body: str) -> str:
        return "\n".join([_NO_FORCING, f"start: {body}", "TEXT: /(?s:.*)/", *self._rules])

    def constraint(self, constraint: Constraint) -> str:
        return self._rule(constraint.rule)

    def json(self, schema: Json) -> str:
        return self.constraint(json_constraint("", schema))

    def after_thought(self, body: str, thinking: bool | None) -> str:
        """Put a <think> block before `body`. It is open already if True, and optional if None."""
        if thinking is False:
            return body
        thought = f'{self._text_up_to(END_THINK)} ("\\n" "\\n"?)?'
        if thinking:
            return f"{thought} ({body})"
        return f"({self._spell(THINK, [THINK])} {thought})? ({body})"

    def calls(self, form: CallFormat, functions: Mapping[str, Json], single: bool) -> str:
        """Match one or more calls, from just after the opener."""
        options = []
        for name, schema in functions.items():
            head = self._spell(form.head.replace("NAME", name), form.markers)
            tail = self._spell(form.tail, form.markers)
            options.append(f"{head} {self.json(schema)} {tail}")
        call = self._rule(" | ".join(options))
        more = "" if single else f"({self._spell(form.between, form.markers)} {call})*"
        start = f'" "? {self._spell(form.start, ())}' if form.start else ""
        return self._rule(f"{start} {call} {more} {self._spell(form.end, ())}")

    def opened(self, form: CallFormat, calls: str) -> str:
        opener = self._spell(form.opener, form.markers)
        return f"({opener})? {calls}" if form.bare and opener else f"{opener} {calls}"

    def text_or(self, form: CallFormat, calls: str) -> str:
        """Match any text, as long as whatever would be read as a call is one of `calls`."""
        after_text = f"{self._text_up_to(form.opener)} {calls}"
        if not form.bare:
            return f"TEXT | {after_text}"
        prose = self._rule(r"/\s*[^\s{](?s:.*)/", terminal=True)
        after_prose = f"{self._text_up_to(form.opener, prose)} {calls}"
        return f"{prose} | {after_prose} | {self.opened(form, calls)}"

    def _text_up_to(self, marker: str, text: str = "TEXT") -> str:
        name = f"r{len(self._rules)}"
        self._rules.append(f"{name}[lazy]: {text} {json.dumps(marker)}")
        token = self._token_of(marker)
        return name if token is None else f"({name} | {text} <[{token}]>)"

    def _spell(self, text: str, markers: Sequence[str]) -> str:
        """Match `text` exactly. A marker in it may also come as the model's own token for it."""
        any_marker = "|".join(map(re.escape, markers)) or "(?!)"
        parts = []
        for piece in filter(None, re.split(f"({any_marker})", text)):
            literal = json.dumps(piece)
            token = self._token_of(piece) if piece in markers else None
            parts.append(literal if token is None else f"({literal} | <[{token}]>)")
        return " ".join(parts)

    def _rule(self, expression: str, terminal: bool = False) -> str:
        name = f"{'R' if terminal else 'r'}{len(self._rules)}"
        self._rules.append(f"{name}: {expression}")
        return name
