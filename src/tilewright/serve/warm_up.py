"""Takes a step of each size before any client does, since the first of a size holds everyone up."""

import itertools

from tilewright.engine.core import Engine
from tilewright.engine.request import SamplingParams
from tilewright.engine.runner import GRAPHED_TOKENS

LONG_PROMPT = 1024  # too long for a graph


def warm_up(engine: Engine) -> None:
    """Compiles the kernels, and captures the graphs for short contexts."""
    most = max(engine.max_batch, GRAPHED_TOKENS)
    sizes = {min(base << doublings, most) for base in (1, 24) for doublings in range(most.bit_length() + 1)}
    steps = [_split(size, min(size, engine.max_batch)) for size in sorted(sizes)]
    steps += [[LONG_PROMPT], [1, LONG_PROMPT]]  # the second has an odd total, and a lone token as in decoding
    tokens = itertools.cycle(range(engine.vocabulary))  # one for each prompt, so that none is found in the cache
    for lengths in steps:
        _read(engine, [[next(tokens)] * min(length, engine.max_length - 1) for length in lengths])


def _split(total: int, parts: int) -> list[int]:
    return [(total + index) // parts for index in range(parts)]


def _read(engine: Engine, prompts: list[list[int]]) -> None:
    loop, params = engine.loop, SamplingParams(max_tokens=1, seed=0)
    jobs = [engine.job(prompt, params) for prompt in prompts]
    for job in jobs:
        loop.submit(job)
    loop.run_until(lambda: all(job.is_over for job in jobs))
    loop.cancel(jobs)
    for job in jobs:
        if job.error is not None:
            raise job.error
