"""`--transport zmq` with several ranks: each receiving rank asks the sender's for its heads.

Bytes are written only when their answer is read, and only if they are still wanted.
"""

import itertools
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from baton.protocol.messages import Message
from baton.protocol.orders import Offer, Pull, Pulled
from baton.transport.links.link import Link, Network, Payload
from baton.transport.movers import (
    CHUNK_BYTES,
    Connection,
    Cut,
    Finished,
    Landing,
    PageStore,
    Parcel,
    misplaced,
    pages_in,
)
from baton.transport.movers.inline import keep_freed_memory
from baton.transport.movers.staging import Staging
from baton.transport.movers.uploads import WritePages

_MOST_WAITING_PULLS = 100_000
"""For one link. No pool has so many chunks, so only a peer that has gone wrong asks for more."""


class PulledSource:
    def __init__(self, store: PageStore, address: str) -> None:
        """In `address`, an empty host means the worker's own, and "" means its port too."""
        self.offer = Offer(where=address, pages=store.pages, on_device=store.on_device)

    def expose(self, pages: Sequence[int], peer: Hashable) -> Parcel:
        return Parcel(len(pages), pages)


def answer_pull(store: PageStore, link: Link, pull: Pull) -> None:
    """Answer at once, from a pool in host memory."""
    if _admit(store, link, pull):
        content = _cut_out(pull, store.read(pull.places), store.page_bytes)
        link.send(Pulled(pull.number), [memoryview(content)])


@dataclass
class _Answer:
    """The answer to one pull, which passes through the staging in as many parts as it must."""

    link: Link
    pull: Pull
    pages_staged: int = 0
    parts: list[bytes] = field(default_factory=list)


class StagedAnswers:
    """Answers from a pool on a GPU. It owns the pulls that wait for slots, or for their copies.

    An answer is copied out of its slots, so a frozen receiver holds no pinned memory.
    """

    def __init__(self, store: PageStore, staging: Staging) -> None:
        self._store = store
        self._staging = staging
        self._waiting: dict[Link, deque[_Answer]] = {}
        self._under_way: deque[tuple[_Answer, Parcel]] = deque()

    def answer(self, link: Link, pull: Pull) -> None:
        if len(self._waiting.get(link, ())) >= _MOST_WAITING_PULLS:
            link.drop_frame("it asks for more chunks than there are")
        elif _admit(self._store, link, pull):
            self._waiting.setdefault(link, deque()).append(_Answer(link, pull))
            self.poll()

    def poll(self) -> None:
        while self._under_way and self._under_way[0][1].staged.done:
            self._collect(*self._under_way.popleft())
        for link, answers in list(self._waiting.items()):
            while answers and not link.lost and self._stage(answers[0]):
                answers.popleft()
            if link.lost or not answers:
                del self._waiting[link]

    def _stage(self, answer: _Answer) -> bool:
        """Start as many of an answer's pages as have room, and return whether none is left."""
        places = answer.pull.places
        parcel = self._staging.download(places[answer.pages_staged :], answer.link)
        if parcel.count:
            answer.pages_staged += parcel.count
            self._under_way.append((answer, parcel))
        return answer.pages_staged == len(places)

    def _collect(self, answer: _Answer, parcel: Parcel) -> None:
        pull = answer.pull
        pages = list(map(self._staging.view, parcel.places))
        answer.parts.append(_cut_out(pull, pages, self._store.page_bytes))
        parcel.release()
        if sum(map(len, answer.parts)) == pull.size * len(pull.places):
            answer.link.send(Pulled(pull.number), [memoryview(b"".join(answer.parts))])


def _admit(store: PageStore, link: Link, pull: Pull) -> bool:
    """Return whether a pull lies within the pool and a chunk. If not, its link is dropped."""
    known = all(0 <= place < store.pages for place in pull.places)
    within_page = 0 <= pull.offset < pull.offset + pull.size <= store.page_bytes
    if known and within_page and 0 < len(pull.places) <= pages_in(CHUNK_BYTES, store):
        return True
    link.drop_frame("it asks for bytes that no chunk has")
    return False


def _cut_out(pull: Pull, runs: Sequence[memoryview], page_bytes: int) -> bytes:
    # The bytes are copied, so that no page or slot need be held while they are on their way.
    return b"".join(
        run[at : at + pull.size]
        for run in runs
        for at in range(pull.offset, run.nbytes, page_bytes)
    )


@dataclass
class _Asked:
    """The landing of one pull."""

    pages: Sequence[int]
    writing: Landing | None = None
    """This is None until the answer has come, or the pull has failed or been abandoned."""

    @property
    def done(self) -> bool:
        return self.writing is not None and self.writing.done

    @property
    def error(self) -> str | None:
        return self.writing.error if self.writing else None

    def abandon(self) -> Sequence[int]:
        self.writing = self.writing or Finished()
        return self.writing.abandon()


class PulledConnection(Connection):
    """Owns a link to one sending rank, and the pulls that it has not answered yet."""

    def __init__(self, write: WritePages, network: Network, offer: Offer, cut: Cut) -> None:
        self._write = write
        self._offer = offer
        self._cut = cut
        self._numbers = itertools.count()
        self._asked: dict[int, _Asked] = {}
        self._error: str | None = None
        self._network = network
        self._link = network.dial(offer.where, self)
        keep_freed_memory()

    @property
    def error(self) -> str | None:
        return self._error

    def fetch(self, parcel: Parcel, pages: Sequence[int]) -> Landing:
        if refusal := misplaced(parcel, self._offer):
            return refusal
        if self._error:
            return Finished(self._error)
        number = next(self._numbers)
        self._asked[number] = _Asked(pages)
        self._link.send(Pull(number, tuple(parcel.places), self._cut.their_offset, self._cut.size))
        return self._asked[number]

    def close(self) -> None:
        self._link.close("the connection is no longer used")

    def on_message(self, link: Link, message: Message, payload: Payload) -> None:
        asked = self._asked.pop(message.number, None) if isinstance(message, Pulled) else None
        if asked is None or asked.writing is not None:
            return
        size = self._cut.size
        if [frame.nbytes for frame in payload] != [size * len(asked.pages)]:
            asked.writing = Finished("a chunk is not whole")
        else:
            contents = [payload[0][at : at + size] for at in range(0, payload[0].nbytes, size)]
            asked.writing = self._write(self, asked.pages, contents, self._cut.own_offset)

    def on_lost(self, link: Link, reason: str) -> None:
        self._error = (
            f"lost the rank at {self._offer.where} ({reason}); check --rank-port and the firewall"
        )
        for asked in self._asked.values():
            asked.writing = Finished(self._error)
        self._asked.clear()
        self._network.wake()
