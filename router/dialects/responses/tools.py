"""The JSON of a request's `tools` and `tool_choice`."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from baton.router.chat.parsed import NAME_PATTERN
from baton.router.chat.reply_rules import Mode
from baton.router.dialects.fields import Fields, one_of
from baton.router.dialects.messages import Function
from baton.router.limits import MAX_TOOLS

_NAMED_TYPES = ("function", "custom", "namespace")
_TOOL_CHOICES = (
    '"none", "auto", "required", {"type": "function" or "custom", "name": ...} or allowed_tools'
)


class FunctionTool(Function):
    type: Literal["function"]


class FreeText(Fields):
    type: Literal["text"] = "text"


class Grammar(Fields):
    type: Literal["grammar"]
    syntax: Literal["lark", "regex"]
    definition: str


class CustomTool(Fields):
    # This tool takes one text, where a function takes JSON.
    type: Literal["custom"]
    name: str = Field(pattern=f"^{NAME_PATTERN}$")
    description: str = ""
    format: FreeText | Grammar = Field(FreeText(), discriminator="type")


_Member = Annotated[FunctionTool | CustomTool, Field(discriminator="type")]


class Namespace(Fields):
    type: Literal["namespace"]
    name: str = Field(min_length=1, max_length=128)
    description: str = ""
    tools: list[_Member] = Field(max_length=MAX_TOOLS, fail_fast=True)


def _check_is_built_in(kind: str) -> str:
    if kind in (*_NAMED_TYPES, "allowed_tools"):
        raise ValueError("is not a built-in tool")
    return kind


class BuiltInTool(Fields):
    # This is a tool such as web_search, which only OpenAI's own servers and models know.
    type: Annotated[str, AfterValidator(_check_is_built_in)]


class _NamedType(Fields):
    type: Literal["function", "custom", "namespace"]


_MODELS: dict[str, type[Fields]] = {
    "function": FunctionTool,
    "custom": CustomTool,
    "namespace": Namespace,
}


def _as_tool(given: Any) -> Fields:
    """Choose a tool's model.

    OpenAI keeps adding built-in tools, so they are known by having no name and not from a list.
    A function whose type is misspelled has a name, and so is refused rather than left out.
    """
    if not isinstance(given, dict):
        raise ValueError("must be an object")
    has_name = "name" in given or "function" in given
    if not has_name and given.get("type") not in _NAMED_TYPES:
        return BuiltInTool.model_validate(given)
    kind = _NamedType.model_validate(given).type
    return _MODELS[kind].model_validate(given)


Tool = FunctionTool | CustomTool | Namespace | BuiltInTool
Tools = Annotated[
    list[Annotated[Tool, BeforeValidator(_as_tool)]], Field(max_length=MAX_TOOLS, fail_fast=True)
]


class ChosenTool(Fields):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class ChosenNamespace(Fields):
    type: Literal["namespace"]
    name: str


class ChosenTools(Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: list[ChosenTool | ChosenNamespace | BuiltInTool] = Field(
        max_length=MAX_TOOLS, fail_fast=True
    )


GivenChoice = Annotated[Mode | ChosenTool | ChosenTools | BuiltInTool, one_of(_TOOL_CHOICES)]
