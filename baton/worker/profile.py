"""What a worker says of itself."""

from dataclasses import dataclass
from typing import Literal

from baton.protocol.door import Limits
from baton.protocol.messages import ModelCard
from baton.protocol.quota import Allowance

RoleName = Literal["prefill", "decode"]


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
