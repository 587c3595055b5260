"""The `baton` command."""

import os
import signal
import socket
import sys
import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NoReturn

import uvloop

from baton.cli.commands import (
    BenchCommand,
    Command,
    DoctorCommand,
    RouterCommand,
    ServeCommand,
    StatusCommand,
    WorkerCommand,
)
from baton.cli.lifeline import ONE_COPY, Lifeline
from baton.cli.options import parse
from baton.cli.parser import UsageError
from baton.cli.ranks import first_place, fork_ranks
from baton.cli.settings import ListenSettings
from baton.protocol.errors import StartupError
from baton.settings.garbage_collector import collect_seldom
from baton.telemetry.logs import rename_process, start_logging
from baton.transport.links.listener import is_exposed, open_listener
from baton.transport.settings import LinkSettings
from baton.worker.tp.place import RankPlace

_FAILING = threading.Lock()


def run(arguments: Sequence[str]) -> NoReturn:
    """Run the command that `arguments` name, and end the process with its status."""
    # The lifeline comes first, so that even a bad flag is reported to whoever started this process.
    parent = Lifeline.inherited()
    _own_stderr()
    collect_seldom()
    try:
        code = _run_command(parse(arguments, _say), parent)
    except UsageError as error:
        *others, last = error.problems if parent is None else [str(error)]
        for problem in others:
            _say(problem)
        _fail(last, parent, 2)
    except StartupError as error:
        _fail(str(error), parent)
    _exit(code)


@cache
def _own_stderr() -> int:
    """Return a copy of stderr, made at the first call.

    Mooncake's start takes descriptor 2 away for a moment, and another rank may fail just then.
    """
    return os.dup(2)


def _fail(cause: str, parent: Lifeline | None, code: int = 1) -> NoReturn:
    _FAILING.acquire()  # Several ranks may fail alike, and one line is enough.
    if parent is None:
        _say(cause)
    else:
        parent.say("error", " ".join(cause.split()))
    _exit(code)


def _say(text: str) -> None:
    os.write(_own_stderr(), f"baton: {' '.join(text.split())}\n".encode(errors="replace"))


def _exit(code: int) -> NoReturn:
    sys.stdout.flush()
    sys.stderr.flush()
    # A kernel may still be running on memory that the interpreter's own exit would free.
    os._exit(code)


def _run_command(command: Command, parent: Lifeline | None) -> int:
    match command:
        # DoctorCommand is a kind of ServeCommand, so it must be tried first.
        case DoctorCommand() if command.doctor.for_launcher:
            return _help_launcher(command, parent)
        case DoctorCommand():
            return _doctor(command)
        case ServeCommand():
            return _serve(command, parent)
        case RouterCommand():
            return _router(command, parent)
        case WorkerCommand():
            return _worker(command, parent)
        case StatusCommand():
            return _status(command)
        case BenchCommand():
            return _bench(command)
    raise NotImplementedError(command.name)


# Each command imports only what it runs: neither the launcher nor the router should load torch.


def _serve(command: ServeCommand, parent: Lifeline | None) -> int:
    start_logging(command.name, command.logs)

    from baton.cli.launcher import Launcher

    return Launcher(command, parent).run()


def _doctor(command: DoctorCommand) -> int:
    start_logging(command.name, command.logs)

    from baton.cli.doctor import Doctor

    return Doctor(command).run()


def _help_launcher(command: DoctorCommand, parent: Lifeline | None) -> int:
    start_logging(ServeCommand.name, command.logs)
    _stop_with(parent)
    if command.doctor.for_launcher == "files":
        from baton.worker.model_files import find_files

        find_files(command.worker, command.engine)
        return 0

    from baton.cli.gpus import check_for_launcher

    if (reason := check_for_launcher(command)) and parent:
        parent.say(ONE_COPY, reason)
    return 0


def _status(command: StatusCommand) -> int:
    from baton.cli.status import show_status

    return show_status(command.status)


