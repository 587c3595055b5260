"""`baton serve` for Python programs. It runs in the user's process, so it imports nothing heavy."""

import json
import os
import signal
import ssl
import subprocess
import urllib.request
from collections.abc import Mapping
from typing import Any, Self

from baton.cli.lifeline import Lifeline, spawn

_STOP_SECONDS = 15
_DEFAULT_FLAGS: dict[str, object] = {"port": 0, "log_level": "warning"}
_SECRET_VARIABLES = {
    "api_key": "BATON_API_KEY",
    "cluster_secret": "BATON_CLUSTER_SECRET",
    "hf_token": "HF_TOKEN",
}


class ClusterError(RuntimeError):
    """The cluster did not start. The message names the cause and the cure."""


class Cluster:
    """A router and its workers, running for the length of a `with` block.

        with baton.Cluster("HuggingFaceTB/SmolLM2-135M-Instruct", decode=2) as cluster:
            client = openai.OpenAI(base_url=cluster.base_url, api_key="none")

    Keyword arguments are the flags of `baton serve`, with underscores. The port is a free one
    unless given. No process outlives the block, nor the program if that is killed.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
        startup_timeout: float | None = None,
        **flags: object,
    ) -> None:
        self._model = model
        self._startup_timeout = startup_timeout
        self._flags: dict[str, object] = {}
        for name, value in (_DEFAULT_FLAGS | flags).items():
            if isinstance(value, list | tuple):
                self._flags[name] = ",".join(map(str, value))
            elif value is not None:
                self._flags[name] = value
        self._running: tuple[subprocess.Popen[bytes], Lifeline] | None = None
        self._url = self._key = ""

    @property
    def url(self) -> str:
        """The router's address, such as http://127.0.0.1:8000."""
        self._process()
        return self._url

    @property
    def base_url(self) -> str:
        """What an OpenAI client wants: `url` with /v1."""
        return f"{self.url}/v1"

    @property
    def pid(self) -> int:
        """The launcher's process id. The workers' are in `status()`."""
        return self._process().pid

    def status(self) -> dict[str, Any]:
        """Return the JSON of GET /cluster."""
        view: dict[str, Any] = get_json(f"{self.url}/cluster", self._key, timeout=30, is_own=True)
        return view

    def start(self) -> Self:
        """Return once every worker is ready."""
        if self._running is not None:
            raise ClusterError("the cluster is already running")
        process, lifeline = spawn(*self._command_line())
        self._running = (process, lifeline)
        try:
            kind, text = lifeline.hear(self._startup_timeout)
            if kind != "ready":
                cause = text or "baton serve exited before it was ready; its log is above"
                raise ClusterError(cause)
        except TimeoutError:
            self.stop()
            cause = f"not ready after {self._startup_timeout} s; raise startup_timeout"
            raise ClusterError(cause) from None
        except BaseException:
            self.stop()
            raise
        self._url, _, self._key = text.partition(" ")
        return self

    def stop(self) -> None:
        if self._running is None:
            return
        process, lifeline = self._running
        self._running = None
        process.send_signal(signal.SIGINT)
        lifeline.close()
        try:
            process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _command_line(self) -> tuple[list[str], dict[str, str]]:
        """Return the arguments and the environment. Secrets go in the latter, which `ps` omits."""
        environment, others = dict(os.environ), dict(self._flags)
        for name in _SECRET_VARIABLES.keys() & others.keys():
            environment[_SECRET_VARIABLES[name]] = str(others.pop(name))
        model = [] if self._model is None else [os.fspath(self._model)]
        return ["serve", *model, *as_arguments(others)], environment

    def _process(self) -> "subprocess.Popen[bytes]":
        if self._running is None:
            cure = "use it in a `with` block, or call start()"
            raise ClusterError(f"the cluster is not running; {cure}")
        return self._running[0]


def as_arguments(flags: Mapping[str, object]) -> list[str]:
    """Spell keyword arguments as flags of the command."""
    arguments = []
    for name, value in flags.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            arguments.append(f"--{flag}" if value else f"--no-{flag}")
        elif isinstance(value, list | tuple):
            arguments.append(f"--{flag}={','.join(map(str, value))}")
        elif isinstance(value, Mapping):
            arguments.append(f"--{flag}={json.dumps(value)}")
        elif value is not None:
            arguments.append(f"--{flag}={value}")
    return arguments


def get_json(url: str, api_key: str | None, timeout: float, is_own: bool = False) -> Any:
    """`is_own` is for a router that we started, whose certificate need not name loopback."""
    headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
    # The server is on this machine, so http_proxy must not apply.
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), *_trusting(url, is_own))
    with opener.open(urllib.request.Request(url, headers=headers), timeout=timeout) as reply:
        return json.load(reply)


def _trusting(url: str, is_own: bool) -> list[urllib.request.BaseHandler]:
    if not (is_own and url.startswith("https:")):
        return []
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    return [urllib.request.HTTPSHandler(context=context)]
