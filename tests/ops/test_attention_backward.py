import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import oracle
import oracle_gradients
import tilewright as tw
from attention_cases import VIEWS, check_gradients, integers, score_options, tensors, with_tied_scores
from tilewright.ops.attention import backward, reference
from tilewright.ops.attention.api import attention_backward, attention_heads_first
from tilewright.ops.attention.hopper import backward as hopper

HALF = torch.float16


@pytest.fixture(
    params=[
        "reference",
        pytest.param("interpreter", marks=pytest.mark.interpreter),
        pytest.param("gpu", marks=pytest.mark.gpu),
        pytest.param("general", marks=[pytest.mark.gpu, pytest.mark.hopper]),
    ]
)
def device(request, monkeypatch):
    """On Hopper, both backward kernels."""
    if request.param == "interpreter":
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    if request.param == "general":
        monkeypatch.setattr(hopper, "refusal", lambda call: "is switched off")
    backward.prepared.forget()
    yield "cuda" if request.param in ("gpu", "general") else "cpu"
    backward.prepared.forget()


def leaves(*arguments, **options):
    return [x.requires_grad_() for x in tensors(*arguments, **options)]


def gradients(function, inputs):
    return torch.autograd.grad(function(*inputs).float().square().sum(), inputs)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_grouped_heads(device, dtype):
    check_gradients(*tensors(device, dtype, 1, 37, 50, heads=4), causal=True)


@pytest.mark.parametrize(("dim", "v_dim"), [(128, 128), (256, 256), (20, 7)])
def test_dims(device, dim, v_dim):
    check_gradients(*tensors(device, HALF, 1, 140, 140, 1, 1, dim, v_dim), causal=True)


@pytest.mark.parametrize("window", [(0, 0), (70, 0), (5, 140), (200, None), (None, 3)])
def test_windows(device, window):
    for queries, keys in [(140, 270), (150, 70)]:
        check_gradients(*tensors(device, HALF, 1, queries, keys, 1, 1), window=window)


@pytest.mark.parametrize("scale", [-0.2, 0.0])
def test_scales_that_are_not_positive(device, scale):
    check_gradients(*tensors(device, HALF, 1, 20, 30), causal=True, scale=scale)


@pytest.mark.parametrize("view", ["fused", "heads first", "v transposed", "broadcast"])
def test_views(device, view):
    check_gradients(*VIEWS[view](*tensors(device, HALF, 2, 48, 48)))


@pytest.mark.parametrize("dtype", [HALF, torch.float32], ids=str)
def test_every_change_to_the_scores_and_the_log_sum_exp(device, dtype):
    q, k, v = tensors(device, dtype, 2, 30, 20)
    mask = torch.rand(2, 1, 30, 20, device=device) > 0.2
    check_gradients(q, k, v, causal=True, mask=mask, return_lse=True, **score_options(q))


@pytest.mark.parametrize("shape", [(2, 2, 40, 70), (2, 40, 70), (2, 1, 1, 70)], ids=str)
def test_an_additive_mask_has_a_gradient(device, shape):
    mask = torch.randn(shape, device=device)
    mask = mask.masked_fill(mask < -1, -torch.inf).requires_grad_()
    check_gradients(*tensors(device, HALF, 2, 40, 70), mask=mask, window=(30, 5))


@pytest.mark.parametrize("lowest", [-1e9, torch.finfo(torch.float32).min, -torch.inf])
def test_a_row_that_is_all_masked(device, lowest):
    """A finite mask hides nothing from a row that has no better, so its weights are even."""
    q, k, v = leaves(device, HALF, 1, 3, 70)
    mask = torch.full((3, 70), lowest, device=device, requires_grad=True)
    d_out = torch.randn_like(q)
    dq, dk, dv = torch.autograd.grad(tw.attention(q, k, v, mask=mask), (q, k, v), d_out)
    sees_keys = lowest > -torch.inf
    assert all(x.isfinite().all() and x.any() == sees_keys for x in (dq, dk))
    expected = d_out.float().sum(1, keepdim=True).expand_as(v) / 70 * sees_keys
    torch.testing.assert_close(dv, expected.half(), rtol=2e-3, atol=1e-4)


@pytest.mark.parametrize("causal", [False, True])
def test_packed_sequences(device, causal):
    """Some have no queries or no keys, and both kinds of row go on after the last bound."""
    q, k, v = tensors(device, HALF, 1, 230, 260, kv_heads=1)
    bounds = [0, 3, 3, 140, 150, 220], [0, 9, 30, 170, 170, 200]
    check_gradients(q, k, v, bounds, causal=causal, return_lse=True, deterministic=True)


