"""Writing a grammar in llguidance's Lark, rule by rule."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise

from baton.protocol.errors import invalid
from baton.router.errors import ApiError
from baton.router.formats.phrases import SLOTS, parts
from baton.router.grammar.constraint import Constraint, escaped
from baton.router.limits import MAX_TOTAL_GRAMMAR_BYTES

TEXT = "TEXT"
"""This terminal matches any text, which cannot have a special token in it."""
LINE_BREAKS = r"\n{0,2}"
"""Models differ in whether a tag comes on the same line, the next, or after an empty one."""

_NO_FORCING = '%llguidance {"no_forcing": true}'
"""Otherwise llguidance tokenizes forced text, turning a special token's spelling into the token."""
_SLOT_PATTERNS = {
    "KEY": r'[^<>"\n]{1,64}',
    "WORD": r"[A-Za-z0-9_]{1,16}",
    "NEWLINE": r"\n?",
    "NOISE": "",
}
"""What a model may write in a slot that is not filled in. The reader takes all of this and more."""


def either(expressions: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(expressions))})"


def grammar_of(constraint: Constraint) -> str:
    """Return the grammar of an output that has nothing but what `constraint` demands."""
    writer = GrammarWriter({}, constraint.param)
    return writer.finish(writer.rule(constraint.rule))


@dataclass
class _Piece:
    """One lexeme of a phrase: a regular expression, and the token that spells it if there is one."""

    pattern: str
    token: int | None = None


def _space(space: str, following: str) -> str:
    if following[:1].isalnum():
        return escaped(space)  # Without it, the next word could be taken for more of a name.
    return LINE_BREAKS if space == "\n" else f"(?:{escaped(space)})?"


def _sequence(pieces: list[_Piece]) -> str:
    """A marker may come as the model's own token for it, or spelled out."""
    return " ".join(
        f"/{piece.pattern}/" if piece.token is None else f"(/{piece.pattern}/ | <[{piece.token}]>)"
        for piece in pieces
    )


class GrammarWriter:
    """Collects the rules of one grammar.

    Each method adds rules and returns an expression that uses them. `finish` makes such an
    expression the start rule, and returns the grammar's text.
    """

    def __init__(self, tokens: Mapping[str, int], param: str) -> None:
        """`tokens` are the pieces of phrases that the model has as single tokens, longest first.

        Errors name the request parameter `param` as their cause.
        """
        self._param = param
        self._tokens = tokens
        self._token = re.compile(f"({'|'.join(map(re.escape, tokens)) or '(?!)'})")
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._count = 0
        self._size = 0

    def finish(self, body: str) -> str:
        return "\n".join([_NO_FORCING, f"start: {body}", f"{TEXT}: /(?s:.*)/", *self._lines])

    def new_name(self) -> str:
        """Reserve a rule's name, for a rule that is defined later or that refers to itself."""
        self._count += 1
        return f"r{self._count}"

    def define(self, name: str, expression: str) -> None:
        self._lines.append(f"{name}: {expression}")
        self._size += len(self._lines[-1])
        # The work is stopped here, since a schema's references and unions multiply.
        if self._size > MAX_TOTAL_GRAMMAR_BYTES:
            message = (
                f"The grammar of {self._param} may be at most {MAX_TOTAL_GRAMMAR_BYTES >> 20} MiB."
            )
            raise ApiError(invalid(message, self._param, "invalid_grammar"))

    def rule(self, expression: str) -> str:
        return self._shared("rule", expression)

    def terminal(self, expression: str) -> str:
        return self._shared("terminal", expression)

    def spell(self, phrase: str, **slots: str) -> str:
        """Match a phrase. `slots` has regular expressions for those of its slots that are known."""
        return _sequence(self._pieces(phrase, slots))

    def text_up_to(self, phrase: str, text: str = TEXT) -> str:
        """Match the terminal `text`, as far as the first `phrase`, and then that phrase."""
        pieces = self._pieces(phrase, {})
        spelled = self._shared("lazy", f"{text} /{''.join(each.pattern for each in pieces)}/")
        tokens_at = [at for at, piece in enumerate(pieces) if piece.token is not None]
        if not tokens_at:
            return spelled
        # The text is over when the phrase's first token comes.
        at = tokens_at[0]
        if at:
            text = self.terminal(f"{text} /{''.join(each.pattern for each in pieces[:at])}/")
        return either([spelled, f"{text} <[{pieces[at].token}]> {_sequence(pieces[at + 1 :])}"])

    def _pieces(self, phrase: str, slots: Mapping[str, str]) -> list[_Piece]:
        """Split a phrase at its whitespace and at its tokens.

        The lexer never backs up, so one phrase must not be able to run on into another's space.
        """
        pieces = [_Piece("")]
        for part, following in pairwise([*parts(phrase), ""]):
            if part in SLOTS:
                pieces[-1].pattern += slots[part] if part in slots else _SLOT_PATTERNS[part]
            elif part.isspace():
                pieces += [_Piece(_space(part, following)), _Piece("")]
            else:
                for text in self._token.split(part):
                    if text in self._tokens:
                        pieces += [_Piece(escaped(text), self._tokens[text]), _Piece("")]
                    else:
                        pieces[-1].pattern += escaped(text)
        return [piece for piece in pieces if piece.pattern]

    def _shared(self, kind: str, expression: str) -> str:
        """Name an expression, once however often it is used."""
        if (kind, expression) not in self._names:
            name = self.new_name().upper() if kind == "terminal" else self.new_name()
            self._names[kind, expression] = name
            self.define(f"{name}[lazy]" if kind == "lazy" else name, expression or '""')
        return self._names[kind, expression]
