"""Random cases of the three attention functions, their gradients, and the write to the cache."""

from functools import partial
from itertools import accumulate
from unittest import mock

import torch

import oracle
import tilewright as tw
from attention_cases import _sizes_of_terms, in_sequence, naive_attention, next_dropout_factors
from random_cases import attention_draws as draws
from random_cases.case import HALVES
from tilewright.ops.attention.call import AttentionCall
from tilewright.ops.attention.decode import forward as decode_forward

PAGE_SIZES = (1, 4, 16, 16, 32, 64, 256)


def dense(case):
    kernel = case.in_turn(*draws.KERNELS)
    problem = draws.problem(case, kernel)
    (q, k, v), options = problem.tensors(case), draws.options(case, problem, problem.keys)
    if case.chance(0.15):
        k, v = k[:1].expand_as(k), v[:, :, :1].expand_as(v)
    ours = partial(tw.attention, q, k, v, **options, config=draws.config(case, kernel, problem))
    _check(case, ours, partial(naive_attention, **options), q, k, v)


def varlen(case):
    kernel = case.in_turn(*draws.KERNELS)
    problem = draws.problem(case, kernel)
    (q, k, v), options = problem.tensors(case, batch=1), draws.options(case, problem)
    bounds = [draws.bounds(case, problem.batch, total) for total in (problem.queries, problem.keys)]
    given = {"config": draws.config(case, kernel, problem)}
    if case.chance(0.3):  # which need not be true
        given |= {"max_seqlen_q": case.length(17, 99), "max_seqlen_k": case.length(1, 99)}
    ours = partial(_packed, q, k, v, [case.indices(side) for side in bounds], **options, **given)
    _check(case, ours, partial(naive_attention, bounds=bounds, **options), q, k, v)


def cached(case, fp8=False):
    kernel = case.in_turn(*draws.UNPINNED if fp8 else draws.KERNELS)
    problem = draws.problem(case, kernel, decoding=0.5, long=0.3)
    has_starts, has_rows = case.chance(0.3), case.chance(0.3)
    ends = [case.length(0, problem.keys) for _ in range(problem.batch)]
    starts = [case.length(0, end) * has_starts for end in ends]
    q, caches = _queries_and_caches(case, problem, starts, ends)
    options = draws.options(case, problem, None if has_starts else problem.keys)
    stored, caches, given = draws.in_fp8(case, caches) if fp8 else (caches, caches, {})
    given |= {"starts": case.indices(starts)} if has_starts else {}
    if has_rows:
        stored, table = draws.pages(case, stored, [1] * problem.batch, problem.keys)
        given["cache_indices"] = case.indices(table[:, 0])
    given["config"] = draws.config(case, kernel, problem)
    ours = partial(tw.attention_cached, q, *map(case.place, stored), case.indices(ends), **options, **given)
    _check(case, ours, partial(_each_in_cache, starts, ends, options), q, *(x.to(case.device) for x in caches))


