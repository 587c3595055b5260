"""The grammar of a chat reply: its thought, and then its content or its calls."""

from collections.abc import Mapping, Sequence

from baton.router.formats.description import CallFormat, ThoughtFormat
from baton.router.formats.reader import Expected
from baton.router.grammar.arguments import arguments_rule
from baton.router.grammar.constraint import Constraint, Json, escaped
from baton.router.grammar.lark import LINE_BREAKS, TEXT, GrammarWriter, either

_MOST_FRAMES_IN_A_ROW = 3


class ReplyGrammar:
    """Writes one grammar, by either of its two public methods.

    Both take `schemas`, which has the schema of each function that may be called, by its name.
    """

    def __init__(
        self, writer: GrammarWriter, expected: Expected, first_thought: ThoughtFormat | None
    ) -> None:
        """The reply may begin with `first_thought`."""
        self._writer = writer
        self._expected = expected
        self._first_thought = first_thought
        frames = [writer.spell(frame) for form in expected.thoughts for frame in form.frames]
        self._frame = writer.rule(either(frames)) if frames else ""
        self._arguments: dict[tuple[object, str], str] = {}

    def only(
        self,
        formats: Sequence[CallFormat],
        schemas: Mapping[str, Json],
        content: Constraint | None = None,
    ) -> str:
        """Allow calls, or content that meets a constraint, and nothing else."""
        options = [self._writer.rule(content.rule)] if content else []
        for form in _one_for_each_marker(formats) if schemas else ():
            opening = self._writer.spell(form.opening)
            space = "" if form.bare else f"/{LINE_BREAKS}/"
            options.append(f"{space} {opening} {self._calls(form, schemas)}")
        return self._finish(f"{self._frames()} {either(options)} {self._frames()}")

    def text_or(self, formats: Sequence[CallFormat], schemas: Mapping[str, Json]) -> str:
        """Allow any text, as long as whatever would be read as a call meets its schema."""
        writer = self._writer
        formats = _one_for_each_marker(formats)
        text = TEXT
        # A reply that begins as a bare call does must be one.
        bare_starts = "".join(escaped(form.marker[0]) for form in formats if form.bare)
        if bare_starts:
            text = writer.terminal(rf"/\s*[^\s{bare_starts}](?s:.*)/")
        options = [text]
        for form in formats:
            calls = self._calls(form, schemas)
            if form.bare or bare_starts:
                options.append(f"{writer.spell(form.opening)} {calls}")
            if not form.bare:
                rest_of_opening = writer.spell(form.opening.partition(form.marker)[2])
                options.append(f"{writer.text_up_to(form.marker, text)} {rest_of_opening} {calls}")
        framed_text = f"({TEXT} {self._frame})*" if self._frame else ""
        return self._finish(f"{framed_text} {either(options)} {self._frames()}")

    def _finish(self, body: str) -> str:
        writer = self._writer
        thought = self._expected.open_thought or self._first_thought
        if thought is None:
            return writer.finish(body)
        rest_of_thought = f"{writer.text_up_to(thought.closer)} /{LINE_BREAKS}/"
        if self._expected.open_thought:
            return writer.finish(f"{rest_of_thought} {body}")
        opener = f"/{LINE_BREAKS}/ {writer.spell(thought.opener)}"
        return writer.finish(f"({opener} {rest_of_thought})? {body}")

    def _frames(self) -> str:
        return f"{self._frame}{{0,{_MOST_FRAMES_IN_A_ROW}}}" if self._frame else ""

    def _calls(self, form: CallFormat, schemas: Mapping[str, Json]) -> str:
        """Match one or more calls, from just after the opening."""
        writer = self._writer
        assert form.arguments is not None
        options = []
        for name, schema in schemas.items():
            heads = [writer.spell(head, NAME=escaped(name)) or '""' for head in form.heads]
            if (form.arguments, name) not in self._arguments:
                rule = arguments_rule(writer, form.arguments, schema)
                self._arguments[form.arguments, name] = rule
            options.append(f"{either(heads)} {self._arguments[form.arguments, name]}")
        call = writer.rule(f"{either(options)} {writer.spell(form.tail)}")
        more = ""
        if form.between is not None and not self._expected.single:
            more = f"({writer.spell(form.between)} {call})*"
        return writer.rule(f"{call} {more} {writer.spell(form.closing)}")


def _one_for_each_marker(formats: Sequence[CallFormat]) -> list[CallFormat]:
    """Keep the first of the formats that begin alike, since the others are slips of it."""
    first: dict[str, CallFormat] = {}
    for form in formats:
        first.setdefault(form.marker, form)
    return list(first.values())
