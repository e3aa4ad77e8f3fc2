"""Decides what each step computes: first come, first served, as far as the cache goes. It never touches a tensor."""

from tilewright.engine.block_pool import PAGE_SIZE, BlockPool, page_name, pages_for
from tilewright.engine.job import Job, Piece

# Taking a prefix from the cache changes the kernels' shapes, and so their roundings. A short prompt that runs alone has
# little to gain, and is read afresh, so that it repeats bit for bit.
SHORT_PROMPT = 256


class Scheduler:
    """`jobs` is in order of arrival, and those that hold pages come first. Any thread may append to it."""

    def __init__(self, pages: int, max_batch: int, prefill_chunk: int, prefix_caching: bool) -> None:
        self.jobs: list[Job] = []
        self.pool = BlockPool(pages)
        self.steps = 0  # planned so far
        self._max_batch, self._prefill_chunk, self._prefix_caching = max_batch, prefill_chunk, prefix_caching
        self._budget = prefill_chunk

    def plan(self) -> list[Piece]:
        """One token of each job that is decoding, and up to `prefill_chunk` of those that are behind."""
        self.steps += 1
        self.sweep()
        jobs, budget = self.jobs[: self._max_batch], self._budget
        pieces: list[Piece] = []
        preempted = False
        for job in jobs:
            length = job.length
            if length >= job.limit:  # its last token is on its way
                continue
            if not job.pages and (preempted or job.awaited or budget == 0 or not self._admit(job)):
                break
            while 0 < len(job.pages) * PAGE_SIZE < length and not self._grow(job):
                self._evict(next(last for last in reversed(jobs) if last.pages))
                preempted = True
            size = length - job.computed
            if size > 1:
                size = min(size, budget)
                budget -= size
            if not job.pages or size == 0:
                break
            samples = job.computed + size == length
            pieces.append(Piece(job, job.computed, job.computed + size, samples))
            job.computed += size
            job.awaited += samples
            if job.computed // PAGE_SIZE > job.published:
                self._publish(job)
        return pieces

    def sweep(self) -> None:
        """A step in flight may still write to these pages, but it does so before any step that is given them next."""
        for job in [job for job in self.jobs if job.is_over]:
            self._evict(job)
            self.jobs.remove(job)
        if not self.jobs:
            self._budget = self._prefill_chunk

    def halve_prefill(self, too_large: list[Piece]) -> bool:
        """Until the jobs at hand are done. False if these pieces were one token each already."""
        prefill = sum(piece.size for piece in too_large if piece.size > 1)
        self._budget = prefill // 2 or self._budget
        return prefill > 0

    def start_over(self) -> None:
        """After a step was cut short, at whatever point, only the jobs' tokens can be trusted."""
        self.pool = BlockPool(self.pool.pages)
        for job in self.jobs[:]:
            del job.pages[:]
            job.computed = job.published = job.awaited = 0

    def _admit(self, job: Job) -> bool:
        """With room for all its tokens so far, or it would only be evicted half read."""
        shared: list[int] = []
        if self._prefix_caching and (len(self.jobs) > 1 or job.length > SHORT_PROMPT):
            shared = self.pool.find(self._page_names(job, job.length - 1))  # the last token must run, for its logits
        pages = self.pool.take(pages_for(job.length) - len(shared), shared)
        if pages is not None:
            job.pages.extend(pages)
            job.published, job.computed = len(shared), len(shared) * PAGE_SIZE
        return pages is not None

    def _grow(self, job: Job) -> bool:
        pages = self.pool.take(1)
        job.pages.extend(pages or ())
        return pages is not None

    def _evict(self, job: Job) -> None:
        self.pool.release(job.pages)
        del job.pages[:]
        job.computed = job.published = 0

    def _publish(self, job: Job) -> None:
        """Even for the step being planned, in which every layer writes all its keys before it reads any."""
        known = min(job.computed, len(job.tokens))
        if self._prefix_caching and known // PAGE_SIZE > job.published:
            names = self._page_names(job, known)
            for index in range(job.published, len(names)):
                self.pool.publish(job.pages[index], names[index])
            job.published = len(names)

    @staticmethod
    def _page_names(job: Job, tokens: int) -> list[bytes]:
        """Of the pages that so many tokens fill."""
        names = job.page_names
        for start in range(len(names) * PAGE_SIZE, tokens - PAGE_SIZE + 1, PAGE_SIZE):
            names.append(page_name(names[-1] if names else b"", job.tokens[start : start + PAGE_SIZE]))
        return names[: tokens // PAGE_SIZE]
