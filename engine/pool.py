"""Which pages are free. What is in them is the page store's business."""

from collections.abc import Sequence
from functools import partial

from protocol.ledger import PAGES, Account


class PagePool:
    def __init__(self, total: int, page_size: int) -> None:
        self.total = total
        self.page_size = page_size
        # A stack, so that pages are reused and the memory behind the rest is never touched.
        self._free = list(reversed(range(total)))
        self._holders = [0] * total

    @property
    def free(self) -> int:
        return len(self._free)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def take(self, count: int, account: Account) -> list[int]:
        """Take pages that `free` has shown to be there. They come back through `account`, and in no other way."""
        if count > self.free:
            raise ValueError(f"asked for {count} pages with {self.free} free")
        pages = [self._free.pop() for _ in range(count)]
        self._hold(pages, account)
        return pages

    def share(self, pages: Sequence[int], account: Account) -> None:
        """Hold pages that another account holds. A page is free once all have given it back."""
        if not all(self._holders[page] for page in pages):
            raise ValueError(f"pages {pages} are not all held")
        self._hold(pages, account)

    def _hold(self, pages: Sequence[int], account: Account) -> None:
        for page in pages:
            self._holders[page] += 1
        account.enter(PAGES, len(pages), partial(self._put_back, tuple(pages)))

    def _put_back(self, pages: tuple[int, ...]) -> None:
        if not all(self._holders[page] for page in pages):
            raise ValueError(f"pages {pages} were given back twice")
        for page in reversed(pages):
            self._holders[page] -= 1
            if not self._holders[page]:
                self._free.append(page)
