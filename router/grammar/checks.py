"""Validating finished output against a schema, for what a grammar could not enforce."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from baton.protocol.errors import invalid
from baton.router.chat.parsed import ParsedText
from baton.router.errors import ApiError
from baton.router.grammar.constraint import Constraint, Json
from baton.router.grammar.door import GrammarDoor
from baton.router.tenants.tenant import Tenant


@dataclass(frozen=True)
class Check:
    """One finished text, and the schema that it must meet before the client may have its end."""

    param: str
    what: str
    schema: Json
    text: str

    async def run(self, door: GrammarDoor, tenant: Tenant) -> None:
        problem = await door.validate(self.schema, self.text, tenant)
        if problem:
            message = f"The model wrote {self.what} that the schema in {self.param} does not allow"
            raise ApiError(invalid(f"{message}: {problem}", self.param, "invalid_output"))


@dataclass(frozen=True)
class Checks:
    """What one request's choices are validated against."""

    content: Constraint | None = None
    strict_tools: Mapping[str, Json] = field(default_factory=dict)

    def for_a_choice(self) -> "ChoiceChecks | None":
        """Return None if the grammar is enough, which it usually is."""
        is_needed = self.strict_tools or (self.content and self.content.unenforced is not None)
        return ChoiceChecks(self) if is_needed else None


class ChoiceChecks:
    """Follows one choice, and says when something in it is ready to be validated."""

    def __init__(self, checks: Checks) -> None:
        self._checks = checks
        self._content: list[str] = []

    def add(self, parsed: ParsedText, content_is_complete: bool) -> list[Check]:
        self._content.append(parsed.text)
        schemas = self._checks.strict_tools
        due = [
            Check("tools", f"arguments for {name}", schemas[name], arguments)
            for name, arguments in parsed.finished_calls
            if name in schemas
        ]
        constraint = self._checks.content
        if content_is_complete and constraint and constraint.unenforced is not None:
            text = "".join(self._content)
            due.append(Check(constraint.param, "a reply", constraint.unenforced, text))
        return due
