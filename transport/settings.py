"""What the user may choose about the links between processes."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class LinkSettings:
    peer_timeout: float = 4.0
    cluster_secret: str | None = field(default=None, repr=False)
