"""The router as a process: its HTTP server, its timers, and how it stops."""

import asyncio
import logging
import math
import os
import signal
import socket
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import uvicorn

from baton.protocol.errors import unavailable
from baton.router.budget import Budget
from baton.router.fleet.discovery import Discovery
from baton.router.fleet.dispatch import Dispatcher
from baton.router.http.acceptor import Acceptor
from baton.router.http.app import Api
from baton.router.http.clients import Clients
from baton.router.http.connection import Connection, HttpConfig
from baton.router.http.pacing import Pacer
from baton.router.http.tls import server_context
from baton.router.settings import RouterSettings
from baton.router.traces import start_tracer
from baton.settings.garbage_collector import quieten_collector
from baton.transport.links.clock import TICK_SECONDS, AwakeClock
from baton.transport.links.listener import allow_many_connections, local_address
from baton.transport.links.zmq_network import ZmqNetwork
from baton.transport.settings import LinkSettings

log = logging.getLogger(__name__)

_FIRST_LOOK_SECONDS = 2.0
_UNREADY_SECONDS = 1.0
"""A draining router accepts connections for this long, while load balancers notice /health."""
_STALLED_CLIENT_SECONDS = 60
_REPEATED_ERROR_SECONDS = 10
_THREAD_TURN_SECONDS = 0.0002
"""A thread that reads a long prompt keeps the GIL this long each time the event loop lets it go."""


class _HttpServer(uvicorn.Server):
    config: HttpConfig

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])
        assert sockets
        config = self.config
        connection = partial(Connection, config, self.server_state, {})
        self._acceptor = Acceptor(
            sockets[0], config.clients, connection, config.tls, config.head_seconds
        )

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._acceptor.close()
        await super().shutdown()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # `Router` handles signals itself, so that it can drain.


class Router:
    """Owns the HTTP server, the links to workers and the timers, all on one event loop."""

    def __init__(self, settings: RouterSettings, links: LinkSettings) -> None:
        # The tokenizer must not take the cores that workers on this machine need.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        sys.setswitchinterval(_THREAD_TURN_SECONDS)
        clock = AwakeClock()
        self._settings = settings
        self._network = ZmqNetwork(links, clock, survives_errors=True)
        self._dispatcher = Dispatcher(settings, self._network, clock)
        self._discovery = Discovery(settings.workers)
        self._tracer = start_tracer(settings.otlp_traces_endpoint)
        trace = self._tracer.trace if self._tracer else None
        self._api = Api(settings, self._dispatcher, self._discovery, trace)
        config = HttpConfig(
            self._api.app(),
            log_config=None,
            log_level="warning",
            access_log=False,
            lifespan="off",
            http=Connection,
            ws="none",
            timeout_keep_alive=settings.http_timeout_keep_alive,
        )
        config.budget = Budget(settings.request_memory)
        config.clients = self._clients = Clients(settings.max_connections)
        config.pacer = Pacer()
        config.head_seconds = settings.http_timeout_head
        config.tls = server_context(settings)
        self._http = _HttpServer(config)

    async def serve(self, listener: socket.socket) -> int:
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, self._drain)
        loop.add_signal_handler(signal.SIGINT, self._stop)
        allow_many_connections()
        _bound_stalled_clients(listener)
        await self._find_workers()
        async with asyncio.TaskGroup() as tasks:
            timers = [tasks.create_task(_keep_going(each)) for each in (self._tick, self._discover)]
            # Running workers are met first, so that a restarted router refuses no request.
            deadline = loop.time() + _FIRST_LOOK_SECONDS
            while not self._dispatcher.fleet.settled and loop.time() < deadline:  # noqa: ASYNC110
                await asyncio.sleep(TICK_SECONDS)
            log.info("listening on %s://%s", self._settings.scheme, local_address(listener))
            quieten_collector()
            await self._http.serve([listener])
            for timer in timers:
                timer.cancel()
        self._network.close()
        if self._tracer:
            self._tracer.flush()
        return 0

    async def _tick(self) -> None:
        while True:
            self._network.tick()
            self._dispatcher.tick()
            self._api.catalog.refresh()
            await asyncio.sleep(TICK_SECONDS)

    async def _discover(self) -> None:
        while True:
            await asyncio.sleep(self._settings.discovery_interval)
            await self._find_workers()

    async def _find_workers(self) -> None:
        addresses = await self._discovery.refresh()
        self._clients.leave_files_for(len(addresses))
        self._dispatcher.fleet.set_addresses(addresses)

    def _drain(self) -> None:
        self._api.draining = True
        loop = asyncio.get_running_loop()
        loop.call_later(_UNREADY_SECONDS, setattr, self._http, "should_exit", True)
        loop.call_later(_UNREADY_SECONDS + self._settings.router_drain_timeout, self._stop)

    def _stop(self) -> None:
        self._api.draining = self._http.should_exit = True
        self._dispatcher.fail_all(unavailable("The router is shutting down."))
        asyncio.get_running_loop().call_later(0.5, setattr, self._http, "force_exit", True)


async def _keep_going(timer: Callable[[], Awaitable[None]]) -> None:
    """Start a timer again whenever it raises."""
    logged_at = -math.inf
    while True:
        try:
            await timer()
        except Exception:
            if time.monotonic() - logged_at > _REPEATED_ERROR_SECONDS:
                logged_at = time.monotonic()
                log.exception("an unexpected error in a timer; the router goes on")
        await asyncio.sleep(TICK_SECONDS)


def _bound_stalled_clients(listener: socket.socket) -> None:
    """Have the system buffer little for a client that does not read, and in the end drop it.

    Accepted connections inherit these options from the listener.
    """
    options = {"TCP_NOTSENT_LOWAT": 128 << 10, "TCP_USER_TIMEOUT": 1000 * _STALLED_CLIENT_SECONDS}
    for name, value in options.items():
        with suppress(AttributeError, OSError):
            listener.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
