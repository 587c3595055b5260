"""The rules of one schema's grammar, while they are written."""

import time
from collections import defaultdict
from collections.abc import Sequence

from baton.router.grammar.schema.errors import TOO_LARGE, SchemaError

Symbols = Sequence[str]
"""Rules, terminals and literals that follow one another. Only a rule's name starts with "r"."""

NOTHING = "r0"
"""The rule that no text matches."""
COMMA = "/, ?/"
COLON = "/: ?/"
"""With free whitespace, a model that is at a loss writes it until max_tokens."""
_ENDLESS = 1 << 30
"""No reply is this long, and llguidance cannot count much further."""
_CPU_SECONDS = 3
"""Steps only estimate the work, so this ends a schema whose steps are unusually slow."""


class Rules:
    """Collects rules and terminals in llguidance's Lark, and bounds the work of writing them.

    A writer need not care whether a rule can match anything. `text` leaves out those that cannot,
    and every option that needs one, so that a model is never led into a dead end.
    """

    def __init__(self, steps: int) -> None:
        self.relaxed = False
        """Whether the grammar allows a value that the schema does not."""
        self._steps_left: float = steps
        self._deadline = time.thread_time() + _CPU_SECONDS
        self._next_look = 0.0
        self._options: dict[str, Sequence[Symbols]] = {NOTHING: []}
        self._terminals: dict[str, str] = {}
        self._verbatim: list[str] = []

    def spend(self, steps: float) -> None:
        self._steps_left -= steps
        if self._steps_left < 0:
            raise SchemaError(TOO_LARGE)
        if time.monotonic() > self._next_look:  # This clock is far cheaper to read.
            self._next_look = time.monotonic() + 0.1
            if time.thread_time() > self._deadline:
                raise SchemaError(TOO_LARGE)

    def terminal(self, expression: str) -> str:
        """Name a regular expression. Those are written in Lark too, where & and ~ combine them."""
        if expression not in self._terminals:
            self.spend(1 + len(expression) // 128)
            self._terminals[expression] = f"T{len(self._terminals)}"
        return self._terminals[expression]

    def reserve(self) -> str:
        """Name a rule that `define` will fill in, so that it can refer to itself."""
        self.spend(1)
        name = f"r{len(self._options)}"
        self._options[name] = []
        return name

    def define(self, name: str, options: Sequence[Symbols]) -> None:
        self._options[name] = options

    def choice(self, *options: Symbols) -> str:
        if len(options) == 1 and len(options[0]) == 1:
            return options[0][0]
        name = self.reserve()
        self.define(name, options)
        return name

    def separated(self, item: str, least: int, most: int | None) -> str:
        """Match from `least` to `most` of `item`, and at least one, with commas between them."""
        least = max(least, 1)
        if most is not None and most < least:
            return NOTHING
        if most == 1:
            return item
        more = repeated(f"({COMMA} {item})", least - 1, most and most - 1)
        return self.choice([item, more])

    def verbatim(self, lines: Sequence[str]) -> None:
        """Add rules that are already in Lark. They may refer only to terminals and each other."""
        self._verbatim += lines

    def text(self, start: str) -> str:
        live = self._live_options()
        if start.startswith("r") and start not in live:
            raise SchemaError("nothing can match it")
        lines = [f"start: {start}", *self._verbatim]
        for name, options in live.items():
            bodies = (" ".join(symbols) or '""' for symbols in options)
            lines.append(f"{name}: {' | '.join(bodies)}")
        lines += [f"{name}: {expression}" for expression, name in self._terminals.items()]
        return "\n".join(lines)

    def _live_options(self) -> dict[str, list[Symbols]]:
        """Return the options that some text matches, by rule. It takes linear time."""
        waiting = defaultdict(list)
        ready = []
        for name, options in self._options.items():
            for symbols in options:
                needs = {symbol for symbol in symbols if symbol.startswith("r")}
                for needed in needs:
                    waiting[needed].append((name, symbols, needs))
                if not needs:
                    ready.append((name, symbols))
        live = defaultdict(list)
        for name, symbols in ready:  # The list grows while it is read.
            live[name].append(symbols)
            for user, its_symbols, needs in waiting.pop(name, []):
                needs.remove(name)
                if not needs:
                    ready.append((user, its_symbols))
        return live


def repeated(atom: str, least: int, most: int | None) -> str:
    if least > _ENDLESS:
        raise SchemaError(TOO_LARGE)
    if most == 0:
        return '""'
    if most is None or most > _ENDLESS:
        return f"{atom}{{{least},}}" if least else f"{atom}*"
    return f"{atom}{{{least},{most}}}"
