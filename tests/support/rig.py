"""Real links, hand-offs and movers between processes, on plain buffers: no model and no torch.

A page holds one token here, and a sender's token ids are the pages that it is asked for.
"""

import asyncio
import json
import logging
import os
import signal
import socket
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from pydoc import locate

import msgspec
import numpy as np
import psutil
import xxhash

from baton.engine.kv.pool import PagePool
from baton.protocol.door import Limits, admit_prompt
from baton.protocol.fingerprint import Fingerprint
from baton.protocol.ledger import Ledger
from baton.protocol.messages import Grant, Probe, ProbeAnswer
from baton.protocol.orders import Offer
from baton.protocol.prefix import NO_BLOCKS
from baton.protocol.ranks import Shard
from baton.protocol.requests import Prompt
from baton.transport.handoff.ends import Handoffs
from baton.transport.handoff.pages import Pages
from baton.transport.handoff.pairing import Pairing, ProbeResponder
from baton.transport.handoff.receiver import Receiver
from baton.transport.handoff.sender import Sender, SenderProgress
from baton.transport.links.zmq_network import ZmqNetwork
from baton.transport.movers.choice import MoverChoice
from baton.transport.settings import LinkSettings, TransportSettings
from tests.support.stores import ImmediateStore

HOST = os.environ.get("RDMA_HOST", "127.0.0.1")
PROTOCOL = "rdma" if "RDMA_HOST" in os.environ else "tcp"
PATIENCE = 120
_FINGERPRINT = Fingerprint("none", "none", "bytes", 1, "flat", "none", "none")


def contents(pages, page_bytes, seed=0):
    return np.frombuffer(np.random.default_rng(seed).bytes(pages * page_bytes), np.uint8).reshape(pages, -1)


class PlainStore(ImmediateStore):
    def __init__(self, pages, page_bytes, memory):
        self.pages, self.page_bytes = pages, page_bytes
        self.bytes = np.frombuffer(memory or bytearray(pages * page_bytes), np.uint8).reshape(pages, -1)
        self.address = self.bytes.ctypes.data

    def read(self, pages):
        return [self.bytes[page].data for page in pages]

    def write(self, pages, sources, offset=0):
        for page, source in zip(pages, sources, strict=True):
            self.bytes[page, offset : offset + source.nbytes] = np.frombuffer(source, np.uint8)

    def checksums(self, pages):
        return b"".join(xxhash.xxh3_64_digest(self.bytes[page]) for page in pages)


class UncachedPool(PagePool):
    @property
    def available(self):
        return self.free


class _Side:
    alive = []  # noqa: RUF012
    """Mooncake keeps a pool's address for as long as the process runs."""

    def __init__(self, sends, transport, pages, page_bytes, store=None, secret=None, checksums=True, **settings):
        staged, transport = transport == "staged", transport.replace("staged", "shm")
        if transport == "mooncake":
            settings = {"mooncake_protocol": PROTOCOL} | settings
        choice = MoverChoice(TransportSettings(transport, **settings), sends, HOST)
        memory = None if staged else choice.pool_memory((pages + 1) * page_bytes)
        self.store = (locate(store) if store else PlainStore)(pages + 1, page_bytes, memory)
        self.pool, self.ledger = UncachedPool(pages), Ledger()
        self.network = ZmqNetwork(LinkSettings(PATIENCE, secret), time.monotonic)
        self.loop = asyncio.get_running_loop()
        self.movers = choice.open(self.store, self.network)
        pages = Pages(self.store, self.movers, Shard(), kv_heads=1)
        self.handoffs = Handoffs(
            pages, self.pool, self.ledger, _FINGERPRINT, time.monotonic, PATIENCE, checksums, PATIENCE
        )
        self.quarantine = self.handoffs.quarantine
        self.network.after_reading = self.poll
        self.alive.append(self)
        self._timer = self.loop.call_soon(self.tick)

    def poll(self):
        self.handoffs.poll()

    def tick(self):
        self._timer = self.loop.call_later(0.02, self.tick)
        self.network.tick()
        self.handoffs.tick()
        self.poll()

    def on_lost(self, link, reason):
        self.handoffs.on_lost(link, reason)

    def _admit(self, tokens):
        return admit_prompt(Prompt(tokens), Limits("prefill", 2**31, 2**31, 2**31))