def paged(case, fp8=False):
    kernel, page_size = case.in_turn(*draws.UNPINNED if fp8 else draws.KERNELS), case.fixed.choice(PAGE_SIZES)
    problem = draws.problem(case, kernel, decoding=0.5, long=0.3)
    starts, ends = [0] * problem.batch, [case.length(0, problem.keys) for _ in range(problem.batch)]
    problem = problem._replace(keys=max(-(-problem.keys // page_size), 2) * page_size)
    q, caches = _queries_and_caches(case, problem, starts, ends)
    stored, caches, given = draws.in_fp8(case, caches) if fp8 else (caches, caches, {})
    pools, table = draws.pages(case, stored, ends, page_size)
    pools, caches = list(map(case.place, pools)), [x.to(case.device) for x in caches]
    given |= {"block_table": case.indices(table), "config": draws.config(case, kernel, problem, page_size)}
    if case.chance(0.6):
        options = draws.options(case, problem, problem.keys)
        ours = partial(tw.attention_cached, q, *pools, case.indices(ends), **options, **given)
        _check(case, ours, partial(_each_in_cache, starts, ends, options), q, *caches)
    else:
        options = draws.options(case, problem)
        bounds = draws.bounds(case, problem.batch, problem.queries), [0, *accumulate(ends)]
        ours = partial(_packed, q[:1], *(x[None] for x in pools), list(map(case.indices, bounds)), **options, **given)
        k, v = (torch.cat([x[b, :end] for b, end in enumerate(ends)])[None] for x in caches)
        _check(case, ours, partial(naive_attention, bounds=bounds, **options), q[:1], k, v)


def decode(case):
    """A decoder's step, which on Hopper has a kernel of its own. Spare rows of a batch have no keys."""
    fixed, (batch, longest) = case.fixed, case.in_turn(((1, 6), 1500), ((64, 70), 48))
    kv_heads, group, dim = fixed.choice([1, 3, 4]), fixed.choice([1, 3, 4, 16]), fixed.choice([64, 128])
    keys = 16 * case.length(1, longest // 16)
    problem = draws.Problem(case.dtype(HALVES), case.length(*batch), 1, keys, group * kv_heads, kv_heads, dim, dim)
    ends = [case.length(0, keys) for _ in range(problem.batch)]
    q, caches = _queries_and_caches(case, problem, [0] * len(ends), ends)
    pools, table = draws.pages(case, caches, ends, 16)
    tensors = q.cpu(), *pools, torch.tensor(ends).int(), table.clamp(min=0).int()
    q, k, v, lengths, table = (case.place(x, ["dense"]) for x in tensors)
    case.patches.enter_context(mock.patch.object(torch, "empty_like", lambda x: x.new_empty(x.shape)))  # to guard it
    if q.is_cuda:
        out = decode_forward.for_decoder()(*AttentionCall(q, k, v, right=0, lengths=lengths, block_table=table))[0]
    else:
        out = tw.attention_cached(q, k, v, lengths, block_table=table)
    mask = (torch.arange(keys) < torch.tensor(ends)[:, None]).to(case.device)[:, None, None]
    qkv = q, *(x.to(case.device).nan_to_num() for x in caches)
    case.assert_close("out", out, *(oracle.attention(*each, mask=mask) for each in (oracle.widened(qkv), qkv)))


def dropout(case):
    kernel = case.in_turn("hopper", "general", "chosen")
    problem = draws.problem(case, kernel)
    (q, k, v), options = problem.tensors(case), draws.options(case, problem, problem.keys)
    chance = case.fixed.uniform(0.05, 0.6)
    naive = partial(naive_attention, factors=next_dropout_factors(q, k, chance), **options)
    ours = partial(tw.attention, q, k, v, **options, dropout=chance, config=draws.config(case, kernel, problem))
    _check(case, ours, naive, q, k, v)


def backward(case, deterministic=False, drops=False, plain=True):
    """A `plain` call suits the Hopper kernel: aligned halves, with no softcap, ALiBi or mask. Others are anything."""
    case.tidy |= plain
    problem = draws.problem(case, "hopper" if plain else "chosen", long=0)
    if plain:
        draws.config(case, "hopper", problem)
    else:
        deterministic, drops = case.chance(0.5), case.chance(0.3)
    packed, return_lse = case.chance(0.4), case.chance(0.3)
    q, k, v = problem.tensors(case, batch=1 if packed else None)
    options = draws.options(case, problem, None if packed else problem.keys, plain)
    bounds = [draws.bounds(case, problem.batch, x.shape[1]) for x in (q, k)] if packed else None
    attend = partial(_packed, bounds=list(map(case.indices, bounds))) if packed else tw.attention
    inputs = {"q": q, "k": k, "v": v}
    inputs |= {
        name: options.pop(name) for name in ("sinks", "mask") if name in options and options[name].dtype != torch.bool
    }
    d_out = case.floats((*q.shape[:3], problem.v_dim), q.dtype)
    d_lse = case.place(torch.randn(len(q), problem.heads, problem.queries) * return_lse)
    chance = case.fixed.uniform(0.05, 0.6) * drops
    factors = next_dropout_factors(q, k, chance, bounds) if drops else None

    def ours(**leaves):
        results = attend(**leaves, **options, dropout=chance, return_lse=return_lse, deterministic=deterministic)
        return results if return_lse else [results]

    def gradients(function, dtype=None):
        leaves = {name: x.detach().to(dtype).requires_grad_() for name, x in inputs.items()}
        results = function(**leaves)
        upstream = [d.to(result.dtype) for d, result in zip((d_out, d_lse), results, strict=False)]
        return torch.autograd.grad(results, list(leaves.values()), upstream, materialize_grads=True)

    naive = partial(naive_attention, bounds=bounds, factors=factors, **options)
    found, truth, own = gradients(ours), gradients(naive, torch.float64), gradients(naive)
    terms = _sizes_of_terms(naive, inputs, d_out, d_lse, factors, options["scale"])
    for name, *versions in zip(inputs, found, truth, own, strict=True):
        case.assert_close(f"d{name}", *versions, terms=terms[name], dtype=q.dtype)
    if deterministic and not case.interpreted:
        for name, again, first in zip(inputs, gradients(ours), found, strict=True):
            torch.testing.assert_close(again, first, rtol=0, atol=0, msg=f"d{name} varies between runs: {{}}".format)


def append(case, fp8=False):
    kind, page_size = case.in_turn("paged", "rows", "plain", "one start"), case.fixed.choice(PAGE_SIZES)
    dtype, dims = case.dtype(), [case.fixed.choice(draws.USUAL_DIMS + draws.ODD_DIMS) for _ in "kv"]
    batch, heads, tokens = case.size(1, case.most(5, 2)), case.size(1, 12), case.size(1, case.most(70, 4))
    capacity = case.size(70, 200) if kind != "paged" else (70 // page_size + 2) * page_size
    starts = [case.length(0, capacity - tokens) for _ in range(batch)]
    starts = starts[:1] * batch if kind == "one start" else starts
    new = [torch.randn(batch, tokens, heads, dim).to(dtype) for dim in dims]
    before = [torch.randn(batch, capacity, heads, dim).to(dtype) for dim in dims]
    parts, given = new, {}
    if fp8:
        before, (parts, _, given) = [x.to(draws.FP8) for x in before], draws.in_fp8(case, new)
    after = [x.clone() for x in before]
    for cache, part in zip(after, parts, strict=True):
        for b, start in enumerate(starts):
            cache[b, start : start + tokens] = part[b]
    if kind in ("paged", "rows"):
        ends, page_size = [start + tokens for start in starts], page_size if kind == "paged" else capacity
        pools, table = draws.pages(case, before + after, ends, page_size)
        before, after = pools[:2], pools[2:]
        given |= (
            {"block_table": case.indices(table)} if kind == "paged" else {"cache_indices": case.indices(table[:, 0])}
        )
    caches, new = [case.place(x, written=True) for x in before], map(case.place, new)
    tw.append_to_cache(*caches, *new, starts[0] if kind == "one start" else case.indices(starts), **given)
    torch.testing.assert_close(
        *([x.cpu().float() for x in side] for side in (caches, after)), rtol=0, atol=0, equal_nan=True
    )


def _check(case, ours, naive, *qkv):
    return_lse = case.chance(0.6)
    results, truth = ours(return_lse=return_lse), naive(*oracle.widened(qkv))
    case.assert_close(
        "out", results[0] if return_lse else results, truth[0], naive(*(x.to(qkv[0].dtype) for x in qkv))[0]
    )
    if return_lse:
        case.pool.add_lse(case.seed, results[1], truth[1], naive(*(x.float() for x in qkv))[1])


def _packed(q, k, v, bounds, return_lse, **options):
    """As a batch of one."""
    results = tw.attention_varlen(q[0], k[0], v[0], *bounds, return_lse=return_lse, **options)
    return [x[None] for x in results] if return_lse else results[None]


def _queries_and_caches(case, problem, starts, ends):
    """The caches are on the host, with NaN in every slot that is not in use."""
    slots = torch.arange(problem.keys)
    unused = (slots < torch.tensor(starts)[:, None]) | (slots >= torch.tensor(ends)[:, None])
    caches = [torch.randn(*unused.shape, problem.kv_heads, dim) for dim in (problem.dim, problem.v_dim)]
    q = case.floats((problem.batch, problem.queries, problem.heads, problem.dim), problem.dtype)
    return q, [x.masked_fill(unused[..., None, None], torch.nan).to(problem.dtype) for x in caches]


def _each_in_cache(starts, ends, options, q, k, v):
    results = []
    for b, slots in enumerate(map(slice, starts, ends)):
        own = in_sequence(options, b, slots.stop - slots.start - q.shape[1])
        if "mask" in own:
            own["mask"] = own["mask"][b % len(own["mask"]), ..., slots]
        if "alibi_slopes" in own:
            own["alibi_slopes"] = own["alibi_slopes"].expand(len(q), -1)[b]
        results.append(naive_attention(q[b, None], k[b, None, slots], v[b, None, slots], **own))
    return [torch.cat(parts) for parts in zip(*results, strict=True)]
