"""Noticing that a stream has sent nothing for a while."""

import asyncio
from collections.abc import Callable

_REPEAT_SECONDS = 1.0
"""A stream that cannot send anything yet is woken again this soon."""


class Silence:
    """Times the gap since a stream's last bytes, and calls `wake` while that is long.

    Sending only notes the time. The one timer looks at that when it fires, so no token sets or
    cancels a timer.
    """

    def __init__(self, seconds: float, wake: Callable[[], None]) -> None:
        """A gap of `seconds` is long. With 0, none is."""
        self.is_long = False
        self._seconds = seconds
        self._wake = wake
        self._loop = asyncio.get_running_loop()
        self._since = self._loop.time()
        self._timer = self._loop.call_later(seconds, self._look) if seconds else None

    def restart(self) -> None:
        self.is_long = False
        self._since = self._loop.time()

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def _look(self) -> None:
        delay = self._since + self._seconds - self._loop.time()
        if delay <= 0:
            self.is_long = True
            self._wake()
            delay = min(self._seconds, _REPEAT_SECONDS)
        self._timer = self._loop.call_later(delay, self._look)
