"""A socket between a process and its parent, by which each learns that the other has died."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

ONE_COPY = "one-copy"
"""The check of the GPUs says this, and why, if they have room for only one worker."""

_VARIABLE = "BATON_LIFELINE_FD"


class Lifeline:
    """Owns one end of that socket, which the kernel closes however the process dies.

    The child says at most one line: a kind ("ready", "error", "ended" or `ONE_COPY`) and some text.
    """

    def __init__(self, end: socket.socket) -> None:
        self._end = end

    @classmethod
    def inherited(cls) -> "Lifeline | None":
        """Return the lifeline to the parent, or None if `spawn` did not start this process."""
        descriptor = os.environ.pop(_VARIABLE, None)
        return None if descriptor is None else cls(socket.socket(fileno=int(descriptor)))

    def fileno(self) -> int:
        return self._end.fileno()

    def say(self, kind: str, text: str) -> None:
        with suppress(OSError):
            self._end.sendall(f"{kind} {text}\n".encode(errors="replace"))

    def hear(self, timeout: float | None = None) -> tuple[str, str]:
        """Return the kind and text that the other end said, or two empty strings if it closed."""
        self._end.settimeout(timeout)
        with self._end.makefile(encoding="utf-8") as lines:
            kind, _, text = lines.readline().strip().partition(" ")
        return kind, text

    def exit_when_cut(self) -> None:
        """Block until the other end closes, and then end this process."""
        with suppress(OSError):
            self._end.recv(1)
        os._exit(1)

    def close(self) -> None:
        self._end.close()


def spawn(
    arguments: Sequence[str],
    environment: Mapping[str, str],
    descriptors: Sequence[int] = (),
    **options: Any,
) -> tuple["subprocess.Popen[bytes]", Lifeline]:
    """Start `baton` in a process group of its own, so that Ctrl-C reaches only the parent."""
    ours, theirs = socket.socketpair()
    with theirs, _interrupts_held():
        process = subprocess.Popen(
            # -P keeps the working folder out of the child's imports.
            [sys.executable, "-P", "-m", "baton", *arguments],
            env={**environment, _VARIABLE: str(theirs.fileno())},
            pass_fds=[theirs.fileno(), *descriptors],
            stdin=subprocess.DEVNULL,
            process_group=0,
            **options,
        )
    return process, Lifeline(ours)


@contextmanager
def _interrupts_held() -> Iterator[None]:
    """A child inherits this until its `main` can take SIGINT. Before that, it would print a traceback."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
