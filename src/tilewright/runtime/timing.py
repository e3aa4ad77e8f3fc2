"""How speed is measured.

A GPU under load throttles: the same kernel can lose a tenth of its rate within a second. So contenders run in
shuffled rounds, each after the same rest, and the median counts.
"""

import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch

from tilewright.runtime import terminal

Key = TypeVar("Key")
Work = Callable[[], object]


@dataclass(frozen=True)
class Pace:
    run_seconds: float
    rest_seconds: float
    rounds: int


BURST = Pace(run_seconds=0.01, rest_seconds=0.05, rounds=7)
SUSTAINED = Pace(run_seconds=0.2, rest_seconds=0.0, rounds=3)


def gpu_seconds(contenders: Mapping[Key, Work], pace: Pace = BURST, doing: str = "") -> dict[Key, float]:
    """The GPU time of one call of each contender."""
    calls = {key: max(2, round(pace.run_seconds / time_on_gpu(work, calls=2))) for key, work in contenders.items()}

    def measure(key: Key) -> float:
        time.sleep(pace.rest_seconds)
        return time_on_gpu(contenders[key], calls[key])

    return medians(list(contenders), measure, pace.rounds, doing)


def host_seconds(work: Work, calls: int = 300) -> float:
    """How long one call keeps Python busy. The work must be small, or a full launch queue is timed instead."""
    work()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    return (time.perf_counter() - start) / calls


def medians(keys: Sequence[Key], measure: Callable[[Key], float], rounds: int, doing: str = "") -> dict[Key, float]:
    """`doing` labels a progress bar; without it there is none."""
    samples: dict[Key, list[float]] = {key: [] for key in keys}
    turns = [key for _ in range(rounds) for key in random.Random().sample(keys, len(keys))]
    for key in terminal.progress(turns, doing) if doing else turns:
        samples[key].append(measure(key))
    return {key: statistics.median(values) for key, values in samples.items()}


def time_on_gpu(work: Work, calls: int) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    work()  # keeps the GPU busy while the first timed call is being launched
    work()
    start.record()
    for _ in range(calls):
        work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / calls
