"""The description of a format. The reader and the grammar both work from it, and so they agree.

Its strings are phrases (see phrases.py). A reply is laid out like this, and each part is optional:

    opener THOUGHT closer  TEXT  opening  CALL [between CALL]...  closing

where a CALL is:  head ARGUMENTS tail
"""

from dataclasses import dataclass
from functools import cached_property

from baton.router.formats.phrases import words


@dataclass(frozen=True)
class Notation:
    """Arguments that are written as one value in brackets, in JSON or in something like it."""

    start: str
    end: str
    quotes: tuple[str, ...]
    escapes: bool
    """A backslash can put a quote inside a string."""

    @property
    def phrases(self) -> tuple[str, ...]:
        return self.quotes


JSON = Notation("{", "}", ('"',), escapes=True)
PYTHON = Notation("(", ")", ('"""', "'''", '"', "'"), escapes=True)
"""As in `(city="Paris", days=2)`."""
GEMMA = Notation("{", "}", ('<|"|>',), escapes=False)
"""As in `{city:<|"|>Paris<|"|>,days:2}`."""


@dataclass(frozen=True)
class Tags:
    """Arguments that are written one by one, as `head VALUE closer`.

    A string has no quotes there, so only the tool's schema tells "7" from 7.
    """

    head: str
    closer: str
    string_type: str = ""
    """What the head's TYPE is for a string, if it has that slot."""
    other_types: tuple[str, ...] = ()
    escapes_keys: bool = False
    """A key is written as an XML attribute is, with &amp; and &quot;."""

    @property
    def start(self) -> str:
        return self.head

    @property
    def phrases(self) -> tuple[str, ...]:
        return (self.head, self.closer)


@dataclass(frozen=True)
class CallFormat:
    """One way to write tool calls."""

    opening: str
    heads: tuple[str, ...]
    """Any of these starts a call."""
    arguments: Notation | Tags | None
    """This is None for a short form that a function without arguments can take."""
    tail: str = ""
    between: str | None = None
    """This is None if the format has no way to put a second call right after the first."""
    closing: str = ""
    sloppy_heads: tuple[str, ...] = ()
    """Models have been seen to write these. The reader takes them, but a grammar does not."""
    enveloped: bool = False
    """The whole call is one JSON object, whose keys the reader takes in any order."""
    bare: bool = False
    """No marker announces a call, so one counts only at the start and only for an offered tool."""

    @cached_property
    def marker(self) -> str:
        """The word that a run of calls begins with."""
        return words(f"{self.opening} {self.heads[0]} {{")[0]

    @cached_property
    def markers_after_call(self) -> tuple[str, ...]:
        """These words follow calls. Punctuation is not among them."""
        after_call = words(f"{self.tail} {self.between or ''} {self.closing}")
        return tuple(word for word in after_call if len(word) > 2)

    @cached_property
    def phrases(self) -> tuple[str, ...]:
        """All of the format's fixed text."""
        inner = self.arguments.phrases if self.arguments else ()
        around = (self.opening, self.tail, self.between or "", self.closing)
        return (*around, *self.heads, *self.sloppy_heads, *inner)


@dataclass(frozen=True)
class ThoughtFormat:
    """One way to mark reasoning."""

    opener: str
    closer: str
    anywhere: bool = True
    """If this is false, the opener is also ordinary text, so it counts only at a reply's start."""
    asides: tuple[str, ...] = ()
    """These open other text that is not meant for the user, and so is reasoning too."""
    frames: tuple[str, ...] = ()
    """The family writes these around the parts of a reply. They are no part of its text."""
    sloppy_frames: tuple[str, ...] = ()
    """The reader takes these as frames too, but a grammar does not."""

    @cached_property
    def phrases(self) -> tuple[str, ...]:
        """All of the format's fixed text."""
        return (self.opener, self.closer, *self.asides, *self.frames, *self.sloppy_frames)


@dataclass(frozen=True)
class Family:
    """The formats that one family of models writes. A grammar prefers the earlier call formats."""

    name: str
    calls: tuple[CallFormat, ...]
    thought: ThoughtFormat
    aliases: tuple[str, ...] = ()
    """`--tool-call-parser` also takes these, which vLLM or SGLang use."""
    short_ids: bool = False
    """The family's calls have ids of nine letters and digits."""
