"""Steps the model for whichever thread is waiting on it, so that all the open requests share each step."""

import math
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

from tilewright.engine.request import OVERFLOW, Drafts, Draw, Job, Piece
from tilewright.engine.scheduler import Scheduler
from tilewright.engine.speculation import Speculator

Results = Callable[[], list[Draw]]  # waits for the step
LONGEST_WAIT = 0.02  # seconds; a thread that was interrupted wakes nobody


class EngineError(RuntimeError):
    """The model can take no more steps, for any request: the GPU has faulted, say."""


class Undrawn(NamedTuple):
    """A step whose forward pass is launched, and whose masks depend on the tokens of the step before."""

    draw: Callable[[], Results]


class Model(Protocol):
    runs_ahead: bool  # whether `launch` returns before the work is done

    def launch(self, pieces: list[Piece], drafts: Drafts | None) -> Results | Undrawn: ...


class Loop:
    def __init__(self, model: Model, scheduler: Scheduler, speculator: Speculator | None = None) -> None:
        self.model: Model | None = model
        self.scheduler, self.speculator = scheduler, speculator
        self.failure: EngineError | None = None
        self.step_started: float | None = None  # by `time.monotonic`, while one is being taken
        self.on_token_gap: Callable[[float, int], None] | None = None  # so many tokens came so long after their last
        self._lock, self._pausing = threading.Lock(), threading.Lock()
        self._stepped = threading.Condition()
        self._in_flight: Results | None = None
        self._interrupted = False

    def submit(self, job: Job) -> None:
        self.scheduler.jobs.append(job)

    def cancel(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            job.cancelled = True
        if not self._lock.locked():  # a dropped stream may be collected in the middle of a step; the next one sweeps
            with self._lock:
                self._guarded(self.scheduler.sweep)

    def run_until(self, has_news: Callable[[], bool]) -> None:
        while not has_news():
            with self._stepped:
                # Locks are not fair: behind a thread that keeps stepping, a wait for this one might never end.
                if self._lock.locked() or self._pausing.locked():
                    self._stepped.wait(LONGEST_WAIT)
                    continue
            with self._lock:
                if not has_news():
                    try:
                        self.step_started = time.monotonic()
                        self._guarded(self._step_or_fail)
                    finally:
                        self.step_started = None
            with self._stepped:
                self._stepped.notify_all()

    def between_steps(self, work: Callable[[], None]) -> None:
        """For work that spoils the cache. The open jobs keep their tokens, and are computed again."""

        def work_and_start_over() -> None:
            self._open_model()
            self._commit_in_flight()
            work()
            self._start_over()

        with self._pausing, self._lock:
            self._guarded(work_and_start_over)

    def close(self) -> None:
        with self._lock:
            self.model = self.speculator = self._in_flight = None

    def _step(self) -> None:
        """Launches a step before it commits the one before, so that the GPU waits for the host only around drafts."""
        runs_ahead = self._open_model().runs_ahead
        if self.speculator and self._in_flight and self.speculator.needs_tokens():
            self._commit_in_flight()
        pieces = self.scheduler.schedule()
        try:
            results = self._launch(pieces) if pieces else None
        except Exception as error:
            return self._recover(error, pieces)
        if runs_ahead:
            results, self._in_flight = self._in_flight, results
        if results is not None:
            self._commit(results())

    def _launch(self, pieces: list[Piece]) -> Results:
        drafts = None
        if self.speculator and not self._in_flight:
            pieces, drafts = self.speculator.extend(pieces)
        launched = self._open_model().launch(pieces, drafts)
        if not isinstance(launched, Undrawn):
            return launched
        self._commit_in_flight()  # the GPU is busy with the forward pass meanwhile
        return launched.draw()

    def _open_model(self) -> Model:
        if self.model is None:
            raise ValueError("this LLM is closed")
        return self.model

    def _commit_in_flight(self) -> None:
        results, self._in_flight = self._in_flight, None
        if results is not None:
            self._commit(results())

    def _commit(self, draws: list[Draw]) -> None:
        if self.on_token_gap is not None:
            _report_gaps(draws, self.on_token_gap)
        commit = self.scheduler.commit
        for job, token, score, likeliest in draws:
            if not math.isfinite(score) and not job.is_over:
                job.error = ValueError(OVERFLOW)
            if job.params.logprobs or likeliest is not None:  # before the token, which other threads watch for
                job.logprobs[len(job.tokens)] = score
            if likeliest is not None:
                job.top_logprobs[len(job.tokens)] = likeliest
            commit(job, token)

    # Recovery

    def _guarded(self, work: Callable[[], None]) -> None:
        """Ctrl-C can stop the work between any two lines, which leaves the flag set."""
        if self._interrupted:
            self._start_over()
        self._interrupted = True
        work()
        self._interrupted = False

    def _step_or_fail(self) -> None:
        if self.failure is None:
            try:
                return self._step()
            except EngineError as error:
                self.failure = EngineError(*error.args)  # without its frames, which hold the model
        for job in self.scheduler.jobs[:]:
            job.error = EngineError(*self.failure.args)
        self._start_over()
        self.scheduler.sweep()

    def _recover(self, error: Exception, pieces: list[Piece]) -> None:
        """A step that could not be launched is tried again in smaller chunks, or without its largest piece."""
        if isinstance(error, EngineError):
            raise error
        if not (isinstance(error, MemoryError) and self.scheduler.halve_prefill(pieces)):
            max(reversed(pieces), key=lambda piece: piece.size).job.error = _without_locals(error)
        self._start_over()

    def _start_over(self) -> None:
        self._in_flight = None
        self.scheduler.start_over()
        if self.speculator:
            self.speculator.start_over()


def _report_gaps(draws: list[Draw], report: Callable[[float, int], None]) -> None:
    now, jobs = time.monotonic(), {draw[0] for draw in draws if not draw[0].is_over}
    for then, count in Counter([job.last_token_at for job in jobs]).items():
        if then is not None:
            report(now - then, count)
    if len(draws) > len(jobs) and (together := sum(not draw[0].is_over for draw in draws) - len(jobs)):
        report(0, together)  # they came with a draft
    for job in jobs:
        job.last_token_at = now


def _without_locals(error: Exception) -> Exception:
    """Its frames would keep the step's tensors, and the whole model, for as long as anyone kept the error."""
    link: BaseException | None = error
    while link is not None:
        traceback.clear_frames(link.__traceback__)
        link = link.__context__
    return error
