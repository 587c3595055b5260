"""One process that the launcher runs, and restarts when it dies."""

import logging
import os
import signal
import socket
import time
from dataclasses import replace

from baton.cli.commands import COMMANDS, ServeCommand
from baton.cli.lifeline import spawn
from baton.cli.options import as_variables
from baton.cli.parser import CONFIG_VARIABLE

log = logging.getLogger(__name__)

_FIRST_BACK_OFF_SECONDS = 0.25
_LONGEST_BACK_OFF_SECONDS = 30.0
_STEADY_SECONDS = 10.0
"""A process that ran this long is restarted at once. Otherwise the wait doubles with each death."""


class Child:
    """A router or a worker. It owns the current process, and the socket that it listens on.

    The socket outlives each process, so a restart keeps the address and the waiting connections.
    """

    def __init__(
        self, name: str, role: str, settings: ServeCommand, listener: socket.socket
    ) -> None:
        self.name = name
        self.listener = listener
        self._role = role
        listen = replace(settings.listen, listener_fd=listener.fileno())
        self._environment = environment_for(role, replace(settings, listen=listen))
        self._descriptors = [listener.fileno()]
        if settings.worker.core_board_fd is not None:
            self._descriptors.append(settings.worker.core_board_fd)
        self._back_off = 0.0
        self._restart_at: float | None = None
        self._start()

    def cause_of_death(self) -> str | None:
        """Return why the process ended, or None while it runs."""
        code = self.process.poll()
        if code is None:
            return None
        _, last_words = self._lifeline.hear()
        if last_words:
            return last_words
        if code == 0:
            return f"{self.name} exited with status 0"
        if code > 0:
            return f"{self.name} exited with status {code}; its log is above"
        cause = f"{self.name} was ended by {signal.Signals(-code).name}"
        if code == -signal.SIGKILL:
            cause += "; if nobody sent that, the machine is short of memory"
        return cause

    def keep_alive(self) -> bool:
        """Notice a death, or make a restart that is due. Return whether it was just found dead."""
        now = time.monotonic()
        if self._restart_at is not None:
            if now >= self._restart_at:
                self._lifeline.close()
                self._start()
            return False
        cause = self.cause_of_death()
        if cause is None:
            return False
        if now - self._started >= _STEADY_SECONDS or self.process.returncode == 0:
            self._back_off = 0.0
        else:
            doubled = max(2 * self._back_off, _FIRST_BACK_OFF_SECONDS)
            self._back_off = min(doubled, _LONGEST_BACK_OFF_SECONDS)
        self._restart_at = now + self._back_off
        log.warning("%s; restarting it in %g s", cause, self._back_off)
        return True

    def _start(self) -> None:
        self.process, self._lifeline = spawn([self._role], self._environment, self._descriptors)
        self._started = time.monotonic()
        self._restart_at = None


def environment_for(command: str, settings: ServeCommand) -> dict[str, str]:
    """Return this process's environment, with `settings` in place of the variables of flags."""
    of_flags = {flag.variable for each in COMMANDS.values() for flag in each.flags()}
    of_flags.add(CONFIG_VARIABLE)
    inherited = {name: value for name, value in os.environ.items() if name not in of_flags}
    return inherited | as_variables(settings, command)
