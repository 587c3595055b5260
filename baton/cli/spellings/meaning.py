"""What a row of the table can say about a flag."""

from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

THE_VALUE = "{}"
"""In a `Meaning`'s flags, this stands for the value that the user gave."""
THE_DEFAULT = "\0"
"""This stands for the flag's default, which then wins over a variable or a file."""
OTHERWISE = "*"
"""In a rule that goes by the flag's value, this stands for any other value."""


class Meaning(NamedTuple):
    flags: Mapping[str, str] = {}
    """Baton's own flags that it sets. A name with no dashes in front is an environment variable."""
    notice: str = ""
    refusal: str = ""
    rank: int = 0
    """At 1 it overrides the flags that it was worked out from. At -1 it gives way to Baton's own."""


Line = Mapping[str, str]
"""Every flag that was given, by the name that it was given under, with its value.

The file's come first, then the variables', and then the command line's.
"""
Rule = Meaning | Mapping[str, Meaning] | Callable[[str, Line], Meaning]
"""A function's docstring is what the docs say of it."""


class Spelling(NamedTuple):
    name: str
    takes: Literal["nothing", "a value", "several values"]
    rule: Rule

    def meaning(self, value: str, line: Line) -> Meaning:
        if isinstance(self.rule, Meaning):
            return self.rule
        if isinstance(self.rule, Mapping):
            return self.rule.get(value.lower(), self.rule[OTHERWISE])
        return self.rule(value, line)


def spellings(rows: Mapping[str, Rule]) -> dict[str, Spelling]:
    """Read rows such as "--switch --valued= --listing=+". A switch also gets its `--no-` form."""
    found = {}
    for names, rule in rows.items():
        for word in names.split():
            name, equals, plus = word.partition("=")
            if equals:
                found[name] = Spelling(name, "several values" if plus else "a value", rule)
                continue
            found[name] = Spelling(name, "nothing", rule)
            if name.startswith("--"):
                opposite = f"--no-{name[2:]}"
                found.setdefault(
                    opposite, Spelling(opposite, "nothing", ignored("it has no effect"))
                )
    return found


def same_as(flag: str, value: str = THE_VALUE) -> Meaning:
    return Meaning({flag: value})


def ignored(because: str) -> Meaning:
    return Meaning(notice=f"ignored, since {because}")


def default_of(flag: str, because: str) -> Meaning:
    return ignored(because)._replace(flags={flag: THE_DEFAULT})


def last_given(line: Line, *names: str) -> str | None:
    """Return the value that wins, of a flag that has several names."""
    return next((line[name] for name in reversed(list(line)) if name in names), None)


def refused(cure: str) -> Meaning:
    return Meaning(refusal=cure)
