"""Fitting a conversation to a chat template. Clients send one form, and templates want many.

A history that a template takes as it is stays as it is. Every change here depends only on earlier
messages, or on the next one, so the prompt's start stays the same from turn to turn.
"""

import hashlib
import json
import re
from dataclasses import dataclass, replace
from typing import Any, Literal

from baton.router.grammar.constraint import Json
from baton.router.json_text import parse_json

_INSTRUCTS = ("system", "developer")


@dataclass(frozen=True)
class HistoryStyle:
    """What one template wants. The probe sets a field only if the template fails without it."""

    content_as_parts: bool = False
    complete_tools: bool = False
    """Every tool needs a description and parameters."""

    arguments_as_string: bool = False
    null_content: bool = False
    """Calls are written only if their message's content is null."""
    ids: Literal["given", "nine characters", "function and index"] = "given"
    one_call_a_turn: bool = False
    text_with_calls: Literal["together", "in a turn before", "in the thought", "lost"] = "together"

    reasoning_as_part: bool = False
    """Reasoning is a part of the content, and not a field beside it."""
    thought_padding: tuple[str, str] = ("", "")
    """The template puts this whitespace around a thought, and so a thought must not bring it."""

    knows_developer: bool = False
    system_as_user: bool = False
    late_system_as_user: bool = False
    """Instructions are taken only at the start."""
    one_system: bool = False
    stray_results_as_user: bool = False
    """A result is taken only right after its call, or after another result."""
    no_user_after_result: bool = False
    alternates: bool = False
    """Two turns in a row may not have the same role."""
    user_first: bool = False
    no_empty_reply: bool = False

    # These two are last resorts, for one history that the template has refused.
    wraps_broken_arguments: bool = False
    """Arguments that are not a JSON object are put inside one."""
    calls_as_text: bool = False
    """Calls go in the content, and their results come from the user."""

    def last_resorts(self) -> list["HistoryStyle"]:
        return [replace(self, wraps_broken_arguments=True), replace(self, calls_as_text=True)]


def fit_tools(tools: list[Json], style: HistoryStyle) -> list[Json]:
    if not style.complete_tools:
        return tools
    defaults = {"description": "", "parameters": {"type": "object", "properties": {}}}
    fitted = []
    for tool in tools:
        function = tool["function"]
        missing = {key: value for key, value in defaults.items() if not function.get(key)}
        fitted.append({**tool, "type": "function", "function": function | missing})
    return fitted


def fit_messages(messages: list[Json], style: HistoryStyle) -> list[Json]:
    """Return the messages as the template wants them. Those that are given are not changed."""
    messages = list(map(_as_text, messages)) if style.calls_as_text else _with_ids(messages, style)
    if style.one_call_a_turn:
        messages = _one_call_a_turn(messages)
    turns: list[Json] = []
    for message in messages:
        has_begun = bool(turns) and turns[-1]["role"] not in _INSTRUCTS
        _append(turns, message | {"role": _role(message["role"], has_begun, style)}, style)
    turns = [part for turn in turns for part in _text_apart_from_calls(turn, style)]
    return [_spelled(turn, style) for turn in turns]


def _as_text(message: Json) -> Json:
    if message["role"] == "tool":
        return {"role": "user", "content": message["content"]}
    message = dict(message)
    lines = []
    for call in message.pop("tool_calls", ()):
        arguments = _as_mapping(_as_string(call["function"]["arguments"]), wrap_broken=False)
        written = {"name": call["function"]["name"], "arguments": arguments}
        lines.append(json.dumps(written, ensure_ascii=False))
    return message | {"content": _joined(message["content"], "; ".join(lines))}


def _with_ids(messages: list[Json], style: HistoryStyle) -> list[Json]:
    """Give calls ids that the template accepts, since they may come from another model."""
    if style.ids == "given":
        return messages
    renamed: dict[str, str] = {}
    count = 0
    fitted = []
    for message in map(dict, messages):
        calls = []
        for call in message.get("tool_calls", ()):
            given = call.get("id", "")
            by_index = f"functions.{call['function']['name']}:{count}"
            renamed[given] = _nine_characters(given) if style.ids == "nine characters" else by_index
            calls.append(call | {"id": renamed[given]})
            count += 1
        if calls:
            message["tool_calls"] = calls
        if message["role"] == "tool":
            given = message.get("tool_call_id", "")
            message["tool_call_id"] = renamed.get(given) or _nine_characters(given)
        fitted.append(message)
    return fitted


def _nine_characters(call_id: str) -> str:
    if re.fullmatch("[A-Za-z0-9]{9}", call_id):
        return call_id
    return hashlib.sha256(call_id.encode()).hexdigest()[:9]


