"""Turning the command that runs one worker into this node's ranks. None outlives the first."""

import ctypes
import os
import signal
import socket
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import NoReturn

from baton.cli.commands import WorkerCommand
from baton.cli.lifeline import Lifeline
from baton.protocol.ranks import Shard
from baton.transport.links.listener import open_listener
from baton.worker.tp.place import RankPlace

_PR_SET_PDEATHSIG = 1
_WILDCARDS = ("0.0.0.0", "::")


def first_place(command: WorkerCommand, listener: socket.socket | None) -> RankPlace:
    """Return the place of this node's first rank. Only rank 0 has a `listener`."""
    settings = command.ranks
    role = command.name
    shard = Shard(settings.node_rank * settings.on_each_node(role), settings.tp_size(role))
    host = listener.getsockname()[0] if listener else command.listen.host
    master = (settings.master_addr or "", settings.master_port)
    meeting = None
    if settings.nnodes == 1 and shard.tp_size > 1:
        meeting = open_listener("127.0.0.1", 0)
        master = meeting.getsockname()
    elif settings.nnodes > 1 and listener:
        meeting_host = host if host in _WILDCARDS else master[0]
        meeting = open_listener(meeting_host, settings.master_port, "--master-port")
    return RankPlace(settings, shard, host, command.links.exposable, master, meeting)


def fork_ranks(
    first: RankPlace, fail: Callable[[str], NoReturn]
) -> tuple[RankPlace, Lifeline | None]:
    """Fork this node's other ranks. Call this before there is any thread.

    It returns in every rank, with that rank's place. A forked rank also gets its lifeline to the
    first one. In the first, `fail` is called if another rank dies.
    """
    lines: dict[int, socket.socket] = {}
    first_pid = os.getpid()
    if first.shard.tp_size > 1:
        # Otherwise torch warns of each address that has no name.
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    for rank in range(first.shard.rank + 1, first.shard.rank + first.on_this_node.tp_size):
        ours, theirs = socket.socketpair()
        if os.fork() == 0:
            _die_with(first_pid)
            os.setpgid(0, 0)  # Ctrl-C must reach only the first rank.
            for unused in (ours, first.meeting, *lines.values()):
                if unused is not None:
                    unused.close()
            place = replace(first, shard=Shard(rank, first.shard.tp_size), meeting=None)
            return place, Lifeline(theirs)
        theirs.close()
        lines[rank] = ours
    for rank, line in lines.items():
        arguments = (rank, Lifeline(line), fail)
        threading.Thread(target=_watch, args=arguments, name="ranks", daemon=True).start()
    return first, None


def _die_with(parent_pid: int) -> None:
    """Have the kernel kill this process when its parent dies, which ends even a frozen rank."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent_pid:  # The parent died before the kernel was asked.
        os._exit(1)


def _watch(rank: int, line: Lifeline, fail: Callable[[str], NoReturn]) -> None:
    kind, text = line.hear()
    if kind != "ended":
        guess = "if its log says nothing, the machine may be short of memory"
        fail(text or f"rank {rank} has died; {guess}")
