"""Reading tool calls. Text that only resembles a call is given back as content."""

import itertools
import json
import re
from collections.abc import Mapping
from functools import cache

from baton.router.chat.parsed import NAME_PATTERN
from baton.router.formats.arguments import read_arguments, read_malformed, read_to_bracket
from baton.router.formats.description import CallFormat
from baton.router.formats.output import Output
from baton.router.formats.phrases import Found
from baton.router.formats.scanner import Scanner, Waits
from baton.router.grammar.constraint import Json

_NAMED = re.compile(rf'"name"\s*:\s*"({NAME_PATTERN})"')
_ARGUMENT_KEYS = ("arguments", "parameters", "args")


class CallStarts:
    """The phrases that start a call in some formats, each with the format that it belongs to."""

    def __init__(self, formats: tuple[CallFormat, ...]) -> None:
        self.bare: dict[str, CallFormat] = {}
        """These count only at the start of the content."""
        self.marked: dict[str, CallFormat] = {}
        self.following: dict[CallFormat, dict[str, CallFormat]] = {}
        """After a call in one format, these start the next."""
        for form in formats:
            first = self.bare if form.bare else self.marked
            siblings = [other for other in formats if other.opening == form.opening]
            self.following[form] = {}
            for head in _heads(form):
                first.setdefault(f"{form.opening} {head}", form)
            for other in siblings if form.between is not None else ():
                # Models put any of these between two JSON objects.
                betweens = (form.between, *("", ",") * other.enveloped)
                for between, head in itertools.product(betweens, _heads(other)):
                    self.following[form].setdefault(f"{between} {head}", other)
        marked = [form for form in formats if not form.bare]
        self.markers = tuple(form.marker for form in marked)
        self.empty_runs = tuple(f"{form.opening} {form.closing}" for form in marked if form.closing)
        """A model sometimes opens a run of calls, and then closes it with none in it."""


call_starts = cache(CallStarts)


def _heads(form: CallFormat) -> tuple[str, ...]:
    """An enveloped call can begin with any key, so its brace is the last resort."""
    heads = form.heads + form.sloppy_heads
    return (*(f"{head} {{" for head in heads), "{") if form.enveloped else heads


class CallReader:
    """Reads runs of calls from `scan` into `output`.

    Once a function is named and its arguments have begun, the text is a call and never content.
    If the model wrote it badly, its arguments are not valid JSON, and a client will say so to the
    model. If `max_tokens` cut it short, it is never finished.
    """

    def __init__(
        self,
        scan: Scanner,
        output: Output,
        formats: tuple[CallFormat, ...],
        functions: Mapping[str, Json],
        single: bool,
    ) -> None:
        """`functions` has the schema of each offered function's arguments, by its name."""
        self.starts = call_starts(formats)
        self.done = False
        """The one call that was allowed is complete."""
        self._scan = scan
        self._output = output
        self._functions = functions
        self._single = single

    def read_bare(self) -> Waits[None]:
        """Read the calls that begin the content with no marker, if there are any."""
        start = yield from self._scan.peek(*self.starts.bare)
        if start:
            yield from self.read(start, self.starts.bare[start.phrase])

    def read(self, start: Found, form: CallFormat) -> Waits[None]:
        """Read a run of calls. `start` is the unread phrase that begins it."""
        scan = self._scan
        while True:
            scan.skip(start)
            if not (yield from self._call(start, form)):
                return
            if self._single:
                self.done = True
                return
            following = self.starts.following[form]
            next_start = yield from scan.peek(*following)
            if next_start is None:
                break
            start = next_start
            form = following[start.phrase]
        if scan.cut:
            scan.rest()  # This is the start of another call, or of the closing.
        elif form.closing:
            yield from scan.accept(form.closing)

    def _call(self, start: Found, form: CallFormat) -> Waits[bool]:
        """Read what follows `start`, and return whether it was a call that has now ended."""
        scan = self._scan
        if form.enveloped and "NAME" not in start.slots:
            return (yield from self._whole_envelope(start, form))
        # A format that writes no name is used only when there is one function.
        name = start.slots.get("NAME") or next(iter(self._functions))
        if form.bare and name not in self._functions:
            self._output.content(start.text)
            return False
        if form.enveloped:
            scan.unread("{")
        is_well_formed = form.enveloped or (yield from self._arguments_follow(form))
        # A head that ends in the name could be prose. One that ends in a marker cannot.
        if not is_well_formed and (name not in self._functions or start.phrase.endswith("NAME")):
            self._give_back(start.text)
            return False
        self._output.start_call(name)
        write = self._output.arguments
        if is_well_formed:
            closed = yield from read_arguments(scan, form, self._functions.get(name, {}), write)
        else:
            closed = yield from read_malformed(scan, form, write)
        has_tail = yield from self._tail(form)
        if scan.cut and not (closed and has_tail):
            scan.rest()
            return False
        self._output.finish_call()
        return True

    def _arguments_follow(self, form: CallFormat) -> Waits[bool]:
        if form.arguments is None:
            return True
        possible = filter(None, (form.arguments.start, form.tail))
        return (yield from self._scan.peek(*possible)) is not None

    def _tail(self, form: CallFormat) -> Waits[bool]:
        if form.enveloped:
            # Other keys, such as an id, may come before the envelope's brace.
            return (yield from read_to_bracket(self._scan, form, lambda _: None))
        return not form.tail or (yield from self._scan.accept(form.tail)) is not None

    def _whole_envelope(self, start: Found, form: CallFormat) -> Waits[bool]:
        """Read an object to its end, since only then is it known whether it is a call."""
        pieces: list[str] = []
        yield from read_to_bracket(self._scan, form, pieces.append)
        text = "{" + "".join(pieces)
        call = _open_envelope(text, form.bare)
        if call is None or (form.bare and call[0] not in self._functions):
            self._give_back(start.text + text[1:], could_be_call=not form.bare)
            return False
        if self._scan.cut:
            return False
        self._output.start_call(call[0])
        self._output.arguments(call[1])
        self._output.finish_call()
        return True

    def _give_back(self, text: str, could_be_call: bool = True) -> None:
        """Make content of text that was no call, unless `max_tokens` kept it from becoming one."""
        if self._scan.cut and could_be_call:
            self._scan.rest()
        else:
            self._output.content(text)


def _open_envelope(text: str, bare: bool) -> tuple[str, str] | None:
    """Return the name and the arguments in a JSON object, or None if it is not a call."""
    try:
        # Models often leave the line breaks of a long text unescaped.
        envelope = json.loads(text, strict=False)
    except (ValueError, RecursionError):
        named = _NAMED.search(text)
        return (named[1], text) if named else None
    name = envelope.get("name")
    if not isinstance(name, str) or not re.fullmatch(NAME_PATTERN, name):
        return None
    others = {key: value for key, value in envelope.items() if key not in ("name", "type", "id")}
    given = [others[key] for key in _ARGUMENT_KEYS if key in others]
    if bare and others and not given:
        return None  # An object such as {"name": "f", "age": 3} is an answer.
    # Some models put the arguments beside the name.
    arguments = (given[0] if given else others) or {}
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    # JSON can spell a lone surrogate, which UTF-8 cannot carry to the client.
    return name, arguments.encode(errors="replace").decode()
