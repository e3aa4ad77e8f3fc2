"""The scheduler, the block pool, the loop and the packing of inputs, over a model that only keeps books."""

import itertools
import random
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright as tw
from tilewright.engine.batch import Shape, most_words, pack
from tilewright.engine.block_pool import PAGE_SIZE
from tilewright.engine.loop import Loop
from tilewright.engine.paging import Paging, most_pages
from tilewright.engine.params import NEUTRAL
from tilewright.engine.request import Caller, Job
from tilewright.engine.scheduler import PATIENCE, Scheduler
from tilewright.models.kv_cache import Group

STOP = 0
ROWS = 512
FULL = (Group(),)
LAYOUTS = [FULL, (Group(20),), (Group(1),), (Group(None, 2), Group(17), Group(17)), (Group(33), Group(5, 4))]


def next_token(contexts):
    return hash(tuple(map(tuple, contexts))) % 23


def alone(job, groups, switch):
    tokens = job.tokens[: job.prompt_length]
    while len(tokens) < job.limit and (len(tokens) == job.prompt_length or tokens[-1] not in job.stop_tokens):
        keys = list(enumerate(tokens, switch if switch and len(tokens) > switch else 0))
        seen = [[(n, *key) for key in keys[-(window or len(keys)) :]] for n, (window, _) in enumerate(groups)]
        tokens.append(next_token(seen))
    return tokens


