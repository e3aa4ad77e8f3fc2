import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import oracle
import tilewright as tw
from attention_cases import VIEWS, check, tensors, with_tied_scores


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (1, 300), (70, 70), (33, 130), (130, 33)])
def test_matches_the_oracle(attention_device, dtype, causal, queries, keys):
    check(*tensors(attention_device, dtype, 2, queries, keys, heads=4), causal=causal)


@pytest.mark.parametrize(
    ("queries", "keys", "options", "means"),
    [
        (2, 5, {"causal": True}, [2.5, 3]),
        (5, 2, {"causal": True}, [0, 0, 0, 1, 1.5]),
        (4, 4, {"window": (1, 0)}, [1, 1.5, 2.5, 3.5]),
        (4, 4, {"window": (0, 0)}, [1, 2, 3, 4]),
        (4, 4, {"window": (None, 1)}, [1.5, 2, 2.5, 2.5]),
        (4, 4, {"window": (2**40, 2**70), "causal": True}, [1, 1.5, 2, 2.5]),
        (3, 0, {}, [0, 0, 0]),
    ],
)
def test_a_row_is_the_mean_of_the_values_it_sees(device, queries, keys, options, means):
    q, k, v = (torch.zeros(1, n, 1, 64, device=device, dtype=torch.float16) for n in (queries, keys, keys))
    v += torch.arange(1, keys + 1, device=device)[:, None, None]
    out, lse = tw.attention(q, k, v, **options, return_lse=True)
    assert out[0, :, 0].tolist() == [[mean] * 64 for mean in means]
    assert lse[0, 0].isneginf().tolist() == [mean == 0 for mean in means]


@pytest.mark.parametrize(("heads", "kv_heads"), [(28, 4), (64, 4), (9, 3)])
def test_grouped_heads(device, heads, kv_heads):
    check(*tensors(device, torch.float16, 1, 9, 21, heads, kv_heads), causal=True)


@pytest.mark.parametrize(
    ("dim", "v_dim"),
    [
        (56, 56),
        (72, 72),
        (80, 80),
        (96, 96),
        (8, 8),
        (37, 37),
        (256, 256),
        (192, 128),
        (32, 128),
        (160, 160),
        (64, 256),
        (250, 99),
    ],
)
def test_any_dim(device, dim, v_dim):
    check(*tensors(device, torch.float16, 2, 20, 45, dim=dim, v_dim=v_dim), causal=True)


def test_plain_pytorch_serves_float64_and_dims_past_512(device):
    qkv = tensors(device, torch.float16, 1, 9, 12, dim=528)
    check(*qkv, causal=True)
    assert tw.explain(tw.attention, *qkv).kernel == "reference"
    qkv = [x.requires_grad_() for x in tensors(device, torch.float64, 1, 3, 4, kv_heads=1, dim=2)]
    assert torch.autograd.gradcheck(lambda *qkv: tw.attention(*qkv, causal=True, return_lse=True), qkv)


@pytest.mark.parametrize("length", [1, 200])
def test_equal_inputs_whose_scores_are_huge(attention_device, request, length):
    if "interpreter" in request.node.name:
        pytest.skip("the interpreter truncates to bfloat16 instead of rounding")
    x = torch.full((1, length, 2, 64), 133_120, device=attention_device, dtype=torch.bfloat16)
    assert torch.equal(tw.attention(x, x, x), x)


