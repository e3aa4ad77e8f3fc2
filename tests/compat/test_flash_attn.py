import inspect
from itertools import accumulate, pairwise

import numpy as np
import pytest
import torch

import oracle
from attention_cases import tensors
from tilewright.compat import flash_attn as flash
from tilewright.compat.flash_attn import flash_attn_interface as interface

HALF = torch.float16
CAPACITY = 32
SHARED = (
    "dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, "
    "deterministic=False, return_attn_probs=False"
)
BOUNDS = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k"
SIGNATURES = {
    "flash_attn_func": f"q, k, v, {SHARED}",
    "flash_attn_kvpacked_func": f"q, kv, {SHARED}",
    "flash_attn_qkvpacked_func": f"qkv, {SHARED}",
    "flash_attn_varlen_func": f"q, k, v, {BOUNDS}, {SHARED}, block_table=None",
    "flash_attn_varlen_kvpacked_func": f"q, kv, {BOUNDS}, {SHARED}",
    "flash_attn_varlen_qkvpacked_func": f"qkv, cu_seqlens, max_seqlen, {SHARED}",
    "flash_attn_with_kvcache": "q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, "
    "cache_seqlens=None, cache_batch_idx=None, cache_leftpad=None, block_table=None, softmax_scale=None, causal=False, "
    "window_size=(-1, -1), softcap=0.0, rotary_interleaved=True, alibi_slopes=None, num_splits=0, "
    "return_softmax_lse=False",
}


def indices(device, values):
    return torch.tensor(values, dtype=torch.int32, device=device)


def rotary_tables(device, rows=CAPACITY):
    angles = torch.rand(rows, 16, device=device) * 6
    return {"rotary_cos": angles.cos().to(HALF), "rotary_sin": angles.sin().to(HALF)}


@pytest.mark.parametrize("name", SIGNATURES)
def test_the_signatures_are_flash_attns(name):
    parameters = inspect.signature(getattr(flash, name)).parameters.values()
    assert {parameter.kind for parameter in parameters} == {inspect.Parameter.POSITIONAL_OR_KEYWORD}
    assert ", ".join(str(each.replace(annotation=each.empty)) for each in parameters) == SIGNATURES[name]


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({}, {}),
        ({"causal": True, "softmax_scale": 0.2, "deterministic": True}, {"causal": True, "scale": 0.2}),
        ({"window_size": (3, -1)}, {"window": (3, None)}),
        ({"window_size": [0, 4], "causal": True}, {"window": (0, 0)}),
        ({"window_size": (-1, 12)}, {"window": (None, 12)}),  # more than the keys, yet it hides some from query 0
        ({"window_size": torch.tensor([4, 7])}, {"window": (4, 7)}),
        ({"window_size": (torch.tensor(4), np.int32(-1)), "causal": np.True_}, {"window": (4, 0)}),
        ({"window_size": np.array([4, 7]), "softmax_scale": np.float32(0.25)}, {"window": (4, 7), "scale": 0.25}),
        (
            {"softmax_scale": torch.tensor(0.25), "softcap": torch.tensor(2), "dropout_p": torch.tensor(0.0)},
            {"scale": 0.25, "softcap": 2},
        ),
        ({"softcap": 1.5}, {"softcap": 1.5}),
    ],
    ids=str,
)
def test_options_keep_their_meaning(fast_device, theirs, ours):
    q, k, v = tensors(fast_device, HALF, 2, 30, 10, heads=4)
    oracle.assert_accurate(flash.flash_attn_func(q, k, v, **theirs), oracle.attention, q, k, v, **ours)


def test_a_row_with_no_key_has_an_lse_of_plus_infinity(fast_device):
    q, k, v = tensors(fast_device, HALF, 2, 5, 2)
    out, lse, probabilities = flash.flash_attn_func(q, k, v, causal=True, return_attn_probs=True)
    oracle.assert_accurate(out, oracle.attention, q, k, v, causal=True)
    assert (lse[..., :3] == torch.inf).all()
    oracle.assert_lse_accurate(lse[..., 3:], q[:, 3:], k, v, causal=True)
    assert (probabilities.shape, probabilities.dtype) == ((0,), HALF)

    _, lse = flash.flash_attn_with_kvcache(q, k, v, cache_seqlens=0, return_softmax_lse=True)
    assert torch.equal(lse, torch.full((2, 2, 5), torch.inf, device=fast_device))


