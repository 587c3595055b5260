"""What a chat reply may contain: the grammar that constrains it, and the reader that parses it."""

import json
from dataclasses import dataclass, replace
from typing import Literal, Protocol

from baton.protocol.errors import invalid
from baton.router.chat.message import END_THINK, THINK, MessageReader
from baton.router.chat.model import ServedModel
from baton.router.chat.tool_formats import HERMES, PLAIN
from baton.router.chat.tool_reader import CallReader
from baton.router.errors import ApiError
from baton.router.grammar.constraint import ANY_OBJECT, Constraint, Json
from baton.router.grammar.lark import GrammarWriter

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
        prompt: list[int],
        tools: list[Json],
        choice: ToolChoice,
        constraint: Constraint | None,
    ) -> None:
        functions = {tool["function"]["name"]: tool["function"] for tool in tools}
        if unknown := [name for name in choice.names or () if name not in functions]:
            message = f"tool_choice names {json.dumps(unknown[0][:128])}, which is not in tools."
            raise ApiError(invalid(message, "tool_choice"))
        allowed = functions if choice.names is None else choice.names
        self._functions = {name: functions[name] for name in allowed if choice.mode != "none"}
        self._forced = choice.mode == "required"
        if self._forced and not self._functions:
            message = "tool_choice demands a call, but there are no tools."
            raise ApiError(invalid(message, "tool_choice"))
        self._model = model
        self._choice = choice
        self._constraint = constraint
        native = model.call_format(bool(tools))
        self._form = native or (PLAIN if self._forced else HERMES)
        self._sole_function: str | None = None
        """If this is set, the model writes only this function's arguments, with no call syntax."""
        if self._forced and native is None and choice.single and len(self._functions) == 1:
            self._sole_function = next(iter(self._functions))
        self._thinking = self._starts_thinking(prompt)

    @property
    def markers(self) -> tuple[str, ...]:
        """The strings that the reader must see, even if the model has them as special tokens."""
        call_markers = self._form.markers if self._functions else ()
        think_markers = () if self._thinking is False else (THINK, END_THINK)
        return (*call_markers, *think_markers)

    @property
    def param(self) -> str:
        """The request parameter to blame if the grammar cannot be compiled."""
        return self._constraint.param if self._constraint and not self._forced else "tools"

    def new_reader(self) -> MessageReader:
        calls = None
        if self._functions:
            calls = CallReader(self._form, self._functions, self._forced, self._choice.single)
        return MessageReader(self._thinking, calls, self._sole_function)

    def grammars(self) -> tuple[str, ...]:
        """Return the grammars to try, in order, or none if the reply is unconstrained.

        A second one is a fallback that enforces only the schemas of strict tools.
        """
        functions = self._functions
        strict = any(function.get("strict") for function in functions.values())
        restricts_calls = self._forced or strict or self._choice.names is not None
        if not (functions and restricts_calls) and self._constraint is None:
            return ()
        schemas = {name: _arguments_schema(function) for name, function in functions.items()}
        loose = {name: ANY_OBJECT for name in functions if not functions[name].get("strict")}
        if loose:
            return (self._grammar(schemas), self._grammar(schemas | loose))
        return (self._grammar(schemas),)

    def _starts_thinking(self, prompt: list[int]) -> bool | None:
        """Say whether the reply starts inside a <think> block, or None if only its text can."""
        model = self._model
        ending = model.vocabulary.decode(prompt[-16:], skip_special_tokens=False).rstrip()
        if not model.splits_reasoning or ending.endswith(END_THINK):
            return False
        if ending.endswith(THINK):
            return True
        if not model.reasons and (self._constraint or self._forced):
            return False  # The grammar covers the whole reply, so a <think> in it is content.
        return None

    def _grammar(self, schemas: dict[str, Json]) -> str:
        writer = GrammarWriter(self._model.vocabulary.added_token)
        if self._sole_function is not None:
            body = writer.json(schemas[self._sole_function])
        elif not schemas and self._constraint:
            body = writer.constraint(self._constraint)
        else:
            calls = writer.calls(self._form, schemas, self._choice.single)
            body = writer.opened(self._form, calls)
            if not self._forced and self._constraint:
                body = f"{body} | {writer.constraint(self._constraint)}"
            elif not self._forced:
                body = writer.text_or(self._form, calls)
        may_think = self._thinking or (self._thinking is None and self._model.reasons)
        return writer.finish(writer.after_thought(body, self._thinking if may_think else False))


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
