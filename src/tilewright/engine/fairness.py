"""Whose job is admitted next, and whose gives way, so that no client can starve another.

Owners form a tree: the parts of a `Caller`'s client, widest first, then the caller, then its jobs. At each level the
owner that holds the least of the engine goes first, and equals take turns. A caller's own jobs keep their order.
"""

from collections import OrderedDict
from collections.abc import Container, Hashable, Iterator
from itertools import pairwise
from typing import Any

from tilewright.engine.request import Caller, Job

EVERYONE = ()


def _owners(job: Job) -> list[Hashable]:
    """From the root of the tree down to the job."""
    client = job.caller.client
    return [*(client[:length] for length in range(len(client) + 1)), job.caller, job]


class _Tree(dict[Hashable, OrderedDict[Any, None]]):
    """Each owner's members, in order. It holds no owner without a job."""

    def add(self, job: Job, *, last: bool | None = None) -> None:
        """Its owners keep their places, unless `last` says at which end they go."""
        for owner, member in pairwise(_owners(job)):
            members = self.setdefault(owner, OrderedDict())
            members[member] = None
            if last is not None:
                members.move_to_end(member, last)

    def remove(self, job: Job, *, rotate: bool = False) -> None:
        """With `rotate`, those of its owners that remain go last."""
        for member, owner in pairwise(reversed(_owners(job))):
            if member not in self:
                del self[owner][member]
                if not self[owner]:
                    del self[owner]
            elif rotate:
                self[owner].move_to_end(member)


class FairQueue:
    def __init__(self) -> None:
        self._waiting, self._running = _Tree(), _Tree()
        self._held: dict[Hashable, int] = {}  # the sum of the shares of each owner's running jobs
        self._count: dict[Hashable, int] = {}  # and their number

    def add(self, job: Job) -> None:
        self._waiting.add(job)

    def start(self, job: Job, share: int) -> None:
        self._waiting.remove(job, rotate=True)
        self._running.add(job, last=True)
        self._charge(job, share, jobs=1)

    def resize(self, job: Job, share: int) -> None:
        if share != self._held[job]:
            self._charge(job, share - self._held[job], jobs=0)

    def remove(self, job: Job) -> None:
        if job in self._held:
            self._running.remove(job)
            self._charge(job, -self._held[job], jobs=-1)
        else:
            self._waiting.remove(job)

    def put_back(self, job: Job, *, last: bool) -> None:
        """A running job waits again: first among its caller's, and with its owners first or last among their equals."""
        self.remove(job)
        self._waiting.add(job, last=last)
        self._waiting[job.caller].move_to_end(job, last=False)

    def waiting(self, owner: Hashable = EVERYONE, *, without: Container[Hashable] = ()) -> Iterator[Job]:
        """Each caller's next job, in the order in which they are due."""
        members = () if owner in without else self._waiting.get(owner, ())
        if isinstance(owner, Caller):
            yield next(iter(members))
            return
        for member in members:  # most hold nothing, and need no sorting
            if member not in self._held:
                yield from self.waiting(member, without=without)
        for member in sorted(filter(self._held.__contains__, members), key=self._held.__getitem__):
            yield from self.waiting(member, without=without)

    def is_served(self, client: Hashable) -> bool:
        return client in self._held

    def last_served(self, owner: Any = EVERYONE) -> Job:
        """The running job with the least claim to go on."""
        while not isinstance(owner, Job):
            owner = self._richest(list(self._running[owner]))
        return owner

    def gives_way_to(self, job: Job, share: int, *, overdue: bool) -> Job | None:
        """A running job whose owner would still hold as much as this one's, so that they never swap back and forth.

        If the job is `overdue`, it is enough that its owner holds nothing.
        """
        for owner, ours in pairwise(_owners(job)[:-1]):
            if rivals := [member for member in self._running.get(owner, ()) if member != ours]:
                rival, held = self._richest(rivals), self._held.get(ours, 0)
                victim = self.last_served(rival)
                if held + share <= self._held[rival] - self._held[victim] or (overdue and held == 0):
                    return victim
        return None

    def _richest(self, members: list[Hashable]) -> Hashable:
        """Of those that would keep a job after losing one; or else the newest, which has the least to compute again."""
        with_several = [member for member in reversed(members) if self._count[member] > 1]
        return max(with_several, key=self._held.__getitem__, default=members[-1])

    def _charge(self, job: Job, share: int, jobs: int) -> None:
        for owner in _owners(job):
            self._held[owner] = self._held.get(owner, 0) + share
            self._count[owner] = self._count.get(owner, 0) + jobs
            if self._count[owner] == 0:
                del self._held[owner], self._count[owner]
