"""The states of a model with recurrent layers: which slot holds a job's, and which are kept for later prompts.

A state cannot be wound back, so a prefix is found only as far as a page at whose end a snapshot was kept. Nothing is
ever copied: a step leaves a state intact by writing the next to another slot. That keeps a snapshot, starts a job from
one, and lets it go on from any of its drafts.
"""

from collections.abc import Sequence
from typing import Any

from tilewright.engine.block_pool import PAGE_SIZE, BlockPool
from tilewright.engine.paging import Paging
from tilewright.engine.request import Job

ADMISSION_SLOTS = 2  # a snapshot, and a slot of its own; drafts and new snapshots leave so many free
REWRITTEN = 8  # tokens at a prompt's end, such as an opening thought, that a template may drop in the next turn
WORTH_A_STEP = 64  # tokens; a snapshot cuts a prompt's chunk in two, so it must save as many
_UNUSED = -1  # in place of a position


class RecurrentPaging(Paging):
    """`job.states` has the slots that a job holds, by the number of tokens that each has read or is about to.

    Snapshots are kept at `job.marks` in its prompt, and at the last full page of its reply.
    """

    is_recurrent = True

    def __init__(self, pages: int, *, slots: int, **options: Any) -> None:
        super().__init__(pages, **options)
        self.slots = BlockPool(slots)

    def clear(self, jobs: Sequence[Job]) -> None:
        super().clear(jobs)
        self.slots = BlockPool(self.slots.pages)
        for job in jobs:
            job.states, job.marks = {}, []

    def awaits(self, job: Job, others: Sequence[Job]) -> bool:
        names = set(self._page_names(job, len(job.tokens) - 1)) if others and self._prefix_caching else ()
        return any(mark > other.saved and self._name(other, mark) in names for other in others for mark in other.marks)

    def admit(self, job: Job, *, reuse: bool) -> bool:
        if self.slots.free_pages < ADMISSION_SLOTS or not super().admit(job, reuse=reuse):
            return False
        found = job.saved = job.computed
        if found:
            job.states[found] = self.slots.named[self._name(job, found)]
            self.slots.share([job.states[found]], beside=1)
        (job.states[_UNUSED],) = self.slots.take(1)
        job.marks = [found] if found else []
        if self._prefix_caching:
            # Where it parts from an earlier prompt, others are likely to: the end of a system prompt, say.
            names = self._page_names(job, job.prompt_length - REWRITTEN)
            for mark in (super()._longest_prefix(names) * PAGE_SIZE if reuse else 0, len(names) * PAGE_SIZE):
                if mark >= max([0, *job.marks]) + WORTH_A_STEP:
                    job.marks.append(mark)
        return True

    def chunk_end(self, job: Job, stop: int) -> int:
        return min([stop, *(mark for mark in job.marks if mark > job.computed)])

    def advance(self, job: Job, stop: int) -> None:
        """The slots that it lets go of were last read by an earlier step."""
        start, states = job.computed, job.states
        self._save(job, before=start)
        source = states.get(start)
        self.slots.release(list(set(states.values()) - {source}))
        if start % PAGE_SIZE == 0:
            if self.slots.free_pages > ADMISSION_SLOTS:
                self._save(job, before=start + 1)
            job.saved = max(job.saved, start)
        job.states = {} if source is None else {start: source}
        job.states[stop] = source if source is not None and self.slots.is_private(source) else self.slots.take(1)[0]

    def reserve(self, job: Job, length: int) -> int:
        """Each draft has a slot."""
        last = max(job.states)
        count = max(0, min(super().reserve(job, length), length, last + self.slots.free_pages - ADMISSION_SLOTS) - last)
        job.states.update(enumerate(self.slots.take(count), last + 1))
        return last + count

    def release(self, job: Job) -> None:
        if job.pages:
            self.publish(job)
            self._save(job, before=job.computed + 1)
        self.slots.release(list(set(job.states.values())))
        # Its prompt's snapshots are what the next turn needs, however long the reply took.
        kept = [slot for mark in job.marks if (slot := self.slots.named.get(self._name(job, mark))) is not None]
        self.slots.share(kept, beside=0)
        self.slots.release(kept)
        job.states, job.marks = {}, []
        super().release(job)

    def _save(self, job: Job, *, before: int) -> None:
        """Publishes those of its states that are wanted as snapshots."""
        for position, slot in job.states.items():
            is_new = position % PAGE_SIZE == 0 and job.saved < position < before and position <= len(job.tokens)
            if is_new and self._prefix_caching and (position in job.marks or position >= job.prompt_length):
                if job.saved >= job.prompt_length:
                    self.slots.forget(self._name(job, job.saved))
                self.slots.publish(slot, self._name(job, position))
                job.saved = position

    def _longest_prefix(self, names: list[bytes]) -> int:
        pages = super()._longest_prefix(names)
        return next((count for count in range(pages, 0, -1) if names[count - 1] in self.slots.named), 0)

    def _name(self, job: Job, position: int) -> bytes:
        return self._page_names(job, position)[-1]
