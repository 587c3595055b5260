"""Work on the disk, which runs on a thread. A disk that hangs must not keep pages from the pool."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Generic, TypeVar

from baton.engine.kv.cache.host_memory import InBackground

Result = TypeVar("Result")

_MOST_QUEUED = 1024


class _Abandoned(Exception):
    pass


class DiskJob(Generic[Result]):
    """One piece of work. It uses the pool only inside `in_pool`, and never waits for the disk there."""

    def __init__(self, pages: Sequence[int] = ()) -> None:
        self.result: Result | None = None
        self.error: str | None = None
        self.has_ended = False
        """Whether its thread is through with it."""
        self.progress = 0
        """A long job raises this as it goes."""
        self._pages = pages
        self._lock = threading.Lock()
        self._abandoned = self._in_pool = False

    @property
    def done(self) -> bool:
        """Whether there is proof that it will not touch its pages again."""
        with self._lock:
            return self.has_ended or (self._abandoned and not self._in_pool)

    def abandon(self) -> Sequence[int]:
        """Stop as much as can be stopped, and return the pages that may be used until `done`."""
        with self._lock:
            self._abandoned = True
            return self._pages if self._in_pool else ()

    @contextmanager
    def in_pool(self) -> Iterator[None]:
        with self._lock:
            if self._abandoned:
                raise _Abandoned
            self._in_pool = True
        try:
            yield
        finally:
            self._in_pool = False

    def run(self, work: Callable[["DiskJob[Result]"], Result]) -> None:
        try:
            if self._abandoned:
                raise _Abandoned
            self.result = work(self)
        except _Abandoned:
            self.error = "it was given up"
        except Exception as error:
            # The path is left out, since a name would let a log's reader test guesses at a prompt.
            self.error = getattr(error, "strerror", None) or str(error) or repr(error)
        self.has_ended = True


class JobQueue:
    """Runs jobs one after another, and refuses more once very many wait."""

    def __init__(self, in_background: InBackground) -> None:
        self._in_background = in_background
        self._started = self._ended = 0

    def start(
        self, work: Callable[[DiskJob[Result]], Result], pages: Sequence[int] = ()
    ) -> DiskJob[Result]:
        job: DiskJob[Result] = DiskJob(pages)
        if self._started - self._ended >= _MOST_QUEUED:
            job.error = "the disk does not answer"
            job.has_ended = True
            return job

        def run() -> None:
            job.run(work)
            self._ended += 1

        self._started += 1
        self._in_background(run)
        return job