class Bookkeeper:
    """Its cache holds the tokens themselves, so a wrong page, slot or length changes what comes next."""

    def __init__(self, pages, runs_ahead, groups, switch):
        self.runs_ahead, self.cache, self.rows, self.computed = runs_ahead, {}, {}, 0
        self.pages, self.groups, self.switch = pages * len(groups) + 8, groups, switch
        words = most_words(groups, tokens=2 * ROWS, sequences=ROWS, pages=self.pages)
        self.buffer = torch.zeros(ROWS + words, dtype=torch.int32)

    def launch(self, pieces, drafts):
        tokens = sum(piece.size for piece in pieces)
        shape = Shape(tokens + 2 if tokens % 2 else None, self.pages)
        batch, rows = pack(pieces, shape, self.groups, ROWS, self.rows)
        words = torch.frombuffer(batch.words, dtype=torch.int32)
        self.buffer[ROWS : ROWS + len(words)] = words
        seen = [self.attend(number, step) for number, step in enumerate(batch.step(self.buffer).by_group())]
        sampled = list(map(next_token, zip(*seen, strict=True)))
        self.buffer[: len(sampled)] = torch.tensor(sampled, dtype=torch.int32)
        self.rows, self.computed = rows.logits_row, self.computed + tokens
        return lambda: [(job, sampled[row], 0.0, None) for job, row in rows.logits_row.items()]

    def attend(self, number, step):
        """What each wanted token sees."""
        window, stride = self.groups[number]
        for slot, *key in zip(step.slots.tolist(), step.positions.tolist(), step.tokens.tolist(), strict=True):
            if slot >= 0:
                self.cache[slot // PAGE_SIZE / stride, slot % PAGE_SIZE] = (number, *key)
        tables, lengths = step.block_table.tolist(), step.lengths.tolist() + step.key_bounds.diff().tolist()
        last_tokens = [*range(len(step.lengths)), *(step.query_bounds[1:] + len(step.lengths) - 1).tolist()]
        for wanted in last_tokens if step.wanted is None else step.wanted.tolist():
            row = last_tokens.index(wanted)
            keys = [self.cache[tables[row][p // PAGE_SIZE] / stride, p % PAGE_SIZE] for p in range(lengths[row])]
            yield keys[-(window or len(keys)) :]


def make_loop(pages, max_batch=8, chunk=20, prefix_caching=True, runs_ahead=True, groups=FULL, switch=None):
    paging = Paging(pages, prefill_chunk=chunk, prefix_caching=prefix_caching, groups=groups, rope_switch=switch)
    return Loop(Bookkeeper(pages, runs_ahead, groups, switch), Scheduler(paging, max_batch=max_batch))


def make_jobs(count, longest, draw):
    stems = [[draw.randrange(23) for _ in range(longest)] for _ in range(3)]
    callers = [Caller((draw.randrange(2), draw.randrange(2))) for _ in range(draw.randint(1, 5))]
    for _ in range(count):
        length = draw.randrange(1, longest)
        shared = draw.randint(0, length)
        prompt = draw.choice(stems)[:shared] + [draw.randrange(23) for _ in range(length - shared)]
        yield Job(
            prompt, tw.SamplingParams(**NEUTRAL), 0, draw.randint(length + 1, longest), {STOP}, draw.choice(callers)
        )


def step(loop, count=1):
    last = loop.scheduler.steps + count
    loop.run_until(lambda: loop.scheduler.steps == last)


def finish(loop, jobs):
    steps = itertools.count()

    def over():
        assert next(steps) < 200_000, "no progress"
        return all(job.is_over for job in jobs)

    loop.run_until(over)
    loop.cancel([])
    assert all(job.tokens == alone(job, loop.model.groups, loop.model.switch) for job in jobs if not job.cancelled)
    assert loop.scheduler.pool.free_pages == loop.scheduler.pool.pages
    assert not loop.scheduler.jobs


@settings(max_examples=40)
@given(st.integers(1, 9), st.integers(1, 9), st.integers(1, 70), st.booleans(), st.booleans(), st.integers(0, 999))
def test_any_arrivals_and_cancellations(pages, max_batch, chunk, prefix_caching, runs_ahead, seed):
    draw, loop = random.Random(seed), make_loop(pages, max_batch, chunk, prefix_caching, runs_ahead)
    jobs = []
    for job in make_jobs(12, min(pages, 5) * PAGE_SIZE, draw):
        jobs.append(job)
        loop.submit(job)
        for _ in range(draw.randrange(4)):
            step(loop)
        if draw.random() < 0.2:
            loop.cancel([draw.choice(jobs)])
    finish(loop, jobs)


@pytest.mark.parametrize("groups", LAYOUTS)
@pytest.mark.parametrize("seed", range(4))
def test_windows_and_a_switch_of_rope_in_the_least_cache_that_holds_a_job(groups, seed):
    draw = random.Random(seed)
    chunk, switch = draw.choice([1, 7, 16, 40]), draw.choice([None, 48, 70])
    pages = -(-most_pages(groups, 130, chunk) // len(groups)) + draw.choice([0, 0, 9])
    loop = make_loop(pages, 4, chunk, True, seed % 2, groups, switch)
    jobs = list(make_jobs(10, 130, draw))
    for job in jobs:
        loop.submit(job)
    finish(loop, jobs)


def test_a_window_holds_several_times_more_tokens_and_its_prefix_is_found():
    loop = make_loop(36, chunk=32, groups=(Group(), *[Group(32)] * 5))
    jobs = [Job([first] * 400, tw.SamplingParams(**NEUTRAL), 0, 480) for first in range(4)]
    for job in jobs:
        loop.submit(job)
    loop.run_until(lambda: jobs[-1].computed > 400)
    assert loop.scheduler.running == jobs  # three times the 576 tokens that every layer could keep
    finish(loop, jobs)
    loop.submit(next_turn := Job([*jobs[-1].tokens, 1], tw.SamplingParams(**NEUTRAL), 0, 485))
    finish(loop, [next_turn])
    assert (loop.scheduler.preemptions, next_turn.cached_tokens) == (0, 464)


def test_many_ragged_jobs_through_twelve_pages():
    loop, jobs = make_loop(12, max_batch=32, chunk=64), list(make_jobs(300, 96, random.Random(0)))
    for job in jobs:
        loop.submit(job)
    finish(loop, jobs)


@pytest.mark.parametrize(
    ("prefix_caching", "scopes", "computed"),
    [(True, "aaaa", 65 + 3), (True, "abab", 2 * 65 + 2), (False, "aaaa", 4 * 65)],
)
@pytest.mark.parametrize("chunk", [20, 300])
def test_a_shared_prefix_is_computed_once_in_each_scope(prefix_caching, scopes, computed, chunk):
    loop = make_loop(40, chunk=chunk, prefix_caching=prefix_caching)
    callers = [Caller(scope=scope.encode()) for scope in scopes]
    jobs = [
        Job([7] * 64 + [last], tw.SamplingParams(**NEUTRAL), 0, 66, caller=caller)
        for last, caller in enumerate(callers)
    ]
    for job in jobs:
        loop.submit(job)
    finish(loop, jobs)
    assert loop.model.computed == computed


def test_a_long_prompt_does_not_stall_those_decoding():
    scheduler = Scheduler(Paging(20, prefill_chunk=30, prefix_caching=True), max_batch=4)
    scheduler.jobs += [Job([1], tw.SamplingParams(**NEUTRAL), 0, 50), Job([2] * 70, tw.SamplingParams(), 0, 80)]
    assert [[piece.size for piece in scheduler.schedule()] for _ in range(4)] == [[1, 30], [1, 30], [1, 10], [1, 1]]


def test_a_full_step_is_whole_tiles_however_many_decode():
    scheduler = Scheduler(Paging(400, prefill_chunk=1024, prefix_caching=False), max_batch=8)
    scheduler.jobs += [Job([1] * length, tw.SamplingParams(**NEUTRAL), 0, 4000) for length in (5, 9, 1200, 2500)]
    assert [sum(piece.size for piece in scheduler.schedule()) for _ in range(3)] == [1024] * 3


class Echo:
    """A model that costs nothing."""

    runs_ahead, computed = True, 0

    def launch(self, pieces, drafts):
        self.computed += sum(piece.size for piece in pieces)
        return lambda: [(piece.job, 1, 0.0, None) for piece in pieces if piece.samples]


def echo_loop(pages=1024, max_batch=16, chunk=64):
    return Loop(Echo(), Scheduler(Paging(pages, prefill_chunk=chunk, prefix_caching=False), max_batch=max_batch))


def submit(loop, caller, count=1, prompt=3, new=5000):
    jobs = [Job([1] * prompt, tw.SamplingParams(**NEUTRAL), 0, prompt + new, caller=caller) for _ in range(count)]
    loop.scheduler.jobs += jobs
    return jobs


def steps_to_finish(loop, jobs, most=2000):
    start = loop.scheduler.steps
    loop.run_until(lambda: all(job.is_over for job in jobs) or loop.scheduler.steps > start + most)
    return loop.scheduler.steps - start


@pytest.mark.parametrize(
    ("sizes", "hogs", "newcomer", "steps"),
    [
        ({}, [(("a",), 8, 3, 5000)] * 2, ("a",), 3),
        ({}, [(("a",), 1, 3, 5000)] * 100, ("b",), 3),
        ({}, [(("a", user), 1, 3, 5000) for user in range(100)], ("b", 0), 3),
        ({}, [(("a", 0), 1, 3, 5000)] * 100, ("a", 1), 3),
        ({}, [(("a",), 1, 3, 5000)] * 16, ("a",), PATIENCE + 5),
        ({"max_batch": 1}, [(("a",), 1, 3, 5000)] * 3, ("b",), PATIENCE + 5),
        ({"pages": 16}, [(("a",), 16, 100, 150)], ("b",), 8),
        ({"pages": 32}, [(("a",), 1, 300, 200)] * 3, ("b",), PATIENCE + 15),
        ({"chunk": 8}, [(("a",), 1, 4000, 1)] * 9, ("b",), 16),
        ({}, [(("a",), 1, 4000, 1)], ("a",), 4),
    ],
    ids=[
        "two calls fill the batch",
        "many calls",
        "many users of another key",
        "another user of the same key",
        "one client's own calls",
        "a batch of one",
        "a full cache",
        "one job in most of the cache",
        "long prompts",
        "one's own long prompt",
    ],
)
def test_a_short_request_is_answered_soon_beside(sizes, hogs, newcomer, steps):
    loop = echo_loop(**sizes)
    for client, count, prompt, new in hogs:
        submit(loop, Caller(client), count, prompt, new)
    step(loop, 20)
    prompt = 250 if sizes.get("pages") == 32 else 30
    assert steps_to_finish(loop, submit(loop, Caller(newcomer), prompt=prompt, new=1)) <= steps


def test_a_request_for_the_whole_cache_gets_past_endless_small_ones():
    loop = echo_loop(pages=32)
    for new in range(40, 2040):
        submit(loop, Caller(("a",)), new=new % 50 + 1)
    step(loop, 20)
    assert steps_to_finish(loop, submit(loop, Caller(("b",)), prompt=490, new=20)) < 100


def test_a_request_that_cannot_fit_beside_its_clients_other_holds_nobody_else_up():
    loop, caller = echo_loop(pages=32), Caller(("a",))
    submit(loop, caller, new=400)
    submit(loop, caller, prompt=500, new=1)
    others = submit(loop, Caller(("b",)), count=8, new=10)
    assert steps_to_finish(loop, others) < 15


def test_clients_come_to_even_shares_and_stay_there():
    loop = echo_loop(max_batch=12)
    jobs = []
    for client in "abc":
        jobs.append(submit(loop, Caller((client,)), count=20))
        step(loop, 20)
    running = list(loop.scheduler.running)
    assert [sum(job in running for job in of_client) for of_client in jobs] == [4, 4, 4]
    step(loop, 200)
    assert loop.scheduler.running == running


def test_a_lone_callers_jobs_keep_their_order_and_are_computed_once():
    loop = echo_loop(max_batch=4)
    jobs = submit(loop, Caller(), count=12, new=3 * PATIENCE)
    for first in (0, 4, 8):
        step(loop)
        assert loop.scheduler.running == jobs[first : first + 4]
        steps_to_finish(loop, jobs[first : first + 4])
    assert loop.model.computed == sum(job.limit - 1 for job in jobs)


def test_a_lone_clients_like_requests_do_not_take_turns():
    loop = echo_loop(max_batch=32, chunk=4096)
    jobs = [job for _ in range(96) for job in submit(loop, Caller(), prompt=50, new=300)]
    assert steps_to_finish(loop, jobs) <= 3 * 302


def test_a_cancelled_job_is_computed_no_further():
    loop = echo_loop(max_batch=1)
    jobs = submit(loop, Caller(), count=2, prompt=4000)
    step(loop, 2)
    for job in jobs:
        job.cancelled = True
    step(loop, 2)
    assert (loop.model.computed, loop.scheduler.jobs, loop.scheduler.pool.free_pages) == (2 * 64, [], 1024)


def refusing(loop, error, is_bad):
    launch = loop.model.launch

    def unless_bad(pieces, drafts):
        if is_bad(pieces):
            raise error
        return launch(pieces, drafts)

    loop.model.launch = unless_bad


def test_a_step_that_runs_out_of_memory_is_taken_in_smaller_chunks():
    loop, jobs = make_loop(40, chunk=500), list(make_jobs(20, 96, random.Random(0)))
    refusing(loop, MemoryError, lambda pieces: sum(piece.size for piece in pieces) > 30)
    for job in jobs:
        loop.submit(job)
    finish(loop, jobs)


def test_a_step_that_fails_otherwise_costs_only_its_longest_piece():
    loop = make_loop(20, chunk=100)
    jobs = [Job([n] * n, tw.SamplingParams(**NEUTRAL), 0, n + 9, {STOP}) for n in (3, 60, 5)]
    refusing(loop, RuntimeError, lambda pieces: any(piece.size > 50 for piece in pieces))
    for job in jobs:
        loop.submit(job)
    finish(loop, jobs[::2])
    assert isinstance(jobs[1].error, RuntimeError)


@pytest.mark.parametrize("seed", range(3))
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
