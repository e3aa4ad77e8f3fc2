"""Rank 0: the loop's model, which has every rank take each step, and its hold on the other ranks."""

import contextlib
import functools
import os
import queue
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch

from tilewright.engine import placement
from tilewright.engine.loop import EngineError, Results, Undrawn
from tilewright.engine.parallel.group import GRACE, Group, LostContactError, Store, file_store
from tilewright.engine.parallel.link import GOODBYE, Link, World, accept_followers, rank_error, torchrun_store
from tilewright.engine.request import Drafts, Piece
from tilewright.engine.runner import Runner, Sizes
from tilewright.models.checkpoint import Checkpoint
from tilewright.models.loader import Shard

Result = TypeVar("Result")
Task = tuple[Callable[[], Any], queue.SimpleQueue[Any]]
POLL = 0.05  # seconds between looks for a failure


class Leader:
    """All that waits on other ranks is done by a thread of its own. Ctrl-C never reaches that thread, so a step that
    was begun is finished; and however it is stuck, the caller can still be told of a failure.
    """

    runner: Runner

    def __init__(self, ranks: int, world: World | None) -> None:
        self.team, self.runs_ahead = Team(self._abort), False
        self._ranks, self._world = ranks, world
        self._group: Group | None = None
        self._aborted = threading.Event()
        self._tasks: queue.SimpleQueue[Task | None] = queue.SimpleQueue()
        if world is not None:  # at once, so that the followers hear of any refusal
            self._store = torchrun_store()
            for link in accept_followers(world, self._store):
                self.team.add(link)
        threading.Thread(target=self._work, daemon=True).start()

    def load(self, plan: placement.Plan, checkpoint: Checkpoint, device: torch.device) -> Runner:
        """`follower._follow` is the other side of this exchange."""
        plan.architecture.require_divisible(self._ranks)
        neighbours = placement.devices_from(device, self._world.on_each_machine if self._world else self._ranks)
        self._group = group = Group(Shard(0, self._ranks), neighbours)
        sizes = plan.fit(device, group)

        store = self._store if self._world else self.team.start(self._ranks)
        self.team.tell((plan, self._ranks, list(map(str, neighbours)), torch.get_num_threads()))
        sizes = Sizes(*map(min, zip(sizes, *self.team.replies(), strict=True)))

        if plan.settings.weights != "random":
            checkpoint.weight_files()  # fetched once for all the ranks here
        self.team.tell((sizes, os.fspath(checkpoint.folder)))
        self.runner = plan.load(checkpoint, device, sizes, group, self.team.check)
        self.runs_ahead, self.runner.ranks = self.runner.runs_ahead, self
        self.team.replies()

        self.team.tell("connect")
        self.call(functools.partial(group.connect, store))
        return self.runner

    def launch(self, pieces: list[Piece], drafts: Drafts | None) -> Results | Undrawn:
        """The jobs are read on this thread, since after Ctrl-C they would change under the other."""
        return self.runner.launch(pieces, drafts)

    def call_all(self, method: str, *arguments: Any, own: tuple[Any, ...] = ()) -> Any:
        def tell_and_do() -> Any:
            self.team.tell((method, arguments))
            return getattr(self.runner, method)(*arguments, *own)

        return self.call(tell_and_do)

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

    def call(self, work: Callable[[], Result]) -> Result:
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
            self.team.fail(rank_error(0, error))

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


class Team:
    """Starts the followers, hears from them, and ends them all once any rank has failed."""

    def __init__(self, on_failure: Callable[[], None]) -> None:
        self.processes: dict[int, subprocess.Popen[bytes]] = {}  # by rank; none if torchrun started them
        self.failure: Exception | None = None
        self.failed = threading.Event()
        self._on_failure, self._failing = on_failure, threading.Lock()
        self._links: list[Link] = []
        self._replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._folder: Path | None = None

    def start(self, ranks: int) -> Store:
        """Fresh interpreters, so the program is not imported again; in their own sessions, out of reach of Ctrl-C."""
        self._folder = Path(tempfile.mkdtemp(prefix="tilewright-"))
        store = str(self._folder / "store")
        for rank in range(1, ranks):
            ours, theirs = socket.socketpair()
            with theirs:
                self.processes[rank] = subprocess.Popen(
                    [sys.executable, "-P", "-m", f"{__package__}.follower", str(theirs.fileno()), store],
                    env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                    stdin=subprocess.DEVNULL,
                    stdout=2,  # the standard output is for the program's results
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
            self.add(Link(ours))
        return file_store(store)

    def add(self, link: Link) -> None:
        """To the next rank, which is told its number."""
        self._links.append(link)
        link.send(len(self._links))
        threading.Thread(target=self._listen, args=(len(self._links), link), daemon=True).start()

    def tell(self, message: object) -> None:
        for link in self._links:
            link.send(message)

    def replies(self) -> list[Any]:
        """One from each follower, in any order."""
        return [self.wait_for(self._replies) for _ in self._links]

    def wait_for(self, items: queue.SimpleQueue[Result]) -> Result:
        while True:
            self.check()
            with contextlib.suppress(queue.Empty):
                return items.get(timeout=POLL)

    def check(self) -> None:
        if self.failure is not None:
            raise type(self.failure)(*self.failure.args)  # a copy, or the kept one would keep the model in its frames

    def fail(self, error: Exception) -> None:
        """The first failure is the cause, and those after it are its effects."""
        with self._failing:
            if self.failure is not None:
                return
            self.failure = error
        self.failed.set()
        self._on_failure()
        for process in self.processes.values():
            process.kill()
        self.tell(GOODBYE)

    def close(self) -> None:
        self.fail(EngineError("this LLM is closed"))
        for process in self.processes.values():
            process.kill()
            process.wait()
        self.tell(GOODBYE)  # the thread that met a failure may not have come so far
        for link in self._links:
            link.close()
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _listen(self, rank: int, link: Link) -> None:
        while (message := link.receive()) is not None:
            if isinstance(message, Exception):
                self.fail(message)
            else:
                self._replies.put(message)
        self.fail(EngineError(f"rank {rank} {self._fate(rank)}"))

    def _fate(self, rank: int) -> str:
        try:
            status = self.processes[rank].wait(GRACE / 2)
        except (KeyError, subprocess.TimeoutExpired):
            return "has died, or can no longer be reached"
        return (
            f"has died: signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"has died: status {status}"
        )