def test_every_form_passes_on_every_option(fast_device):
    q, k, v = tensors(fast_device, HALF, 2, 20, 20)
    slopes = torch.rand(2, 2, device=fast_device)
    rest = (0.0, 0.2, True, (5, 3), 2.0, slopes, False, True)
    ours = {"scale": 0.2, "causal": True, "window": (5, 3), "softcap": 2.0, "alibi_slopes": slopes}
    qkv, kv, bounds = torch.stack([q, k, v], 2), torch.stack([k, v], 2), indices(fast_device, [0, 20, 40])
    results = [flash.flash_attn_qkvpacked_func(qkv, *rest), flash.flash_attn_kvpacked_func(q, kv, *rest)]
    for out, lse, _ in (
        flash.flash_attn_varlen_qkvpacked_func(qkv.flatten(0, 1), bounds, 20, *rest),
        flash.flash_attn_varlen_kvpacked_func(q.flatten(0, 1), kv.flatten(0, 1), bounds, bounds, 20, 20, *rest),
    ):
        results.append((out.unflatten(0, (2, 20)), lse.unflatten(1, (2, 20)).transpose(0, 1)))
    cached = {"softmax_scale": 0.2, "causal": True, "window_size": (5, 3), "softcap": 2.0, "alibi_slopes": slopes}
    results.append(flash.flash_attn_with_kvcache(q, k, v, **cached, num_splits=4, return_softmax_lse=True))
    for out, lse, *_ in results:
        oracle.assert_accurate(out, oracle.attention, q, k, v, **ours)
        oracle.assert_lse_accurate(lse, q, k, v, **ours)


@pytest.mark.parametrize("paged", [False, True])
def test_varlen_takes_its_longest_lengths_as_tensors(fast_device, paged):
    queries, keys = [3, 0, 17], [9, 4, 30]
    q, k, v = tensors(fast_device, HALF, 3, 17, CAPACITY, heads=4)
    sequences = [(q[b, : queries[b]], k[b, : keys[b]], v[b, : keys[b]]) for b in range(3)]
    q_packed, *kv = map(torch.cat, zip(*sequences, strict=True))
    table = None
    if paged:
        kv, table = [x.view(6, 16, 2, 64).flip(0) for x in (k, v)], indices(fast_device, [[5, 4], [3, 2], [1, 0]])
    bounds = [indices(fast_device, [0, *accumulate(lengths)]) for lengths in (queries, keys)]
    longest = [each.diff().max() for each in bounds]
    out = flash.flash_attn_varlen_func(q_packed, *kv, *bounds, *longest, causal=True, block_table=table)
    for (start, stop), sequence in zip(pairwise(bounds[0].tolist()), sequences, strict=True):
        oracle.assert_accurate(out[None, start:stop], oracle.attention, *(x[None] for x in sequence), causal=True)


@pytest.mark.parametrize(
    ("layout", "lengths"),
    [("rows", 14), ("spare rows", [14, 29]), ("indexed and padded", [14, 29]), ("paged", 14)],
    ids=str,
)
def test_the_cache_call_appends_then_attends(fast_device, layout, lengths):
    q, k, v = tensors(fast_device, HALF, 2, 3, 3, heads=4)
    caches = tensors(fast_device, HALF, 2 if layout == "rows" else 3, 0, CAPACITY)[1:]
    expected = [cache.clone() for cache in caches]
    rows, firsts, given, options = [0, 1], [0, 0], caches, {}
    if layout == "indexed and padded":
        rows, firsts = [2, 0], [5, 11]
        options = {"cache_batch_idx": indices(fast_device, rows), "cache_leftpad": indices(fast_device, firsts)}
    if layout == "paged":
        rows, given = [2, 0], [cache.view(6, 16, 2, 64) for cache in caches]
        options = {"block_table": indices(fast_device, [[4, 5], [0, 1]])}
    cache_seqlens = lengths if isinstance(lengths, int) else indices(fast_device, lengths)
    out = flash.flash_attn_with_kvcache(q, *given, k, v, cache_seqlens=cache_seqlens, causal=True, **options)

    lengths_after = torch.as_tensor(cache_seqlens).expand(2).tolist()
    assert lengths_after == ([lengths] * 2 if isinstance(lengths, int) else lengths)
    for b, (row, first, length) in enumerate(zip(rows, firsts, lengths_after, strict=True)):
        expected[0][row, length : length + 3], expected[1][row, length : length + 3] = k[b], v[b]
        seen = (cache[None, row, first : length + 3] for cache in expected)
        oracle.assert_accurate(out[None, b], oracle.attention, q[None, b], *seen, causal=True)
    assert all(map(torch.equal, caches, expected))


