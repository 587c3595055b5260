"""Writes docs/flags.md from the table: python -m baton.cli.spellings.page > docs/flags.md"""

from collections.abc import Mapping

from baton.cli.spellings import table
from baton.cli.spellings.meaning import OTHERWISE, THE_VALUE, Meaning, Rule

_OPENING = """# vLLM's and SGLang's flags

<!-- Made from baton/cli/spellings/table.py by: python -m baton.cli.spellings.page -->

[Moving from vLLM or SGLang](moving.md) says how these are read. A flag that is in `baton serve --help` under
the same name has the same meaning, though [its default may differ](moving.md#what-differs).
It is listed here only if some of its values do.
"""


def page() -> str:
    sections = [_section("baton serve", table.SERVE), _section("baton bench", table.BENCH)]
    return "\n".join([_OPENING, *sections])


def _section(command: str, rows: Mapping[str, Rule]) -> str:
    lines = [f"## `{command}`", "", "| Flags | Here |", "|---|---|"]
    for names, rule in rows.items():
        flags = " ".join(f"`{word.partition('=')[0]}`" for word in names.split())
        lines.append(f"| {flags} | {_describe_rule(rule)} |")
    return "\n".join(lines) + "\n"


def _describe_rule(rule: Rule) -> str:
    if isinstance(rule, Meaning):
        return _describe(rule)
    if not isinstance(rule, Mapping):
        return " ".join(str(rule.__doc__).split())
    cases: dict[str, list[str]] = {}
    for value, meaning in rule.items():
        cases.setdefault(_describe(meaning), []).append(
            "any other" if value == OTHERWISE else f"`{value}`"
        )
    return "<br>".join(f"{', '.join(values)}: {text}" for text, values in cases.items())


def _describe(meaning: Meaning) -> str:
    if meaning.refusal:
        return f"**refused**: {meaning.refusal}"
    if meaning.notice:
        return meaning.notice
    flags = (
        name if value == THE_VALUE else f"{name} {value}" for name, value in meaning.flags.items()
    )
    return " ".join(f"`{flag}`" for flag in flags)


if __name__ == "__main__":
    print(page(), end="")
