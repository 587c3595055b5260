"""What the user may choose about the links between processes, and about how pages move."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class LinkSettings:
    peer_timeout: float = 4.0
    cluster_secret: str | None = field(default=None, repr=False)


@dataclass(frozen=True)
class TransportSettings:
    transport: str = "auto"
    mooncake_protocol: str = "auto"
    mooncake_devices: tuple[str, ...] = ()
    mooncake_host: str | None = None
    mooncake_ports: str = "15000-15999"

    @property
    def ports(self) -> tuple[int, int]:
        first, _, last = self.mooncake_ports.partition("-")
        return int(first), int(last)
