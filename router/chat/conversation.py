"""A conversation with its tools, whichever dialect brought it, as a prompt."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import from_json

from baton.protocol.errors import invalid
from baton.router.chat.model import ServedModel
from baton.router.chat.template import ChatTemplate
from baton.router.chat.tool_formats import CallFormat
from baton.router.errors import ApiError
from baton.router.grammar.constraint import Json


@dataclass(frozen=True)
class Conversation:
    """Everything that a chat template is given for one request."""

    messages: list[Json]
    """These have the form that chat completions use, and each one's content is a string."""
    tools: list[Json] = field(default_factory=list)
    variables: Json = field(default_factory=dict)
    """The template also gets these, which include the request's `chat_template_kwargs`."""
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    param: str = "messages"
    """Errors name this request parameter as their cause."""
    hints: Json = field(default_factory=dict)
    """These variables, such as `reasoning_effort`, are left out if the template refuses them."""

    def prompt(self, model: ServedModel, context: int) -> list[int]:
        """Render and tokenize the conversation. `context` is the model's length limit in tokens."""
        template = model.template(bool(self.tools))
        form = model.call_format(bool(self.tools))

        def render(variables: Json) -> str:
            if self.continue_final_message:
                text = _render_unfinished(template, variables)
            else:
                text = template.render(variables, self.param)
            return model.check_could_fit(text, context, self.param)

        def encode(on_bad_json: Callable[[str], Any]) -> list[int]:
            messages = [_for_template(m, template.source, form, on_bad_json) for m in self.messages]
            starts_turn = self.add_generation_prompt and not self.continue_final_message
            variables = {
                "documents": None,
                **self.hints,
                **self.variables,
                "messages": messages,
                "tools": self.tools or None,
                "add_generation_prompt": starts_turn,
            }
            return model.vocabulary.encode_rendered(render, variables)

        try:
            return encode(str)
        except ApiError as error:
            has_calls = any("tool_calls" in message for message in self.messages)
            if error.failure.code != "invalid_value" or not has_calls:
                raise
            # Some templates insist that a call's arguments are a mapping.
            return encode(lambda text: {"arguments": text})


def _render_unfinished(template: ChatTemplate, variables: Json) -> str:
    """Render up to the end of the final message's content, so that the model continues it."""
    *earlier, final = variables["messages"]
    mark = secrets.token_hex(8)
    marked = final | {"content": final["content"] + mark + " "}
    text = template.render(variables | {"messages": [*earlier, marked]})
    if mark not in text:
        problem = "The chat template leaves out the final message."
        raise ApiError(invalid(problem, "continue_final_message"))
    start, _, rest = text.rpartition(mark)
    # If the space after the mark is gone, the template would have trimmed the content's end too.
    return start if rest.startswith(" ") else start.rstrip()


def _for_template(
    message: Json, template: str, form: CallFormat | None, on_bad_json: Callable[[str], Any]
) -> Json:
    message = dict(message)
    if message["role"] == "developer" and "developer" not in template:
        message["role"] = "system"
    if form and "tool_call_id" in message:
        message["tool_call_id"] = form.acceptable_id(message["tool_call_id"])
    if "tool_calls" in message:
        calls = message["tool_calls"]
        message["tool_calls"] = [_call_for_template(call, form, on_bad_json) for call in calls]
    return message


def _call_for_template(
    call: Json, form: CallFormat | None, on_bad_json: Callable[[str], Any]
) -> Json:
    arguments = _parse_arguments(call["function"]["arguments"], on_bad_json)
    call = call | {"function": call["function"] | {"arguments": arguments}}
    if form and form.short_ids:
        call["id"] = form.acceptable_id(call.get("id", ""))
    return call


def _parse_arguments(arguments: str | Json, on_bad_json: Callable[[str], Any]) -> Any:
    """Parse a call's arguments into the mapping that templates expect.

    Bad JSON goes to `on_bad_json`, since a model's earlier mistake must not end the conversation.
    """
    if not isinstance(arguments, str):
        return arguments
    try:
        parsed = from_json(arguments or "{}", allow_inf_nan=False)
    except ValueError:
        parsed = None
    return parsed if isinstance(parsed, dict) else on_bad_json(arguments)
