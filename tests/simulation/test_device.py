"""Hand-offs between pools whose work ends late, as a GPU's does."""

import pytest

from baton.protocol.orders import Pull
from baton.protocol.store import Cut
from baton.transport.handoff import sender
from baton.transport.movers import Parcel, pulled
from tests.simulation.simulator.cache_scenes import served, text
from tests.simulation.simulator.cluster import SimulatedCluster
from tests.simulation.simulator.movers import STAGING_SLOTS
from tests.simulation.simulator.scenes import Caller, connection_between, counter, held

SHARE = STAGING_SLOTS // 4


def on_gpus(transport, prefill_tp=1, decode_tp=1, **settings):
    tp_sizes = {"prefill": prefill_tp, "decode": decode_tp}
    return SimulatedCluster(on_device=True, transports=transport, tp_size=tp_sizes, kv_heads=2, **settings)


def hold(stream, seconds):
    stream.held_until = stream.rank.world.now + seconds


def last_rank(worker):
    return [worker, *worker.followers][-1]


@pytest.mark.parametrize("tp_sizes", [(1, 1), (1, 2), (2, 1)], ids=str)
@pytest.mark.parametrize("transport", ["cuda-ipc", "shm", "mooncake", "zmq"])
def test_pages_cross_between_devices(transport, tp_sizes):
    cluster = on_gpus(transport, *tp_sizes, step_tokens=32)  # A chunk is then more than a peer's staging.
    assert served(cluster, text(70), max_tokens=5).prefilled_by == ["prefill-0"]
    assert counter(cluster["decode-0"], "handoffs_failed") == 0


@pytest.mark.parametrize("tp_size", [1, 2])
@pytest.mark.parametrize("transport", ["cuda-ipc", "shm", "zmq"])
def test_a_queued_copy_keeps_its_pages_in_quarantine(transport, tp_size):
    cluster = on_gpus(transport, decode_tp=tp_size, checksums=False)
    decode = cluster["decode-0"]
    transfers = last_rank(decode).store.transfers
    hold(transfers, 20)
    stream = cluster.ask(text(30))
    cluster.run_until(lambda: transfers.queue)
    stream.abort()
    cluster.world.run(10)
    assert decode.quarantine.pages > 0 == held(decode, "requests")
    cluster.run_until(lambda: decode.clean)


@pytest.mark.parametrize(
    ("transport", "on_device", "chunks"),
    [("mooncake", True, 1), ("cuda-ipc", True, 1), ("zmq", True, 3), ("mooncake", {"prefill": True}, 3)],
    ids=str,
)
def test_chunks_are_large_only_between_gpus_and_off_the_link(monkeypatch, transport, on_device, chunks):
    monkeypatch.setattr(sender, "CHUNK_BYTES", 1)  # A small chunk is then one page.
    cluster = SimulatedCluster(on_device=on_device, transports=transport, step_tokens=16)
    store, checksummed = cluster["prefill-0"].store, []
    start = store.start_checksums
    store.start_checksums = lambda pages: checksummed.append(pages) or start(pages)
    served(cluster, text(13))
    assert len(checksummed) == chunks


def test_a_long_prompt_has_only_a_few_chunks_queued_on_the_device_at_once(monkeypatch):
    monkeypatch.setattr(sender, "DEVICE_CHUNK_BYTES", 1)
    cluster = on_gpus("cuda-ipc", step_tokens=100)
    prefill = cluster["prefill-0"]
    hold(prefill.store.transfers, 2)
    stream = cluster.ask(text(100))
    cluster.world.run(1)
    assert held(prefill, "transfers") == 8
    cluster.finish()
    assert stream.prefilled_by == ["prefill-0"]


def test_a_peer_that_asks_without_end_is_dropped(monkeypatch):
    monkeypatch.setattr(pulled, "_MOST_WAITING_PULLS", 2)
    cluster, reasons = on_gpus("zmq"), []
    hold(cluster["prefill-0"].store.transfers, 3.5)
    caller = Caller(cluster, "prefill-0")
    caller.on_lost = lambda link, reason: reasons.append(reason)
    for number in range(SHARE + 3):
        assert not reasons
        caller.send(Pull(number, (0,), 0, 4))
    assert reasons and served(cluster, text(30)).prefilled_by == ["prefill-0"]


def test_a_queued_checksum_keeps_its_pages_in_quarantine():
    cluster = on_gpus("mooncake")
    decode = cluster["decode-0"]
    hold(decode.store.transfers, 3)
    stream = cluster.ask(text(30))
    cluster.run_until(lambda: decode.store.transfers.queue)
    stream.abort()
    cluster.world.run(1)
    assert decode.quarantine.pages > 0 == held(decode, "requests")
    cluster.finish()


