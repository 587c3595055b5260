"""A stand-in for two decode workers: the real links and messages and the default model's tokenizer, but no model."""

import asyncio
import os
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from pydoc_data.topics import topics

from tokenizers import Tokenizer

from baton.protocol.door import Limits
from baton.protocol.fingerprint import Fingerprint
from baton.protocol.ledger import Ledger
from baton.protocol.messages import LOCAL, Abort, Describe, Hello, Message, ModelCard, Output, Outputs, Status, Submit
from baton.protocol.quota import Allowance
from baton.protocol.requests import Token
from baton.transport.links.clock import TICK_SECONDS
from baton.transport.links.link import Link, Payload
from baton.transport.links.listener import local_address, open_listener
from baton.transport.links.zmq_network import ZmqNetwork
from baton.transport.settings import LinkSettings
from baton.worker.card import CardOptions, TextFiles

STEP_SECONDS = 0.01
WORKERS = 2
"""With only one, a router has no choice to make, and hashes no prompt."""
CONTEXT = 1 << 17
PROSE = " ".join(topics.values())
"""Python's own manual: English with some code."""


@dataclass(slots=True)
class _Stream:
    id: str
    link: Link
    left: int
    tokens: Iterator[Token]


class StandIn:
    """It answers a request with a token at once. Then streams take turns, so many in each step."""

    def __init__(self, model: Path) -> None:
        self.tokens_per_second = self.tokens_sent = 0
        self.tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
        self._text = [Token(each) for each in self.tokenizer.encode(PROSE[:200_000]).ids]
        self._starts = count(0, 997)
        self._card = card_of(model, self.tokenizer.get_vocab_size())
        self._streams: dict[str, _Stream] = {}
        self._turns: deque[_Stream] = deque()
        self._names: dict[Link, str] = {}
        self._network = ZmqNetwork(LinkSettings(), time.monotonic)
        listeners = [open_listener("127.0.0.1", 0) for _ in range(WORKERS)]
        self.addresses = ",".join(map(local_address, listeners))
        for listener in listeners:
            self._network.listen(listener, self)
        self._timers = [asyncio.create_task(self._step()), asyncio.create_task(self._tick())]

    def close(self) -> None:
        for timer in self._timers:
            timer.cancel()
        self._network.close()

    def on_message(self, link: Link, message: Message, payload: Payload) -> None:
        if isinstance(message, Hello):
            self._names[link] = f"stand-in-{id(link)}"
            link.send(self._status(link))
        elif isinstance(message, Describe):
            link.send(self._card)
        elif isinstance(message, Abort):
            self._streams.pop(message.request_id, None)
        elif isinstance(message, Submit):
            for request in message.requests:
                tokens = (self._text[place % len(self._text)] for place in count(next(self._starts)))
                self._streams[request.id] = stream = _Stream(request.id, link, request.sampling.max_tokens, tokens)
                link.send(Outputs([stream.id], [self._advance(stream, LOCAL)]))

    def on_lost(self, link: Link, reason: str) -> None:
        self._names.pop(link, None)

    def _advance(self, stream: _Stream, prefill: str | None = None) -> int | Output:
        self.tokens_sent += 1
        stream.left -= 1
        if stream.left:
            self._turns.append(stream)
        else:
            del self._streams[stream.id]
        token = next(stream.tokens)
        if stream.left and prefill is None:
            return token.id
        return Output(stream.id, token, None if stream.left else "length", prefill)

    async def _step(self) -> None:
        due = time.monotonic()
        while True:
            due += STEP_SECONDS
            await asyncio.sleep(due - time.monotonic())
            size = min(len(self._turns), round(self.tokens_per_second * STEP_SECONDS))
            streams = [self._turns.popleft() for _ in range(size)]
            for link in self._names:
                if own := [each for each in streams if each.link is link and each.id in self._streams]:
                    link.send(Outputs([each.id for each in own], [self._advance(each) for each in own]))

    async def _tick(self) -> None:
        for number in count():
            self._network.tick()
            for link in self._names if number % 4 == 0 else ():
                link.send(self._status(link))
            await asyncio.sleep(TICK_SECONDS)

    def _status(self, link: Link) -> Status:
        return idle_status(self._names[link], self._card, self.tokenizer.get_vocab_size())


def card_of(model: Path, vocab_size: int) -> ModelCard:
    fingerprint = Fingerprint("", "", "", 16, "", "", "")
    return TextFiles(model).card(CardOptions(("stand-in",)), fingerprint, vocab_size)


def idle_status(name: str, card: ModelCard, vocab_size: int) -> Status:
    pages = 1 << 20
    return Status(
        id=name,
        role="decode",
        incarnation=name,
        pid=os.getpid(),
        state="ready",
        advertised=None,
        transports={},
        names=card.names,
        fingerprint=card.fingerprint,
        limits=Limits("decode", vocab_size, CONTEXT, 16 * pages, caches_prefixes=True),
        allowance=Allowance(4096, pages),
        steps=0,
        queued_tokens=0,
        pages={"total": pages, "free": pages, "cached": 0, "used": 0, "quarantined": 0},
        cache={},
        held=Ledger().held,
        counters={},
        refusals={},
        busy_seconds=0,
        slots=4096,
        step_tokens=8192,
        serves_metrics=True,
    )
