"""Decides what each step computes, and takes in the tokens that it gives. It never touches a tensor."""

import functools
from collections.abc import Hashable

from tilewright.engine.block_pool import PAGE_SIZE, BlockPool
from tilewright.engine.fairness import FairQueue
from tilewright.engine.paging import Paging
from tilewright.engine.request import Job, Piece

# Taking a prefix from the cache changes the kernels' shapes, and so their roundings. A short prompt that runs alone has
# little to gain, and is computed afresh, so that it repeats bit for bit.
SHORT_PROMPT = 256
# When nobody has been admitted for so many steps, callers take turns. The wait grows by a step for so many tokens of
# the job that would give way, so that computing it again stays a small part of the work.
PATIENCE, TOKENS_A_STEP = 32, 64
GEMM_TILE = 256  # tokens; a full step's prompts and decoding tokens together fill whole tiles
_piece = functools.partial(tuple.__new__, Piece)  # quicker than `Piece(...)`


class Scheduler:
    """`jobs` has the open jobs in order of arrival, and any thread may append to it. Those `running` hold pages."""

    def __init__(self, paging: Paging, *, max_batch: int) -> None:
        self.jobs: list[Job] = []
        self.paging = paging
        self.steps = self.preemptions = self.drafted_tokens = self.accepted_tokens = 0  # so far
        self.prefix_query_tokens = self.prefix_hit_tokens = 0  # of the prompts admitted, and of those the ones found
        self._max_batch, self._budget = max_batch, paging.prefill_chunk
        self.start_over()

    @property
    def pool(self) -> BlockPool:
        return self.paging.pool

    @property
    def is_decoding(self) -> bool:
        return not self._prefilling

    def schedule(self) -> list[Piece]:
        """One token of each job that is decoding, and up to `prefill_chunk` tokens of those that are prefilling."""
        self.steps += 1
        self.sweep()
        preempted = self._grow()
        if len(self.running) < self._queued and not preempted:
            self._admit_by_right()
        pieces, is_recurrent = [], self.paging.is_recurrent
        for job in self.running:
            length = len(job.tokens) + job.awaited
            if job.computed + 1 == length < job.limit:  # at the limit, its last token is on its way
                pieces.append(_piece((job, job.computed, length, True)))
                if is_recurrent:
                    self.paging.advance(job, length)
                job.computed, job.awaited = length, job.awaited + 1
                if length // PAGE_SIZE > job.published:
                    self.paging.publish(job)

        budget = self._budget - (len(pieces) % GEMM_TILE if self._budget >= 4 * GEMM_TILE else 0)
        for _ in self._prefilling[:]:  # in turns from step to step
            if budget > 0:
                budget -= self._prefill(self._prefilling.pop(0), budget, pieces)
        while budget > 0 and not preempted and (admitted := self._admit_if_room()):
            budget -= self._prefill(admitted, budget, pieces)
        return pieces

    def commit(self, job: Job, token: int) -> None:
        """Gives a job what a step sampled for it, unless it has come to its end.

        A token beyond the one awaited follows a draft that was right. Only now does that draft count as computed.
        """
        is_awaited = job.awaited > 0
        job.awaited -= is_awaited
        if not job.is_over:
            if not is_awaited:
                job.computed, job.accepted = job.computed + 1, job.accepted + 1
                self.accepted_tokens += 1
            job.tokens.append(token)

    def sweep(self) -> None:
        """Takes in new jobs, and lets go of those that are over.

        A step in flight may still write to their pages, but it does so before any step that is given them next.
        """
        for job in self.jobs[self._queued :]:
            self._queue.add(job)
            self._queued += 1
        for job in [job for job in self.jobs[: self._queued] if job.is_over]:
            self._release(job)
            self._queue.remove(job)
            self.jobs.remove(job)
            self._queued -= 1
        if not self.jobs:
            self._budget = self.paging.prefill_chunk

    def halve_prefill(self, too_large: list[Piece]) -> bool:
        """Until the jobs at hand are done. False if these pieces were one token each already."""
        prefill = sum(piece.size for piece in too_large if piece.size > 1)
        self._budget = prefill // 2 or self._budget
        return prefill > 0

    def start_over(self) -> None:
        """After a step was cut short, at whatever point, only the jobs' tokens can be trusted."""
        self.running: list[Job] = []
        self._prefilling: list[Job] = []  # those running that have more than one token to compute
        self._queue, self._queued = FairQueue(), 0  # it knows so many of `jobs`
        self._stalled = 0  # steps of decoding since anyone was admitted, while someone waited
        self.paging.clear(jobs := self.jobs[:])
        for job in jobs:
            job.awaited = 0

    def _grow(self) -> bool:
        """Finds pages for each job that has filled its own. Whether that preempted any."""
        preempted = False
        for job in [job for job in self.running if job.room < len(job.tokens) + job.awaited]:
            length = len(job.tokens) + job.awaited
            while job.pages and length < job.limit:
                is_stale = length > self.paging.longest(job)
                if not is_stale and self.paging.grow(job, length):
                    self._queue.resize(job, self._share(job))
                    break
                self._preempt(job if is_stale else self._queue.last_served(), last=False)
                preempted = True
        return preempted

    def _admit_by_right(self) -> None:
        """Admits the job that is due even if others must give way, and even if they would use the whole budget."""
        job = next(filter(self._may_start, self._queue.waiting()), None)
        if job is None or job.awaited or self.paging.awaits(job, self._prefilling):
            return
        stalled = self._stalled = self._stalled + (not self._prefilling)
        while len(self.running) == self._max_batch or not self._admit(job):
            victim = self._queue.gives_way_to(job, self._share(job), overdue=False)
            if victim is None and stalled >= PATIENCE:
                victim = self._queue.gives_way_to(job, self._share(job), overdue=True)
                if victim is not None and not _turn_is_over(victim, job, stalled):
                    return
            if victim is None:
                return
            self._preempt(victim, last=True)
        if job.computed + 1 < len(job.tokens):
            self._prefilling.append(job)

    def _admit_if_room(self) -> Job | None:
        """Other clients wait behind a job that does not fit only if its client has nothing running."""
        passed: list[Hashable] = []
        while len(self.running) < min(self._queued, self._max_batch):
            job = next(self._queue.waiting(without=passed), None)
            if job is None or (not self.paging.awaits(job, self._prefilling) and self._admit(job)):
                return job
            if not self._queue.is_served(job.caller.client):
                break
            passed.append(job.caller.client)
        return None

    def _may_start(self, job: Job) -> bool:
        """A client's long prompts go one after another, so that each can reuse the prefix of the last."""
        if 2 * len(job.tokens) <= self._budget:
            return all(job.caller is not other.caller for other in self._prefilling)
        return all(job.caller.client != other.caller.client for other in self._prefilling)

    def _admit(self, job: Job) -> bool:
        if job.awaited:  # it was preempted, and its last token is still on its way
            return False
        reuse = (len(self.jobs) > 1 or len(job.tokens) > SHORT_PROMPT) and not job.is_scoring
        if not self.paging.admit(job, reuse=reuse):
            return False
        if job.cached_tokens is None:
            job.cached_tokens = job.computed
            self.prefix_query_tokens += job.prompt_length
            self.prefix_hit_tokens += job.computed
        self.running.append(job)
        self._queue.start(job, self._share(job))
        self._stalled = 0
        return True

    def _share(self, job: Job) -> int:
        """Its share of the batch or of the cache, whichever is larger, over a common denominator."""
        return max(self.pool.pages, self.paging.held(job) * self._max_batch)

    def _prefill(self, job: Job, budget: int, pieces: list[Piece]) -> int:
        """Adds its next chunk to the pieces. How much of the budget that takes."""
        start, stop = job.computed, self.paging.chunk_end(job, min(len(job.tokens), job.computed + budget))
        self.paging.advance(job, stop)
        samples = stop == len(job.tokens)
        pieces.append(Piece(job, start, stop, samples))
        job.computed, job.awaited = stop, job.awaited + samples
        self.paging.publish(job)
        if stop + 1 < len(job.tokens):
            self._prefilling.append(job)
        return stop - start

    def _preempt(self, job: Job, *, last: bool) -> None:
        self.preemptions += 1
        self._release(job)
        self._queue.put_back(job, last=last)

    def _release(self, job: Job) -> None:
        if job.pages:
            self.running.remove(job)
        if job in self._prefilling:
            self._prefilling.remove(job)
        self.paging.release(job)


def _turn_is_over(running: Job, waiting: Job, stalled: int) -> bool:
    """Turns among one client's requests would only slow it down, unless they let a shorter one past a longer."""
    is_shorter = waiting.limit - len(waiting.tokens) < running.limit - len(running.tokens)
    is_due = is_shorter or waiting.caller.client != running.caller.client
    return is_due and stalled >= PATIENCE + len(running.tokens) // TOKENS_A_STEP
