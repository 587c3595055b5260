"""Which workers served one request and when, for its log line, its trace and the page."""

from collections import Counter
from dataclasses import dataclass

from baton.protocol.messages import Output
from baton.router.fleet.generation import Move


@dataclass(slots=True)
class Leg:
    """One choice's tokens from one decode worker. Times are on the monotonic clock."""

    choice: int
    worker: str
    first: Output
    first_at: float
    last_at: float
    move: Move | None
    previous: "Leg | None"
    """The same choice's leg before this one."""
    tokens: int = 0


class Journey:
    """Owns a request's legs and moves, each in their order."""

    def __init__(self) -> None:
        self.legs: list[Leg] = []
        self.moves: list[Move] = []
        self.finish_reasons: list[str] = []
        self.latest: dict[int, Leg] = {}
        """Each choice's last leg."""

    def on_output(
        self, choice: int, output: Output, worker: str, move: Move | None, now: float
    ) -> None:
        leg = self.latest.get(choice)
        if leg is None or output.prefill:
            leg = self.latest[choice] = Leg(choice, worker, output, now, now, move, leg)
            self.legs.append(leg)
            self.moves += [move] if move else []
        leg.last_at = now
        leg.tokens += output.token is not None

    def log_fields(self) -> dict[str, object]:
        """Name the decode workers. If there were several, say how many tokens each made."""
        tokens: Counter[str] = Counter()
        for leg in self.legs:
            tokens[leg.worker] += leg.tokens
        fields: dict[str, object] = {"decode": ",".join(tokens)} if tokens else {}
        if len(tokens) > 1:
            fields["decode_tokens"] = ",".join(map(str, tokens.values()))
        return fields | Counter(f"{move.kind}s" for move in self.moves)