@pytest.mark.parametrize("interleaved", [True, False])
@pytest.mark.parametrize(
    ("theirs", "ours", "steps"),
    [
        ({"causal": True}, {"causal": True}, [0, 1, 2]),
        ({"window_size": (4, -1)}, {"window": (4, None)}, [0, 1, 2]),
        ({}, {}, [0, 0, 0]),
    ],
    ids=["causal", "local", "neither"],
)
def test_rotary_positions_count_the_left_padding(fast_device, interleaved, theirs, ours, steps):
    q, k, v = tensors(fast_device, HALF, 2, 3, 3, heads=4)
    _, k_cache, v_cache = tensors(fast_device, HALF, 2, 0, CAPACITY)
    lengths, firsts, tables = [9, 20], [2, 7], rotary_tables(fast_device)
    where = {"cache_seqlens": indices(fast_device, lengths), "cache_leftpad": indices(fast_device, firsts)}
    out = flash.flash_attn_with_kvcache(
        q, k_cache, v_cache, k, v, **tables, **where, **theirs, rotary_interleaved=interleaved
    )

    def rotated(x, start, steps):
        return oracle.rope(x, *tables.values(), start + indices(fast_device, steps), interleaved)

    def attended(q, k, v, start):
        return oracle.attention(rotated(q, start, steps), k, v, **ours)

    for b, (first, length) in enumerate(zip(firsts, lengths, strict=True)):
        oracle.assert_accurate(k_cache[b, length : length + 3], rotated, k[b], length, [0, 1, 2])
        seen = (cache[None, b, first : length + 3] for cache in (k_cache, v_cache))
        oracle.assert_accurate(out[None, b], attended, q[None, b], *seen, length)


