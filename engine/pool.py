"""Which pages are free. What is in them is the page store's business."""

from functools import partial

from protocol.ledger import PAGES, Account


class PagePool:
    def __init__(self, total: int, page_size: int) -> None:
        self.total = total
        self.page_size = page_size
        # A stack, so that pages are reused and the memory behind the rest is never touched.
        self._free = list(reversed(range(total)))
        self._used: set[int] = set()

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
        self._used.update(pages)
        account.enter(PAGES, count, partial(self._put_back, tuple(pages)))
        return pages

    def _put_back(self, pages: tuple[int, ...]) -> None:
        if not self._used.issuperset(pages):
            raise ValueError(f"pages {pages} were given back twice")
        self._used.difference_update(pages)
        self._free.extend(reversed(pages))