def test_a_nan_stays_in_its_sequence(device):
    q, k, v = (x[0] for x in tensors(device, HALF, 1, 40, 40))
    bounds = integers([0, 10, 30], device)

    def run():
        inputs = [x.detach().requires_grad_() for x in (q, k, v)]
        out, lse = tw.attention_varlen(*inputs, bounds, bounds, return_lse=True, deterministic=True)
        return [x[10:] for x in torch.autograd.grad((out, lse), inputs, (q, q[..., 0].T.float()))]

    expected = run()
    for x in (q, k, v):
        x[:10] = x[30:] = torch.nan
    assert_same(run(), expected)


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 3, 3), (2, 0, 3), (2, 3, 0)])
def test_empty_tensors(device, batch, queries, keys):
    inputs = leaves(device, HALF, batch, queries, keys)
    assert_same(gradients(tw.attention, inputs), [torch.zeros_like(x) for x in inputs])


@settings(max_examples=8)
@given(st.integers(1, 100), st.integers(1, 150), st.integers(0, 100), st.integers(0, 100))
def test_random_lengths_and_windows(device, queries, keys, left, right):
    torch.manual_seed(0)
    check_gradients(*tensors(device, HALF, 1, queries, keys, 1, 1), window=(left, right), deterministic=True)


def test_the_reference_in_chunks(monkeypatch):
    monkeypatch.setattr(reference, "QUERIES_AT_ONCE", 16)
    q, k, v = tensors("cpu", torch.float32, 2, 50, 40)
    check_gradients(q, k, v, window=(9, 2), mask=torch.randn(2, 1, 40, requires_grad=True), dropout=0.2)


def test_sinks_learn_through_the_log_sum_exp_of_rows_without_keys(device):
    sinks = torch.tensor([0.5, -torch.inf], device=device, requires_grad=True)
    _, lse = tw.attention(*tensors(device, HALF, 2, 3, 0), sinks=sinks, return_lse=True)
    lse.backward(torch.ones_like(lse))
    assert sinks.grad.tolist() == [6, 0]


def test_sinks_learn_alone():
    q, k, v = tensors("cpu", torch.float32, 1, 5, 2)
    sinks = torch.tensor([0.5, -torch.inf], requires_grad=True)
    tw.attention(q, k, v, causal=True, sinks=sinks).square().sum().backward()
    assert sinks.grad[0] < 0
    assert sinks.grad[1] == 0


def test_what_has_no_gradient_raises():
    q, k, v = leaves("cpu", torch.float32, 1, 16, 16)
    bounds, table = integers([0, 16], "cpu"), integers([[0]], "cpu")
    (dq,) = torch.autograd.grad(tw.attention(q, k, v).sum(), q, create_graph=True)
    paged = tw.attention_varlen(q[0], k, v, bounds, bounds, block_table=table)
    for name, result in {"attention_backward": dq, "attention_varlen": paged}.items():
        with pytest.raises(NotImplementedError, match=f"{name} has no gradient"):
            result.sum().backward()


def layer(q, k, v):
    return tw.attention(q, k, v, causal=True, deterministic=True)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(fast_device, reentrant):
    inputs = leaves(fast_device, HALF, 2, 20, 20)
    checkpoint(layer, *inputs, use_reentrant=reentrant).float().square().sum().backward()
    assert_same([x.grad for x in inputs], gradients(layer, inputs))