def _one_call_a_turn(messages: list[Json]) -> list[Json]:
    """Make a turn of each parallel call, and put its result right after it."""
    fitted: list[Json] = []
    at = 0
    while at < len(messages):
        message = messages[at]
        at += 1
        calls = message.get("tool_calls", ())
        if len(calls) < 2:
            fitted.append(message)
            continue
        place_of = {call.get("id"): index for index, call in enumerate(calls)}
        has_unique_ids = len(place_of) == len(calls)
        results: list[list[Json]] = [[] for _ in calls]
        first_result = at
        while at < len(messages) and messages[at]["role"] == "tool":
            by_order = min(at - first_result, len(calls) - 1)
            by_id = place_of.get(messages[at].get("tool_call_id"), by_order)
            results[by_id if has_unique_ids else by_order].append(messages[at])
            at += 1
        for index, call in enumerate(calls):
            turn = {"role": "assistant", "content": ""} if index else message
            fitted += [turn | {"tool_calls": [call]}, *results[index]]
    return fitted


def _role(role: str, has_begun: bool, style: HistoryStyle) -> str:
    if role in _INSTRUCTS and (style.system_as_user or (has_begun and style.late_system_as_user)):
        return "user"
    if role == "developer" and not style.knows_developer:
        return "system"
    return role


def _append(turns: list[Json], message: Json, style: HistoryStyle) -> None:
    """Add a message as a turn, or as more of the last turn if the template would not take it."""
    last: Json = turns[-1] if turns else {"role": None}
    follows_call = last["role"] == "tool" or "tool_calls" in last
    if message["role"] == "tool" and style.stray_results_as_user and not follows_call:
        message = _as_text(message)
    role = message["role"]
    is_empty_reply = role == "assistant" and not (message["content"] or "tool_calls" in message)
    if is_empty_reply and style.no_empty_reply:
        return
    if role == "assistant" and style.user_first and last["role"] in (None, *_INSTRUCTS):
        turns.append({"role": "user", "content": ""})
    if role in _INSTRUCTS:
        joins = style.one_system and last["role"] in _INSTRUCTS
    elif role == "user" and last["role"] == "tool":
        joins = style.no_user_after_result
    elif "tool_calls" in message and style.text_with_calls == "lost":
        joins = False
    else:
        joins = style.alternates and role == last["role"] != "tool"
    if not joins:
        turns.append(message)
        return
    turns[-1] = message | last | {"content": _joined(last["content"], message["content"])}
    if calls := last.get("tool_calls", []) + message.get("tool_calls", []):
        turns[-1]["tool_calls"] = calls


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _text_apart_from_calls(turn: Json, style: HistoryStyle) -> list[Json]:
    has_both = turn["content"] and "tool_calls" in turn
    if not has_both or style.text_with_calls in ("together", "lost"):
        return [turn]
    if style.text_with_calls == "in the thought":
        thought = _joined(turn.get("reasoning_content", ""), turn["content"])
        return [turn | {"content": "", "reasoning_content": thought}]
    text = dict(turn)
    return [text, {"role": "assistant", "content": "", "tool_calls": text.pop("tool_calls")}]


def _spelled(turn: Json, style: HistoryStyle) -> Json:
    """Put one turn's content, reasoning and calls in the fields and types that are wanted."""
    turn = dict(turn)
    text = turn["content"]
    before, after = style.thought_padding
    thought = turn.get("reasoning_content", "").removeprefix(before).removesuffix(after)
    if "reasoning_content" in turn:
        # Each template knows one of these names.
        turn |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), thought)
    if style.content_as_parts:
        turn["content"] = [{"type": "text", "text": text}]
    if thought and style.reasoning_as_part:
        turn["content"] = [{"type": "thinking", "thinking": thought}]
        turn["content"] += [{"type": "text", "text": text}] if text else []
    if "tool_calls" in turn:
        turn["tool_calls"] = [_call(call, style) for call in turn["tool_calls"]]
        if style.null_content and not text:
            turn["content"] = None
    return turn


def _call(call: Json, style: HistoryStyle) -> Json:
    arguments = call["function"]["arguments"] or {}
    if style.arguments_as_string:
        arguments = _as_string(arguments)
    elif isinstance(arguments, str):
        arguments = _as_mapping(arguments, style.wraps_broken_arguments)
    return call | {"function": call["function"] | {"arguments": arguments}}


def _as_string(arguments: str | Json) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def _as_mapping(arguments: str, wrap_broken: bool) -> Any:
    """A model's earlier mistake must not end the conversation, so bad JSON is no error."""
    try:
        parsed = parse_json(arguments.encode())
    except ValueError:
        parsed = None
    if isinstance(parsed, dict):
        return parsed
    return {"arguments": arguments} if wrap_broken else arguments
