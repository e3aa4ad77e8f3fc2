"""Takes a step of each size before any client does, since the first of a size holds everyone up."""

from tilewright.engine.core import Engine
from tilewright.engine.request import SamplingParams

GRAPHED_TOKENS = 256  # a step of so many replays a graph, however small the batch
LONG_PROMPT = 1024  # one that does not


def warm_up(engine: Engine) -> None:
    """Compiles the kernels, and captures the graphs for short contexts."""
    most = max(engine.max_batch, GRAPHED_TOKENS)
    sizes = {min(base << doublings, most) for base in (1, 24) for doublings in range(most.bit_length() + 1)}
    for size in sorted(sizes):
        count = min(size, engine.max_batch)
        _read(engine, [(size + index) // count for index in range(count)])  # these add up to `size`
    _read(engine, [LONG_PROMPT])
    _read(engine, [1, LONG_PROMPT // 2, LONG_PROMPT // 2 + 2])  # an odd total, with a lone token as in decoding


def _read(engine: Engine, lengths: list[int]) -> None:
    loop, params = engine.loop, SamplingParams(max_tokens=1, seed=0)
    # Each prompt has a token of its own, so that none is found in the cache.
    tokens = ((sum(lengths) + index) % engine.vocabulary for index in range(len(lengths)))
    prompts = ([token] * min(length, engine.max_length - 1) for token, length in zip(tokens, lengths, strict=True))
    jobs = [engine.job(prompt, params) for prompt in prompts]
    for job in jobs:
        loop.submit(job)
    loop.run_until(lambda: all(job.is_over for job in jobs))
    loop.cancel(jobs)
    for job in jobs:
        if job.error is not None:
            raise job.error