def test_autocast_changes_nothing(fast_device):
    inputs = leaves(fast_device, torch.float32, 2, 20, 20)
    with torch.autocast(fast_device):
        found = gradients(layer, inputs)
    assert_same(found, gradients(layer, inputs))


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiles_to_one_graph(fast_device, dynamic, monkeypatch):
    monkeypatch.undo()
    torch.compiler.reset()
    bounds = integers([0, 5, 20], fast_device)

    def function(x, sinks):
        out = layer(x, x, x)[0]
        return tw.attention_varlen(out, out, out, bounds, bounds, sinks=sinks, return_lse=True, deterministic=True)[1]

    inputs = leaves(fast_device, HALF, 1, 20, 20)[0], torch.randn(2, device=fast_device, requires_grad=True)
    compiled = torch.compile(function, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    torch.testing.assert_close(gradients(compiled, inputs), gradients(function, inputs), rtol=2e-3, atol=1e-2)


def test_passes_opcheck(fast_device, monkeypatch):
    monkeypatch.undo()
    found = []

    class Listener(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator is torch.ops.tilewright.attention_backward.default:
                found.append([x.detach() if isinstance(x, torch.Tensor) else x for x in args])
            return operator(*args, **kwargs or {})

    sinks, mask = (torch.randn(shape, device=fast_device, requires_grad=True) for shape in (2, (9, 9)))
    loss = tw.attention(*leaves(fast_device, HALF, 2, 9, 9), sinks=sinks, mask=mask).sum()
    with Listener():
        loss.backward()
    assert set(torch.library.opcheck(torch.ops.tilewright.attention_backward, found[0]).values()) == {"SUCCESS"}


@pytest.mark.gpu
def test_deterministic_on_request():
    inputs = leaves("cuda", torch.bfloat16, 2, 2048, 2048, 8, 2)
    expected = gradients(layer, inputs)
    assert_same(gradients(layer, inputs), expected)
    torch.use_deterministic_algorithms(True)
    try:
        found = gradients(lambda *qkv: tw.attention(*qkv, causal=True), inputs)
    finally:
        torch.use_deterministic_algorithms(False)
    assert_same(found, expected)


def test_memory_is_linear_in_the_length(device):
    if device == "cpu":
        pytest.skip("too long for a CPU")
    inputs = leaves("cuda", torch.bfloat16, 1, 2**16, 2**16, dim=128)
    out = layer(*inputs)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.autograd.grad(out, inputs, out.detach())
    assert torch.cuda.max_memory_allocated() - before < 6 * out.nbytes  # three gradients, and dq in float32


def test_bounds_that_start_past_0(device):
    check_gradients(*tensors(device, HALF, 1, 200, 210, 1, 1, dim=16), ([140, 150, 190], [3, 160, 200]), causal=True)


@pytest.mark.parametrize("power", [-100, 13, 21, 26, 100])
def test_scores_of_any_size(device, power):
    q, k, v, scale = with_tied_scores(device, power)
    d_out = torch.randn_like(q)

    def dv(function, dtype):
        leaf = v.to(dtype).requires_grad_()
        return torch.autograd.grad(function(q.to(dtype), k.to(dtype), leaf, scale=scale), leaf, d_out.to(dtype))[0]

    assert oracle.row_errors(dv(tw.attention, HALF), dv(oracle.attention, torch.float64)).max() <= torch.finfo(HALF).eps


def test_a_share_of_the_keys_gets_its_share_of_the_gradients(device, dtype):
    """As in ring attention."""
    q, k, v = tensors(device, dtype, 1, 40, 70)
    d_out, (out, lse) = torch.randn_like(q), tw.attention(q, k, v, return_lse=True)
    _, *found = attention_backward(d_out, q, k[:, 30:], v[:, 30:], out, lse)
    truths = oracle_gradients.gradients(oracle.attention, oracle.widened((q, k, v)), d_out.double())
    for result, truth, own in zip(
        found, truths[1:], oracle_gradients.gradients(oracle.attention, (q, k, v), d_out)[1:], strict=True
    ):
        oracle.assert_within_twice(result, truth[:, 30:], own[:, 30:])


@pytest.mark.parametrize("heads_first_out", [False, True])
def test_heads_may_come_first(device, heads_first_out):
    inputs = leaves(device, HALF, 2, 40, 50, heads=4)

    def transposed(q, k, v):
        q, k, v = q.transpose(1, 2), k.transpose(1, 2).contiguous(), v.transpose(1, 2)
        out = attention_heads_first(q, k, v, heads_first_out=heads_first_out, window=(None, 0), deterministic=True)
        assert out.is_contiguous()
        return out.transpose(1, 2) if heads_first_out else out

    assert_same(transposed(*inputs), layer(*inputs))
    assert_same(gradients(transposed, inputs), gradients(layer, inputs))


@pytest.mark.parametrize("with_sinks", [False, True])
def test_gradients_of_each_sample_by_torch_func(fast_device, with_sinks):
    q, k, v = tensors(fast_device, torch.float32, 3, 9, 12)
    sinks = torch.randn(2, device=fast_device) if with_sinks else None
    gradient = torch.func.grad(lambda one: tw.attention(one[None], k[:1], v[:1], sinks=sinks).square().sum())
    torch.testing.assert_close(torch.func.vmap(gradient)(q), torch.stack([gradient(one) for one in q]))
