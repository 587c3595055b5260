"""Finding how pages can move between two workers: the receiver tries its movers, best first, on a real page.

receiver ── Probe ────────────────▶ sender
         ◀─ Sample ──────────────── its offer, and where its test page is
fetches the page, and compares checksums
"""

import logging
import math
import os
from dataclasses import dataclass

from protocol.ledger import Account
from protocol.messages import NO_TEST_TRANSFER, Probe, Sample
from transport.handoff import Handoffs
from transport.link import Link, Payload
from transport.movers import RANKING, Landing, MoverError, Movers, PageStore, Parcel, Route

log = logging.getLogger(__name__)

_TRIAL_SECONDS = 10.0
_RETRY_SECONDS = 1.0
_UPGRADE_SECONDS = 30.0
"""While a lesser mover works, how often a better one that failed its transfer is tried again."""


class Samples:
    """The sender's side."""

    def __init__(self, store: PageStore, movers: Movers) -> None:
        page = [store.pages - 1]
        store.write(page, [memoryview(os.urandom(store.page_bytes))])
        self._movers = movers
        self._checksums = store.checksums(page)
        self._parcels = {name: source.expose(page, self) for name, source in movers.sources.items()}

    def answer(self, link: Link, probe: Probe) -> None:
        name = probe.transport
        if (parcel := self._parcels.get(name)) is None:
            why = self._movers.unusable.get(name, f"it has --transport {', '.join(self._movers.sources)}")
            link.send(Sample(name, error=f"the sender does not offer it ({why})"))
        else:
            offer = self._movers.sources[name].offer
            link.send(Sample(name, offer, tuple(parcel.places), self._checksums), parcel.payload)


@dataclass
class _Trial:
    route: Route
    parcel: Parcel
    checksums: bytes
    started: float
    page: tuple[list[int], Account] | None = None
    landing: Landing | None = None


class Pairing:
    """The receiver's side, for one link. `route` is None until a test transfer has passed, and after a failure."""

    def __init__(self, handoffs: Handoffs, link: Link, peer: str) -> None:
        self.transport: str | None = None
        self._route: Route | None = None
        self._handoffs = handoffs
        self._link = link
        self._peer = peer
        self._reasons = dict(handoffs.movers.unusable)
        self._untried: list[str] = []
        self._trial: _Trial | None = None
        self._next_round = 0.0
        self._may_recover = False
        self._all_failed = False
        self.tick()

    @property
    def route(self) -> Route | None:
        return self._route if self._route and not self._route.error else None

    @property
    def passed_over(self) -> str | None:
        """Why no better mover is in use."""
        return "; ".join(f"{name}: {reason}" for name, reason in self._reasons.items()) or None

    @property
    def error(self) -> str | None:
        return f"{NO_TEST_TRANSFER} from {self._peer} ({self.passed_over})" if self._all_failed else None

    def tick(self) -> None:
        if self._route is not None and self._route.error:
            self._handoffs.fail_all(self._link, self._route.error)
            self._route, self.transport, self._next_round = None, None, 0.0
        if self._trial is not None:
            self._follow(self._trial)
        elif not self._untried and self._handoffs.clock() >= self._next_round:
            names = list(self._handoffs.movers.routes)
            self._untried, self._may_recover = names[: names.index(self.transport)] if self.transport else names, False
            self._probe()

    def on_sample(self, sample: Sample, payload: Payload) -> None:
        if self._trial is not None or self._untried[:1] != [sample.transport]:
            return
        try:
            if sample.error:
                raise MoverError(sample.error)
            route = self._handoffs.movers.routes[sample.transport](sample.offer)
        except MoverError as error:
            self._pass_over(str(error))
            return
        self._trial = _Trial(route, Parcel(1, sample.places, payload), sample.checksums, self._handoffs.clock())
        self._follow(self._trial)

    def close(self) -> None:
        trial, self._trial = self._trial, None
        if trial is not None and trial.page is not None and trial.landing is not None:
            self._handoffs.quarantine.abandon(trial.landing)
            trial.page[1].close()

    def _probe(self) -> None:
        if self._untried:
            self._link.send(Probe(self._untried[0]))
        else:
            self._all_failed = self.route is None
            wait = _RETRY_SECONDS if self._all_failed else _UPGRADE_SECONDS if self._may_recover else math.inf
            self._next_round = self._handoffs.clock() + wait

    def _follow(self, trial: _Trial) -> None:
        now = self._handoffs.clock()
        if trial.page is None and not trial.route.opening and not trial.route.error:
            trial.page, trial.started = self._handoffs.quarantine.borrow(), now
            trial.landing = trial.page and trial.route.fetch(trial.parcel, trial.page[0])
        if trial.page is not None and trial.landing is not None and trial.landing.done:
            same = self._handoffs.store.checksums(trial.page[0]) == trial.checksums
            self._conclude(trial.route, trial.landing.error or (None if same else "the test page arrived damaged"))
        elif trial.route.error or now - trial.started > _TRIAL_SECONDS:
            self._conclude(trial.route, trial.route.error or f"the test page did not arrive in {_TRIAL_SECONDS:g} s")

    def _conclude(self, route: Route, error: str | None) -> None:
        self.close()
        if error is not None:
            self._may_recover = True
            self._pass_over(error)
            return
        self._route, self.transport = route, self._untried[0]
        lesser = RANKING[RANKING.index(self.transport) :]
        self._reasons = {name: self._reasons[name] for name in RANKING if name in self._reasons and name not in lesser}
        how = f"{self.transport} ({self._handoffs.movers.details[self.transport]})"
        log.info("pages from %s move by %s%s", self._peer, how, f"; not {self.passed_over}" if self._reasons else "")
        self._untried = []
        self._probe()

    def _pass_over(self, reason: str) -> None:
        self._reasons[self._untried.pop(0)] = reason
        self._probe()
