"""How models write tool calls. One description serves both the reader and the grammar:

opener  start  head(name) ARGUMENTS tail  [between  head(name) ARGUMENTS tail]...  end
"""

import hashlib
import re
import secrets
import string
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class CallFormat:
    """The fixed text that one model family writes around its calls, as laid out above."""

    opener: str
    head: str
    """NAME in this stands for the function's name."""
    tail: str
    between: str
    start: str = ""
    end: str = ""
    markers: tuple[str, ...] = ()
    """A model may have these pieces of the fixed text as single tokens."""
    bare: bool = False
    """A reply that starts with JSON is a call even without the opener."""
    short_ids: bool = False
    """The family's template takes only call ids of nine letters and digits."""

    def new_id(self) -> str:
        unique = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(24))
        return unique[:9] if self.short_ids else f"call_{unique}"

    def acceptable_id(self, given: str) -> str:
        """Return an id that the template accepts, since `given` may come from another model."""
        usable = not self.short_ids or re.fullmatch("[A-Za-z0-9]{9}", given)
        return given if usable else hashlib.sha256(given.encode()).hexdigest()[:9]


HERMES = CallFormat(
    opener="<tool_call>",
    head='\n{"name": "NAME", "arguments": ',
    tail="}\n</tool_call>",
    between="\n<tool_call>",
    markers=("<tool_call>", "</tool_call>"),
)
LLAMA3 = CallFormat(
    opener="<|python_tag|>",
    head='{"name": "NAME", "parameters": ',
    tail="}",
    between="; ",
    markers=("<|python_tag|>",),
    bare=True,
)
MISTRAL = CallFormat(
    opener="[TOOL_CALLS]",
    start="[",
    head='{"name": "NAME", "arguments": ',
    tail="}",
    between=", ",
    end="]",
    markers=("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"),
    short_ids=True,
)
NEWER_MISTRAL = replace(
    MISTRAL, start="", head="NAME[ARGS]", tail="", between="[TOOL_CALLS]", end=""
)
PLAIN = replace(LLAMA3, opener="", head='{"name": "NAME", "arguments": ', markers=())
"""This format is used to force a call from a model that has none of its own."""


def choose_format(parser: str, template: str) -> CallFormat | None:
    """Follow `--tool-call-parser`, or for "auto" go by what the chat template writes."""
    if parser == "mistral" or (parser == "auto" and "[TOOL_CALLS]" in template):
        return NEWER_MISTRAL if "[ARGS]" in template else MISTRAL
    if parser == "hermes" or (parser == "auto" and "<tool_call>" in template):
        return HERMES
    if parser == "llama3_json" or (parser == "auto" and "ipython" in template):
        return LLAMA3
    return None
