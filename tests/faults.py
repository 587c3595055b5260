"""Faults planted in a worker's own process, so that they strike at an exact point of a transfer on any mover.

Each waits for a file to appear, strikes once, and deletes the file.
"""

import json
import os
import signal
import time

from transport.receiver import Receiver
from transport.sender import Sender


def signal_the_sender(plan):
    """On decode. `plan` holds a pid, a signal, and the page whose chunk is about to be fetched."""
    fetch = Receiver._fetch

    def struck(receiver, chunk, parcel):
        if plan.exists() and chunk.first + chunk.count > (order := json.loads(plan.read_text()))["page"]:
            os.kill(order["pid"], signal.Signals[order["signal"]])
            time.sleep(0.1)
            plan.unlink()
        fetch(receiver, chunk, parcel)

    Receiver._fetch = struck


def damage_a_page(plan):
    """On prefill, between a page's checksum and its leaving. `plan` says "flip" (one bit) or "reuse" (all of it)."""
    send = Sender._send

    def struck(sender, parcel, pages):
        store = sender._handoffs.store
        checksums = store.checksums

        def then_damage(pages):
            sums, page = checksums(pages), store.read(pages[-1:])[0]
            if plan.read_text() == "flip":
                page[403] ^= 0x40
            else:
                page[:] = store.read([(pages[-1] + 1) % store.pages])[0]
            plan.unlink()
            return sums

        store.checksums = then_damage if plan.exists() else checksums
        send(sender, parcel, pages)
        store.checksums = checksums

    Sender._send = struck


def hide_shared_memory():
    """As in a container that does not share IPC."""
    from transport.movers import segment

    segment.ipc_namespace = lambda: "elsewhere"


def refuse_shared_memory():
    """As under a small kernel.shmmax."""
    from transport.movers import segment

    create = segment.create
    segment.create = lambda size: create(2**63)
