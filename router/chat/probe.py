"""Learning a template's ways by trying it, and not by looking for words in its source.

Small conversations are rendered through the template. The format that reads their calls and
thoughts back is the model's. Where the template refuses or loses a message, the change that cures
that becomes part of its `HistoryStyle`.
"""

import itertools
import json
from dataclasses import dataclass, replace
from typing import Any

from baton.router.chat.history import HistoryStyle, fit_messages, fit_tools
from baton.router.chat.template import ChatTemplate
from baton.router.errors import ApiError
from baton.router.formats.description import CallFormat, Family, ThoughtFormat
from baton.router.formats.families import FAMILIES, THOUGHT_FORMATS
from baton.router.formats.phrases import words
from baton.router.formats.reader import Expected, MessageReader
from baton.router.grammar.constraint import Json

_FUNCTION = "probe_function"
_ARGUMENTS = {"code": "007", "count": 7, "options": {"flags": [True, None, "probe_flag"]}}
_PARAMETERS = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "description": "A code."},
        "count": {"type": "integer", "description": "A count."},
        "options": {"type": "object", "description": "Options.", "properties": {}},
    },
    "required": ["code"],
}
_LISTED = "Probe description."
_TOOL = {"name": _FUNCTION, "description": _LISTED, "parameters": _PARAMETERS}
_THOUGHT = "Probe thought."
_THINKING_ON = {"enable_thinking": True, "thinking": True}


def _says(role: str, number: int = 1) -> Json:
    return {"role": role, "content": f"Probe {role} {number}."}


def _calls(*numbers: int, **fields: str) -> Json:
    function = {"name": _FUNCTION, "arguments": _ARGUMENTS}
    calls = [{"id": f"call_{each}", "type": "function", "function": function} for each in numbers]
    return {"role": "assistant", "content": "", "tool_calls": calls, **fields}


def _result(number: int = 1) -> Json:
    return _says("tool", number) | {"tool_call_id": f"call_{number}"}


_SYSTEM = _says("system")
_USER = _says("user")
_REPLY = _says("assistant")
_AGAIN = _says("user", 2)

_ROLE_CURES = (
    ("content_as_parts", [_USER]),
    ("alternates", [_USER, _AGAIN, _REPLY, _says("assistant", 2), _says("user", 3)]),
    ("system_as_user", [_SYSTEM, _USER]),
    ("one_system", [_SYSTEM, _says("system", 2), _USER]),
    ("late_system_as_user", [_SYSTEM, _USER, _REPLY, _says("system", 2), _AGAIN]),
    ("user_first", [_REPLY, _USER]),
    ("no_empty_reply", [_USER, {"role": "assistant", "content": ""}, _AGAIN]),
)
"""Each field of `HistoryStyle` here is set if the conversation beside it fails without it."""


@dataclass(frozen=True)
class Habits:
    """What the probe found out about one template."""

    history: HistoryStyle
    lists_tools: bool
    writes_calls: bool
    family: Family | None
    """This reads the template's calls back. The format that did so is first among its own."""
    thought: ThoughtFormat | None
    """The template writes, opens or strips thoughts in this format."""
    instructions: str
    """This is a prompt that offers a tool."""


def probe(template: ChatTemplate) -> Habits:
    return _Probe(template).run()


