"""What a chat reply may contain: the grammar that constrains it, and the reader that parses it."""

import json
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Literal, Protocol

from baton.protocol.errors import invalid
from baton.router.chat.chat_format import UNREADABLE, ChatFormat
from baton.router.chat.conversation import Conversation
from baton.router.chat.model import ServedModel
from baton.router.errors import ApiError
from baton.router.formats.description import CallFormat, ThoughtFormat
from baton.router.formats.families import HERMES, ONLY_ARGUMENTS, PLAIN
from baton.router.formats.phrases import words
from baton.router.formats.reader import Expected
from baton.router.grammar.checks import Checks
from baton.router.grammar.constraint import ANY_OBJECT, Constraint, Json
from baton.router.grammar.lark import GrammarWriter
from baton.router.grammar.plan import GrammarPlan, OptionalTools
from baton.router.grammar.reply import ReplyGrammar

_ENDING_TOKENS = 32
"""This many of a prompt's last tokens are enough to spell any marker of a thought."""
_OPEN_ENDED = {
    "additionalProperties",
    "patternProperties",
    "$ref",
    "allOf",
    "anyOf",
    "oneOf",
    "minProperties",
}
"""A schema with one of these keywords may allow properties that it does not list."""

Mode = Literal["none", "auto", "required"]


@dataclass(frozen=True)
class ToolChoice:
    """A request's `tool_choice` and `parallel_tool_calls`, in one form for every dialect."""

    mode: Mode = "auto"
    names: tuple[str, ...] | None = None
    """Only these functions may be called. None allows all of them."""
    single: bool = False
    """The reply ends after its first call."""
    eager: bool = False
    """A call's arguments are sent as they are written, so `max_tokens` can leave them unfinished."""


class NamesTools(Protocol):
    """A `tool_choice` that is an object, which each dialect spells in its own way."""

    def choice(self) -> ToolChoice: ...


def tool_choice(given: Mode | NamesTools, parallel: bool) -> ToolChoice:
    choice = ToolChoice(given) if isinstance(given, str) else given.choice()
    return choice if parallel else replace(choice, single=True)


