"""The low-level passes, called by keyword as ring attention calls them."""

import pytest
import torch

import oracle
from attention_cases import tensors
from tilewright.compat.flash_attn import flash_attn_interface as flash

PLAIN = {"dropout_p": 0.0, "softmax_scale": 0.1, "window_size_left": -1, "window_size_right": -1}
PLAIN |= {"softcap": 0.0, "alibi_slopes": None}


def forward(q, k, v, packed, **options):
    if not packed:
        return flash._flash_attn_forward(q=q, k=k, v=v, **PLAIN | options, return_softmax=False)
    out, lse, *rest = flash._flash_attn_varlen_forward(q[0], k[0], v[0], **bounds(q, k), **PLAIN | options)
    return out[None], lse[None], *rest


def backward(dout, q, k, v, out, lse, packed, **options):
    gradients = {name: torch.full_like(x, torch.nan) for name, x in zip(("dq", "dk", "dv"), (q, k, v), strict=True)}
    given = {"dout": dout, "q": q, "k": k, "v": v, "out": out, "softmax_lse": lse} | gradients
    if packed:
        given = {name: x[0] for name, x in given.items()} | bounds(q, k)
    function = flash._flash_attn_varlen_backward if packed else flash._flash_attn_backward
    products = function(**given, **PLAIN | options, deterministic=False)
    torch.testing.assert_close(products, (dout.float() * out.float()).sum(-1).mT.reshape(given["softmax_lse"].shape))
    return list(gradients.values())


def bounds(q, k):
    ends = torch.tensor([[0, q.shape[1]], [0, k.shape[1]]], dtype=torch.int32, device=q.device)
    return {"cu_seqlens_q": ends[0], "cu_seqlens_k": ends[1], "max_seqlen_q": q.shape[1], "max_seqlen_k": k.shape[1]}


@pytest.mark.parametrize("packed", [False, True])
def test_a_ring_of_two_blocks_gives_the_whole_gradients(fast_device, packed):
    q, k, v = tensors(fast_device, torch.bfloat16, 1, 40, 80, heads=4)
    dout = torch.randn_like(q)
    blocks = list(zip(k.chunk(2, 1), v.chunk(2, 1), (False, True), strict=True))
    parts = [forward(q, keys, values, packed, causal=causal) for keys, values, causal in blocks]
    lse = torch.logaddexp(parts[0][1], parts[1][1])
    out = sum(part * (part_lse - lse).exp().mT[..., None] for part, part_lse, *_ in parts).to(q.dtype)
    dq, dk, dv = zip(*(backward(dout, q, *kv, out, lse, packed, causal=causal) for *kv, causal in blocks), strict=True)

    def whole(dout, *qkv):
        qkv = [x.detach().requires_grad_() for x in qkv]
        return torch.autograd.grad(oracle.attention(*qkv, causal=True, scale=0.1), qkv, dout)

    found = (sum(dq), torch.cat(dk, 1), torch.cat(dv, 1))
    for results in zip(found, whole(*oracle.widened((dout, q, k, v))), whole(dout, q, k, v), strict=True):
        oracle.assert_within_twice(*results)


@pytest.mark.parametrize("packed", [False, True])
def test_the_rng_state_repeats_the_dropout(fast_device, packed):
    """With the identity for v, the result is the weights. The first two rows see no key, so their lse is +inf."""
    q, k, _ = tensors(fast_device, torch.float32, 1, 66, 64, heads=2)
    v, dout = torch.eye(64, device=fast_device)[None, :, None].repeat(1, 1, 2, 1), torch.randn_like(q)
    weights, lse, _, state = forward(q, k, v, packed, causal=True, dropout_p=0.5)
    assert lse[..., :2].isposinf().all()
    assert 0.3 < (weights[:, -1] == 0).float().mean() < 0.7
    dq, _, dv = backward(dout, q, k, v, weights, lse, packed, causal=True, dropout_p=0.5, rng_state=state)
    assert not dq[:, :2].any()
    torch.testing.assert_close(dv, torch.einsum("bqhk,bqhd->bkhd", weights, dout))


@pytest.mark.parametrize("paged", [False, True])
def test_only_the_keys_in_use_count(fast_device, paged):
    q, k, v = tensors(fast_device, torch.float16, 2, 3, 16)
    queries, keys = torch.tensor([[0, 3, 6], [0, 16, 32]], dtype=torch.int32, device=fast_device)
    firsts, used = torch.tensor([[0, 0] if paged else [4, 1], [9, 16]], dtype=torch.int32, device=fast_device)
    where = {"block_table": keys[:2, None] // 16} if paged else {"leftpad_k": firsts}
    kv = (k, v) if paged else (k.flatten(0, 1), v.flatten(0, 1))
    out, *_ = flash._flash_attn_varlen_forward(
        q.flatten(0, 1), *kv, queries, keys, 3, 16, 0.0, None, True, seqused_k=used, **where
    )
    for b, (first, last) in enumerate(zip(firsts.tolist(), used.tolist(), strict=True)):
        seen = (x[None, b, first:last] for x in (k, v))
        oracle.assert_accurate(out[None, 3 * b : 3 * b + 3], oracle.attention, q[None, b], *seen, causal=True)
