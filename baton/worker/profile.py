"""What a worker says of itself."""

from dataclasses import dataclass

from baton.protocol.door import Limits
from baton.protocol.messages import ModelCard, RoleName
from baton.protocol.quota import Allowance


@dataclass(frozen=True)
class Profile:
    """The facts that do not change during an incarnation."""

    id: str
    role: RoleName
    incarnation: str
    pid: int
    card: ModelCard
    limits: Limits
    allowance: Allowance
    advertised: str | None
    serves_metrics: bool
    rank_pids: tuple[int, ...]
    adapts_local_prefill: bool
    """Whether it may compute more of a prompt than its limits say, as its steps allow."""
