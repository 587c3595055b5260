"""The host tier: evicted pages in a pool of host memory, least recently used out first.

One thread does every copy, in the order asked. So a slot can be given to a new item at once, even with a load of
the old one still queued, and an item can be loaded while its save is.
"""

import mmap
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

from engine.cache import Item, Memory, is_checkpoint

InBackground = Callable[[Callable[[], None]], Future[None]]
"""Runs each job after the one before it."""


@dataclass
class _Saved:
    slots: list[int]
    checksums: bytes = b""
    """Of the pool's pages before the copy. Empty until that has succeeded, which fails any load."""


class HostTier:
    def __init__(self, pages: int, memory: Memory, in_background: InBackground) -> None:
        self.counters = Counter(host_pages_saved=0, host_pages_loaded=0)
        self.on_evict: Callable[[bytes], None] = lambda _: None
        self._total = pages
        self._memory = memory
        self._in_background = in_background
        self._bytes = memoryview(mmap.mmap(-1, pages * memory.page_bytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS))
        self._free = list(reversed(range(pages)))
        self._items: OrderedDict[bytes, _Saved] = OrderedDict()
        self._checkpoints = 0
        self._spared: Collection[bytes] = ()
        memory.pin(self._bytes)

    @property
    def usage(self) -> dict[str, int]:
        used = self._total - len(self._free)
        return {"host_pages": used, "host_total": self._total, "checkpoints": self._checkpoints}

    def __contains__(self, name: bytes, /) -> bool:
        return name in self._items

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._items)

    def save(self, items: Sequence[Item]) -> Future[None] | None:
        copies, all_spared = {}, False
        for name, pages in items:
            if name in self._items:
                self._items.move_to_end(name)
            elif not all_spared and len(pages) <= self._total:
                if all_spared := not self._make_room(len(pages)):
                    continue
                self._items[name] = saved = _Saved([self._free.pop() for _ in pages])
                self._checkpoints += is_checkpoint(name)
                copies[name] = saved, pages
        # A batch larger than the tier has evicted its own start.
        due = [copy for name, copy in copies.items() if name in self._items]
        self.counters["host_pages_saved"] += sum(len(pages) for _, pages in due)
        return self._in_background(partial(self._save, due)) if due else None

    def load(self, items: Sequence[Item]) -> Future[None]:
        for name, pages in reversed(items):
            self._items.move_to_end(name)
            self.counters["host_pages_loaded"] += len(pages)
        return self._in_background(partial(self._load, [(self._items[name], pages) for name, pages in items]))

    def spare(self, names: Collection[bytes]) -> None:
        self._spared = names

    def drop(self, name: bytes) -> None:
        if saved := self._items.pop(name, None):
            self._free += saved.slots
            self._checkpoints -= is_checkpoint(name)

    def clear(self) -> None:
        self._items.clear()
        self._free, self._checkpoints = list(reversed(range(self._total))), 0

    def _make_room(self, pages: int) -> bool:
        passed = 0
        while len(self._free) < pages and passed < len(self._items):
            if (oldest := next(iter(self._items))) in self._spared:
                self._items.move_to_end(oldest)
                passed += 1
            else:
                self.drop(oldest)
                self.on_evict(oldest)
        return len(self._free) >= pages

    def _save(self, copies: list[tuple[_Saved, Sequence[int]]]) -> None:
        pages = [page for _, own in copies for page in own]
        checksums, at = self._memory.checksums(pages), 0
        self._memory.read_into(pages, self._views([slot for saved, _ in copies for slot in saved.slots]))
        for saved, own in copies:
            size = len(checksums) // len(pages) * len(own)
            saved.checksums, at = checksums[at : at + size], at + size

    def _load(self, copies: list[tuple[_Saved, Sequence[int]]]) -> None:
        pages = [page for _, own in copies for page in own]
        self._memory.write_from(
            pages, self._views([slot for saved, own in copies for slot in saved.slots[-len(own) :]])
        )
        expected = (saved.checksums[-len(saved.checksums) // len(saved.slots) * len(own) :] for saved, own in copies)
        if self._memory.checksums(pages) != b"".join(expected):
            raise ValueError("a page from the host tier failed its checksum")

    def _views(self, slots: list[int]) -> list[memoryview]:
        size = self._memory.page_bytes
        return [self._bytes[slot * size : (slot + 1) * size] for slot in slots]
