"""Speculative decoding: which jobs get drafted tokens, and how many.

A draw depends only on the seed and the position, so a draft is right just if it equals the token drawn in its place.
Until the host knows how many were, it cannot schedule the next step. So steps with drafts wait for each other, and only
plain ones run ahead. Every choice here follows from tokens and counts, never from a clock, so a run can be repeated.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

import torch

from tilewright.engine.request import Drafts, Job, Piece
from tilewright.engine.scheduler import Scheduler
from tilewright.models.decoder import Decoder
from tilewright.models.experts import Experts

DEPTHS = 2, 4, 7  # each has graphs of its own
MOST_ROWS = 64  # of a step with drafts; beyond, a token costs too much to bet on
WORTHWHILE = 1.1  # the least speedup to expect, since costs and chances are both estimates
MEMORY = 0.8  # the weight that a job's record keeps from one round to the next
DOUBT = 0.5  # misses that a job is taken to have had
FIRST_PAUSE, LONGEST_PAUSE = 8, 256  # tokens, before a job whose drafts fail has another trial


class Speeds(NamedTuple):
    """Roughly, of a kind of device. Only their ratios matter."""

    layer: float  # seconds to launch one
    byte: float  # to read one of weights
    row: float  # what each token adds to that, as a share
    check: float  # what drafts add at all, as a share: one token alone has quicker kernels
    wait: float  # seconds that the device idles when a step cannot run ahead


SPEEDS = {"cuda": Speeds(6e-6, 1 / 3e12, 0.005, 0.05, 2e-4), "cpu": Speeds(2e-4, 1 / 5e9, 0.4, 0.05, 0)}


class Cost:
    """The seconds that a model's step should take."""

    def __init__(self, decoder: Decoder) -> None:
        self.speeds = speeds = SPEEDS[decoder.device.type]
        model, total = decoder.architecture, decoder.weights.nbytes
        mixtures, dense = [layer for layer in model.layers if isinstance(layer, Experts)], total
        if mixtures:
            others = tuple(layer for layer in model.layers if not isinstance(layer, Experts))
            dense = replace(model, layers=others).weight_bytes(decoder.dtype, decoder.shard)
        self._launches = len(model.layers) * speeds.layer
        self._dense = (dense - (0 if model.tied else decoder.embedding.nbytes)) * speeds.byte
        self._experts = (total - dense) * speeds.byte
        self._chosen = mixtures[0].top_k / mixtures[0].experts if mixtures else 0

    def __call__(self, rows: int) -> float:
        """Each token may choose experts that no other has, so drafts cost a mixture more."""
        dense = self._dense * (1 + self.speeds.row * (rows - 1))
        return self._launches + dense + self._experts * (1 - (1 - self._chosen) ** rows)


class Proposer(Protocol):
    deepest: int  # of `DEPTHS`
    cost: float  # of drafting a token for each job, in plain steps

    def evidence(self, job: Job) -> float:
        """How many hits its next drafts are worth before any are checked. 0 if it has none."""

    def propose(self, depths: dict[Job, int]) -> Drafts | None:
        """At most so many tokens, for those of these jobs that it can serve."""

    def start_over(self) -> None: ...


class Lookup:
    """Finds where a job's last tokens came before, in its prompt or its output, and proposes what followed there."""

    deepest, cost = max(DEPTHS), 0.0
    MATCHES, TOKENS_A_HIT = (3, 5, 8, 12, 24), 6

    def evidence(self, job: Job) -> float:
        return self._match(job)[0] / self.TOKENS_A_HIT

    def propose(self, depths: dict[Job, int]) -> Drafts:
        depth, rows = max(depths.values()), []
        for job in depths:
            start = self._match(job)[1]
            rows.append((job.tokens[start : start + depth] * depth)[:depth])  # a run that reaches the end repeats
        return Drafts(depths, torch.tensor(rows, dtype=torch.int32, device="cpu"))

    def start_over(self) -> None:
        """It keeps nothing that a lost step could spoil."""

    def _match(self, job: Job) -> tuple[int, int]:
        """The length of the longest, and where its latest occurrence ends."""
        text = job.spelling = job.spelling + "".join(map(chr, job.tokens[len(job.spelling) :]))
        found = 0, len(text) - 1
        for length in self.MATCHES:
            if (start := text.rfind(text[-length:], 0, found[1])) < 0:
                break
            found = length, start + length
        return found


