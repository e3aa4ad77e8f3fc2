"""The thread that steps the model, and what passes between it and the event loop.

The two share the GIL, and a step may last less than it takes to write to every stream. So after each step only some
jobs are handed over: those that have just begun or ended, and a few of the others in turn, with all their tokens since.
"""

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator

from tilewright.engine.core import Engine
from tilewright.engine.loop import EngineError
from tilewright.engine.request import Job
from tilewright.serve.protocol import ApiError, engine_failed, shutting_down

TURNS_A_SECOND = 1000
TURNS_AT_ONCE = 8  # at least, since waking the event loop costs more than a turn
LAST_STEP_SECONDS = 5  # at shutdown
IDLE_SECONDS = 1  # between looks at the other ranks


class Stepper:
    """Its public methods are for the event loop's thread, but for `outage` and `require_up`, which any may use."""

    def __init__(self, engine: Engine) -> None:
        self.draining = False
        self.open: dict[Job, Callable[[], None]] = {}  # each with what to call when it has news
        self._engine, self._loop = engine, engine.loop
        self._has_work, self._stopping = threading.Event(), False
        self._next_turn, self._last_turn_at = 0, 0.0

    @property
    def outage(self) -> ApiError | None:
        """Why no request is taken, if none is."""
        if self._engine.failure is not None:
            return engine_failed(self._engine.failure)
        return shutting_down() if self.draining else None

    def require_up(self) -> None:
        if self.outage is not None:
            raise self.outage

    @contextlib.contextmanager
    def working_on(self, jobs: list[Job], on_news: Callable[[], None]) -> Iterator[None]:
        self.require_up()
        for job in jobs:
            self.open[job] = on_news
            self._loop.submit(job)
        self._has_work.set()
        try:
            yield
        finally:
            for job in jobs:
                job.cancelled = True  # the thread steps until the scheduler has no job, so it will be swept
                del self.open[job]

    def fail_all(self) -> None:
        for job in self.open:
            job.error = self.outage
        self._announce(self.open)

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        thread = threading.Thread(target=self._run, args=(asyncio.get_running_loop(),), name="stepper")
        thread.start()
        try:
            yield
        finally:
            self._stopping = True
            self._has_work.set()
            thread.join(LAST_STEP_SECONDS)
            if thread.is_alive():
                self._engine.give_up_on_other_ranks()
                thread.join()

    def _announce(self, jobs: Iterable[Job]) -> None:
        for on_news in {self.open[job] for job in jobs if job in self.open}:
            on_news()

    def _run(self, events: asyncio.AbstractEventLoop) -> None:
        engine, loop = self._engine, self._loop
        try:
            while not self._stopping and engine.failure is None:
                if loop.scheduler.jobs:
                    self._step(events)
                else:
                    self._has_work.wait(IDLE_SECONDS)
                    self._has_work.clear()
        except BaseException as error:  # with this thread gone, the engine is dead whatever the cause
            loop.failure = EngineError(f"{type(error).__name__}: {error}")
        if engine.failure is not None:
            logging.getLogger(__name__).error("the engine has stopped: %s", engine.failure)
            events.call_soon_threadsafe(self.fail_all)

    def _step(self, events: asyncio.AbstractEventLoop) -> None:
        loop, steps = self._loop, self._loop.scheduler.steps
        jobs = loop.scheduler.jobs[:]  # a step that waits for its drafts' tokens may end a job and sweep it too
        loop.run_until(lambda: loop.scheduler.steps > steps or loop.failure is not None)
        batch = loop.scheduler.running
        due = [job for job in batch if len(job.tokens) == job.prompt_length + 1] + self._turns(batch)
        due += [job for job in jobs if job.is_over]
        if due:
            events.call_soon_threadsafe(self._announce, due)

    def _turns(self, batch: list[Job]) -> list[Job]:
        now = time.monotonic()
        count = min(int((now - self._last_turn_at) * TURNS_A_SECOND), len(batch))
        if not batch or count < min(TURNS_AT_ONCE, len(batch)):
            return []
        first = self._next_turn % len(batch)
        self._next_turn, self._last_turn_at = first + count, now
        return [batch[(first + turn) % len(batch)] for turn in range(count)]