class _Sending(_Side):
    def __init__(self, seed=0, **settings):
        super().__init__(True, **settings)
        self.store.write(range(self.pool.total), list(contents(self.pool.total, self.store.page_bytes, seed)))
        self._samples = ProbeResponder(self.handoffs.pages)
        self.loop.add_signal_handler(signal.SIGUSR1, self._give_up_and_reuse)

    def on_message(self, link, message, payload):
        if isinstance(message, Probe):
            self._samples.answer(link, message)
        elif isinstance(message, Grant):
            account, pages = self.ledger.open(), message.prompt.tokens[:-1]
            sender = Sender(
                self.handoffs, self._admit(message.prompt.tokens), account, link, message, lambda _: account.close()
            )
            sender.send(SenderProgress(pages, len(pages)))
        else:
            self.handoffs.on_message(link, message, payload)

    def _give_up_and_reuse(self):
        self.store.bytes[:-1] = 0xEE
        for end in list(self.handoffs.live.values()):
            end.fail("given up")


class SenderProcess:
    def __init__(self, **settings):
        command = [sys.executable, "-m", __name__, json.dumps(settings)]
        root = Path(__file__).parents[2]
        self.process = subprocess.Popen(command, cwd=root, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.address, offer = json.loads(self.process.stdout.readline())
        self.offer = msgspec.convert(offer, Offer)

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        while any(psutil.Process(thread.id).status() != "stopped" for thread in psutil.Process(self.pid).threads()):
            time.sleep(0.001)

    @property
    def pid(self):
        return self.process.pid

    def kill(self):
        self.process.kill()
        self.process.communicate()


class Transfer:
    def __init__(self, account, pages):
        self.account, self.pages = account, pages
        self.ended = asyncio.get_running_loop().create_future()
        """Resolves to None, or to why it failed."""

    def on_end(self, receiver, error):
        self.ended.set_result(error)


class Receiving(_Side):
    """The receiving side, in the caller's process and loop."""

    def __init__(self, **settings):
        super().__init__(False, **settings)
        self.pairings = {}
        self.intercept = lambda message, deliver: deliver()

    def tick(self):
        super().tick()
        for pairing in self.pairings.values():
            pairing.tick()

    def on_message(self, link, message, payload):
        if isinstance(message, ProbeAnswer):
            self.pairings[link].on_answer(message, payload)
        else:
            self.intercept(message, partial(self.handoffs.on_message, link, message, payload))

    async def pair(self, sender):
        link = self.network.dial(sender.address, self)
        pairing = self.pairings[link] = Pairing(self.handoffs, link, "the sender", sender.address)
        await until(lambda: pairing.connection or pairing.error)
        return link

    def fetch(self, link, wanted, order=None):
        """Fetch a sender's `wanted` pages into free ones, which are permuted by `order`."""
        account, pairing = self.ledger.open(), self.pairings[link]
        assert pairing.connection, pairing.error
        pages = self.pool.take(len(wanted), account)
        transfer = Transfer(account, pages if order is None else [pages[index] for index in order])
        admitted = self._admit([*map(int, wanted), 0])
        grant = self.handoffs.new_grant(admitted.work, NO_BLOCKS, pairing.connection.transport)
        Receiver(self.handoffs, admitted, account, link, pairing.connection, grant, transfer.pages, transfer.on_end)
        return transfer

    def close(self):
        self._timer.cancel()
        self.network.close()


async def until(condition):
    async with asyncio.timeout(PATIENCE):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.002)


async def _serve(settings):
    side, listener = _Sending(**settings), socket.create_server(("127.0.0.1", 0))
    offer = msgspec.to_builtins(next(iter(side.movers.sources.values())).offer)
    print(json.dumps([f"127.0.0.1:{listener.getsockname()[1]}", offer]), flush=True)
    side.network.listen(listener, side)
    await asyncio.to_thread(sys.stdin.read)
    os._exit(0)


if __name__ == "__main__":
    import uvloop

    logging.disable(logging.WARNING)
    uvloop.run(_serve(json.loads(sys.argv[1])))
