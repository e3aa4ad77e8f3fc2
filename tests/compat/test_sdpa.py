from itertools import permutations

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, bias, sdpa_kernel

import oracle
from tilewright.compat import sdpa
from tilewright.compat.sdpa import scaled_dot_product_attention

HALF = torch.float16


def tensors(device, q_leading, k_leading=None, v_leading=None, queries=9, keys=13, dtype=HALF):
    k_leading = q_leading if k_leading is None else k_leading
    shapes = (*q_leading, queries), (*k_leading, keys), (*(k_leading if v_leading is None else v_leading), keys)
    return [torch.randn(*shape, 64, device=device, dtype=dtype) for shape in shapes]


def pytorch(*arguments, **options):
    """Its plain implementation, which rounds to the inputs' dtype as it goes."""
    was_allowed = torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            return F.scaled_dot_product_attention(*arguments, **options)
    finally:
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(was_allowed)


def check(*arguments, **options):
    oracle.assert_accurate(scaled_dot_product_attention(*arguments, **options), pytorch, *arguments, **options)


@pytest.mark.parametrize(
    "leading",
    [
        [()],
        [(3,)],
        [(2, 4)],
        [(2, 3, 2)],
        [(2, 4), (1, 4)],
        [(2, 4), (2, 1)],
        [(1, 1), (2, 4)],
        [(2, 4), ()],
        [(4,), (2, 1, 4), (3, 1)],
        [(0, 2)],
        [(0,)],
    ],
    ids=str,
)
def test_leading_axes_broadcast(fast_device, leading):
    check(*tensors(fast_device, *leading), scale=0.2)


@pytest.mark.parametrize("leading", [[(2, 4), (2, 2)], [(4,), (2,)], [(2, 6), (2, 3), (1, 2)]], ids=str)
def test_grouped_heads(fast_device, leading):
    check(*tensors(fast_device, *leading), enable_gqa=True)


@pytest.mark.parametrize(("queries", "keys"), [(9, 9), (1, 9), (5, 150), (150, 5), (9, 1)])
def test_causal_is_aligned_top_left_without_a_mask(fast_device, queries, keys, monkeypatch):
    masks, attention = [], sdpa.attention_heads_first

    def recorded(*qkv, **options):
        masks.append(options.get("mask"))
        return attention(*qkv, **options)

    monkeypatch.setattr(sdpa, "attention_heads_first", recorded)
    check(*tensors(fast_device, (2, 2), queries=queries, keys=keys), is_causal=True)
    assert masks == [None]


def test_the_result_has_the_inputs_dtype(fast_device, dtype):
    check(*tensors(fast_device, (2, 2), dtype=dtype), is_causal=True)


@pytest.mark.parametrize("boolean", [True, False])
@pytest.mark.parametrize(
    ("leading", "shape"),
    [
        ((), (9, 13)),
        ((3,), (3, 1, 13)),
        ((2, 4), (13,)),
        ((2, 4), (2, 1, 1, 13)),
        ((2, 4), (4, 9, 13)),
        ((2, 3, 2), (3, 1, 9, 13)),
        ((2, 3, 2), (1, 1, 1, 9, 13)),
    ],
    ids=str,
)
def test_masks_broadcast(fast_device, leading, shape, boolean):
    mask = torch.randn(shape, device=fast_device, dtype=HALF)
    check(*tensors(fast_device, leading), mask > -0.5 if boolean else mask)


def test_a_row_that_is_all_masked_gives_zeros(fast_device):
    mask = torch.ones(9, 13, device=fast_device, dtype=torch.bool).tril(-1)
    check(*tensors(fast_device, (2, 2)), mask)


@pytest.mark.parametrize(("make", "diagonal"), [(bias.causal_upper_left, 0), (bias.causal_lower_right, 4)])
def test_causal_bias_objects_are_understood(fast_device, make, diagonal):
    qkv, mask = tensors(fast_device, (2, 2)), torch.ones(9, 13, device=fast_device, dtype=torch.bool).tril(diagonal)
    oracle.assert_accurate(scaled_dot_product_attention(*qkv, make(9, 13)), pytorch, *qkv, mask)
    with pytest.raises(ValueError, match=r"must be for \(9, 13\)"):
        scaled_dot_product_attention(*qkv, make(9, 14))


def test_autocast_casts_a_mix_of_dtypes(fast_device):
    q, k, v = tensors(fast_device, (2, 2))
    with torch.autocast(fast_device, HALF):
        out = scaled_dot_product_attention(q.float(), k.float(), v)
    oracle.assert_accurate(out, pytorch, q, k, v)


@pytest.mark.parametrize(
    ("leading", "options", "message"),
    [
        ([(2, 4), (2, 2)], {}, "enable_gqa=True"),
        ([(2, 4), (3, 4)], {}, "must broadcast"),
        ([(2, 4), (2, 3)], {"enable_gqa": True}, "multiple of key's 3"),
        ([()], {"enable_gqa": True}, "heads, sequence, dim"),
        ([(2,)], {"attn_mask": torch.ones(9, 13), "is_causal": True}, "cannot go with is_causal"),
        ([(2,)], {"attn_mask": torch.ones(9, 13, dtype=torch.int64)}, "attn_mask has dtype"),
        ([(2,)], {"attn_mask": torch.ones(9, 12)}, "attn_mask has shape"),
        ([(2,)], {"attn_mask": torch.ones(3, 2, 9, 13)}, "attn_mask has shape"),
        ([(2,)], {"value": torch.ones(2, 12, 64, dtype=HALF), "is_causal": True}, "value has 12 rows"),
        ([(2,)], {"key": torch.ones(2, 13, 32, dtype=HALF)}, "has dim 32"),
        ([(2,)], {"key": torch.ones(2, 13, 64)}, "key has dtype"),
    ],
)
def test_what_pytorch_refuses_is_refused(leading, options, message):
    arguments = dict(zip(("query", "key", "value"), tensors("cpu", *leading), strict=True)) | options
    with pytest.raises((RuntimeError, IndexError)):
        pytorch(**arguments)
    with pytest.raises((TypeError, ValueError), match=message):
        scaled_dot_product_attention(**arguments)