class _Probe:
    """Tries conversations on one template, and builds up its style as it goes."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._style = HistoryStyle()

    def run(self) -> Habits:
        for name, messages in _ROLE_CURES:
            self._cure(messages, **{name: True})
        # To move late instructions to the top would change the start of every later prompt.
        before_user = self._render([_USER, _REPLY, _SYSTEM, _AGAIN]).partition(_USER["content"])[0]
        if _SYSTEM["content"] in before_user:
            self._adopt(late_system_as_user=True)
        self._adopt(knows_developer=self._knows_developer())
        if not self._render([_USER], tool={"name": _FUNCTION}):
            self._adopt(complete_tools=True)
        written = self._learn_how_calls_are_given()
        thought = self._learn_thoughts()
        if written:
            self._learn_turns_with_calls()
        instructions = self._render([_USER])
        return Habits(
            history=self._style,
            lists_tools=_LISTED in instructions,
            writes_calls=bool(written),
            family=_family_that_reads(written),
            thought=thought,
            instructions=instructions,
        )

    def _knows_developer(self) -> bool:
        """Many templates print any role that they are given, which is not knowing it."""
        known, unknown = (
            self._render([_SYSTEM | {"role": role}, _USER], knows_developer=True)
            for role in ("developer", "probe_role")
        )
        is_printed = known.lower() == unknown.lower().replace("probe_role", "developer")
        if _SYSTEM["content"] not in known or is_printed:
            return False
        places = ([_SYSTEM, _says("developer"), _USER], [_USER, _REPLY, _says("developer"), _AGAIN])
        return all(self._keeps(messages, knows_developer=True) for messages in places)

    def _learn_how_calls_are_given(self) -> str:
        """Return what the template writes for a call, or "" if it never writes one."""
        ids = ("given", "nine characters", "function and index")
        written: dict[str, Json] = {}
        for values in itertools.product(ids, (False, True), (False, True)):
            changes = dict(zip(("ids", "null_content", "arguments_as_string"), values, strict=True))
            reply = self._reply(_calls(1), **changes)
            if "probe_flag" in reply:
                written.setdefault(reply, changes)
        if not written:
            return ""
        readable = (reply for reply in written if _family_that_reads(reply))
        reply = next(readable, next(iter(written)))
        self._adopt(**written[reply])
        return reply

    def _learn_turns_with_calls(self) -> None:
        self._cure([_USER, _calls(1), _result(1), _AGAIN], no_user_after_result=True)
        self._cure([_USER, _calls(1), _REPLY, _result(1)], stray_results_as_user=True)
        parallel = [_USER, _calls(1, 2), _result(1), _result(2)]
        if self._render(parallel).count("probe_flag") < 2:
            self._adopt(one_call_a_turn=True)
        # A template may refuse text beside a call, lose the call, or write the text too late.
        text = _REPLY["content"]
        messages = [_USER, _calls(1, content=text, reasoning_content=_THOUGHT), _result(1)]
        is_refused = not self._render(messages)
        for way in ("together", "in the thought" if is_refused else "in a turn before"):
            rendered = self._render(messages, text_with_calls=way)
            is_in_time = rendered.find(text) < rendered.find(_result(1)["content"])
            if "probe_flag" in rendered and is_in_time:
                self._adopt(text_with_calls=way if text in rendered else "lost")
                return

    def _learn_thoughts(self) -> ThoughtFormat | None:
        reasoned = {"reasoning_content": _THOUGHT}
        messages = (_calls(1) | reasoned, _REPLY | reasoned)
        for as_part, message in itertools.product((False, True), messages):
            reply = self._reply(message, reasoning_as_part=as_part)
            before, shown, after = reply.partition(_THOUGHT)
            for form in THOUGHT_FORMATS:
                if shown and after.lstrip().startswith(form.closer):
                    padding = (before[len(before.rstrip()) :], after[: after.index(form.closer)])
                    self._adopt(reasoning_as_part=as_part, thought_padding=padding)
                    return form
        return next(filter(self._opens_or_strips, THOUGHT_FORMATS), None)

    def _opens_or_strips(self, form: ThoughtFormat) -> bool:
        """A template that never writes a thought can still show that its model has them."""
        opener = words(form.opener)[0]
        if self._render([_USER]).rstrip().endswith((opener, form.closer)):
            return True
        content = f"{opener}\n{_THOUGHT}{form.closer}{_REPLY['content']}"
        rendered = self._render([_USER, _REPLY | {"content": content}, _AGAIN])
        return _REPLY["content"] in rendered and _THOUGHT not in rendered

    def _cure(self, messages: list[Json], **changes: Any) -> None:
        if not self._keeps(messages) and self._keeps(messages, **changes):
            self._adopt(**changes)

    def _adopt(self, **changes: Any) -> None:
        self._style = replace(self._style, **changes)

    def _keeps(self, messages: list[Json], **changes: Any) -> bool:
        """Whether the template takes the messages, and loses the content of none."""
        rendered = self._render(messages, **changes)
        return all(message["content"] in rendered for message in messages)

    def _reply(self, message: Json, **changes: Any) -> str:
        """Return what the template writes for an assistant's message."""
        whole = self._render([_USER, message], starts_turn=False, **changes)
        prompt = self._render([_USER], **changes)
        if prompt and whole.startswith(prompt):
            return whole.removeprefix(prompt)
        return whole.partition(_USER["content"])[2]

    def _render(
        self, messages: list[Json], tool: Json = _TOOL, starts_turn: bool = True, **changes: Any
    ) -> str:
        """Render with the style so far, and with `changes` to it. A refusal gives ""."""
        style = replace(self._style, **changes)
        variables = _THINKING_ON | {
            "messages": fit_messages(messages, style),
            "tools": fit_tools([{"type": "function", "function": tool}], style),
            "documents": None,
            "add_generation_prompt": starts_turn,
        }
        try:
            return self._template.render(variables)
        except ApiError:
            return ""


def _family_that_reads(reply: str) -> Family | None:
    for family in FAMILIES:
        for form in family.calls:
            if _reads_back(form, reply):
                others = [other for other in family.calls if other != form]
                return replace(family, calls=(form, *others))
    return None


def _reads_back(form: CallFormat, reply: str) -> bool:
    if form.marker not in reply:
        return False  # This saves compiling the format's phrases.
    reader = MessageReader(Expected(calls=(form,), functions={_FUNCTION: _PARAMETERS}))
    calls = reader.add(reply, "stop").finished_calls
    try:
        return [(name, json.loads(text)) for name, text in calls] == [(_FUNCTION, _ARGUMENTS)]
    except ValueError:
        return False
