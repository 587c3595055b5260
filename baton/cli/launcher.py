"""`baton serve`: a router and its workers as child processes, none of which is left behind."""

import json
import logging
import os
import secrets
import select
import shlex
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import closing
from dataclasses import replace

from baton.cli.child import Child, environment_for
from baton.cli.commands import ServeCommand
from baton.cli.lifeline import ONE_COPY, Lifeline, spawn
from baton.cluster import get_json
from baton.engine.driver import has_nvidia_driver
from baton.engine.host_memory import available_host_memory
from baton.protocol.errors import StartupError
from baton.protocol.messages import NO_TEST_TRANSFER
from baton.router.http.tls import server_context
from baton.transport.links.listener import is_exposed, local_address, open_listener

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
_STOP_SECONDS = 3.0
_GPU_CHECK_SECONDS = 300.0


class Launcher:
    """Owns the children of `baton serve`: it starts them, restarts any that die, and stops them.

    It also owns the core board. That is a file with one byte for each rank on this machine, in
    which the ranks say whether they are busy, so that the busy ones can split the CPU cores.
    """

    def __init__(self, settings: ServeCommand, parent: Lifeline | None) -> None:
        self._settings = settings
        self._parent = parent
        self._children: list[Child] = []
        """The workers come first, and the router is last."""
        self._places: dict[Child, range] = {}
        """Each worker's bytes on the core board."""
        self._signals: list[int] = []
        """The requests to stop that have come so far."""
        self._keys = settings.router.api_key
        if settings.router.api_key_file and not self._keys:
            # Any key of the file may be revoked, so the launcher asks the router with its own.
            self._keys = (secrets.token_hex(32),)

    def run(self) -> int:
        listen = self._settings.listen
        listener = open_listener(listen.host, listen.port)
        if is_exposed(listener) and not self._settings.router.needs_key:
            warning = "anyone who can reach port %d may use this server; consider --api-key"
            log.warning(warning, listen.port)
        server_context(self._settings.router)  # Bad files are refused before any download.
        url = f"{self._settings.router.scheme}://{local_address(listener)}"
        self._check_gpus()
        self._download()
        self._catch_signals()
        with tempfile.TemporaryFile() as board:
            try:
                self._start(listener, board.fileno())
                if self._wait_until_ready(url):
                    self._announce(url)
                    self._supervise(board.fileno())
            finally:
                listener.close()
                self._stop()
        return 0

    def _check_gpus(self) -> None:
        """This comes before any download, which may be long."""
        device = self._settings.engine.device
        if device == "cpu" or (device == "auto" and not has_nvidia_driver()):
            return
        task, cure = "the check of the GPUs", "see that nvidia-smi works"
        kind, cause = self._delegate("gpus", task, cure, _GPU_CHECK_SECONDS)
        if kind == ONE_COPY:
            log.warning("%s", cause)
            self._settings = self._settings.with_one_copy()

    def _download(self) -> None:
        """Fetch the model once for all workers, or raise if Baton cannot run it."""
        self._delegate("files", "the download", "see that memory and the disk have room")

    def _delegate(
        self, job: str, task: str, cure: str, seconds: float | None = None
    ) -> tuple[str, str]:
        """Return what a child says of its job. It needs torch, which this process would then keep."""
        environment = environment_for("doctor", self._settings)
        process, lifeline = spawn(["doctor", f"--for-launcher={job}"], environment)
        with closing(lifeline):  # If we are interrupted, this ends the child.
            try:
                kind, cause = lifeline.hear(seconds)
            except TimeoutError:
                process.kill()
                raise StartupError(f"{task} took over {seconds:g} s; {cure}") from None
            if status := process.wait():
                raise StartupError(cause or f"{task} ended with status {status}; {cure}")
        return kind, cause

    def _catch_signals(self) -> None:
        stops = [signal.SIGINT, signal.SIGTERM]
        # Under nohup, SIGHUP is ignored and must stay so.
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            stops.append(signal.SIGHUP)
        for stop in stops:
            signal.signal(stop, lambda number, _: self._signals.append(number))

    def _start(self, listener: socket.socket, board: int) -> None:
        settings = self._settings
        if not settings.links.exposable:
            links = replace(settings.links, cluster_secret=secrets.token_hex(32))
            settings = replace(settings, links=links)
        counts = reversed(settings.launch.workers.items())
        workers = " and ".join(f"{count} {role}" for role, count in counts if count)
        log.info("starting a router, %s", workers)
        self._start_workers(settings, board)
        addresses = tuple(local_address(child.listener) for child in self._children)
        names = tuple(child.name for child in self._children)
        router = replace(settings.router, workers=addresses, worker_names=names, api_key=self._keys)
        self._children.append(Child("router", "router", replace(settings, router=router), listener))

    def _start_workers(self, settings: ServeCommand, board: int) -> None:
        measured = replace(settings.engine, memory_at_launch=available_host_memory())
        workers = replace(settings, engine=measured).workers()
        os.ftruncate(board, sum(worker.tp_size for worker in workers))
        for name, role, tp_size, engine in workers:
            worker = replace(settings.worker, worker_id=name, core_board_fd=board)
            own = replace(settings, worker=worker, engine=engine)
            child = Child(name, role, own, open_listener("127.0.0.1", 0))
            self._children.append(child)
            self._places[child] = range(engine.place, engine.place + tp_size)

    def _wait_until_ready(self, url: str) -> bool:
        """Return False if told to stop first. A child that dies now is not restarted."""
        while self._pause():
            for child in self._children:
                if cause := child.cause_of_death():
                    raise StartupError(cause)
            if self._is_ready(url):
                return True
        return False

    def _is_ready(self, url: str) -> bool:
        """Ask the router whether every worker and pair is ready. Raise if one never will be."""
        key = next(iter(self._keys), None)
        try:
            workers = get_json(f"{url}/cluster", key, timeout=0.5, is_own=True)["workers"]
        except OSError:
            return False
        for worker in workers:
            if worker["state"] == "incompatible":
                raise StartupError(f"{worker['id']} cannot serve: {worker['error']}")
        pairs = [pair for worker in workers for pair in worker["pairs"]]
        for pair in pairs:
            if (pair["error"] or "").startswith(NO_TEST_TRANSFER):
                raise StartupError(f"{pair['error']}; try another --transport")
        launch = self._settings.launch
        ready_workers = sum(worker["state"] == "ready" for worker in workers)
        ready_pairs = sum(pair["ready"] for pair in pairs)
        all_workers_ready = ready_workers == sum(launch.workers.values())
        if not all_workers_ready or ready_pairs != launch.pairs:
            return False
        try:
            # The tokenizer may still be loading.
            get_json(f"{url}/health", key, timeout=0.5, is_own=True)
        except OSError:
            return False
        return True

    def _announce(self, url: str) -> None:
        if self._parent is not None:
            # The key is for `Cluster.status`.
            self._parent.say("ready", " ".join([url, *self._keys[:1]]))
            return
        router = self._settings.router
        body = {
            "model": next(iter(router.served_model_name), self._settings.worker.model),
            "messages": [{"role": "user", "content": "Why is the sky blue?"}],
            "max_tokens": 64,
        }
        headers = "-H 'Content-Type: application/json'"
        if router.needs_key:
            headers += ' -H "Authorization: Bearer $BATON_API_KEY"'
        hint = ", with $BATON_API_KEY set to a key from the file" if router.api_key_file else ""
        endpoint = shlex.quote(f"{url}/v1/chat/completions")
        print(
            f"\nBaton is ready at {url}/v1. Ctrl-C stops it. Try{hint}:\n\n"
            f"  curl {endpoint} {headers} -d {shlex.quote(json.dumps(body))}\n",
            flush=True,
        )

    def _supervise(self, board: int) -> None:
        while self._pause():
            for child in self._children:
                just_died = child.keep_alive()
                if just_died and child in self._places:
                    # A dead worker wants no cores, and cannot clear its own bytes.
                    places = self._places[child]
                    os.pwrite(board, bytes(len(places)), places.start)

    def _pause(self) -> bool:
        """Wait a moment, and return whether to go on."""
        watched = [self._parent] if self._parent else []
        parent_left, _, _ = select.select(watched, [], [], _POLL_SECONDS)
        if parent_left:
            self._signals.append(signal.SIGINT)
        return not self._signals

    def _stop(self) -> None:
        """Stop the children.

        SIGTERM lets open requests finish first. Any other signal, or a second, stops them at once.
        """
        if self._signals == [signal.SIGTERM]:
            self._drain_router()
        # The router stops first, so that it does not report the workers as lost.
        _interrupt(self._children[-1:])
        _interrupt(self._children[:-1])

    def _drain_router(self) -> None:
        router = self._children[-1].process
        router.terminate()
        deadline = time.monotonic() + self._settings.router.router_drain_timeout + _STOP_SECONDS
        while router.poll() is None and len(self._signals) == 1 and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)


def _interrupt(children: list[Child]) -> None:
    """Send each one SIGINT, and kill those that are still there after a few seconds."""
    for child in children:
        child.process.send_signal(signal.SIGINT)
    deadline = time.monotonic() + _STOP_SECONDS
    for child in children:
        try:
            child.process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            child.process.kill()
            child.process.wait()
