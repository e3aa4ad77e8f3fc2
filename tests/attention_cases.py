"""Inputs and checks that the tests of every attention kernel share."""

from functools import partial
from itertools import pairwise

import pytest
import torch

import oracle
import tilewright as tw
from tilewright.ops.attention.call import AttentionCall
from tilewright.ops.attention.reference import dropout_factors

VIEWS = {
    "fused": lambda q, k, v: torch.stack([q, k, v], 2).unbind(2),
    "heads first": lambda *qkv: [x.transpose(1, 2).contiguous().transpose(1, 2) for x in qkv],
    "v transposed": lambda q, k, v: (q, k, v.transpose(1, 3).contiguous().transpose(1, 3)),
    "off alignment": lambda q, k, v: (q, torch.cat([k.new_ones(1), k.flatten()])[1:].view(k.shape), v),
    "broadcast": lambda q, k, v: (q, k[:1].expand_as(k), v[:, :, :1].expand_as(v)),
}


def tensors(device, dtype, batch, queries, keys, heads=2, kv_heads=2, dim=64, v_dim=None):
    shapes = (queries, heads, dim), (keys, kv_heads, dim), (keys, kv_heads, v_dim or dim)
    return [torch.randn(batch, *shape, device=device, dtype=dtype) for shape in shapes]


