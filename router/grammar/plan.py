"""Choosing the grammar that a request gets, when not all of what it asks for can be enforced."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial

from baton.protocol.errors import invalid
from baton.router.errors import ApiError
from baton.router.grammar.door import GrammarDoor
from baton.router.tenants.tenant import Tenant


@dataclass(frozen=True)
class OptionalTools:
    """The tools whose schemas a grammar holds them to, but which did not ask to be strict."""

    names: tuple[str, ...]
    alone: Callable[[str], str]
    """This writes a grammar that has only one of them."""
    holding: Callable[[Collection[str]], str]
    """This writes the request's grammar, in which those not given take any arguments."""


@dataclass(frozen=True)
class GrammarPlan:
    """A request's grammar, and what may be left out of it if it does not compile."""

    param: str
    """The request parameter to blame for that."""
    grammar: str
    optional: OptionalTools | None = None

    async def choose(self, door: GrammarDoor, tenant: Tenant) -> str:
        """Return the grammar that enforces the most and compiles, or raise the compiler's error."""
        grammar = self.grammar
        error = await door.verdict(grammar, tenant)
        if error and self.optional:
            tools = self.optional
            sound = []
            for name in tools.names:
                alone = await door.threads.run(tenant, partial(tools.alone, name))
                if not await door.verdict(alone, tenant):
                    sound.append(name)
            # Schemas that compile one by one can still be too much together.
            for held in (sound, []):
                grammar = await door.threads.run(tenant, partial(tools.holding, held))
                error = await door.verdict(grammar, tenant)
                if not error:
                    break
        if error:
            message = f"{self.param} cannot be enforced: {error}"
            raise ApiError(invalid(message, self.param, "invalid_grammar"))
        return grammar