@pytest.mark.parametrize("tp_size", [1, 2])
def test_a_sender_keeps_the_pages_that_its_device_still_reads(tp_size):
    cluster = on_gpus("shm", prefill_tp=tp_size)
    prefill = cluster["prefill-0"]
    transfers = last_rank(prefill).store.transfers
    hold(transfers, 3)
    stream = cluster.ask(text(30))
    cluster.run_until(lambda: transfers.queue)
    stream.abort()
    cluster.world.run(1)
    assert held(prefill, "pages") > 0 == held(prefill, "requests")
    cluster.finish()


def test_a_page_is_announced_only_once_its_tail_is_cleared():
    cluster = on_gpus("cuda-ipc", checksums=False)
    hold(cluster["prefill-0"].store.edits, 2)
    stream = cluster.ask(text(3))
    cluster.world.run(1)
    assert cluster["prefill-0"].store.edits.queue and not stream.tokens
    cluster.finish()


def test_a_remote_read_starts_only_after_the_edits_before_it():
    cluster = on_gpus("mooncake")
    decode = cluster["decode-0"]
    hold(decode.store.edits, 2)
    decode.store.clear_tail(0, 1)  # as for the page's last owner
    stream = cluster.ask(text(30))
    cluster.world.run(1)
    assert held(decode, "transfers") > 0 == len(decode.reads)
    cluster.finish()
    assert stream.prefilled_by == ["prefill-0"]


def test_a_frozen_receiver_holds_only_its_share_of_the_staging():
    cluster = on_gpus("zmq", decode=2, pages=64)
    prefill, frozen = cluster["prefill-0"], cluster["decode-0"]
    streams = [cluster.ask(text(70, seed)) for seed in range(2)]
    cluster.run_until(lambda: len(prefill.handoffs.live) == 2)
    frozen.pause(3)
    cluster.run_until(lambda: any(stream.finished for stream in streams), 1.9)
    staging = prefill.own_pages.movers.sources["zmq"]._staging
    assert sorted(staging._held.values()) == [1, SHARE]  # The one is the test page.
    cluster.finish()


def test_staged_bytes_stay_as_they_are_until_they_have_left():
    cluster = on_gpus("zmq")
    prefill = cluster["prefill-0"]
    cluster.ask(text(30))
    cluster.run_until(lambda: prefill.handoffs.live)
    connection_between(cluster, "decode-0", "prefill-0").hold(1)
    cluster.run_until(lambda: prefill.handoffs.flights)
    (end,) = prefill.handoffs.live.values()
    prefill.do(lambda: end.fail("it was given up"))
    pages = prefill.pool.take(3, account := prefill.ledger.open())
    prefill.own_pages.movers.sources["zmq"].expose(pages, "another peer")
    cluster.run_until(lambda: not prefill.store.transfers.queue)
    account.close()
    cluster.finish()


def test_a_receiver_stages_a_large_message_in_parts():
    decode = on_gpus("zmq")["decode-0"]
    size, pages = decode.store.page_bytes, decode.pool.take(10, account := decode.ledger.open())
    sent = decode.world.random.randbytes(10 * size)
    connection = decode.own_pages.movers.connectors["zmq"](None, Cut.whole(size))
    landing = connection.fetch(Parcel(10, payload=[memoryview(sent)]), pages)
    assert [len(work.writes) for work in decode.store.transfers.queue] == [SHARE]
    assert decode.world.run(2, lambda: landing.done)
    assert b"".join(decode.engine.read(pages)) == sent
    account.close()


@pytest.mark.parametrize("tp_size", [1, 2])
def test_a_dead_exporters_pool_is_unmapped_once_its_copies_have_ended(tp_size):
    cluster = on_gpus("cuda-ipc", decode_tp=tp_size)
    store = last_rank(cluster["decode-0"]).store
    hold(store.transfers, 2)
    stream = cluster.ask(text(30))
    cluster.run_until(lambda: store.transfers.queue)
    cluster["prefill-0"].kill()
    cluster.finish()
    assert stream.finished
    cluster.run_until(lambda: not store.peers_mapped, 1)


@pytest.mark.parametrize(
    ("on_device", "warns"), [(False, False), ({"prefill": True}, True), ({"decode": True}, True)], ids=str
)
def test_zmq_is_warned_of_where_a_pool_is_on_a_gpu(caplog, on_device, warns):
    SimulatedCluster(on_device=on_device, transports="zmq")
    assert ("far too slow for a GPU" in caplog.text) == warns
