"""`--transport mooncake`: the receiver reads pages from pool to pool, over RDMA or TCP."""

import secrets
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence

from protocol.messages import Offer
from transport.movers import Landing, MoverError, PageStore, Parcel, Route, misplaced
from transport.movers.mooncake_engine import MooncakeEngine
from transport.movers.reads import Piece, Reader

_PIECES_IN_FLIGHT = 16
"""To one peer. Only these can be caught in quarantine, and Mooncake fails when thousands are outstanding."""


class MooncakeSource:
    def __init__(self, store: PageStore, engine: MooncakeEngine) -> None:
        self.offer = Offer(engine.name, store.address, store.pages, engine.protocol, secrets.token_hex(8))
        self._engine = engine  # it answers reads for as long as it is kept

    def expose(self, pages: Sequence[int], peer: Hashable) -> Parcel:
        return Parcel(pages)


class MooncakeRoutes:
    """Makes a receiver's routes, which share one engine and one thread."""

    def __init__(self, store: PageStore, engine: MooncakeEngine, wake: Callable[[], object]) -> None:
        self.store = store
        self.engine = engine
        half_of_pool = max(1, store.pages // 2)
        window = min(_PIECES_IN_FLIGHT, half_of_pool)
        self.piece_pages = half_of_pool // window
        """So that a frozen peer can never keep more than half of the pool in quarantine."""
        self.reader = Reader(engine, window, wake)
        self._last_at: dict[str, str] = {}
        self._restarts: Counter[str] = Counter()

    def __call__(self, offer: Offer) -> Route:
        if offer.protocol != self.engine.protocol:
            raise MoverError(f"the sender's Mooncake runs on {offer.protocol}, and this one on {self.engine.protocol}")
        self._restarts[offer.where] += self._last_at.get(offer.where, offer.instance) != offer.instance
        self._last_at[offer.where] = offer.instance
        # Mooncake remembers a peer's memory by its name for ever, so a new peer at an old address needs a new
        # spelling of it. Turning the cache off would instead make every read wait on a frozen peer.
        host, _, port = offer.where.rpartition(":")
        return _MooncakeRoute(self, offer, f"{host}:{'0' * self._restarts[offer.where]}{port}")


class _MooncakeRoute(Route):
    def __init__(self, routes: MooncakeRoutes, offer: Offer, peer: str) -> None:
        self.opening = True
        self._routes = routes
        self._offer = offer
        self._peer = peer
        threading.Thread(target=self._open, name="mooncake-open", daemon=True).start()

    def fetch(self, parcel: Parcel, pages: Sequence[int]) -> Landing:
        if refusal := misplaced(parcel, self._offer):
            return refusal
        store = self._routes.store
        pieces = [
            Piece(
                local=store.address + run[0] * store.page_bytes,
                remote=self._offer.handle + place * store.page_bytes,
                size=len(run) * store.page_bytes,
                pages=run,
            )
            for place, run in neighbours(parcel.places, pages, self._routes.piece_pages)
        ]
        return self._routes.reader.start(self._peer, pieces)

    def _open(self) -> None:
        if not self._routes.engine.meet(self._peer):
            self.error = f"cannot reach Mooncake at {self._offer.where}; check --mooncake-host and the firewall"
        self.opening = False


def neighbours(places: Sequence[int], pages: Sequence[int], longest: int) -> Iterator[tuple[int, Sequence[int]]]:
    """Cut `pages` into runs that lie side by side in both pools, each with its first place."""
    start = 0
    for end in range(1, len(pages) + 1):
        adjoins = end < len(pages) and pages[end] - pages[end - 1] == places[end] - places[end - 1] == 1
        if not adjoins or end - start == longest:
            yield places[start], pages[start:end]
            start = end