def integers(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def paged(k, v, lengths, page_size):
    """The caches cut into shuffled pages. Table entries past a sequence's length name no page."""
    batch, capacity = k.shape[:2]
    table = torch.randperm(batch * capacity // page_size, device=k.device)
    k, v = (x.reshape(-1, page_size, *x.shape[2:])[table.argsort()] for x in (k, v))
    unused = torch.arange(0, capacity, page_size, device=k.device) >= lengths[:, None]
    return k, v, table.view(batch, -1).masked_fill(unused, -7).int()


def with_tied_scores(device, power):
    """q, k, v and a scale. The scores reach about 2^|power|, with its sign, but are exact and tie in each row."""
    q, k, v = tensors(device, torch.float16, 1, 150, 300, heads=2, kv_heads=1)
    q[..., 1:] = k[..., 1:] = 0
    q[..., 0] = (torch.rand(150, 2, device=device) < 0.7) * (1 if power > 0 else -1)  # the other rows' scores are 0
    k[..., 0] = torch.randint(2, 5, (300, 1), device=device) / 4
    return q, k, v, 1.7 * 2.0 ** abs(power)


def score_options(q):
    heads = q.shape[-2]
    slopes = torch.rand(heads, device=q.device) / 16
    return {"softcap": 2.0, "alibi_slopes": slopes, "sinks": torch.randn(heads, device=q.device)}


def check(q, k, v, config=None, **options):
    out, lse = tw.attention(q, k, v, **_with_lists(q, k, options), return_lse=True, config=config)
    oracle.assert_accurate(out, oracle.attention, q, k, v, **options)
    oracle.assert_lse_accurate(lse, q, k, v, **options)


def _with_lists(q, k, options):
    """The oracle's options as ours: a mask function that is alone goes by way of a `BlockMask`."""
    if options.get("mask_mod") is None or "mask" in options:
        return options
    sizes = q.shape[0], q.shape[2], q.shape[1], k.shape[1]
    return options | {"mask_mod": None, "mask": tw.block_mask(options["mask_mod"], *sizes, q.device)}


def check_gradients(q, k, v, bounds=None, return_lse=False, deterministic=False, captured=None, **options):
    """Of q, k, v and sinks, and of a mask or slopes that require one. With `return_lse` the loss depends on that too.

    `bounds` is two lists, for queries and for keys, by which `tw.attention_varlen` cuts up a batch of one.
    `captured` has more tensors to learn, which `score_mod` takes as keywords.
    """
    inputs = {"q": q, "k": k, "v": v, "sinks": options.pop("sinks", None), **(captured or {})}
    for name in ("mask", "alibi_slopes"):
        if options.get(name) is not None and options[name].requires_grad:
            inputs[name] = options.pop(name)
    inputs = {name: x for name, x in inputs.items() if x is not None}
    d_out = torch.randn(*q.shape[:3], v.shape[3], device=q.device, dtype=q.dtype)
    d_lse = torch.randn(q.shape[0], q.shape[2], q.shape[1], device=q.device) * return_lse
    chance, factors = options.pop("dropout", 0.0), None
    if chance:
        factors = next_dropout_factors(q, k, chance, bounds)

    def with_learned(learned):
        bound = {name: learned.pop(name) for name in captured or ()}
        return options | learned | ({"score_mod": partial(options["score_mod"], **bound)} if bound else {})

    def ours(q, k, v, **learned):
        given = with_learned(learned) | {"dropout": chance, "return_lse": return_lse, "deterministic": deterministic}
        if bounds is None:
            results = tw.attention(q, k, v, **_with_lists(q, k, given))
            return results if return_lse else [results]
        results = tw.attention_varlen(q[0], k[0], v[0], *(integers(side, q.device) for side in bounds), **given)
        return [x[None] for x in results] if return_lse else [results[None]]

    def naive(q, k, v, **learned):
        return naive_attention(q, k, v, bounds, factors, **with_learned(learned))

    def gradients(function, dtype=None):
        leaves = {name: x.detach().to(dtype).requires_grad_() for name, x in inputs.items()}
        results = function(**leaves)
        upstream = [d.to(result.dtype) for d, result in zip((d_out, d_lse), results, strict=False)]
        return torch.autograd.grad(results, list(leaves.values()), upstream, materialize_grads=True)

    found, own, truth = gradients(ours), gradients(naive), gradients(naive, torch.float64)
    sizes = _sizes_of_terms(naive, inputs, d_out, d_lse, factors, options.get("scale"))
    for name, *versions in zip(inputs, found, truth, own, strict=True):
        if name in sizes:
            _assert_gradient_accurate(name, *versions, sizes[name], q.dtype)
        else:  # each score has a term somewhere in it
            _assert_gradient_accurate(name, *(x.flatten() for x in versions), sizes["scores"], q.dtype)


def _assert_gradient_accurate(name, result, truth, own, size, dtype):
    """Every row is within twice the error of PyTorch's worst row, or one rounding.

    A gradient is a sum that may cancel, wholly so in dq of a row with one key, while the rounding of its terms does
    not. So a row's error is relative to the size of those terms where that is more than the row's own. A row that
    has no terms must be exactly zero. Below the dtype's normal range, precision is absolute.
    """
    assert (result.shape, result.dtype) == (own.shape, own.dtype)
    assert not result[size == 0].any(), f"d{name} is not zero where nothing flows"
    if result.numel():
        size = size.maximum(truth.norm(dim=-1)).clamp(min=torch.finfo(dtype).tiny * truth.shape[-1] ** 0.5)
        worst, own_worst = (((x.double() - truth).norm(dim=-1) / size).max().item() for x in (result, own))
        bound = max(2 * own_worst, torch.finfo(dtype).eps)
        assert bound < 0.5, f"PyTorch's own d{name} is too far off to judge by"
        assert worst <= bound, f"a row of d{name} is off by {worst:.3g}; the bound is {bound:.3g}"


def _sizes_of_terms(naive, inputs, d_out, d_lse, factors, scale):
    """For each row of each gradient, the norm that it would have if its terms had independent signs."""
    wide = {name: x.detach().double() for name, x in inputs.items()}
    q, k, v, d_out = wide["q"], wide["k"], wide["v"], d_out.double()
    group, scale = q.shape[2] // k.shape[2], q.shape[3] ** -0.5 if scale is None else scale
    one_hot = torch.eye(k.shape[1], device=k.device, dtype=k.dtype)[:, None].expand(*k.shape[:3], -1)
    dropped, _ = naive(**wide | {"v": one_hot})
    weights = dropped if factors is None else naive(**wide | {"v": one_hot}, undropped=True)[0]
    dropped, weights = dropped.transpose(1, 2).square(), weights.transpose(1, 2)

    def over_queries(squares):
        return squares.sum(2).unflatten(1, (-1, group)).sum(2).mT.sqrt()

    k, v = k.repeat_interleave(group, 2), v.repeat_interleave(group, 2)
    own_terms = dropped * torch.einsum("bqhd,bkhd->bhqk", d_out.square(), v.square())
    delta = own_terms.sum(3, keepdim=True) + d_lse[..., None].double().square()
    d_scores = own_terms + weights.square() * delta
    sizes = {
        "q": abs(scale) * (d_scores * k.square().sum(3).mT[:, :, None]).sum(3).mT.sqrt(),
        "k": abs(scale) * over_queries(d_scores * q.square().sum(3).mT[..., None]),
        "v": over_queries(dropped * d_out.square().sum(3).mT[..., None]),
        # A few numbers, each one long sum: too few to compare errors by chance, so held to the bound of any such sum.
        "sinks": ((1 - weights.sum(3)).abs() * delta[..., 0].sqrt()).sum((0, 2)).norm(),
        "scores": d_scores.sum().sqrt(),
    }
    if "mask" in inputs:
        sizes["mask"] = d_scores.sum_to_size(inputs["mask"].shape).sum(-1).sqrt()
    return sizes


def naive_attention(q, k, v, bounds=None, factors=None, undropped=False, alibi_slopes=None, **options):
    """The oracle's (out, lse) for a batch, or for each packed sequence in turn."""
    factors = None if undropped else factors
    if bounds is None:
        return oracle.attention(q, k, v, **options, alibi_slopes=alibi_slopes, factors=factors, return_lse=True)
    results = []
    for b, (rows, keys) in enumerate(_packed_spans(bounds, q.shape[1]), -1):
        slopes = (
            alibi_slopes if alibi_slopes is None or alibi_slopes.dim() == 1 else alibi_slopes[b % len(alibi_slopes)]
        )
        own = None if factors is None else factors[:, :, rows, keys]
        moved = in_sequence(options, b, (keys.stop - keys.start) - (rows.stop - rows.start))
        results.append(naive_attention(q[:, rows], k[:, keys], v[:, keys], None, own, alibi_slopes=slopes, **moved))
    outs, lses = zip(*results, strict=True)
    return torch.cat(outs, 1), torch.cat(lses, 2)


def in_sequence(options, sequence, shift):
    """For the oracle on one packed or cached sequence, whose functions count a query by its place among the keys."""

    def moved(function):
        return lambda *given: function(*given[:-4], given[-4] + sequence, given[-3], given[-2] + shift, given[-1])

    functions = {name: options[name] for name in ("score_mod", "mask_mod") if options.get(name) is not None}
    return options | {name: moved(function) for name, function in functions.items()}


def next_dropout_factors(q, k, chance, bounds=None):
    """What the next call's dropout will multiply the weights by. The generator is left as it was."""
    with torch.random.fork_rng(devices=[q.device] if q.is_cuda else []):
        call = AttentionCall(q, k, k).with_options({"dropout": chance})
    factors = dropout_factors(call, 0, range(q.shape[1]), range(k.shape[1]))
    for b, (rows, keys) in enumerate([] if bounds is None else _packed_spans(bounds, q.shape[1]), -1):
        factors[:, :, rows, keys] = dropout_factors(
            call, b, range(rows.stop - rows.start), range(keys.stop - keys.start)
        )
    return factors


def _packed_spans(bounds, total_queries):
    """The rows before the first bound and after the last are two more sequences, with no keys."""
    sides = [0, *bounds[0], total_queries], [bounds[1][0], *bounds[1], bounds[1][-1]]
    return [(slice(*rows), slice(*keys)) for rows, keys in zip(*map(pairwise, sides), strict=True)]


def assert_reported(like):
    """That a kernel which has ended found a bad index: the next call raises, and only that one."""
    x = like.new_zeros(1, 1, 1, 16)
    with pytest.raises(ValueError, match="lies outside its tensors"):
        tw.attention(x, x, x)
    tw.attention(x, x, x)


def kernels_launched(work):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    names = [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    return [name for name in names if "FillFunctor" not in name]  # the tests' own poisoning of outputs
