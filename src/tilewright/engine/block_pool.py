"""Hands out the pages of the KV cache, and remembers what the full ones hold until their room is needed."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Hashable, Sequence

PAGE_SIZE = 16


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def page_name(previous: bytes, tokens: Sequence[int]) -> bytes:
    """K and V depend on all the tokens up to theirs, so a page's name takes in that of the page before it."""
    return hashlib.sha256(previous + array("i", tokens).tobytes()).digest()


class BlockPool:
    def __init__(self, pages: int) -> None:
        self.pages = pages
        self._holders = [0] * pages
        self._free = OrderedDict.fromkeys(range(pages))  # the first is the next to be overwritten
        self.named: dict[Hashable, int] = {}  # the pages whose contents can be reused
        self._names: dict[int, Hashable] = {}

    @property
    def free_pages(self) -> int:
        return len(self._free)

    def share(self, pages: Sequence[int], *, beside: int) -> bool:
        """Holds these too, unless that would leave fewer than `beside` free."""
        if beside + sum(page in self._free for page in pages) > self.free_pages:
            return False
        for page in pages:
            self._free.pop(page, None)
            self._holders[page] += 1
        return True

    def take(self, count: int) -> list[int]:
        """So many of the free pages, to be overwritten."""
        pages = [self._free.popitem(last=False)[0] for _ in range(count)]
        for page in pages:
            self._holders[page] = 1
            if page in self._names:
                del self.named[self._names.pop(page)]
        return pages

    def publish(self, page: int, name: Hashable) -> None:
        if name not in self.named:
            self.named[name], self._names[page] = page, name

    def forget(self, name: Hashable) -> None:
        """Its page, if there is one, is the next to be overwritten once it is free."""
        if (page := self.named.pop(name, None)) is not None:
            del self._names[page]
            if page in self._free:
                self._free.move_to_end(page, last=False)

    def is_private(self, page: int) -> bool:
        return self._holders[page] == 1 and page not in self._names

    def release(self, pages: Sequence[int]) -> None:
        """The end of a sequence is overwritten before its start, which more prompts share."""
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page] == 0:
                self._free[page] = None
                self._free.move_to_end(page, last=page in self._names)
