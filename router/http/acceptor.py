"""Accepting clients' connections."""

import asyncio
import socket
import ssl
from collections.abc import Callable

from baton.protocol.errors import Failure
from baton.router.http.clients import Clients

_NO_FILES_SECONDS = 0.1


class _Handshake:
    """A connection that cannot speak HTTP yet. It holds a file, so it counts as a client."""

    def __init__(self) -> None:
        self._task = asyncio.current_task()

    def dismiss(self, failure: Failure) -> None:
        assert self._task
        self._task.cancel()


class Acceptor:
    """Accepts a batch of connections at each turn of the event loop.

    uvloop takes only one a turn, so on a busy loop a probe would wait long behind a flood.
    """

    def __init__(
        self,
        listener: socket.socket,
        clients: Clients,
        protocol: Callable[[], asyncio.Protocol],
        tls: ssl.SSLContext | None,
        handshake_seconds: float,
    ) -> None:
        self._tls = tls
        self._handshake_seconds = handshake_seconds if tls else None
        self._listener = listener
        self._clients = clients
        self._protocol = protocol
        self._loop = asyncio.get_running_loop()
        self._starting: set[asyncio.Task[None]] = set()
        listener.setblocking(False)
        self._listen()

    def close(self) -> None:
        self._loop.remove_reader(self._listener.fileno())
        self._listener.close()

    def _listen(self) -> None:
        if self._listener.fileno() >= 0:
            self._loop.add_reader(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        for _ in range(self._clients.batch):
            try:
                accepted, _ = self._listener.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError:
                # With no file to spare, the listener stays readable, and the loop would spin.
                self._loop.remove_reader(self._listener.fileno())
                self._loop.call_later(_NO_FILES_SECONDS, self._listen)
                return
            task = self._loop.create_task(self._start(accepted))
            self._starting.add(task)
            task.add_done_callback(self._starting.discard)

    async def _start(self, accepted: socket.socket) -> None:
        handshake = _Handshake()
        if self._tls:
            self._clients.add(handshake)
        try:
            accepted.setblocking(False)
            accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await self._loop.connect_accepted_socket(
                self._protocol,
                accepted,
                ssl=self._tls,
                ssl_handshake_timeout=self._handshake_seconds,
            )
        except OSError:
            accepted.close()  # The client has already gone, or does not speak TLS.
        finally:
            self._clients.remove(handshake)
