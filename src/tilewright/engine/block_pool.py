"""Hands out the pages of the KV cache."""

PAGE_SIZE = 16


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


class BlockPool:
    def __init__(self, pages: int) -> None:
        self.pages = pages
        self._free = list(reversed(range(pages)))

    @property
    def free_pages(self) -> int:
        return len(self._free)

    def grow(self, held: list[int], tokens: int) -> None:
        """Extends a sequence's pages until they hold `tokens`."""
        needed = pages_for(tokens) - len(held)
        if needed > self.free_pages:
            raise MemoryError(
                f"the cache of {self.pages * PAGE_SIZE:,} tokens is full; "
                "finish or close the other open streams, or raise cache_tokens"
            )
        held.extend(self._free.pop() for _ in range(needed))

    def release(self, held: list[int]) -> None:
        self._free.extend(reversed(held))
        held.clear()
