"""A network with many links, with too few files, and with a handler that raises."""

import asyncio
import os
import resource
from collections import Counter
from contextlib import ExitStack, closing, suppress
from types import SimpleNamespace

import pytest

from baton.protocol import wire
from baton.protocol.messages import Abort, Beat, Hello
from baton.transport.links.contact import Contact
from baton.transport.links.link import Link
from baton.transport.links.listener import allow_many_connections, local_address, open_listener
from baton.transport.links.zmq_network import ZmqNetwork
from baton.transport.settings import LinkSettings


class End:
    def __init__(self):
        self.now, self.lost = 0.0, []

    def on_message(self, link, message, payload):
        if isinstance(message, Abort):
            raise KeyError
        link.send(Abort(""))

    def on_lost(self, link, reason):
        self.lost.append(reason)


@pytest.fixture
def listener():
    with open_listener("127.0.0.1", 0) as made:
        yield made


def test_hundreds_of_links_can_be_dialled_and_take_turns_to_be_ticked(listener, monkeypatch):
    allow_many_connections()
    ticks, end = Counter(), End()
    monkeypatch.setattr(Link, "tick", lambda link: ticks.update([link]))

    async def run():
        with closing(ZmqNetwork(LinkSettings(), lambda: end.now)) as network:
            links = [network.dial(local_address(listener), end) for _ in range(400)]
            for _ in range(4):
                network.tick()
            assert ticks == Counter(links)

    asyncio.run(run())


@pytest.mark.parametrize("free_files", [0, 1, 2])
def test_a_link_that_has_no_file_is_dialled_again(listener, free_files):
    end, address = End(), local_address(listener)

    async def run():
        with closing(ZmqNetwork(LinkSettings(), lambda: end.now)) as network:
            network.dial(address, end)  # ZMQ starts its threads with its first socket.
            undisturbed, _ = listener.accept()
            contact = Contact(address, network, end, lambda: end.now)
            with ExitStack() as undo:
                limits = resource.getrlimit(resource.RLIMIT_NOFILE)
                undo.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
                spare = [os.dup(2) for _ in range(free_files)]
                resource.setrlimit(resource.RLIMIT_NOFILE, (max([64, *spare]) + 1, limits[1]))
                with suppress(OSError):
                    while True:
                        undo.callback(os.close, os.dup(2))
                for descriptor in spare:
                    os.close(descriptor)
                contact.tick()
            undisturbed.close()
            assert contact.link is None and "ulimit -n" in contact.error
            end.now += 1
            contact.tick()
            assert contact.link is not None

    asyncio.run(run())


def test_an_error_in_a_handler_costs_a_router_only_that_link(listener):
    end = End()

    async def run():
        with closing(ZmqNetwork(LinkSettings(), lambda: 0, survives_errors=True)) as network:
            address = local_address(listener)
            network.listen(listener, End())
            failing, other = network.dial(address, end), network.dial(address, end)
            failing.send(Hello())
            while not end.lost:  # noqa: ASYNC110
                await asyncio.sleep(0.005)
            assert "unexpected error" in end.lost[0] and (failing.lost, other.lost) == (True, False)

    asyncio.run(run())


@pytest.mark.parametrize(("peers_ticks", "beats"), [(1, 20), (8, 4)])
def test_an_accepted_link_beats_at_about_its_peers_pace(peers_ticks, beats):
    end, sent = End(), []
    link = Link(SimpleNamespace(send=lambda *_: sent.append(1)), end, lambda: end.now, 8, Counter(), follows=True)
    for tick in range(1, 41):
        end.now = tick / 8
        if tick % peers_ticks == 0:
            link.receive(wire.encode(tick // peers_ticks - 1, Beat()), ())
        link.tick()
    assert len(sent) == pytest.approx(beats, abs=2)


def test_a_peer_whose_message_waits_behind_a_busy_loop_is_not_taken_for_silent(listener):
    end, heard = End(), []
    end.on_message = lambda link, message, payload: heard.append(message)

    async def run():
        with closing(ZmqNetwork(LinkSettings(), lambda: end.now)) as network:
            accepted, address = [], local_address(listener)
            network.listen(listener, SimpleNamespace(on_message=lambda link, *_: accepted.append(link), on_lost=print))
            link = network.dial(address, end)
            link.send(Hello())
            while not accepted:  # noqa: ASYNC110
                await asyncio.sleep(0.005)
            accepted[0].send(Hello())
            assert link._wire.watched.socket.poll(30_000)
            end.now += 1.5 * LinkSettings().peer_timeout
            network.tick()
            assert heard and not link.lost

    asyncio.run(run())
