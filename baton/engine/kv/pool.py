"""Which pages are free, held, or only kept by the cache. Their bytes are in the page store."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import islice

from baton.protocol.ledger import PAGES, Account, Kind


class PagePool:
    """Owns every page's state. It knows neither sequences nor the cache, and never evicts.

    A page is *held* while any account has it, and *kept* while the cache wants it. One that is kept
    but not held is *idle*, and can be evicted. One that is neither is *free*.
    """

    def __init__(self, total: int, on_growth: Callable[[int], None] = lambda pages: None) -> None:
        """`on_growth` is called with each new high-water mark of the pages ever taken."""
        self.total = total
        self._on_growth = on_growth
        self._ever_taken = 0
        # This is a stack, so that pages are reused and the rest of the memory is never touched.
        self._free = list(reversed(range(total)))
        self._holders = [0] * total
        self._kept = bytearray(total)
        self._idle: OrderedDict[int, None] = OrderedDict()
        """The least recently used page comes first."""

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def idle(self) -> int:
        return len(self._idle)

    def idle_among(self, pages: Collection[int]) -> int:
        return sum(map(self._idle.__contains__, pages))

    def holders(self, page: int) -> int:
        return self._holders[page]

    def oldest_idle(self, count: int) -> list[int]:
        return list(islice(self._idle, count))

    def take(self, count: int, account: Account, kind: Kind = PAGES) -> list[int]:
        """Take free pages. They come back through `account`, and in no other way."""
        if count > len(self._free):
            raise ValueError(f"asked for {count} pages with {self.free} available")
        pages = [self._free.pop() for _ in range(count)]
        if pages and max(pages) >= self._ever_taken:
            self._ever_taken = max(pages) + 1
            self._on_growth(self._ever_taken)
        self._hold(pages, account, kind)
        return pages

    def share(self, pages: Sequence[int], account: Account, kind: Kind = PAGES) -> None:
        """Hold pages that another account holds, or that the cache keeps."""
        if not all(self._holders[page] or self._kept[page] for page in pages):
            raise ValueError(f"pages {pages} are not all held")
        self._hold(pages, account, kind)

    def keep(self, pages: Sequence[int]) -> None:
        """Have held pages go idle, not free, when released. Nobody may write to them again."""
        for page in pages:
            self._kept[page] = True

    def discard(self, pages: Sequence[int]) -> None:
        """Undo `keep`."""
        for page in pages:
            self._kept[page] = False
            if page in self._idle:
                del self._idle[page]
                self._free.append(page)

    def discard_all(self) -> None:
        self._kept = bytearray(self.total)
        self._free += self._idle
        self._idle.clear()

    def touch(self, pages: Sequence[int]) -> None:
        """Count pages as just used, so that the first of them is the last to be evicted."""
        for page in reversed(pages):
            if page in self._idle:
                self._idle.move_to_end(page)

    def _hold(self, pages: Sequence[int], account: Account, kind: Kind) -> None:
        for page in pages:
            self._holders[page] += 1
            self._idle.pop(page, None)
        if pages:
            account.enter(kind, len(pages), partial(self._put_back, tuple(pages)))

    def _put_back(self, pages: tuple[int, ...]) -> None:
        if not all(map(self._holders.__getitem__, pages)):
            raise ValueError(f"pages {pages} were given back twice")
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if self._kept[page]:
                self._idle[page] = None
            else:
                self._free.append(page)
