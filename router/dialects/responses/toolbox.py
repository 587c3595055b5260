"""A request's tools as the flat list of functions that a chat template takes."""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from baton.protocol.errors import invalid
from baton.router.chat.reply_rules import ToolChoice
from baton.router.dialects.responses import custom_tools
from baton.router.dialects.responses.tools import (
    BuiltInTool,
    ChosenNamespace,
    ChosenTool,
    ChosenTools,
    CustomTool,
    FunctionTool,
    GivenChoice,
    Namespace,
    Tool,
)
from baton.router.errors import ApiError
from baton.router.grammar.constraint import Json
from baton.router.limits import MAX_TOOLS

_LONGEST_NAME = 128


@dataclass(frozen=True)
class ToolName:
    """What the client calls a tool."""

    name: str
    namespace: str | None = None


class Toolbox:
    """Owns the names by which the model knows the tools, and translates them both ways.

    the client's tool                   the model's function
    function `f`                        `f`
    custom tool `c`                     `c`, with one string argument
    `f` or `c` in the namespace `n`     `n__f` or `n__c`
    built-in tool                       none
    """

    def __init__(self, tools: Sequence[Tool]) -> None:
        """If two tools have the same name and namespace, the later one replaces the earlier."""
        self._tools: dict[ToolName, FunctionTool | CustomTool] = {}
        self._descriptions: dict[str, str] = {}
        """Each namespace has a description of its own."""
        self._built_in = [tool for tool in tools if isinstance(tool, BuiltInTool)]
        for tool in tools:
            if isinstance(tool, Namespace):
                self._descriptions[tool.name] = tool.description
                for member in tool.tools:
                    self._tools[ToolName(member.name, tool.name)] = member
            elif not isinstance(tool, BuiltInTool):
                self._tools[ToolName(tool.name)] = tool
        if len(self._tools) > MAX_TOOLS:
            message = f"There may be at most {MAX_TOOLS} tools, counting those in namespaces."
            raise ApiError(invalid(message, "tools"))
        self._function_names = _function_names(list(self._tools))
        self._tool_names = {function: tool for tool, function in self._function_names.items()}

    def functions(self) -> list[Json]:
        """Return the tools in the form that chat completions use."""
        functions = []
        unsaid = dict(self._descriptions)
        for name, tool in self._tools.items():
            if isinstance(tool, CustomTool):
                function = custom_tools.as_function(tool)
            else:
                function = tool.model_dump(exclude={"type"}, exclude_unset=True)
            function["name"] = self._function_names[name]
            # A namespace's description can be long, so only its first function carries it.
            about = unsaid.pop(name.namespace or "", "")
            if about:
                own = function.get("description", "")
                shared = f"About all the {name.namespace} functions: {about}"
                function["description"] = f"{own}\n\n{shared}".lstrip()
            functions.append({"type": "function", "function": function})
        return functions

    def function_name(self, tool: ToolName) -> str:
        """Return the model's name for a tool, even for one that is no longer offered."""
        return self._function_names.get(tool) or _joined(tool)

    def tool_name(self, function: str) -> ToolName:
        """Return the client's name for a function. One that the model made up keeps its name."""
        return self._tool_names.get(function, ToolName(function))

    def is_custom(self, tool: ToolName) -> bool:
        return isinstance(self._tools.get(tool), CustomTool)

    def choice(self, given: GivenChoice, parallel: bool) -> ToolChoice:
        if isinstance(given, BuiltInTool):
            raise _cannot_force(given)
        if isinstance(given, ChosenTool):
            return ToolChoice("required", (self._chosen(given),), single=True)
        if isinstance(given, ChosenTools):
            choice = ToolChoice(given.mode, self._allowed(given))
            built_in = [tool for tool in given.tools if isinstance(tool, BuiltInTool)]
            has_functions = bool(choice.names)
        else:
            choice = ToolChoice(given)
            built_in = self._built_in
            has_functions = bool(self._tools)
        if choice.mode == "required" and built_in and not has_functions:
            raise _cannot_force(built_in[0])
        return replace(choice, single=not parallel)

    def _allowed(self, given: ChosenTools) -> tuple[str, ...]:
        names: list[str] = []
        for entry in given.tools:
            if isinstance(entry, ChosenTool):
                names.append(self._chosen(entry))
            elif isinstance(entry, ChosenNamespace):
                if entry.name not in self._descriptions:
                    raise _not_in_tools(entry.name)
                members = [tool for tool in self._tools if tool.namespace == entry.name]
                names += map(self.function_name, members)
        return tuple(dict.fromkeys(names))

    def _chosen(self, given: ChosenTool) -> str:
        """Return the function that a `tool_choice` names."""
        # The Agents SDK writes a namespace before the name, with a dot.
        namespace, _, member = given.name.rpartition(".")
        for tool in (ToolName(given.name, given.namespace), ToolName(member, namespace)):
            if tool in self._tools:
                return self._function_names[tool]
        namesakes = [tool for tool in self._tools if tool.name == given.name]
        if given.namespace is not None or not namesakes:
            raise _not_in_tools(given.name)
        if len(namesakes) > 1:
            message = f"Several namespaces have {given.name}, so tool_choice needs a namespace."
            raise ApiError(invalid(message, "tool_choice"))
        return self._function_names[namesakes[0]]


def _function_names(tools: list[ToolName]) -> dict[ToolName, str]:
    """Give each tool a name of its own. One that is in no namespace always keeps the client's."""
    names = {tool: tool.name for tool in tools if tool.namespace is None}
    taken = set(names.values())
    for tool in tools:
        if tool.namespace is None:
            continue
        name = _joined(tool)
        while name in taken:
            name = _with_digest(name, f"{tool.namespace} {name}")
        names[tool] = name
        taken.add(name)
    return names


def _joined(tool: ToolName) -> str:
    if tool.namespace is None:
        return tool.name
    namespace = re.sub(r"[^A-Za-z0-9_-]", "_", tool.namespace).rstrip("_")
    name = f"{namespace}__{tool.name}"
    return name if len(name) <= _LONGEST_NAME else _with_digest(name, name)


def _with_digest(name: str, seed: str) -> str:
    """Set a name apart with a digest, which stays the same from turn to turn for the cache."""
    ending = "_" + hashlib.sha256(seed.encode()).hexdigest()[:8]
    return name[: _LONGEST_NAME - len(ending)] + ending


def _cannot_force(tool: BuiltInTool) -> ApiError:
    message = (
        f"tool_choice forces the built-in tool {json.dumps(tool.type[:128])}, which Baton lacks. "
        "Only functions and custom tools can be called."
    )
    return ApiError(invalid(message, "tool_choice", "unsupported_parameter"))


def _not_in_tools(name: str) -> ApiError:
    message = f"tool_choice names {json.dumps(name[:128])}, which is not in tools."
    return ApiError(invalid(message, "tool_choice"))
