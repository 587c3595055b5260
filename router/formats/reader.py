"""Sorting a chat choice's text, as it arrives, into reasoning, content and tool calls."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from baton.router.chat.parsed import ParsedText
from baton.router.formats.calls import CallReader
from baton.router.formats.description import CallFormat, ThoughtFormat
from baton.router.formats.output import Output
from baton.router.formats.phrases import any_of
from baton.router.formats.scanner import Scanner, Waits
from baton.router.grammar.constraint import Json


@dataclass(frozen=True)
class Expected:
    """What the reader of one request's choices looks for."""

    thoughts: tuple[ThoughtFormat, ...] = ()
    open_thought: ThoughtFormat | None = None
    """The prompt has left this thought open, so the reply starts inside it."""
    calls: tuple[CallFormat, ...] = ()
    functions: Mapping[str, Json] = field(default_factory=dict)
    """The schema of each function's arguments, by the function's name."""
    single: bool = False
    """The reply ends after its first call."""
    eager: bool = False
    """A call is handed on as it is written, and not when it is complete."""
    short_ids: bool = False
    constrained: bool = False
    """A grammar holds the content, so whatever looks like markup inside that is only content."""

    def is_end_of_calls(self, text: str) -> bool:
        """Whether `text` is one of the markers that follow a call."""
        return any(text.strip() in form.markers_after_call for form in self.calls)

    @property
    def phrases(self) -> tuple[str, ...]:
        phrases = self.open_thought.phrases if self.open_thought else ()
        for thought in self.thoughts:
            phrases += thought.phrases
        for call in self.calls:
            phrases += call.phrases
        return phrases


class MessageReader:
    """Parses one choice's text, like vLLM's reasoning parser and tool call parser together."""

    def __init__(self, expected: Expected) -> None:
        self.thinking = expected.open_thought is not None
        self._expected = expected
        self._scan = Scanner()
        self._output = Output(bool(expected.calls), expected.eager, expected.short_ids)
        self._calls = CallReader(
            self._scan, self._output, expected.calls, expected.functions, expected.single
        )
        self._parser = self._reply()

    @property
    def in_call(self) -> bool:
        return self._output.in_call

    @property
    def has_called(self) -> bool:
        return self._output.calls > 0

    @property
    def done(self) -> bool:
        """Whether the one call that was allowed is complete."""
        return self._calls.done

    def add(self, text: str, finish_reason: str | None = None) -> ParsedText:
        """Read more text, and return what is now certain. The last piece has a finish reason.

        That is "length" whenever something other than the model has ended the reply.
        """
        self._scan.feed(text)
        next(self._parser, None)
        if finish_reason:
            # The parser learns of the end only once it has run out of text, whatever the split.
            self._scan.ended = True
            self._scan.cut = finish_reason == "length"
            next(self._parser, None)
            self._output.finish()
        return self._output.take()

    def _reply(self) -> Waits[None]:
        thought = self._expected.open_thought
        if thought is None:
            openers = {each.opener: each for each in self._expected.thoughts}
            found = yield from self._scan.accept(*openers)
            thought = openers[found.phrase] if found else None
        elif thought.frames and (yield from self._scan.peek(*thought.frames)):
            # The model has passed over the thought that its prompt opened.
            thought = None
            self.thinking = False
        if thought:
            yield from self._thought(thought)
        yield from self._calls.read_bare()
        yield from self._content()

    def _thought(self, form: ThoughtFormat) -> Waits[None]:
        scan = self._scan
        write = self._output.reasoning
        self.thinking = True
        drafts = self._calls.starts.marked
        found = yield from scan.until(any_of(*drafts, form.closer), write)
        if found and found.phrase in drafts:
            # A call in a thought is only a draft, unless the model ends its turn without closing
            # the thought. That is not known yet, so the rest is held.
            held: list[str] = []
            found = yield from scan.until(any_of(form.closer), held.append)
            if found is None and not scan.cut:
                scan.unread("".join(held))
                return
            write("".join(held))
        if found is None:
            write(scan.rest())
            return
        scan.skip(found)
        self.thinking = False

    def _content(self) -> Waits[None]:
        scan = self._scan
        starts = self._calls.starts
        thoughts = [each for each in self._expected.thoughts if each.anywhere]
        openers = {opener: each for each in thoughts for opener in (each.opener, *each.asides)}
        frames = [frame for each in thoughts for frame in each.frames + each.sloppy_frames]
        markup = (*starts.marked, *starts.empty_runs, *openers, *frames)
        while not self.done:
            if self._expected.constrained and not (yield from scan.peek(*markup)):
                markup = tuple(frames)
            found = yield from scan.until(any_of(*markup), self._output.content)
            if found is None:
                rest = scan.rest()
                if not (scan.cut and self._is_cut_markup(rest, frames)):
                    self._output.content(rest)
                return
            if found.phrase in starts.marked:
                yield from self._calls.read(found, starts.marked[found.phrase])
                continue
            scan.skip(found)
            if found.phrase in openers:
                yield from self._thought(openers[found.phrase])

    def _is_cut_markup(self, rest: str, frames: list[str]) -> bool:
        """Whether an unfinished phrase has come far enough that it cannot be ordinary text."""
        return rest.startswith(self._calls.starts.markers) or (bool(frames) and "|>" in rest)
