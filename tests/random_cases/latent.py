"""Random cases of latent attention, which the engine calls with any number of heads, and of heads of 512."""

from functools import partial
from itertools import accumulate

import torch

import oracle
import tilewright as tw
from attention_cases import naive_attention
from random_cases import attention_draws as draws
from random_cases.attention import _check, _each_in_cache, _packed, _queries_and_caches
from random_cases.case import HALVES
from tilewright.ops.attention.latent.store import STORE_LATENT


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


def store(case):
    """A model's norm, rotation and write of its latents. The first tokens' queries are the absorbed ones."""
    dtype, (rank, tail) = case.dtype(), case.in_turn((512, 64), (40, 6), (128, 32))
    tokens, heads, interleaved = case.size(6, case.most(60, 8)), case.size(1, case.most(40, 3)), case.chance(0.5)
    absorbed, angles, slots = case.length(0, tokens), torch.randn(50, tail // 2), torch.randperm(64)[:tokens]
    slots[1:][torch.rand(tokens - 1) < 0.1] = -1
    shapes = (4, 16, 1, rank + tail), (tokens, heads, 32 + tail), (absorbed, heads, rank + tail)
    written = [case.floats(shape, dtype, layouts=["dense"], written=True) for shape in shapes]
    latents, norm = (
        case.floats((tokens, rank + tail), dtype, layouts=["aligned"]),
        case.floats([rank], dtype, layouts=["dense"]),
    )
    positions, placed_slots, cos, sin = (
        case.place(x, ["dense"]) for x in (torch.randint(50, [tokens]).int(), slots.int(), angles.cos(), angles.sin())
    )
    pages, q, wide_q = (x.clone() for x in written)
    STORE_LATENT(*written, latents, norm, positions, placed_slots, cos, sin, 1e-6, interleaved)

    def rotated(x):
        return oracle.rope(x[..., -tail:], cos, sin, positions, interleaved)

    def stored(x):
        return torch.cat([oracle.rms_norm(x[:, :rank], norm), rotated(x[:, None])[:, 0]], 1)[slots >= 0]

    tails = torch.cat([written[2][..., -tail:], written[1][absorbed:, :, -tail:]])
    found, used = written[0].flatten(0, 2), slots[slots >= 0]
    case.assert_close("tails", tails, rotated(q.double()), rotated(q))
    case.assert_close("latents", found[used], stored(latents.double()), stored(latents))
    found[used] = pages.flatten(0, 2)[used]
    untouched = written[0], written[1][..., :-tail], written[2][..., :-tail]
    torch.testing.assert_close(untouched, (pages, q[..., :-tail], wide_q[..., :-tail]), rtol=0, atol=0)
