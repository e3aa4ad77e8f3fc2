"""The scheduler, the block pool, the loop and the packing of inputs, over a model that only keeps books."""

import itertools
import random
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright as tw
from tilewright.engine.block_pool import PAGE_SIZE
from tilewright.engine.inputs import Inputs, Shape, most_words
from tilewright.engine.job import Job
from tilewright.engine.loop import Loop
from tilewright.engine.scheduler import Scheduler

STOP = 0
ROWS = 512


def next_token(context):
    return hash(tuple(context)) % 23


def alone(job):
    tokens = job.tokens[: job.prompt_length]
    while len(tokens) < job.limit and (len(tokens) == job.prompt_length or tokens[-1] != STOP):
        tokens.append(next_token(tokens))
    return tokens


class Bookkeeper:
    """Its cache holds the tokens themselves, so a wrong page, slot or length changes what comes next."""

    def __init__(self, pages, runs_ahead):
        self.runs_ahead, self.cache, self.rows, self.computed = runs_ahead, [None] * (pages * PAGE_SIZE), {}, 0
        self.pages = pages
        self.buffer = torch.zeros(ROWS + most_words(len(self.cache) + ROWS, ROWS, pages), dtype=torch.int32)

    def launch(self, pieces):
        tokens = sum(piece.size for piece in pieces)
        inputs = Inputs(pieces, Shape(tokens + 2 if tokens % 2 else None, self.pages, False), ROWS, self.rows)
        words = inputs.words()
        self.buffer[ROWS : ROWS + len(words)] = words
        step, _ = inputs.read_from(self.buffer)
        for slot, token in zip(step.slots.tolist(), step.tokens.tolist(), strict=True):
            if slot >= 0:
                self.cache[slot] = token
        tables, lengths = step.block_table.tolist(), step.lengths.tolist() + step.key_bounds.diff().tolist()
        last_tokens = [*range(len(step.lengths)), *(step.query_bounds[1:] + len(step.lengths) - 1).tolist()]
        sampled = []
        for wanted in last_tokens if step.wanted is None else step.wanted.tolist():
            row = last_tokens.index(wanted)
            slots = (tables[row][p // PAGE_SIZE] * PAGE_SIZE + p % PAGE_SIZE for p in range(lengths[row]))
            sampled.append(next_token(self.cache[slot] for slot in slots))
        self.buffer[: len(sampled)] = torch.tensor(sampled, dtype=torch.int32)
        self.rows, self.computed = inputs.rows, self.computed + tokens
        return lambda: [(job, sampled[row], 0.0, None) for job, row in inputs.rows.items()]


def make_loop(pages, max_batch=8, chunk=20, prefix_caching=True, runs_ahead=True):
    return Loop(
        Bookkeeper(pages, runs_ahead),
        Scheduler(pages=pages, max_batch=max_batch, prefill_chunk=chunk, prefix_caching=prefix_caching),
    )


def make_jobs(count, longest, draw):
    stems = [[draw.randrange(23) for _ in range(longest)] for _ in range(3)]
    for _ in range(count):
        length = draw.randrange(1, longest)
        shared = draw.randint(0, length)
        prompt = draw.choice(stems)[:shared] + [draw.randrange(23) for _ in range(length - shared)]
        yield Job(prompt, tw.SamplingParams(), 0, draw.randint(length + 1, longest), {STOP})


def finish(loop, jobs):
    steps = itertools.count()

    def over():
        assert next(steps) < 200_000, "no progress"
        return all(job.is_over for job in jobs)

    loop.run_until(over)
    loop.cancel([])
    assert all(job.tokens == alone(job) for job in jobs if not job.cancelled)
    assert loop.scheduler.pool.free_pages == loop.scheduler.pool.pages
    assert not loop.scheduler.jobs


@settings(max_examples=60)
@given(st.integers(1, 9), st.integers(1, 9), st.integers(1, 70), st.booleans(), st.booleans(), st.integers(0, 999))
def test_any_arrivals_and_cancellations(pages, max_batch, chunk, prefix_caching, runs_ahead, seed):
    draw, loop = random.Random(seed), make_loop(pages, max_batch, chunk, prefix_caching, runs_ahead)
    jobs = []
    for job in make_jobs(12, min(pages, 5) * PAGE_SIZE, draw):
        jobs.append(job)
        loop.submit(job)
        for _ in range(draw.randrange(4)):
            loop._step(loop.model)
        if draw.random() < 0.2:
            loop.cancel([draw.choice(jobs)])
    finish(loop, jobs)


def test_a_thousand_ragged_jobs_through_twelve_pages():
    loop, jobs = make_loop(12, max_batch=32, chunk=64), list(make_jobs(1000, 96, random.Random(0)))
    for job in jobs:
        loop.submit(job)
    finish(loop, jobs)


@pytest.mark.parametrize(("prefix_caching", "computed"), [(True, 65 + 3 * 1), (False, 4 * 65)])
def test_a_shared_prefix_is_computed_once(prefix_caching, computed):
    loop = make_loop(40, chunk=300, prefix_caching=prefix_caching)
    jobs = [Job([7] * 64 + [last], tw.SamplingParams(), 0, 66) for last in range(4)]
    for job in jobs:
        loop.submit(job)
    finish(loop, jobs)
    assert loop.model.computed == computed


def test_a_long_prompt_does_not_stall_those_decoding():
    scheduler = Scheduler(pages=20, max_batch=4, prefill_chunk=30, prefix_caching=True)
    scheduler.jobs += [Job([1], tw.SamplingParams(), 0, 50), Job([2] * 70, tw.SamplingParams(), 0, 80)]
    assert [[piece.size for piece in scheduler.schedule()] for _ in range(4)] == [[1, 30], [1, 30], [1, 10], [1, 1]]


def refusing(loop, error, is_bad):
    launch = loop.model.launch

    def unless_bad(pieces):
        if is_bad(pieces):
            raise error
        return launch(pieces)

    loop.model.launch = unless_bad


def test_a_step_that_runs_out_of_memory_is_taken_in_smaller_chunks():
    loop, jobs = make_loop(40, chunk=500), list(make_jobs(20, 96, random.Random(0)))
    refusing(loop, MemoryError, lambda pieces: sum(piece.size for piece in pieces) > 30)
    for job in jobs:
        loop.submit(job)
    finish(loop, jobs)


def test_a_step_that_fails_otherwise_costs_only_its_longest_piece():
    loop = make_loop(20, chunk=100)
    jobs = [Job([n] * n, tw.SamplingParams(), 0, n + 9, {STOP}) for n in (3, 60, 5)]
    refusing(loop, RuntimeError, lambda pieces: any(piece.size > 50 for piece in pieces))
    for job in jobs:
        loop.submit(job)
    finish(loop, jobs[::2])
    assert isinstance(jobs[1].error, RuntimeError)


@pytest.mark.parametrize("seed", range(4))
def test_ctrl_c_between_any_two_lines_loses_nothing(seed):
    draw, loop = random.Random(seed), make_loop(6)
    jobs = list(make_jobs(30, 64, draw))
    for job in jobs:
        loop.submit(job)

    def interrupt_at_random(frame, event, _):
        if "tilewright/engine" not in frame.f_code.co_filename or frame.f_code.co_name == "run_until":
            return None
        if event == "line" and draw.random() < 0.002:
            raise KeyboardInterrupt
        return interrupt_at_random

    interruptions = 0
    while interruptions < 100 and not all(job.is_over for job in jobs):
        sys.settrace(interrupt_at_random)
        try:
            loop.run_until(lambda: all(job.is_over for job in jobs))
        except KeyboardInterrupt:
            interruptions += 1
        finally:
            sys.settrace(None)
    assert interruptions > 20
    finish(loop, jobs)
