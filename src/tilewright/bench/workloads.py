"""The requests that engines are timed on, and their timing, the same for ours and for its peers."""

import random
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Self

from tilewright.runtime import timing

# Takes prompts, the length of each one's answer and a temperature. It gives the count of tokens that it made.
Engine = Callable[[list[list[int]], Sequence[int], float], int]
MIXED_LENGTHS = 100, 1024
REHEARSED_TOKENS = 16


class Workload(NamedTuple):
    """Requests that all come at once, by their lengths."""

    prompts: Sequence[int]
    answers: Sequence[int]
    temperature: float

    @classmethod
    def alike(cls, requests: int, prompt: int, answer: int, temperature: float) -> Self:
        return cls([prompt] * requests, [answer] * requests, temperature)

    @classmethod
    def mixed(cls, requests: int, temperature: float) -> Self:
        """The same lengths in every run."""
        lengths = random.Random(0)
        prompts, answers = ([lengths.randint(*MIXED_LENGTHS) for _ in range(requests)] for _ in range(2))
        return cls(prompts, answers, temperature)

    def rehearsal(self) -> "Workload":
        """A short one that takes the same kernels and graphs. Requests that differ end a few at a time."""
        if len(set(self.answers)) == 1:
            return self._replace(answers=[min(answer, REHEARSED_TOKENS) for answer in self.answers])
        places = range(1, len(self.prompts) + 1)
        prompts = [max(self.prompts) if place <= 8 else min(self.prompts) // 4 for place in places]
        count = len(places)  # a few more end in every step, among the last few as well as among the many
        answers = [REHEARSED_TOKENS + (count**4 // place**4).bit_length() + (count - place) // 16 for place in places]
        return self._replace(prompts=prompts, answers=answers)

    def seconds(self, engine: Engine, vocabulary: int) -> float:
        """The prompts are new each time, or they would be found in the prefix cache."""
        prompts = [random.choices(range(vocabulary), k=length) for length in self.prompts]
        start = time.perf_counter()
        made = engine(prompts, self.answers, self.temperature)
        seconds = time.perf_counter() - start
        if made != sum(self.answers):
            raise AssertionError(f"it made {made:,} tokens of {sum(self.answers):,}, so its time would mean nothing")
        return seconds


def median_seconds(trials: Mapping[str, tuple[Engine, Workload]], vocabulary: int, rounds: int) -> dict[str, float]:
    for engine, workload in trials.values():
        workload.rehearsal().seconds(engine, vocabulary)
    return timing.medians(list(trials), lambda name: trials[name][1].seconds(trials[name][0], vocabulary), rounds)
