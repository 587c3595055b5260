"""A conversation with its tools, whichever dialect brought it, as a prompt."""

import secrets
from dataclasses import dataclass, field

from baton.protocol.errors import invalid
from baton.router.chat.history import HistoryStyle, fit_messages, fit_tools
from baton.router.chat.model import ServedModel
from baton.router.chat.room import Room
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

    def prompt(self, model: ServedModel, context: int, characters: int = 0) -> list[int]:
        """Render and tokenize the conversation, within `context` tokens or else `characters`."""
        room = Room(context, self.param, characters)
        chat = model.chat_format(bool(self.tools))
        messages = self.messages
        mark = secrets.token_hex(8)
        if self.continue_final_message:
            # The prompt ends where this mark lands, so that the model continues the message.
            messages = [*messages[:-1], messages[-1] | {"content": f"{self.unfinished}{mark} "}]

        def render(variables: Json) -> str:
            text = chat.template.render(variables, self.param)
            return _up_to(mark, text) if self.continue_final_message else text

        def encode(hints: Json, style: HistoryStyle) -> list[int]:
            variables = {
                "documents": None,
                **model.variables,
                **hints,
                **self.variables,
                "messages": fit_messages(messages, style),
                "tools": fit_tools(self.tools, style) or None,
                "add_generation_prompt": self.add_generation_prompt and self.unfinished is None,
            }
            return model.vocabulary.encode_rendered(render, variables, room)

        *attempts, last_attempt = self._attempts(chat.history)
        for attempt in attempts:
            try:
                return encode(*attempt)
            except ApiError as error:
                if error.failure.code != "invalid_value":
                    raise
        return encode(*last_attempt)

    @property
    def unfinished(self) -> str | None:
        """The text that the model is to continue, if any."""
        return self.messages[-1]["content"] if self.continue_final_message else None

    def _attempts(self, style: HistoryStyle) -> list[tuple[Json, HistoryStyle]]:
        """List the hints and styles to render with, from the best to the worst."""
        uses_tools = any("tool_calls" in each or each["role"] == "tool" for each in self.messages)
        styles = [style, *style.last_resorts()] if uses_tools else [style]
        all_hints = [self.hints, {}] if self.hints else [{}]
        return [(hints, each) for each in styles for hints in all_hints]


def _up_to(mark: str, text: str) -> str:
    if mark not in text:
        problem = "The chat template leaves out the final message."
        raise ApiError(invalid(problem, "continue_final_message"))
    start, _, rest = text.rpartition(mark)
    # If the space after the mark is gone, the template would have trimmed the content's end too.
    return start if rest.startswith(" ") else start.rstrip()
