"""Faults planted in a worker's own process, so that they strike at an exact point of a transfer on any mover.

Each waits for a file to appear, strikes once, and deletes the file.
"""

import errno
import json
import os
import signal
import time

from torch import distributed

from baton.engine.kv.cache.host_memory import HostMemory
from baton.engine.kv.disk.folder import Folder
from baton.engine.kv.store import HostPageStore
from baton.engine.runner.engine import Engine
from baton.router.catalog import Catalog
from baton.transport.handoff.pages import Pages
from baton.transport.handoff.receiver import Receiver
from baton.transport.handoff.transfer import Transfer
from baton.transport.movers.reads import Reads
from tests.support.api import wait_for


def signal_the_sender(plan):
    """On decode. `plan` holds a pid, a signal, and the page whose chunk is about to be fetched."""
    fetch = Receiver._fetch

    def struck(receiver, chunk, payload):
        order = json.loads(plan.read_text()) if plan.exists() else None
        if order is None or chunk.first + chunk.count <= order["page"]:
            fetch(receiver, chunk, payload)
            return
        os.kill(order["pid"], signal.Signals[order["signal"]])
        time.sleep(0.1)
        # On a busy machine the sender may have got further before the signal, and Mooncake's thread may be late to
        # start its reads. Neither may change which pages are under way when the test goes on.
        receiver._fetch = lambda *_: None
        fetch(receiver, chunk, payload)
        landings = [landing for transfer, *_ in receiver._transfers for landing in transfer.landings]
        wait_for(lambda: not any(landing.queued for landing in landings if isinstance(landing, Reads)))
        plan.unlink()

    Receiver._fetch = struck


def damage_a_page(plan):
    """On prefill, between a page's checksum and its leaving. `plan` says "flip" (one bit) or "reuse" (all of it)."""
    expose = Pages.expose

    def struck(own, mover, pages, *rest):
        parcel, store = expose(own, mover, pages, *rest), own.store
        if plan.exists():
            (page,) = store.read(pages[-1:])
            if plan.read_text() == "flip":
                page[403] ^= 0x40
            else:
                page[:] = store.read([(pages[-1] + 1) % store.pages])[0]
            plan.unlink()
        return parcel

    Pages.expose = struck


def fail_to_abandon_a_transfer(plan):
    """On decode: the release of the next transfer raises."""
    abandon = Transfer.abandon

    def struck(transfer):
        if plan.exists():
            plan.unlink()
            raise OSError("the mover would not say what is under way")
        return abandon(transfer)

    Transfer.abandon = struck


def hide_shared_memory():
    """As in a container that does not share IPC."""
    from baton.transport.movers import segment

    segment.ipc_namespace = lambda: "elsewhere"


def refuse_shared_memory():
    """As under a small kernel.shmmax."""
    from baton.transport.movers import segment

    create = segment.create
    segment.create = lambda size: create(2**63)


def damage_a_page_on_rank_1(plan):
    """On prefill: one bit, in the last head of a page whose checksums have just been taken."""
    checksums = HostPageStore.checksums

    def struck(store, pages):
        sums = checksums(store, pages)
        if plan.exists() and distributed.get_rank() == 1:
            store.read(pages[:1])[0][-5] ^= 0x40
            plan.unlink()
        return sums

    HostPageStore.checksums = struck


def record_collectives_and_delay_loads_on_rank_1(folder):
    def recorded(name):
        collective = getattr(distributed, name)

        def record(tensor, *rest, **options):
            with (folder / f"collectives-{distributed.get_rank()}").open("a") as file:
                print(name, list(tensor.shape), file=file)
            return collective(tensor, *rest, **options)

        setattr(distributed, name, record)

    def delayed(memory, trip):
        time.sleep(0.1 * distributed.get_rank())
        load(memory, trip)

    recorded("all_reduce")
    recorded("gather")
    recorded("broadcast")
    load, HostMemory._load = HostMemory._load, delayed


def hang_in_a_step_on_rank_1(plan):
    """Its loop goes on answering."""
    run_batch = Engine.run_batch

    def struck(engine, *work):
        if plan.exists() and distributed.get_rank() == 1:
            time.sleep(3600)
        return run_batch(engine, *work)

    Engine.run_batch = struck


def refuse_to_empty_the_disk():
    """As on a file system that has become read-only."""

    def refuse(folder):
        raise OSError(errno.EROFS, "Read-only file system")

    Folder.clear = refuse


def hold_the_tokenizer(plan):
    """On a router: loading a model takes until `plan` is deleted."""
    build = Catalog._build

    def slowly(catalog, version):
        wait_for(lambda: not plan.exists())
        return build(catalog, version)

    Catalog._build = slowly