class ReplyRules:
    """Decides which functions a reply may call, in what format, and whether it may think first.

    The grammar and the reader both come from here, so that the reader can parse whatever the
    grammar lets the model write.
    """

    def __init__(
        self,
        model: ServedModel,
        conversation: Conversation,
        prompt: list[int],
        choice: ToolChoice,
        constraint: Constraint | None,
    ) -> None:
        self._vocabulary = model.vocabulary
        self._chat = chat = model.chat_format(bool(conversation.tools))
        self._choice = choice
        self._constraint = constraint
        self._forced = choice.mode == "required"
        self._param = constraint.param if constraint and not self._forced else "tools"
        """The request parameter to blame if the grammar cannot be compiled."""
        self._functions = _callable_functions(conversation.tools, choice)
        if self._functions and chat.is_unreadable:
            message = f"This request could call a tool, but {UNREADABLE}."
            raise ApiError(invalid(message, "tools", "unreadable_tool_calls"))
        self._schemas = {name: _arguments_schema(each) for name, each in self._functions.items()}
        self._strict = {name for name, each in self._functions.items() if each.get("strict")}
        self._written = self._written_formats()
        readable = self._written if self._forced else chat.readable_calls
        open_thought, may_think = _thought_so_far(
            chat, conversation.unfinished, self._ending(prompt)
        )
        self._first_thought = chat.thoughts[0] if may_think and chat.reasons else None
        """A grammar lets the reply begin with a thought in this format."""
        if not chat.reasons and (constraint or self._forced):
            may_think = False  # The grammar covers the whole reply, so a <think> in it is content.
        self.expected = Expected(
            thoughts=tuple(each for each in chat.thoughts if may_think or each.anywhere),
            open_thought=open_thought,
            calls=readable if self._functions else (),
            functions=self._schemas,
            constrained=constraint is not None,
            single=choice.single,
            # A forced call is sure to be one, and clients that force it show it as it grows.
            eager=choice.eager or self._forced,
            short_ids=bool(chat.family and chat.family.short_ids),
        )

    def checks(self) -> Checks:
        strict = {name: self._schemas[name] for name in self._strict}
        return Checks(self._constraint, strict)

    def grammar(self) -> GrammarPlan | None:
        """Return the reply's grammar, or None if the model may write what it likes."""
        restricts_calls = self._forced or self._strict or self._choice.names is not None
        if not (self._functions and restricts_calls) and self._constraint is None:
            return None
        # A tool that is not strict is held to its schema only when a call is forced.
        optional = [name for name in self._schemas if self._forced and name not in self._strict]

        def write(also_held: Collection[str]) -> str:
            free = self._schemas.keys() - self._strict - set(also_held)
            return self._write(self._schemas | dict.fromkeys(sorted(free), ANY_OBJECT))

        def alone(name: str) -> str:
            return self._write({name: self._schemas[name]})

        fallback = OptionalTools(tuple(optional), alone, write) if optional else None
        return GrammarPlan(self._param, write(optional), fallback)

    def _written_formats(self) -> tuple[CallFormat, ...]:
        """The formats in which a grammar lets the model call."""
        if self._chat.family:
            return self._chat.family.calls
        if not self._forced:
            # The model's own format is unknown, but its vocabulary has a token for that marker.
            has_token = self._vocabulary.added_token
            own = [form for form in self._chat.readable_calls if has_token(form.marker) is not None]
            return (*HERMES.calls, *own)
        return (ONLY_ARGUMENTS if self._choice.single and len(self._functions) == 1 else PLAIN,)

    def _write(self, schemas: dict[str, Json]) -> str:
        writer = GrammarWriter(self._vocabulary.added_tokens_in(self.expected.phrases), self._param)
        reply = ReplyGrammar(writer, self.expected, self._first_thought)
        if self._forced:
            return reply.only(self._written, schemas)
        if self._constraint:
            return reply.only(self._written, schemas, self._constraint)
        return reply.text_or(self._written, schemas)

    def _ending(self, prompt: list[int]) -> str:
        return self._vocabulary.decode(prompt[-_ENDING_TOKENS:], skip_special_tokens=False).rstrip()


def _callable_functions(tools: list[Json], choice: ToolChoice) -> dict[str, Json]:
    """Return the functions that a reply may call, by name."""
    functions = {tool["function"]["name"]: tool["function"] for tool in tools}
    unknown = [name for name in choice.names or () if name not in functions]
    if unknown:
        message = f"tool_choice names {json.dumps(unknown[0][:128])}, which is not in tools."
        raise ApiError(invalid(message, "tool_choice"))
    allowed = functions if choice.names is None else choice.names
    if choice.mode == "required" and not allowed:
        raise ApiError(
            invalid("tool_choice demands a call, but there are no tools.", "tool_choice")
        )
    return {name: functions[name] for name in allowed if choice.mode != "none"}


def _thought_so_far(
    chat: ChatFormat, unfinished: str | None, ending: str
) -> tuple[ThoughtFormat | None, bool]:
    """Return the thought that the prompt leaves open, and whether the reply may yet open one.

    `unfinished` is the text that the model continues, and `ending` is the prompt's last text.
    """
    begun = (unfinished or "").lstrip()
    for form in chat.thoughts:
        opener = words(form.opener)[0]
        if ending.endswith(opener) or (begun.startswith(opener) and form.closer not in begun):
            return form, False
        if ending.endswith(form.closer):
            return None, False
    return None, not begun


def _arguments_schema(function: Json) -> Json:
    """Return the schema of a function's arguments: only those listed, unless it allows more."""
    schema: Json = (function.get("parameters") or {"properties": {}}) | ANY_OBJECT
    properties = schema.get("properties")
    required = schema.get("required", [])
    if not isinstance(properties, dict) or not isinstance(required, list):
        return schema
    if all(str(name) in properties for name in required) and _OPEN_ENDED.isdisjoint(schema):
        return schema | {"additionalProperties": False}
    return schema
