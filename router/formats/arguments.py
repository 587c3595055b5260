"""Reading a call's arguments, in any format, as the text of a JSON object.

Each reader starts after the call's head, and returns whether the arguments were closed.
"""

from baton.router.formats.description import JSON, CallFormat, Notation, Tags
from baton.router.formats.phrases import Found, any_of
from baton.router.formats.scanner import Scanner, Waits, Write
from baton.router.formats.schema_types import argument_branches, properties_of
from baton.router.formats.values import as_json_object, as_json_value, quoted
from baton.router.grammar.constraint import Json

_NOT_STRINGS = {"integer", "number", "boolean", "null", "array", "object"}


def read_arguments(scan: Scanner, form: CallFormat, parameters: Json, write: Write) -> Waits[bool]:
    """`parameters` is the schema of the function's arguments."""
    notation = form.arguments
    if isinstance(notation, Tags):
        return (yield from _TagReader(scan, form, notation, parameters, write).read())
    if notation is None or not (yield from scan.accept(notation.start)):
        write("{}")  # The model went straight on to the call's tail.
        return True
    if notation is JSON:
        write("{")
        return (yield from read_to_bracket(scan, form, write))
    pieces = [notation.start]
    closed = yield from read_to_bracket(scan, form, pieces.append)
    written = "".join(pieces)
    write(as_json_object(written, notation) if closed else written)
    return closed


def read_malformed(scan: Scanner, form: CallFormat, write: Write) -> Waits[bool]:
    """Pass on arguments that do not even begin as the format's do."""
    pieces: list[str] = []
    found = yield from scan.until(any_of(*form.markers_after_call), pieces.append)
    pieces.append("" if found else scan.rest())
    write("".join(pieces).strip() or "{}")
    return found is not None


def read_to_bracket(scan: Scanner, form: CallFormat, write: Write) -> Waits[bool]:
    """Pass on the text up to and with the bracket that closes the one just read."""
    notation = form.arguments
    assert isinstance(notation, Notation)
    # Outside a string, a marker that follows calls means that a bracket is missing.
    markers = form.markers_after_call
    choices = any_of(*markers, *notation.quotes, notation.start, notation.end)
    depth = 1
    while depth:
        found = yield from scan.until(choices, write)
        if found is None:
            write(scan.rest())
        if found is None or found.phrase in markers:
            return False
        scan.skip(found)
        write(found.text)
        if found.phrase in notation.quotes:
            yield from _read_string(scan, notation, found.phrase, write)
        else:
            depth += 1 if found.phrase == notation.start else -1
    return True


def _read_string(scan: Scanner, notation: Notation, quote: str, write: Write) -> Waits[None]:
    escapes = ("\\\\", f"\\{quote[0]}") if notation.escapes else ()
    choices = any_of(*escapes, quote)
    while True:
        found = yield from scan.until(choices, write)
        if found is None:
            return
        scan.skip(found)
        write(found.text)
        if found.phrase == quote:
            return


class _TagReader:
    """Reads arguments that are written one by one between tags."""

    def __init__(
        self, scan: Scanner, form: CallFormat, tags: Tags, parameters: Json, write: Write
    ) -> None:
        self._scan = scan
        self._form = form
        self._tags = tags
        self._parameters = parameters
        self._write = write
        self._seen: set[str] = set()
        # Nothing in a value is escaped, so a closer counts only if the call goes on after it.
        goes_on = (tags.head, form.tail, "END")
        self._closers = [f"{tags.closer} {phrase}" for phrase in goes_on]
        # Models do forget the closer. The next argument, or the end of the call, then stands in.
        pad = "NEWLINE" if tags.closer.startswith("NEWLINE") else ""
        self._next_argument = pad + tags.head.strip()
        after_tail = (f"{form.closing} END", f"{form.between} {form.heads[0]}")
        call_ends = [f"{pad}{form.tail.strip()} {phrase}" for phrase in after_tail]
        self._ends = any_of(*self._closers, self._next_argument, *call_ends)

    def read(self) -> Waits[bool]:
        self._write("{")
        while True:
            head = yield from self._scan.accept(self._tags.head)
            if head is None:
                self._write("}")
                return True
            key = self._key(head)
            self._write(f"{', ' if self._seen else ''}{quoted(key)}: ")
            self._seen.add(key)
            if not (yield from self._value(head)):
                return False

    def _key(self, head: Found) -> str:
        key = head.slots["KEY"]
        return key.replace("&quot;", '"').replace("&amp;", "&") if self._tags.escapes_keys else key

    def _value(self, head: Found) -> Waits[bool]:
        branches = argument_branches(self._parameters, self._key(head))
        types = {branch["type"] for branch in branches}
        if "TYPE" in head.slots:
            # What the model says of the value settles what the schema leaves open.
            said = {"string"} if head.slots["TYPE"] == self._tags.string_type else _NOT_STRINGS
            types = (types & said) or types or said
        if types == {"string"}:
            # A string can be passed on as it comes.
            self._write('"')
            ended = yield from self._text(lambda text: self._write(quoted(text)[1:-1]))
            self._write('"' if ended else "")
            return ended
        pieces: list[str] = []
        ended = yield from self._text(pieces.append)
        text = "".join(pieces)
        is_option = "string" in types and any(text in each.get("enum", ()) for each in branches)
        self._write(quoted(text) if is_option else as_json_value(text, types))
        return ended

    def _text(self, write: Write) -> Waits[bool]:
        """Pass on a value's text, and return whether its end was found."""
        scan = self._scan
        while True:
            found = yield from scan.until(self._ends, write)
            if found is None:
                write(scan.rest())
                return False
            if found.phrase in self._closers:
                yield from scan.accept(self._tags.closer)
                return True
            if found.phrase != self._next_argument or self._is_awaited(found):
                return True
            scan.skip(found)
            write(found.text)

    def _is_awaited(self, head: Found) -> bool:
        """Whether a head inside a value starts the next argument, and is not just quoted text."""
        key = self._key(head)
        is_new = key in properties_of(self._parameters) and key not in self._seen
        return is_new and head.text.startswith("\n")