def _bench(command: BenchCommand) -> int:
    start_logging(command.name, replace(command.logs, log_level=command.comparison.log_level))

    from baton.bench.command import Bench

    return Bench(command).run()


def _router(command: RouterCommand, parent: Lifeline | None) -> int:
    start_logging(command.name, command.logs)
    _stop_with(parent)
    listener = _listener(command.listen, command.links)

    from baton.router.server import Router

    return uvloop.run(Router(command.router, command.links).serve(listener))


def _worker(command: WorkerCommand, parent: Lifeline | None) -> int:
    """Fork this node's ranks, and run one of them in each process."""
    name = command.worker.worker_id or command.name
    start_logging(name, command.logs)
    listener = _listener(command.listen, command.links) if command.ranks.node_rank == 0 else None
    place, to_first = fork_ranks(first_place(command, listener), partial(_fail, parent=parent))
    if place.shard.rank:
        rename_process(f"{name}/{place.shard.rank}", command.logs)
    if to_first is None:
        _stop_with(parent)
        return _run_rank(command, place, listener)

    # This is a forked rank. It answers only to its node's first rank.
    for unused in (listener, parent):
        if unused is not None:
            unused.close()
    try:
        code = _run_rank(command, place, None)
    except StartupError as error:
        _fail(str(error), to_first)
    # The first rank learns of this end by its link too, and has a better reason to report.
    to_first.say("ended", "")
    return code


def _run_rank(command: WorkerCommand, place: RankPlace, listener: socket.socket | None) -> int:
    """Run one rank. Rank 0 has the `listener` and serves, and the others follow its orders."""
    settings = command.worker
    report = None
    if listener and settings.metrics_port is not None:
        from baton.worker.probes import Probes

        metrics = open_listener(command.listen.host, settings.metrics_port, "--metrics-port")
        report = Probes(metrics).report

    from baton.decode.generator import DECODE
    from baton.flex.role import FLEX
    from baton.prefill.page_server import PREFILL
    from baton.worker.card import CardOptions
    from baton.worker.process import WorkerProcess

    role = next(each for each in (PREFILL, DECODE, FLEX) if each.name == command.name)
    chat = command.chat
    options = CardOptions(
        chat.served_model_name or (settings.model,),
        chat.chat_template,
        chat.tool_call_parser,
        chat.reasoning_parser,
        settings.generation_config,
        settings.override_generation_config,
    )
    worker = WorkerProcess(role, place, settings, command.engine, command.transport, options)
    if listener:
        return uvloop.run(worker.serve(listener, command.links, report))
    return uvloop.run(worker.follow(command.links))


def _stop_with(parent: Lifeline | None) -> None:
    """Exit when the parent is gone, and on a signal that comes before the role's loop runs."""
    if parent is not None:
        threading.Thread(target=parent.exit_when_cut, name="lifeline", daemon=True).start()
    # Until the role's loop takes the signals over, there is nothing to drain. A handler alone would
    # not run while the main thread waits in native code for other ranks, so a thread listens too.
    read_end, write_end = os.pipe()
    os.set_blocking(write_end, False)
    signal.set_wakeup_fd(write_end)
    threading.Thread(target=_exit_on_signal, args=(read_end,), name="signals", daemon=True).start()
    for stop in (signal.SIGTERM, signal.SIGINT):
        signal.signal(stop, lambda *_: os._exit(0))


def _exit_on_signal(wakeup_fd: int) -> None:
    if os.read(wakeup_fd, 1):
        os._exit(0)


def _listener(listen: ListenSettings, links: LinkSettings) -> socket.socket:
    if listen.listener_fd is not None:
        return socket.socket(fileno=listen.listener_fd)
    listener = open_listener(listen.host, listen.port)
    if is_exposed(listener) and not links.exposable:
        raise StartupError(
            f"--host {listen.host} reaches beyond this machine, and there is no cluster secret; "
            "set the same BATON_CLUSTER_SECRET for every role (try `openssl rand -hex 32`), "
            "or pass --insecure-no-cluster-secret"
        )
    return listener
