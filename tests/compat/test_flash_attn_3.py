import inspect

import pytest
import torch

import oracle
from attention_cases import tensors
from tilewright.compat import flash_attn_interface as flash

HALF = torch.float16
SCALES = "q_descale=None, k_descale=None, v_descale=None"
SHAPING = "window_size=(-1, -1), attention_chunk=0, softcap=0.0"
SHARED = (
    f"softmax_scale=None, causal=False, qv=None, {SCALES}, {SHAPING}, num_splits=1, pack_gqa=None, "
    "deterministic=False, sm_margin=0, return_attn_probs=False"
)
SIGNATURES = {
    "flash_attn_func": f"q, k, v, {SHARED}",
    "flash_attn_varlen_func": "q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q=None, "
    f"seqused_k=None, {SHARED}",
    "flash_attn_with_kvcache": "q, k_cache, v_cache, k=None, v=None, qv=None, rotary_cos=None, rotary_sin=None, "
    "cache_seqlens=None, cache_batch_idx=None, cache_leftpad=None, page_table=None, cu_seqlens_q=None, "
    f"cu_seqlens_k_new=None, max_seqlen_q=None, rotary_seqlens=None, {SCALES}, softmax_scale=None, causal=False, "
    f"{SHAPING}, rotary_interleaved=True, scheduler_metadata=None, num_splits=0, pack_gqa=None, sm_margin=0, "
    "return_softmax_lse=False",
}


def indices(device, values):
    return torch.tensor(values, dtype=torch.int32, device=device)


@pytest.mark.parametrize("name", SIGNATURES)
def test_the_signatures_are_version_3s(name):
    parameters = inspect.signature(getattr(flash, name)).parameters.values()
    assert ", ".join(str(each.replace(annotation=each.empty)) for each in parameters) == SIGNATURES[name]


def test_a_batch(fast_device):
    q, k, v = tensors(fast_device, HALF, 2, 9, 6, heads=4)
    out, lse = flash.flash_attn_func(q, k, v, 0.2, True, window_size=(3, -1), softcap=2.0, return_attn_probs=True)
    ours = {"scale": 0.2, "causal": True, "window": (3, None), "softcap": 2.0}
    oracle.assert_accurate(out, oracle.attention, q, k, v, **ours)
    oracle.assert_lse_accurate(lse, q, k, v, **ours)  # a row with no key has -inf, unlike in version 2


@pytest.mark.parametrize(("queries", "keys"), [(None, [4, 9]), ([3, 5], None), ([3, 5], [4, 9])], ids=str)
def test_only_the_rows_in_use_count(fast_device, queries, keys):
    qkv = [x.requires_grad_() for x in tensors(fast_device, torch.float32, 2, 6, 10)]
    used = [None if each is None else indices(fast_device, each) for each in (queries, keys)]
    bounds = indices(fast_device, [[0, 6, 12], [0, 10, 20]])
    out = flash.flash_attn_varlen_func(*(x.flatten(0, 1) for x in qkv), *bounds, 6, 10, *used, causal=True)
    q, k, v = oracle.widened(qkv)
    expected = torch.zeros_like(q)
    for b, (rows, seen) in enumerate(zip(queries or [6, 6], keys or [10, 10], strict=True)):
        expected[b, :rows] = oracle.attention(q[None, b, :rows], k[None, b, :seen], v[None, b, :seen], causal=True)[0]
    results = ([x, *torch.autograd.grad(x.sin().sum(), qkv)] for x in (out, expected.flatten(0, 1).float()))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("paged", [False, True])
def test_packed_queries_and_new_keys_go_with_a_cache(fast_device, paged):
    q, k, v = (x[0] for x in tensors(fast_device, HALF, 1, 7, 7, heads=4))
    caches = tensors(fast_device, HALF, 2, 0, 24)[1:]
    angles = torch.rand(24, 16, device=fast_device) * 6
    cos, sin, bounds = angles.cos().to(HALF), angles.sin().to(HALF), indices(fast_device, [0, 2, 7])
    given, where = caches, {"cache_batch_idx": indices(fast_device, [1, 0])}
    if paged:
        given = [cache.view(4, 12, 2, 64) for cache in caches]
        where = {"page_table": indices(fast_device, [[2, 3], [0, 1]])}
    where |= {"cache_seqlens": indices(fast_device, [11, 3]), "rotary_seqlens": indices(fast_device, [1, 8])}
    where |= {"cu_seqlens_q": bounds, "cu_seqlens_k_new": bounds, "max_seqlen_q": 5}
    out = flash.flash_attn_with_kvcache(q, *given, k, v, rotary_cos=cos, rotary_sin=sin, causal=True, **where)

    def rotated(x, first):
        return oracle.rope(x, cos, sin, first + torch.arange(len(x), device=fast_device), interleaved=True)

    def attended(q, k, v, first):
        return oracle.attention(rotated(q, first)[None], k[None], v[None], causal=True)[0]

    for rows, row, slots, first in ((slice(0, 2), 1, slice(11, 13), 1), (slice(2, 7), 0, slice(3, 8), 8)):
        oracle.assert_accurate(caches[0][row, slots], rotated, k[rows], first)
        assert torch.equal(caches[1][row, slots], v[rows])
        oracle.assert_accurate(out[rows], attended, q[rows], *(cache[row, : slots.stop] for cache in caches), first)


@pytest.mark.parametrize("name", ["qv", "k_descale", "attention_chunk"])
def test_what_is_not_supported_is_refused_by_name(name):
    q = torch.ones(1, 2, 1, 8)
    with pytest.raises(NotImplementedError, match=name):
        flash.flash_attn_func(q, q, q, **{name: 4 if name == "attention_chunk" else q})
