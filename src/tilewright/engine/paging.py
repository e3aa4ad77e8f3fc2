"""Which pages each job holds: what it finds in the prefix cache, takes as it grows, and leaves behind a window."""

from array import array
from collections.abc import Sequence

from tilewright.engine.block_pool import PAGE_SIZE, BlockPool, page_name, pages_for
from tilewright.engine.request import Job
from tilewright.models.kv_cache import Group

NO_PAGE = -1  # in a job's table, behind the window


def first_seen(position: int, window: int | None) -> int:
    """The first page that the token there attends to."""
    return 0 if window is None or position < window else (position - window + 1) // PAGE_SIZE


def most_pages(groups: Sequence[Group], tokens: int, prefill_chunk: int) -> int:
    """That a job of this length holds at once."""
    return sum(pages_for(min(tokens, (window or tokens) + prefill_chunk + PAGE_SIZE)) for window, _ in groups)


class Paging:
    """The pool has `pages` for each group. A job of more than `rope_switch` tokens has other keys for all of them."""

    is_recurrent = False

    def __init__(
        self,
        pages: int,
        *,
        prefill_chunk: int,
        prefix_caching: bool,
        groups: Sequence[Group] = (Group(),),
        rope_switch: int | None = None,
    ) -> None:
        self.prefill_chunk, self.groups = prefill_chunk, groups
        self.pool = BlockPool(pages * len(groups))
        self._prefix_caching, self._rope_switch = prefix_caching, rope_switch
        self._slides = any(group.window for group in groups)

    def clear(self, jobs: Sequence[Job]) -> None:
        """Forgets all that is cached, whatever state it was left in."""
        self.pool = BlockPool(self.pool.pages)
        for job in jobs:
            job.pages = []
            job.computed = job.published = job.room = 0

    def held(self, job: Job) -> int:
        """Or, of a job that waits, at most what it would hold."""
        if not job.pages:
            return most_pages(self.groups, len(job.tokens), self.prefill_chunk)
        return sum([len(table) - first for table, first in zip(job.pages, job.first_pages, strict=True)])

    def longest(self, job: Job) -> int:
        """The most tokens for which its keys hold."""
        return job.limit if job.shift or self._rope_switch is None else self._rope_switch

    def admit(self, job: Job, *, reuse: bool) -> bool:
        """With room for all its tokens so far, or it would only be preempted half way."""
        length = len(job.tokens)
        shift = self._rope_switch if self._rope_switch and length > self._rope_switch else 0
        if shift != job.shift:
            job.shift, job.page_names = shift, []
        # The last token must run, for its logits.
        names = self._page_names(job, length - 1) if reuse and self._prefix_caching else []
        found = self._longest_prefix(names)
        firsts = [first_seen(found * PAGE_SIZE, window) for window, _ in self.groups]
        shared = [[self.pool.named[number, name] for name in names[first:found]] for number, first in enumerate(firsts)]
        missing = sum(self._ends(found * PAGE_SIZE, length)) - found * len(shared)
        if not self.pool.share([page for pages in shared for page in pages], beside=missing):
            return False
        job.pages = [
            array("i", [NO_PAGE] * first + [page * group.stride for page in pages])
            for first, pages, group in zip(firsts, shared, self.groups, strict=True)
        ]
        job.first_pages, job.published, job.computed = firsts, found, found * PAGE_SIZE
        return self.grow(job, length)

    def grow(self, job: Job, length: int) -> bool:
        """Gives back what its windows have passed, and makes room for its next step towards so many tokens."""
        if self._slides:
            self.publish(job)
            for number, (window, _) in enumerate(self.groups):
                self._give_back(job, number, first_seen(job.computed, window))
        if not self._take(job, length):
            return False
        job.room = self._capacity(job)
        if self._slides and length > job.computed + PAGE_SIZE:  # so that it comes back when its prompt is done
            job.room = min(job.room, length)
        return True

    def awaits(self, job: Job, others: Sequence[Job]) -> bool:
        """Whether it would find a longer prefix once one of these, which are prefilling, has come further."""
        return False

    def chunk_end(self, job: Job, stop: int) -> int:
        """Of its next chunk, which has room to go so far."""
        return stop

    def advance(self, job: Job, stop: int) -> None:
        """Is told of each piece before `computed` moves to its end, if the model `is_recurrent`."""

    def reserve(self, job: Job, length: int) -> int:
        """Takes pages for drafts if they are free. The length that it then has room for."""
        self._take(job, length)
        return self._capacity(job)

    def publish(self, job: Job) -> None:
        """Even for the step being scheduled, in which every layer writes all its keys before it reads any."""
        known = min(job.computed, len(job.tokens))
        if self._prefix_caching and known // PAGE_SIZE > job.published:
            names = self._page_names(job, known)
            for number, (table, (_, stride)) in enumerate(zip(job.pages, self.groups, strict=True)):
                for index in range(job.published, len(names)):
                    self.pool.publish(table[index] // stride, (number, names[index]))
            job.published = len(names)

    def release(self, job: Job) -> None:
        for number, table in enumerate(job.pages):
            self._give_back(job, number, len(table))
        job.pages = []
        job.computed = job.published = job.room = 0

    def _take(self, job: Job, length: int) -> bool:
        ends = self._ends(job.computed, length)
        missing = [max(end - len(table), 0) for end, table in zip(ends, job.pages, strict=True)]
        if sum(missing) > self.pool.free_pages:
            return False
        for table, count, (_, stride) in zip(job.pages, missing, self.groups, strict=True):
            table.extend([page * stride for page in self.pool.take(count)])
        return True

    def _capacity(self, job: Job) -> int:
        return min(min(map(len, job.pages)) * PAGE_SIZE, self.longest(job))

    def _ends(self, computed: int, length: int) -> list[int]:
        """How far each table must reach. Under a window, a prompt gets its pages a chunk at a time."""
        near = min(length, computed + self.prefill_chunk)
        return [pages_for(length if window is None else near) for window, _ in self.groups]

    def _give_back(self, job: Job, number: int, stop: int) -> None:
        first, stride = job.first_pages[number], self.groups[number].stride
        if stop > first:
            self.pool.release([entry // stride for entry in job.pages[number][first:stop]])
            job.first_pages[number] = stop

    def _longest_prefix(self, names: list[bytes]) -> int:
        """How many pages can be skipped: every group still has those of them that the next token sees."""
        named, count, before = self.pool.named, len(names), None
        while count != before:
            before = count
            for number, (window, _) in enumerate(self.groups):
                seen = range(first_seen(count * PAGE_SIZE, window), count)
                count = next((index for index in seen if (number, names[index]) not in named), count)
        return count

    @staticmethod
    def _page_names(job: Job, tokens: int) -> list[bytes]:
        """Of the pages that so many tokens fill."""
        names = job.page_names
        for start in range(len(names) * PAGE_SIZE, tokens - PAGE_SIZE + 1, PAGE_SIZE):
            previous = names[-1] if names else bytes([job.shift > 0]) + job.caller.scope
            names.append(page_name(previous, job.tokens[start : start + PAGE_SIZE]))
        return names[: tokens // PAGE_SIZE]
