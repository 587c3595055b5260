"""Who a request is from."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tenant:
    """The holder of an API key. A server without keys has one tenant, with these defaults."""

    id: str = ""
    """This keeps tenants' caches and queues apart. It stands for the key, and does not reveal it."""
    name: str = ""
    """Logs and metrics show this."""
    weight: float = 1.0
    """Tenants that all want more get shares in proportion to their weights."""
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    admin: bool = True
    """Whether it may flush every tenant's cache. A tenant of the key file may not by default."""