@pytest.mark.parametrize("power", [-126, -40, -21, 11, 19, 21, 26, 60, 126])
def test_scores_of_any_size(attention_device, power):
    q, k, v, scale = with_tied_scores(attention_device, power)
    out, lse = tw.attention(q, k, v, scale=scale, causal=True, return_lse=True)
    truth, true_lse = oracle.attention(q.double(), k.double(), v.double(), scale=scale, causal=True, return_lse=True)
    assert oracle.row_errors(out, truth).max() <= torch.finfo(out.dtype).eps
    torch.testing.assert_close(lse, true_lse.float(), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("scale", [0.5, 0.0, -0.25])
def test_any_scale(device, scale):
    check(*tensors(device, torch.float16, 1, 20, 45), causal=True, scale=scale)


@pytest.mark.parametrize("layout", VIEWS)
def test_views(device, layout):
    q, k, v = tensors(device, torch.float16, 2, 40, 40)
    tw.attention(q, k, v, causal=True, return_lse=True)  # what is remembered of this call must not serve the next
    check(*VIEWS[layout](q, k, v), causal=True)


@pytest.mark.parametrize("shape", [(0, 3, 3), (2, 0, 3), (2, 0, 0)])
def test_empty(device, shape):
    check(*tensors(device, torch.float16, *shape))


@pytest.mark.gpu
def test_a_batch_past_65535(dtype):
    q, k, v = tensors("cuda", dtype, 65536, 4, 4, heads=8, kv_heads=8)
    oracle.assert_accurate(tw.attention(q, k, v, causal=True), oracle.attention, q, k, v, causal=True)


def test_more_queries_than_the_reference_takes_at_once(fast_device):
    check(*tensors(fast_device, torch.float16, 1, 1100, 500, heads=1, kv_heads=1), causal=True, window=(90, None))


sides = st.none() | st.integers(0, 80)


@given(st.integers(1, 70), st.integers(0, 300), st.booleans(), st.none() | st.tuples(sides, sides))
def test_random_lengths_and_windows(attention_device, queries, keys, causal, window):
    torch.manual_seed(0)
    check(*tensors(attention_device, torch.float16, 1, queries, keys, kv_heads=1, dim=32), causal=causal, window=window)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda q: {"q": q.tolist()}, TypeError, "q must be a torch.Tensor, not list"),
        (lambda q: {"q": q.long()}, TypeError, "q has dtype torch.int64"),
        (lambda q: {"soft_cap": 1.0}, TypeError, "attention has no option 'soft_cap'"),
        (lambda q: {"k": q.float()}, TypeError, "k has dtype torch.float32; it must be torch.float16"),
        (lambda q: {"q": q[0]}, ValueError, r"q has shape \(5, 4, 16\); it must be \(batch, queries, heads, dim\)"),
        (lambda q: {"v": q[:, :3]}, ValueError, "v has shape .* keys=5"),
        (lambda q: {"q": q[:, :, :3]}, ValueError, "q has 3 heads; it must have a multiple of k's 4"),
        (lambda q: {"k": q[..., :8]}, ValueError, "k has dim 8; it must be 16"),
        (lambda q: {"v": q[..., :0]}, ValueError, "v has dim 0; it must be at least 1"),
        (lambda q: {"scale": float("nan")}, ValueError, "scale is nan"),
        (lambda q: {"window": (-1, 0)}, ValueError, "or None for no bound"),
        (lambda q: {"window": 4}, TypeError, "window is 4; it must be a pair"),
        (lambda q: {"softcap": 0}, ValueError, "softcap is 0; it must be from 1e-30 to 1e30, or None"),
        (lambda q: {"alibi_slopes": q[0, 0, 0]}, ValueError, r"alibi_slopes has shape \(16,\); it must be \(heads=4\)"),
        (lambda q: {"sinks": [0.0] * 4}, TypeError, "sinks must be a torch.Tensor"),
        (lambda q: {"mask": q[:, :, 0, :5] > 0}, ValueError, r"mask has shape \(2, 5, 5\); it must broadcast to"),
        (lambda q: {"mask": q[0, :, 0, :5].long()}, TypeError, "mask has dtype torch.int64"),
        (lambda q: {"dropout": 1.5}, ValueError, "dropout is 1.5; it must be from 0 to 1"),
        (lambda q: {"config": "fast"}, TypeError, "config must be a"),
    ],
)
def test_bad_arguments_are_named(device, change, error, message):
    q = torch.zeros(2, 5, 4, 16, device=device, dtype=torch.float16)
    with pytest.raises(error, match=message):
        tw.attention(**{"q": q, "k": q, "v": q, **change(q)})


@pytest.mark.gpu
@pytest.mark.parametrize(("on_cpu", "message"), [(0, "k is on cuda:0; it must be on cpu"), (2, "v is on cpu")])
def test_mixed_devices_are_refused(on_cpu, message):
    qkv = tensors("cuda", torch.float16, 1, 4, 4)
    qkv[on_cpu] = qkv[on_cpu].cpu()
    with pytest.raises(ValueError, match=message):
        tw.attention(*qkv)
