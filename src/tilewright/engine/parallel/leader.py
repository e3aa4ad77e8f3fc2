"""Rank 0: the loop's model, which has every rank take each step."""

import contextlib
import functools
import os
import queue
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from tilewright.engine import placement
from tilewright.engine.job import Piece
from tilewright.engine.loop import EngineError, Results
from tilewright.engine.parallel import messages, torchrun
from tilewright.engine.parallel.group import GRACE, Group, LostContactError
from tilewright.engine.parallel.link import Message
from tilewright.engine.parallel.runner import ShardRunner
from tilewright.engine.parallel.team import Team
from tilewright.engine.plan import Plan, Sizes
from tilewright.engine.runner import Sampled
from tilewright.models.checkpoint import Checkpoint
from tilewright.models.shard import Shard, require_divisible

Result = TypeVar("Result")
Task = tuple[Callable[[], Any], queue.SimpleQueue[Any]]


class Leader:
    """All that waits on other ranks is done by a thread of its own. Ctrl-C never reaches that thread, so a step that
    was begun is finished; and however it is stuck, the caller can still be told of a failure.
    """

    runner: ShardRunner

    def __init__(self, ranks: int, world: torchrun.World | None) -> None:
        self.team, self.runs_ahead = Team(self._abort), False
        self._ranks, self._world = ranks, world
        self._group: Group | None = None
        self._aborted = threading.Event()
        self._tasks: queue.SimpleQueue[Task | None] = queue.SimpleQueue()
        if world is not None:  # at once, so that the followers hear of any refusal
            self._store = torchrun.store()
            for link in torchrun.accept_followers(world, self._store):
                self.team.add(link)
        threading.Thread(target=self._work, daemon=True).start()

    def load(self, plan: Plan, checkpoint: Checkpoint, device: torch.device) -> Sizes:
        """`follower._follow` is the other side of this exchange."""
        require_divisible(plan.architecture, self._ranks)
        neighbours = placement.devices_from(device, self._world.on_each_machine if self._world else self._ranks)
        shard = Shard(0, self._ranks)
        sizes = plan.fit(device, shard, neighbours.count(device))

        store = self._store if self._world else self.team.start(self._ranks)
        self._group = group = Group(store, shard, neighbours)
        places = {"ranks": self._ranks, "neighbours": list(map(str, neighbours)), "threads": torch.get_num_threads()}
        self.team.tell(plan=messages.from_plan(plan), **places)
        sizes = Sizes(*map(min, zip(sizes, *(reply["sizes"] for reply in self.team.replies()), strict=True)))

        if not plan.random_weights:
            checkpoint.weight_files()  # fetched once for all the ranks here
        self.team.tell(sizes=sizes, folder=os.fspath(checkpoint.folder))
        weights = plan.weights(checkpoint, device, shard, self.team.check)
        self.runner = ShardRunner(plan.architecture, weights, sizes, group)
        self.runs_ahead = self.runner.runs_ahead
        self.team.replies()

        self.team.tell(connect=True)
        self._call(group.connect)
        return sizes

    def launch(self, pieces: list[Piece]) -> Results:
        inputs = self.runner.pack(pieces)  # here, since after Ctrl-C the jobs change under the other thread
        step = messages.from_step(inputs)
        sampled = self._call(functools.partial(self._step, step))
        return functools.partial(self._call, functools.partial(sampled.draws, inputs.rows))

    def close(self) -> None:
        if self.team.failure is None and hasattr(self, "runner"):
            with contextlib.suppress(queue.Empty):  # a step that nobody waits for may still be running
                self._submit(self.runner.wait).get(timeout=GRACE)
        self.team.fail(EngineError("this LLM is closed"))
        self._tasks.put(None)
        self._forget_graphs()
        self._aborted.wait(GRACE)
        self.team.close()
        vars(self).pop("runner", None)

    def _step(self, step: Message) -> Sampled:
        self.team.tell(**step)
        return self.runner.run(*messages.to_step(step))

    def _call(self, work: Callable[[], Result]) -> Result:
        try:
            result = self.team.wait_for(self._submit(work))
            self.team.check()  # a collective that was aborted gives rubbish, and no error
        except (ValueError, OSError, MemoryError) as error:  # a follower's, after which the ranks are out of step
            raise EngineError(*error.args) from None
        return result

    def _submit(self, work: Callable[[], Result]) -> queue.SimpleQueue[Result]:
        result: queue.SimpleQueue[Result] = queue.SimpleQueue()
        self._tasks.put((work, result))
        return result

    def _work(self) -> None:
        while task := self._tasks.get():
            self._do(*task)
            del task

    def _do(self, work: Callable[[], Result], result: queue.SimpleQueue[Result]) -> None:
        try:
            self.team.check()
            result.put(work())
        except Exception as error:
            if isinstance(error, LostContactError):
                self.team.failed.wait(GRACE)
            self.team.fail(messages.to_error(messages.from_error(error), rank=0))

    def _abort(self) -> None:
        def abort() -> None:
            if self._group is not None:
                self._group.abort()
            self._aborted.set()

        threading.Thread(target=abort, daemon=True).start()
        self._forget_graphs()

    def _forget_graphs(self) -> None:
        if runner := getattr(self, "runner", None):
            runner.forget_graphs()
