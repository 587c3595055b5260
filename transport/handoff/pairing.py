"""Finding how pages can move between two workers.

The receiver tries its transports on a real page, the best first:

    receiver ── Probe ────────────────▶ sender
             ◀─ ProbeAnswer ─────────── its offer, and where its test page is
    fetches the page, and compares checksums
"""

import logging
import math
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from baton.protocol.ledger import TRANSFERS, Account
from baton.protocol.messages import NO_TEST_TRANSFER, Probe, ProbeAnswer
from baton.protocol.orders import Offer
from baton.transport.handoff.connection import RankConnection
from baton.transport.handoff.ends import Handoffs
from baton.transport.handoff.pages import Pages
from baton.transport.handoff.transfer import DAMAGED, Transfer
from baton.transport.links.link import Link, Payload
from baton.transport.movers import PULLED, RANKING, MoverError, Parcel, mover_for

log = logging.getLogger(__name__)

_TRIAL_SECONDS = 10.0
_RETRY_SECONDS = 1.0
_UPGRADE_SECONDS = 30.0
"""While a lesser transport works, how often a better one that failed its test is tried again."""
_SLOW_FOR_A_GPU = (
    "pages from %s move by zmq, through both hosts' CPUs, which is far too slow for a GPU. Use "
    "--transport auto, and on one host let the workers share their IPC and PID namespaces; between "
    "hosts, give them RDMA cards and Mooncake"
)


class ProbeResponder:
    """The sender's side of pairing. It owns the test page, and answers each `Probe` with it."""

    def __init__(self, pages: Pages) -> None:
        test_page, self._parcels = pages.make_test_page()
        self._movers = pages.movers
        self._on_device = pages.store.on_device
        self._ranks = [test_page, *pages.followers_test_pages]

    def offers(self, transport: str, tp_size: int) -> bool:
        """Whether every rank can send by `transport` to a receiver of `tp_size` ranks."""
        mover = mover_for(transport, len(self._ranks), tp_size)
        return tp_size > 0 and all(mover in rank.offers for rank in self._ranks)

    def answer(self, link: Link, probe: Probe) -> None:
        mover = mover_for(probe.transport, len(self._ranks), probe.tp_size)
        if not self.offers(probe.transport, probe.tp_size):
            reason = self._why_not(probe.transport, mover)
            link.send(
                ProbeAnswer(probe.transport, error=f"the sender does not offer it ({reason})")
            )
            return
        parcel = self._parcels[mover]
        offers = tuple(rank.offers[mover] for rank in self._ranks)
        checksums = tuple(rank.checksums for rank in self._ranks)
        link.send(
            ProbeAnswer(probe.transport, offers, tuple(parcel.places), checksums), parcel.payload
        )

    def _why_not(self, transport: str, mover: str) -> str:
        if mover in self._parcels:
            return "one of its ranks cannot use it"
        if transport == "cuda-ipc" and not self._on_device:
            return "its pool is not on a GPU"
        if transport in self._movers.details:
            return "it can only receive that way; its log says why"
        chosen = f"it has --transport {', '.join(self._movers.details)}"
        return self._movers.unusable.get(transport, chosen)


@dataclass
class _Trial:
    """One test transfer. Its account holds the borrowed page and the transfer."""

    connection: RankConnection
    parcel: Parcel
    account: Account
    started: float
    transfer: Transfer | None = None