class Speculator:
    def __init__(self, scheduler: Scheduler, proposer: Proposer, cost: Cost) -> None:
        self.proposer, self._scheduler = proposer, scheduler
        self._round: dict[Job, tuple[int, int]] = {}  # the depths of the last, and what each job had accepted before
        self._promising: dict[Job, int] = {}
        # For each number of jobs and each depth that it may have, the time of a round in plain steps.
        self.costs: dict[int, dict[int, float]] = {}
        for depth in DEPTHS[: DEPTHS.index(proposer.deepest) + 1]:
            for jobs in range(1, 1 + (1 << (MOST_ROWS // (depth + 1)).bit_length() - 1)):
                plain = max(cost(jobs), cost.speeds.wait)  # which overlaps the host's work, but cannot outrun it
                checking = (cost(jobs * (depth + 1)) + cost.speeds.wait) / plain + cost.speeds.check
                self.costs.setdefault(jobs, {})[depth] = checking + depth * proposer.cost

    def needs_tokens(self) -> bool:
        """Those of the step in flight, before the next is scheduled."""
        if self._round:
            return True
        self._promising = self._depths(self._scheduler.running) if self._scheduler.is_decoding else {}
        return bool(self._promising)

    def extend(self, pieces: list[Piece]) -> tuple[list[Piece], Drafts | None]:
        """Adds drafts to a step of decoding, if they should pay. No step may be in flight."""
        for job, (depth, before) in self._round.items():
            _learn(job, job.accepted - before, depth)
        # Whether a job's first step runs ahead depends on the job before, so it has no drafts even if it is one token.
        is_decoding = len(pieces) in self.costs and all(
            start + 1 == stop == len(job.tokens) > job.prompt_length for job, start, stop, _ in pieces
        )
        depths = self._depths([piece.job for piece in pieces]) if is_decoding else {}
        for job in self._promising.keys() - depths.keys() if is_decoding else ():  # waiting for its token was a bet too
            _learn(job, 0, 1)
        self._round, self._promising = {}, {}

        paging = self._scheduler.paging
        rooms = {job: paging.reserve(job, len(job.tokens) + depth) - len(job.tokens) for job, depth in depths.items()}
        depths = {job: min(depths[job], room) for job, room in rooms.items() if room > 0}
        if not depths or (drafts := self.proposer.propose(depths)) is None:
            return pieces, None
        for job, depth in drafts.depths.items():
            self._round[job] = depth, job.accepted
            job.drafted += depth
            self._scheduler.drafted_tokens += depth
        return [Piece(job, start, stop + drafts.depths.get(job, 0), True) for job, start, stop, _ in pieces], drafts

    def start_over(self) -> None:
        self._round, self._promising = {}, {}
        self.proposer.start_over()

    def _depths(self, jobs: Sequence[Job]) -> dict[Job, int]:
        """Each job wants the depth that would be best if all were like it. The step takes the best for them all."""
        if (costs := self.costs.get(len(jobs))) is None:
            return {}
        wishes: dict[Job, tuple[float, int]] = {}
        for job in jobs:
            left = job.limit - len(job.tokens) - 1
            if left > 0 and (evidence := self.proposer.evidence(job)):
                chance = (evidence + job.hits) / (evidence + job.hits + DOUBT + job.misses)
                depth = _best_depth(chance, costs)
                if len(job.tokens) >= job.trial_at and not (depth and job.drafted):  # at the least cost
                    chance = evidence / (evidence + DOUBT)
                    depth = _best_depth(chance, costs) and min(costs)
                if depth:
                    wishes[job] = chance, min(depth, left)
        if not wishes:
            return {}
        speedups = {
            depth: (1 + sum(_gain(chance, min(wish, depth)) for chance, wish in wishes.values()) / len(jobs)) / cost
            for depth, cost in costs.items()
        }
        best = max(speedups, key=speedups.__getitem__)
        return {job: min(wish, best) for job, (_, wish) in wishes.items()} if speedups[best] > WORTHWHILE else {}


def _gain(chance: float, depth: int) -> float:
    """The drafts to be accepted, if each has this chance once those before it are."""
    return chance * (1 - chance**depth) / (1 - chance)


def _best_depth(chance: float, costs: dict[int, float]) -> int:
    speedup, depth = max([((1 + _gain(chance, depth)) / cost, depth) for depth, cost in costs.items()])
    return depth if speedup > WORTHWHILE else 0


def _learn(job: Job, accepted: int, depth: int) -> None:
    """Misses fade only with a success, so that no evidence outweighs them for ever."""
    job.hits = MEMORY * job.hits + accepted
    job.misses = (MEMORY * min(job.misses, 1 / (1 - MEMORY)) if accepted else job.misses) + (accepted < depth)
    job.pause = FIRST_PAUSE if accepted else min(max(4 * job.pause, FIRST_PAUSE), LONGEST_PAUSE)
    job.trial_at = len(job.tokens) + job.pause
