"""One rank's work on the disk tier. Each rank writes and reads only its own KV heads.

A rank pieces its heads together from whichever files have them, so workers with different numbers of
ranks share a folder too.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np

from baton.engine.kv.cache import Item, checkpoint_of
from baton.engine.kv.cache.exchange import CacheMiss
from baton.engine.kv.cache.host_memory import InBackground
from baton.engine.kv.disk import entry
from baton.engine.kv.disk.entry import DamagedEntry, Entry
from baton.engine.kv.disk.folder import Files
from baton.engine.kv.disk.jobs import DiskJob, JobQueue
from baton.protocol.orders import DiskAction
from baton.protocol.store import PageStore

_BATCH_BYTES = 4 << 20
"""Items pass through host memory in batches of about this size."""
_BATCHES_AHEAD = 4
"""The system reads this many batches ahead, since one file at a time leaves a disk mostly idle."""
_APART_NANOSECONDS = 1000
"""Each item of a prefix counts as used this much earlier than the last, so the end goes first."""


class DiskRank:
    """Owns a thread each for looking up, reading and writing, so none waits behind another."""

    def __init__(
        self,
        files: Files,
        model: str,
        heads: range,
        new_store: Callable[[], PageStore],
        new_thread: Callable[[str], InBackground],
        now: Callable[[], int],
    ) -> None:
        """`model` is the model's folder, and `now` gives the time of day in nanoseconds."""
        # Each thread has a store of the pool to itself, as on a GPU that is a stream of its own.
        self._loading, self._saving = new_store(), new_store()
        pool = self._loading
        self.files = files
        self.batch_pages = max(1, _BATCH_BYTES // pool.page_bytes)
        self._writer = JobQueue(new_thread("disk-writes"))
        self._reader = JobQueue(new_thread("disk-reads"))
        self._finder = JobQueue(new_thread("disk-lookups"))
        self._model = model
        self._heads = heads
        self._now = now
        checksum_bytes = len(pool.checksums([pool.pages - 1]))
        self._shape = entry.Shape(checksum_bytes // len(heads), pool.page_bytes // len(heads))
        self._used_at: dict[bytes, int] = {}
        """The times that the last touch gave its items, which saving them gives them too."""
        self._copied: list[tuple[bytes, Entry]] = []
        """What the last copy has left for the next write."""

    def find(self, miss: CacheMiss) -> DiskJob[int]:
        """Look up after how many blocks a reader could go on, with what it has and what is here."""
        return self._finder.start(lambda _: self._find(miss))

    def start(self, action: DiskAction, items: Sequence[Item]) -> DiskJob[Any]:
        """Start what every rank does alike. A touch gives the names that are not on disk."""
        names = [name for name, _ in items]
        match action:
            case "load":
                return self._reader.start(partial(self._load, items), _pages_of(items))
            case "copy":
                return self._writer.start(partial(self._copy_out, items), _pages_of(items))
            case "write":
                return self._writer.start(lambda _: self._write())
            case "touch":
                return self._writer.start(lambda _: self._touch(names))
            case "remove":
                return self._writer.start(lambda _: self._remove(names))
            case "clear":
                return self._writer.start(lambda _: self.files.clear())

    # Finding files

    def _stored_ranges(self) -> list[range]:
        """The ranges of heads that anyone has written, with ours first."""
        found = filter(None, map(entry.heads_in, sorted(self.files.names_in(self._model))))
        return list(dict.fromkeys([self._heads, *found]))

    def _cover(self, name: bytes, ranges: list[range], heads: range) -> list[range] | None:
        """Choose files that have these heads of an item between them, if there are any."""
        cover = []
        head = heads.start
        while head < heads.stop:
            fitting = (each for each in ranges if head in each)
            part = next((each for each in fitting if self._exists(each, name)), None)
            if part is None:
                return None
            cover.append(part)
            head = part.stop
        return cover

    def _is_whole(self, name: bytes, ranges: list[range]) -> bool:
        """Whether an item has every head that this folder gets. Another node's may not be here."""
        every_head = range(min(each.start for each in ranges), max(each.stop for each in ranges))
        return self._cover(name, ranges, every_head) is not None

    def _exists(self, heads: range, name: bytes) -> bool:
        return self.files.exists(entry.path_of(self._model, heads, name))

    def _find(self, miss: CacheMiss) -> int:
        has = partial(self._is_whole, ranges=self._stored_ranges())
        end = len(miss.keys)
        if miss.tables.full:
            end = miss.held.full + sum(1 for _ in takewhile(has, miss.blocks(end)))
        while miss.with_checkpoint and end > miss.held.blocks:
            if has(checkpoint_of(miss.keys[end - 1])):
                break
            end -= 1
        return end

    # Reading

    def _load(self, items: Sequence[Item], job: DiskJob[None]) -> None:
        ranges = self._stored_ranges()
        batches = list(self._batches(items))
        announced = 0
        for number, batch in enumerate(batches):
            for ahead in batches[announced : number + _BATCHES_AHEAD]:
                announced += 1
                for name, _ in ahead:
                    for path, _ in self._files_of(name, ranges):
                        self.files.read_ahead(path)
            self._load_batch(batch, ranges, job)
            job.progress += 1

    def _load_batch(self, batch: list[Item], ranges: list[range], job: DiskJob[None]) -> None:
        entries = [self._read(name, len(pages), ranges) for name, pages in batch]
        pages = _pages_of(batch)
        with job.in_pool():
            contents = [page.ravel().data for each in entries for page in each.kv]
            self._loading.write(pages, contents, 0)
            checksums = self._loading.checksums(pages)
        if checksums != b"".join(each.checksums.tobytes() for each in entries):
            raise DamagedEntry("a page from disk failed its checksum")

    def _files_of(self, name: bytes, ranges: list[range]) -> list[tuple[str, range]]:
        cover = self._cover(name, ranges, self._heads)
        if cover is None:
            raise DamagedEntry("an entry has gone")
        return [(entry.path_of(self._model, heads, name), heads) for heads in cover]

    def _read(self, name: bytes, pages: int, ranges: list[range]) -> Entry:
        parts = []
        head = self._heads.start
        for path, heads in self._files_of(name, ranges):
            content = self.files.read(path, entry.file_bytes(pages, len(heads), self._shape))
            whole = entry.decode(path, content, pages, len(heads), self._shape)
            ours = slice(head - heads.start, self._heads.stop - heads.start)
            parts.append(Entry(whole.checksums[:, ours], whole.kv[:, ours]))
            head = heads.stop
        if len(parts) == 1:
            return parts[0]
        return Entry(*(np.concatenate(arrays, axis=1) for arrays in zip(*parts, strict=True)))

    def _batches(self, items: Iterable[Item]) -> Iterator[list[Item]]:
        batch: list[Item] = []
        pages = 0
        for item in items:
            batch.append(item)
            pages += len(item[1])
            if pages >= self.batch_pages:
                yield batch
                batch, pages = [], 0
        if batch:
            yield batch

    # Writing

    def _touch(self, names: list[bytes]) -> list[bytes]:
        now, ranges = self._now(), self._stored_ranges()
        self._used_at = {name: now - place * _APART_NANOSECONDS for place, name in enumerate(names)}
        for name, used_at in self._used_at.items():
            for heads in self._cover(name, ranges, self._heads) or ():
                with suppress(FileNotFoundError):  # Another worker has just swept it away.
                    self.files.touch(entry.path_of(self._model, heads, name), used_at)
        return [name for name in names if not self._is_whole(name, ranges)]

    def _copy_out(self, items: Sequence[Item], job: DiskJob[None]) -> None:
        pages = _pages_of(items)
        with job.in_pool():
            checksums = self._saving.checksums(pages)
            # Unlike `bytes.join`, NumPy copies without the GIL.
            kv = np.concatenate([np.frombuffer(run, np.uint8) for run in self._saving.read(pages)])
        stops = np.cumsum([len(pages) for _, pages in items])[:-1]
        shape = (len(pages), len(self._heads), -1)
        arrays = (np.frombuffer(checksums, np.uint8), kv)
        entries = map(Entry, *(np.split(array.reshape(shape), stops) for array in arrays))
        self._copied = [(name, each) for (name, _), each in zip(items, entries, strict=True)]

    def _write(self) -> None:
        copied, self._copied = self._copied, []
        for name, each in copied:
            path = entry.path_of(self._model, self._heads, name)
            used_at = self._used_at.get(name) or self._now()
            self.files.write(path, entry.encode(path, each), used_at)

    def _remove(self, names: list[bytes]) -> None:
        for heads in self._stored_ranges():
            for name in names:
                self.files.remove(entry.path_of(self._model, heads, name))


def _pages_of(items: Iterable[Item]) -> list[int]:
    return [page for _, pages in items for page in pages]