class Pairing:
    """The receiver's side of pairing, for one link. It owns the connections to that sender."""

    def __init__(
        self, handoffs: Handoffs, link: Link, peer: str, address: str, only_reads: bool = False
    ) -> None:
        self._handoffs = handoffs
        self._link = link
        self._peer = peer
        self._address = address
        self._only_reads = only_reads
        self._movers = handoffs.pages.movers
        self._connection: RankConnection | None = None
        self._outranked: list[RankConnection] = []
        """Earlier connections, which hand-offs may still be using."""
        self._reasons = dict(self._movers.unusable)
        """Why each better transport is not in use."""
        self._untried: list[str] = []
        """The transports that are left in this round. The first is being tried."""
        self._trial: _Trial | None = None
        self._next_round = 0.0
        self._may_recover = False
        self._all_failed = False
        self.tick()

    @property
    def connection(self) -> RankConnection | None:
        """The connection in use, or None before a test transfer has passed and after a failure."""
        return self._connection if self._connection and not self._connection.error else None

    @property
    def passed_over(self) -> str | None:
        """Why no better transport is in use."""
        return "; ".join(f"{name}: {reason}" for name, reason in self._reasons.items()) or None

    @property
    def error(self) -> str | None:
        if not self._all_failed:
            return None
        return f"{NO_TEST_TRANSFER} from {self._peer} ({self.passed_over})"

    def tick(self) -> None:
        if self._connection is not None and self._connection.error:
            self._handoffs.fail_all(self._link, self._connection.error)
            self._connection.close()
            self._connection = None
            self._next_round = 0.0
        if self._trial is not None:
            self._follow(self._trial)
        elif not self._untried and self._handoffs.clock() >= self._next_round:
            self._start_round()

    def poll(self) -> None:
        if self._trial is not None:
            self._follow(self._trial)

    def on_answer(self, answer: ProbeAnswer, payload: Payload) -> None:
        if self._trial is not None or self._untried[:1] != [answer.transport]:
            return
        try:
            if answer.error or not answer.checksums:
                raise MoverError(answer.error or "its test page has no checksums")
            connection = self._handoffs.pages.connect(answer.transport, self._offers(answer))
        except MoverError as error:
            self._pass_over(str(error))
            return
        parcel = Parcel(1, answer.places, payload, checksums=answer.checksums)
        self._trial = _Trial(
            connection, parcel, self._handoffs.ledger.open(), self._handoffs.clock()
        )
        self._follow(self._trial)

    def close(self) -> None:
        connections = [*self._outranked, self._connection]
        if self._trial is not None:
            connections.append(self._trial.connection)
            self._trial.account.close()
            self._trial = None
        for connection in filter(None, connections):
            connection.close()

    def _offers(self, answer: ProbeAnswer) -> tuple[Offer, ...]:
        """Complete the addresses of a sender's ranks, which may not know their host's name here."""
        tp_size = self._handoffs.pages.shard.tp_size
        if mover_for(answer.transport, tp_size, len(answer.offers)) != PULLED:
            return answer.offers
        host = self._address.rpartition(":")[0]
        offers = []
        for offer in answer.offers:
            only_port = offer.where.startswith(":")
            where = host + offer.where if only_port else offer.where
            offers.append(replace(offer, where=where or self._address))
        return tuple(offers)

    def _start_round(self) -> None:
        """Try every transport that is better than the one in use."""
        self._untried = list(self._movers.details)
        if self._connection is not None:
            del self._untried[self._untried.index(self._connection.transport) :]
        self._may_recover = False
        self._probe()

    def _probe(self) -> None:
        if self._untried:
            tp_size = self._handoffs.pages.shard.tp_size
            self._link.send(Probe(self._untried[0], tp_size, self._only_reads))
            return
        self._all_failed = self.connection is None
        if self._all_failed:
            self._next_round = self._handoffs.clock() + _RETRY_SECONDS
        elif self._may_recover:
            self._next_round = self._handoffs.clock() + _UPGRADE_SECONDS
        else:
            self._next_round = math.inf

    def _follow(self, trial: _Trial) -> None:
        now = self._handoffs.clock()
        connection = trial.connection
        if trial.transfer is None and connection.done and not connection.error:
            trial.started = now  # Waiting for a free page does not count against the transport.
            self._fetch_test_page(trial)
        if trial.transfer is not None and trial.transfer.done:
            error = trial.transfer.error
            self._conclude(trial, "the test page arrived damaged" if error == DAMAGED else error)
        elif connection.error or now - trial.started > _TRIAL_SECONDS:
            self._conclude(
                trial, connection.error or f"the test page did not arrive in {_TRIAL_SECONDS:g} s"
            )

    def _fetch_test_page(self, trial: _Trial) -> None:
        quarantine = self._handoffs.quarantine
        if page := quarantine.borrow(trial.account):
            trial.transfer = trial.connection.fetch(trial.parcel, page)
            trial.account.enter(TRANSFERS, 1, partial(quarantine.abandon, trial.transfer))

    def _conclude(self, trial: _Trial, error: str | None) -> None:
        self._trial = None
        trial.account.close()
        if error is not None:
            trial.connection.close()
            self._may_recover = True
            self._pass_over(error)
            return
        if self._connection is not None:
            self._outranked.append(self._connection)
        self._connection = trial.connection
        transport = trial.connection.transport
        better = RANKING[: RANKING.index(transport)]
        self._reasons = {name: self._reasons[name] for name in better if name in self._reasons}
        others = f"; not {self.passed_over}" if self._reasons else ""
        log.info(
            "pages from %s move by %s (%s)%s",
            self._peer,
            transport,
            self._movers.details[transport],
            others,
        )
        if transport == "zmq" and trial.connection.on_device:
            log.warning(_SLOW_FOR_A_GPU, self._peer)
        self._untried = []
        self._probe()

    def _pass_over(self, reason: str) -> None:
        self._reasons[self._untried.pop(0)] = reason
        self._probe()
