"""What the user may choose about a router, beyond its links."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RouterSettings:
    workers: tuple[str, ...] = ("127.0.0.1:8100", "127.0.0.1:8200")
    api_key: tuple[str, ...] = ()
    served_model_name: tuple[str, ...] = ()
    chat_template: str | None = None
    tool_call_parser: str = "auto"
    reasoning_parser: str = "auto"
    allowed_origins: tuple[str, ...] = ()
    discovery_interval: float = 2.0
    failover_timeout: float = 30.0
    max_failovers: int = 2
    router_drain_timeout: float = 120.0
