"""Opening a port that a process listens on."""

import errno
import resource
import socket
from contextlib import suppress

from baton.protocol.address import is_loopback, join_address
from baton.protocol.errors import StartupError

_BACKLOG = 65535
"""The system lowers this to its own limit. Past that, a client tries again only after a second."""


def open_listener(host: str, port: int, flag: str = "--port") -> socket.socket:
    try:
        family, *_, place = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        dualstack = family == socket.AF_INET6 and place[0] == "::"
        return socket.create_server(
            place, family=family, backlog=_BACKLOG, dualstack_ipv6=dualstack
        )
    except (OSError, ValueError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            cure = f"stop what uses it, or pass another {flag}"
            raise StartupError(f"port {port} on {host} is in use; {cure}") from None
        # Python appends "(while attempting to bind on address ...)", which would repeat ours.
        cause = str(getattr(error, "strerror", None) or error).split(" (while")[0]
        problem = f"cannot listen on {join_address(host, port)} ({cause})"
        raise StartupError(f"{problem}; check --host and {flag}") from None


def is_exposed(listener: socket.socket) -> bool:
    return not is_loopback(listener.getsockname()[0])


def local_address(listener: socket.socket) -> str:
    """Return the address at which a process on this machine reaches `listener`."""
    host, port = listener.getsockname()[:2]
    return join_address({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port)


def allow_many_connections() -> None:
    """Raise the limit on open files, which each connection counts against and is often 1,024."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
