"""Rank 0's hold on the followers: starts them, hears from them, and ends them all once any rank has failed."""

import contextlib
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

from tilewright.engine.loop import EngineError
from tilewright.engine.parallel import messages
from tilewright.engine.parallel.group import GRACE, Store, file_store
from tilewright.engine.parallel.link import Link, Message

Item = TypeVar("Item")
POLL = 0.05  # seconds between looks for a failure


class Team:
    def __init__(self, on_failure: Callable[[], None]) -> None:
        self.processes: dict[int, subprocess.Popen[bytes]] = {}  # by rank; none if torchrun started them
        self.failure: Exception | None = None
        self.failed = threading.Event()
        self._on_failure, self._failing = on_failure, threading.Lock()
        self._links: list[Link] = []
        self._replies: queue.SimpleQueue[Message] = queue.SimpleQueue()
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
        """To the next rank."""
        self._links.append(link)
        threading.Thread(target=self._listen, args=(len(self._links), link), daemon=True).start()

    def tell(self, **message: Any) -> None:
        for rank, link in enumerate(self._links, 1):
            link.send(rank=rank, **message)

    def replies(self) -> list[Message]:
        """One from each follower, in any order."""
        return [self.wait_for(self._replies) for _ in self._links]

    def wait_for(self, items: queue.SimpleQueue[Item]) -> Item:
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
        self.tell(goodbye=True)

    def close(self) -> None:
        self.fail(EngineError("this LLM is closed"))
        for process in self.processes.values():
            process.kill()
            process.wait()
        self.tell(goodbye=True)  # the thread that met a failure may not have come so far
        for link in self._links:
            link.close()
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _listen(self, rank: int, link: Link) -> None:
        while (message := link.receive()) is not None:
            if "error" in message:
                self.fail(messages.to_error(message, rank))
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
