"""Random cases of latent attention, which the engine calls with any number of heads, and of heads of 512."""

from functools import partial
from itertools import accumulate

import torch

import tilewright as tw
from attention_cases import naive_attention
from random_cases import attention_draws as draws
from random_cases.attention import _check, _each_in_cache, _packed, _queries_and_caches
from random_cases.case import HALVES


def latent(case):
    """Three variants in four suit the Hopper kernel."""
    kind = case.in_turn("paged", "packed", "unpaged", "general")
    case.tidy |= kind != "general"
    heads = case.fixed.choice(case.most([1, 5, 16, 20, 32, 64, 72, 128], [3]))
    page_size = case.fixed.choice([4] if kind == "general" else [16, 16, 32, 64, 256])
    batch, queries = case.size(1, case.most(4, 2)), case.size(1, case.most(40 if kind == "packed" else 5, 3))
    keys = max(-(-case.size(1, case.most(1200, 40)) // page_size), 2) * page_size
    problem = draws.Problem(
        case.dtype(HALVES),
        batch,
        queries,
        keys,
        heads,
        1,
        case.fixed.choice([576, 512][: 1 + (kind == "general")]),
        512,
    )
    ends = [case.length(0, keys) for _ in range(batch)]
    starts = [case.length(0, end) * (kind == "unpaged") for end in ends]
    q, (cache, _) = _queries_and_caches(case, problem, starts, ends)
    options = draws.options(case, problem, plain=True)
    options.pop("sinks", None)
    if case.chance(0.5):  # then no keys are split
        case.patches.enter_context(tw.reserve_sms(draws.gpu_of(case.device).sm_count - 1))

    (pool,), table = draws.pages(case, [cache], ends, page_size)
    given = {"starts": case.indices(starts)} if kind == "unpaged" else {"block_table": case.indices(table)}
    stored, cache = case.place(cache if kind == "unpaged" else pool), cache.to(case.device)
    if kind == "packed":
        bounds = draws.bounds(case, batch, queries), [0, *accumulate(ends)]
        indices = list(map(case.indices, bounds))
        ours = partial(_packed, q[:1], stored[None], stored[None, ..., :512], indices, **options, **given)
        k = torch.cat([cache[b, :end] for b, end in enumerate(ends)])[None]
        _check(case, ours, partial(naive_attention, bounds=bounds, **options), q[:1], k, k[..., :512])
    else:
        ours = partial(tw.attention_cached, q, stored, stored[..., :512], case.indices(ends), **options, **given)
        _check(case, ours, partial(_each_in_cache, starts, ends, options), q, cache, cache[..., :512])
