"""Recurrent states: their slots and snapshots, over a model that only keeps books."""

import itertools
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright as tw
from tilewright.engine.batch import Shape, pack
from tilewright.engine.loop import Loop
from tilewright.engine.params import NEUTRAL
from tilewright.engine.request import Caller, Job
from tilewright.engine.scheduler import Scheduler
from tilewright.engine.states import RecurrentPaging
from tilewright.models.kv_cache import Group

ROWS = 16


def read(state, tokens):
    for token in tokens:
        state = hash((state, token))
    return state


class Bookkeeper:
    """Its state is a hash of all that it has read, so a wrong slot changes what comes next."""

    def __init__(self, runs_ahead):
        self.runs_ahead, self.states, self.rows, self.computed = runs_ahead, {-1: 0}, {}, 0
        self.buffer = torch.zeros(20_000, dtype=torch.int32)

    def launch(self, pieces, drafts):
        shape = Shape(len(pieces) + 1 if all(piece.size == 1 for piece in pieces) else None, 64)
        batch, rows = pack(pieces, shape, [Group()], ROWS, self.rows, is_recurrent=True)
        words = torch.frombuffer(batch.words, dtype=torch.int32)
        self.buffer[ROWS : ROWS + len(words)] = words
        step = batch.step(self.buffer)
        sizes, after = [1] * len(step.lengths) + step.query_bounds.diff().tolist(), {}
        moves = list(zip(step.state_sources.tolist(), step.state_targets.tolist(), strict=True))
        for (source, target), tokens, end in zip(
            moves, step.tokens.split(sizes), itertools.accumulate(sizes), strict=True
        ):
            after[end - 1] = read(self.states[source], tokens.tolist())
            if target >= 0:
                assert sum(target in move for move in moves) == 1, "the sequences of a step run in any order"
                self.states[target] = after[end - 1]
        sampled = [after[row] % 23 for row in (after if step.wanted is None else step.wanted.tolist())]
        self.buffer[: len(sampled)] = torch.tensor(sampled, dtype=torch.int32)
        self.rows, self.computed = rows.logits_row, self.computed + batch.tokens
        return lambda: [(job, sampled[row], 0.0, None) for job, row in rows.logits_row.items()]


def make_loop(pages=400, slots=28, max_batch=8, chunk=512, prefix_caching=True, runs_ahead=True):
    paging = RecurrentPaging(pages, slots=slots, prefill_chunk=chunk, prefix_caching=prefix_caching)
    return Loop(Bookkeeper(runs_ahead), Scheduler(paging, max_batch=max_batch))


def submit(loop, prompt, new, caller=None):
    loop.submit(job := Job(list(prompt), tw.SamplingParams(**NEUTRAL), 0, len(prompt) + new, caller=caller or Caller()))
    return job


def finish(loop, jobs):
    loop.run_until(lambda: all(job.is_over for job in jobs) or loop.scheduler.steps > 20_000)
    loop.cancel([])
    for job in jobs:
        states = itertools.accumulate(job.tokens[:-1], lambda state, token: read(state, [token]), initial=0)
        assert job.tokens[job.prompt_length :] == [state % 23 for state in states][job.prompt_length :]
        assert job.cancelled or len(job.tokens) == job.limit
    assert loop.scheduler.paging.slots.free_pages == loop.scheduler.paging.slots.pages


@settings(max_examples=30)
@given(st.integers(18, 60), st.integers(3, 14), st.integers(5, 200), st.booleans(), st.integers(0, 999))
def test_any_turns_arrivals_and_cancellations_in_few_slots(pages, slots, chunk, runs_ahead, seed):
    draw, jobs = random.Random(seed), []
    loop = make_loop(pages, slots, (slots - 1) * 2 // 3, chunk, seed % 5 > 0, runs_ahead)
    for _ in range(12):
        earlier = draw.choice(jobs).tokens[: draw.choice([90, 150, 200])] if jobs else []
        jobs.append(
            submit(loop, earlier + draw.choices(range(23), k=draw.randint(1, 45 if jobs else 150)), draw.randint(1, 40))
        )
        last = loop.scheduler.steps + draw.choice([0, 1, 3, 30])
        loop.run_until(lambda: loop.scheduler.steps == last)  # noqa: B023
        if draw.random() < 0.15:
            loop.cancel([draw.choice(jobs)])
    finish(loop, jobs)


@pytest.mark.parametrize(("kept", "cached"), [(800, 784), (304, 288), (300, 288), (280, 0)])
def test_the_next_turn_starts_from_the_reply_or_else_from_the_prompt(kept, cached):
    """A template may rewrite the reply, and the prompt's last tokens with it. The long reply must evict nothing."""
    loop = make_loop(slots=6, max_batch=1)
    finish(loop, [first := submit(loop, [1] * 304, 496)])
    finish(loop, [second := submit(loop, first.tokens[:kept] + [30] * 20, 3)])
    assert second.cached_tokens == cached


def test_a_system_prompt_is_computed_twice_and_a_whole_prompt_once():
    loop, system = make_loop(), [1] * 320
    finish(loop, jobs := [submit(loop, system + [question] * 90, 2) for question in range(2, 7)])
    assert [job.cached_tokens for job in jobs] == [0, 0, 320, 320, 320]
    caller = Caller()
    finish(loop, jobs := [submit(loop, [9] * 200, 2, caller) for _ in range(4)])
    assert [job.cached_tokens for job in jobs] == [0, 192, 192, 192]


def test_a_preempted_job_goes_on_from_its_last_page():
    loop = make_loop(pages=49)
    finish(loop, [submit(loop, [1] * 300, 100), submit(loop, [2] * 300, 100)])
    assert loop.scheduler.preemptions == 1
    assert loop.model.computed < 800 + 16
