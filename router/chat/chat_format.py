"""How one model chats: its template, and the formats in which it thinks and calls tools."""

from baton.router.chat.probe import probe
from baton.router.chat.settings import ChatSettings
from baton.router.chat.template import ChatTemplate
from baton.router.formats.description import CallFormat, Family, ThoughtFormat
from baton.router.formats.families import (
    FAMILIES,
    HERMES,
    REASONING_PARSERS,
    THINK,
    TOOL_CALL_PARSERS,
)

UNREADABLE = (
    "the chat template writes tool calls in a format that Baton cannot read. If the model also"
    " knows one that Baton can, name it with --tool-call-parser"
)
_MARKED = tuple(form for family in FAMILIES for form in family.calls if not form.bare)


class ChatFormat:
    """Joins what the probe found in a template with what the parser flags say, which wins."""

    def __init__(self, template: ChatTemplate, settings: ChatSettings) -> None:
        self.template = template
        self._habits = habits = probe(template)
        self.history = habits.history
        self._is_named = settings.tool_call_parser != "auto"
        self.family = self._choose_family(settings.tool_call_parser)
        """The model's own way to call tools, if it is known."""
        self.is_unreadable = habits.writes_calls and self.family is None

        own = REASONING_PARSERS.get(settings.reasoning_parser, habits.thought)
        self.reasons = own is not None and settings.reasoning_parser != "none"
        """Whether this is a reasoning model, whose grammars must allow a thought first."""
        own = own or (self.family.thought if self.family else THINK)
        self.thoughts: tuple[ThoughtFormat, ...] = ()
        """The model's own format is first. Any model may also begin a reply with <think>."""
        if settings.reasoning_parser != "none":
            self.thoughts = tuple(dict.fromkeys((own, THINK)))

    @property
    def readable_calls(self) -> tuple[CallFormat, ...]:
        """The formats to look for in a reply that the model writes freely."""
        habits = self._habits
        own = self.family.calls if self.family else ()
        if self._is_named or (habits.lists_tools and habits.writes_calls):
            return own
        if not (habits.lists_tools or habits.writes_calls):
            return HERMES.calls
        # The template gives only half of the story, and the user's own prompt may tell the rest.
        return tuple(dict.fromkeys((*own, *_MARKED)))

    def summary(self) -> str:
        """Say what was found, for the log and for `baton doctor`."""
        if self.is_unreadable:
            return UNREADABLE
        found = "the template has no tool calls"
        if self.family:
            found = f"tool calls are read as {self.family.name}"
        elif self._habits.lists_tools:
            found = "the template shows no past calls, so a call is read in any known format"
        if not self._habits.lists_tools:
            found += ", and it does not show the model its tools"
        if self.reasons:
            found += f"; reasoning ends at {self.thoughts[0].closer}"
        return found

    def _choose_family(self, parser: str) -> Family | None:
        habits = self._habits
        named = TOOL_CALL_PARSERS.get(parser)
        if named and not (habits.family and habits.family.name == named.name):
            return named
        # Some templates write no past calls, but do tell the model how to write one.
        if not habits.writes_calls and HERMES.calls[0].marker in habits.instructions:
            return HERMES
        return habits.family


def template_sources(models_own: dict[str, str], settings: ChatSettings) -> dict[str, str]:
    """Return the templates that are in force, by name."""
    return {"default": settings.chat_template} if settings.chat_template else models_own


def chat_formats(
    sources: dict[str, str], special_tokens: dict[str, str], settings: ChatSettings
) -> tuple[ChatFormat, ChatFormat]:
    """Return the format of chats without tools, and that of chats with them."""
    plain = ChatFormat(ChatTemplate(sources.get("default"), special_tokens), settings)
    if "tool_use" not in sources:
        return plain, plain
    return plain, ChatFormat(ChatTemplate(sources["tool_use"], special_tokens), settings)