@pytest.mark.parametrize("causal", [False, True])
def test_gradients_reach_tensors_that_broadcast(causal):
    inputs = [*tensors("cpu", (2, 4), (1, 2), dtype=torch.float32), *([] if causal else [torch.randn(4, 1, 13)])]
    inputs = [x.requires_grad_() for x in inputs]
    outs = (f(*inputs, is_causal=causal, enable_gqa=True) for f in (scaled_dot_product_attention, pytorch))
    torch.testing.assert_close(*(torch.autograd.grad(out.sin().sum(), inputs) for out in outs))


def test_dropout_zeroes_some_weights_and_scales_the_rest():
    query, key, _ = tensors("cpu", (2,), dtype=torch.float32)
    weights, dropped = (scaled_dot_product_attention(query, key, torch.eye(13), dropout_p=p) for p in (0, 0.5))
    assert 0.3 < (dropped == 0).float().mean() < 0.7
    torch.testing.assert_close(dropped, 2 * weights * (dropped != 0))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_nested_tensors():
    parts = [torch.randn(2, length, 8) for length in (3, 5)]
    nested = torch.nested.nested_tensor(parts)
    for out, x in zip(scaled_dot_product_attention(nested, nested, nested).unbind(), parts, strict=True):
        oracle.assert_accurate(out, pytorch, x, x, x)


def test_numbers_may_be_tensors_or_numpys(fast_device):
    qkv = tensors(fast_device, (2, 2))
    for scale, dropout in ((torch.tensor(0.25), torch.tensor(0.0)), (np.float32(0.25), np.int64(0))):
        out = scaled_dot_product_attention(*qkv, dropout_p=dropout, scale=scale)
        oracle.assert_accurate(out, pytorch, *qkv, scale=0.25)


def test_a_mask_goes_with_causal_as_in_the_fused_kernels(fast_device):
    qkv, mask = tensors(fast_device, (2, 2)), torch.rand(9, 13, device=fast_device) > 0.3
    oracle.assert_accurate(scaled_dot_product_attention(*qkv, mask, is_causal=True), pytorch, *qkv, mask.tril())


@pytest.mark.parametrize(("dtype", "dim"), [(torch.float64, 8), (HALF, 320)], ids=str)
def test_what_no_kernel_takes(fast_device, dtype, dim):
    qkv = [torch.randn(1, 2, length, dim, device=fast_device, dtype=dtype) for length in (3, 5, 5)]
    mask = torch.ones(3, 5, device=fast_device, dtype=torch.bool).tril(2)
    out = scaled_dot_product_attention(*qkv, bias.causal_lower_right(3, 5))
    assert torch.equal(out, F.scaled_dot_product_attention(*qkv, mask))


def memory_order(x):
    return sorted(range(x.dim()), key=x.stride)


@pytest.mark.parametrize("dtype", [HALF, torch.float32], ids=str)
@pytest.mark.parametrize("order", [*permutations(range(3))], ids=str)
def test_the_result_lies_in_memory_as_pytorchs(fast_device, order, dtype):
    """So it allows the same views."""
    whole = torch.randn(*((2, 4, 16)[axis] for axis in order), 3, 64, device=fast_device, dtype=dtype)
    q, k, v = whole.permute(*(order.index(axis) for axis in range(3)), 3, 4).unbind(3)
    for arguments, options in (
        ((q, k, v), {}),
        ((q.clone(), k, v), {"is_causal": True}),
        ((q, k[:, :, :8], v[:, :, :8]), {"is_causal": True}),
        ((q, k, v), {"dropout_p": 0.1}),
        ((q, k, v, torch.ones(16, 16, device=fast_device, dtype=torch.bool)), {}),
        ((q, k, v[..., :32]), {}),
        ((q, k[:, :2], v[:, :2]), {"enable_gqa": True}),
        ((q, k[:1], v[:1]), {}),
        ((q[0], k[0], v[0]), {}),
        ((q[None], k[None], v[None]), {}),
    ):
        ours, theirs = (
            f(*arguments, **options) for f in (scaled_dot_product_attention, F.scaled_dot_product_attention)
        )
        assert ours.shape == theirs.shape
        assert memory_order(ours) == memory_order(theirs), ([x.shape for x in arguments], options)


def test_it_compiles_to_one_graph(fast_device):
    def calls(q, k, v, mask):
        causal = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return causal.view(-1), scaled_dot_product_attention(q[0], k[0, 0], v[0, 0], mask)

    compiled = torch.compile(calls, fullgraph=True, backend="aot_eager")
    for queries, keys in ((9, 13), (20, 7)):  # the second time, the sizes are symbols
        qkv = tensors(fast_device, (2, 4), (2, 2), queries=queries, keys=keys)
        mask = torch.rand(queries, keys, device=fast_device) > 0.3
        assert all(map(torch.equal, compiled(*qkv, mask), calls(*qkv, mask)))
