"""Hands out the pages of the KV cache, and remembers what the full ones hold until their room is needed."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence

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
        self._names: dict[int, bytes] = {}
        self._by_name: dict[bytes, int] = {}

    @property
    def free_pages(self) -> int:
        return len(self._free)

    def find(self, names: Sequence[bytes]) -> list[int]:
        """The pages for as many of these, from the first, as are still there."""
        found = []
        for name in names:
            if name not in self._by_name:
                break
            found.append(self._by_name[name])
        return found

    def take(self, count: int, shared: Sequence[int] = ()) -> list[int] | None:
        """The `shared` pages and `count` empty ones, or nothing if there are too few."""
        if count + sum(page in self._free for page in shared) > self.free_pages:
            return None
        for page in shared:
            self._free.pop(page, None)
        empty = [self._free.popitem(last=False)[0] for _ in range(count)]
        for page in empty:
            if page in self._names:
                del self._by_name[self._names.pop(page)]
        for page in (*shared, *empty):
            self._holders[page] += 1
        return [*shared, *empty]

    def publish(self, page: int, name: bytes) -> None:
        if name not in self._by_name:
            self._by_name[name], self._names[page] = page, name

    def release(self, pages: Sequence[int]) -> None:
        """The end of a sequence is overwritten before its start, which more prompts share."""
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page] == 0:
                self._free[page] = None
                self._free.move_to_end(page, last=page in self._names)