REFUSALS = {
    "cache_seqlens .* 33": lambda device: {"cache_seqlens": CAPACITY + 1},
    "capacity": lambda device: {"cache_seqlens": CAPACITY},
    "cache_seqlens has shape": lambda device: {"cache_seqlens": indices(device, [1, 2, 3])},
    "cache_seqlens must be a torch.Tensor": lambda device: {"cache_seqlens": [1, 2]},
    "needs all of k, v": lambda device: {"v": None},
    "all of k, v and cache_seqlens": lambda device: {"cache_seqlens": None},
    "with rotary tables": lambda device: {"k": None, "v": None, **rotary_tables(device)},
    "given together": lambda device: rotary_tables(device) | {"rotary_sin": None},
    "32 or more": lambda device: rotary_tables(device, rows=8),
    "q has 3 heads": lambda device: {"q": torch.ones(2, 1, 3, 64, device=device, dtype=HALF)},
    "alibi_slopes has shape": lambda device: {"alibi_slopes": torch.ones(3, device=device)},
    "starts has shape": lambda device: {"cache_leftpad": indices(device, [0])},
    "window_size is 4": lambda device: {"window_size": 4},
    "scale is nan": lambda device: {"softmax_scale": torch.nan},
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_refused_cache_call_writes_nothing(fast_device, message):
    q, k, v = tensors(fast_device, HALF, 2, 1, 1)
    caches = torch.zeros(2, 2, CAPACITY, 2, 64, device=fast_device, dtype=HALF)
    arguments = {"q": q, "k_cache": caches[0], "v_cache": caches[1], "k": k, "v": v, "cache_seqlens": 4}
    with pytest.raises((TypeError, ValueError), match=message):
        flash.flash_attn_with_kvcache(**arguments | REFUSALS[message](fast_device))
    assert not caches.any()


@pytest.mark.parametrize("name", ["attention", "attention_varlen"])
def test_dropout_and_determinism_are_passed_on(name, monkeypatch):
    monkeypatch.setattr(interface, name, lambda *_, dropout, deterministic, **__: (dropout, deterministic))
    qkv = torch.ones(1, 9, 3, 2, 8)
    if name == "attention":
        assert flash.flash_attn_qkvpacked_func(qkv, 0.3, deterministic=True) == (0.3, True)
    else:
        bounds = indices("cpu", [0, 9])
        assert flash.flash_attn_varlen_qkvpacked_func(qkv[0], bounds, 9, 0.3, deterministic=True) == (0.3, True)


def test_bounds_may_be_a_slice_of_longer_ones(device):
    q, k, v = tensors(device, HALF, 4, 4, 4)
    bounds = indices(device, [0, 4, 8, 12, 16])[1:4]
    out = flash.flash_attn_varlen_func(*(x.flatten(0, 1) for x in (q, k, v)), bounds, bounds, 4, 4)
    oracle.assert_accurate(out.view_as(q)[1:3], oracle.attention, q[1:3], k[1:3], v[1:3])


@pytest.mark.parametrize("apart", [False, True], ids=["adjacent pages", "keys and values in turn"])
def test_a_page_size_that_is_no_power_of_two(fast_device, apart):
    q, k, v = tensors(fast_device, HALF, 1, 2, 2)
    both = torch.randn(2, 2, 768, 2, 64, device=fast_device, dtype=HALF)
    caches, table = both.unbind(1 if apart else 0), indices(fast_device, [[1, 0]])
    before = [cache.flip(0).flatten(0, 1)[None, :767] for cache in caches]
    seen = [torch.cat(parts, 1) for parts in zip(before, (k, v), strict=True)]
    out = flash.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=np.int64(767), block_table=table)
    oracle.assert_accurate(out, oracle.attention, q, *seen)
    bounds = indices(fast_device, [[0, 2], [0, 769]])
    out = flash.flash_attn_varlen_func(q[0], *caches, *bounds, np.int32(2), 769, block_table=table)
    oracle.assert_accurate(out[None], oracle.attention, q, *seen)


def test_a_wrong_packing_is_refused():
    qkv = torch.ones(1, 4, 3, 2, 8)
    with pytest.raises(ValueError, match=r"kv has shape \(1, 4, 3, 2, 8\).*parts=2"):
        flash.flash_attn_kvpacked_func(qkv[:, :, 0], qkv)


def test_each_call_compiles_to_one_graph(fast_device):
    q, k, v = tensors(fast_device, HALF, 2, 3, 3, heads=4)
    bounds, tables = indices(fast_device, [0, 2, 6]), rotary_tables(fast_device)

    def calls(k_cache, v_cache, length):
        packed = (x.flatten(0, 1) for x in (q, k, v))
        return (
            *flash.flash_attn_func(q, k, v, causal=True, return_attn_probs=True),
            flash.flash_attn_varlen_func(
                *packed, bounds, bounds, bounds.diff().max(), bounds.diff().max().item(), causal=True
            ),
            flash.flash_attn_with_kvcache(q, k_cache, v_cache, k, v, **tables, cache_seqlens=length, causal=True),
        )

    compiled = torch.compile(calls, fullgraph=True, backend="aot_eager")
    caches = tensors(fast_device, HALF, 3, 0, CAPACITY)[1:]
    copies = [cache.clone() for cache in caches]
    for length in (4, indices(fast_device, [10, 2])):
        assert all(map(torch.equal, compiled(*copies, length), calls(*caches, length)))
        assert all(map(torch.equal, copies, caches))


@pytest.mark.gpu
def test_a_decode_step_replays_from_a_cuda_graph():
    q, k, v = tensors("cuda", HALF, 2, 1, 1, heads=4)
    caches, lengths, tables = tensors("cuda", HALF, 2, 0, CAPACITY)[1:], indices("cuda", [3, 9]), rotary_tables("cuda")

    def step(caches):
        return flash.flash_attn_with_kvcache(q, *caches, k, v, **tables, cache_seqlens=lengths, causal=True)

    step(caches)
    copies, graph = [cache.clone() for cache in caches], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = step(caches)
    lengths += 5
    graph.replay()
    assert torch.equal(out, step(copies))
    assert all(map(torch.equal, caches, copies))
