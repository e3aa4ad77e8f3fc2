"""A repeated call is prepared once. That must not show in any result."""

import gc
import itertools
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import oracle
import tilewright as tw
from op_calls import calls
from oracle_gradients import gradients
from tilewright.ops.attention import operators
from tilewright.ops.attention.call import AttentionCall
from tilewright.ops.swiglu import kernel as swiglu
from tilewright.runtime import prepared
from tilewright.runtime.triton_kernel import TritonKernel
from tilewright.runtime.tuning.tunable import Blocking

each_op = pytest.mark.parametrize("name", ["rms_norm", "rope", "swiglu", "deformable_attention", "linear"])
OPTIONS = {"causal": [True], "scale": [0.1, 1], "softcap": [1, 2.5, None], "window": [(3, 1)]}


def both_passes(name, function, tensors):
    count = 1 if name == "rope" else len(tensors)
    out = function(*tensors)
    return out, *gradients(lambda *trained: function(*trained, *tensors[count:]), tensors[:count], [out])


def on_the_reference(name, function, tensors):
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("TRITON_INTERPRET", raising=False)
        return both_passes(name, function, [tensor.cpu() for tensor in tensors])


def assert_right(name, function, tensors):
    found = [result.cpu() for result in both_passes(name, function, tensors)]
    for result, expected in zip(found, on_the_reference(name, function, tensors), strict=True):
        assert (result - expected).norm() <= 1e-5 * expected.norm()


def misaligned(x):
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


def strided(x):
    return x.new_empty((*x.shape, 2))[..., 0].copy_(x)


@each_op
def test_later_calls_may_differ_in_addresses_alignment_strides_and_shapes(kernel_device, name):
    for length, relaid in [(4, torch.clone), (4, misaligned), (4, strided), (5, torch.clone)]:
        for _ in range(2):
            function, tensors = calls(kernel_device, torch.float32, length)[name]
            assert_right(name, function, [relaid(tensor) for tensor in tensors])


def test_later_calls_may_differ_in_options_and_are_still_checked(kernel_device):
    x, weight = torch.randn(3, 32, device=kernel_device), torch.randn(32, device=kernel_device)
    for eps in (0.5, 0.5, 2.0):
        oracle.assert_accurate(tw.rms_norm(x, weight, eps), oracle.rms_norm, x, weight, eps)
    with pytest.raises(ValueError, match=r"weight has shape \(31,\)"):
        tw.rms_norm(x, weight[1:], 0.5)
    with pytest.raises(ValueError, match="weight is on meta"):
        tw.rms_norm(x, weight.to("meta"), 0.5)
    with pytest.raises(TypeError, match=r"weight must be a torch\.Tensor, not ndarray"):
        tw.rms_norm(x, weight.cpu().numpy(), 0.5)


@each_op
def test_it_keeps_no_tensor_alive(kernel_device, name):
    function, tensors = calls(kernel_device, length=7)[name]
    references = [weakref.ref(tensor) for tensor in (*tensors, *both_passes(name, function, tensors))]
    del tensors
    gc.collect()
    assert not any(reference() is not None for reference in references)


def test_a_winner_that_arrives_later_is_used(kernel_device, monkeypatch, tmp_path):
    gate, blocks, prepare = torch.randn(2, 40, device=kernel_device), [], TritonKernel.prepare

    def noted(*arguments, **keywords):
        blocks.append(keywords["BLOCK"])
        return prepare(*arguments, **keywords)

    with monkeypatch.context() as patch:
        patch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
        patch.setattr(TritonKernel, "prepare", noted)
        swiglu.forward.forget()
        assert torch.equal(tw.swiglu(gate, gate), tw.swiglu(gate, gate))
        swiglu.forward.keep(swiglu.SwigluCall(gate, gate), Blocking(256, 1), seconds=1e-6)
        assert torch.equal(tw.swiglu(gate, gate), tw.swiglu(gate, gate))
    swiglu.forward.forget()
    assert blocks == [1024, 256]


def test_the_launchers_that_it_keeps_are_bounded():
    alive = weakref.WeakSet()

    def prepare(_):
        alive.add(launcher := lambda _: None)
        return launcher

    op = prepared.Prepared(prepare)
    for option in range(3 * prepared.MOST_LAUNCHERS):
        op(option)
    assert 0 < len(alive) <= prepared.MOST_LAUNCHERS


@pytest.mark.gpu
@each_op
def test_a_repeat_goes_straight_to_the_driver(name, monkeypatch):
    function, tensors = calls("cuda", torch.float32)[name]
    both_passes(name, function, tensors)
    monkeypatch.delattr(TritonKernel, "launch")
    monkeypatch.delattr(tw.Kernel, "launch")
    assert_right(name, *calls("cuda", torch.float32)[name])


@pytest.mark.gpu
def test_threads_share_a_prepared_call_each_on_its_own_stream():
    def work(gate):
        with torch.cuda.stream(torch.cuda.Stream()):
            results = torch.stack([tw.swiglu(gate, gate) for _ in range(500)])
            return results.cpu()

    gates = torch.randn(4, 8, 64, device="cuda")
    expected = tw.swiglu(gates, gates).cpu()
    with ThreadPoolExecutor(4) as pool:
        assert all((found == rows).all() for found, rows in zip(pool.map(work, gates), expected, strict=True))


@pytest.fixture
def eager_device(kernel_device, monkeypatch):
    """Only GPU tensors are recorded with their launchers, so the interpreter has to be sent that way."""
    if kernel_device == "cpu":
        monkeypatch.setattr(operators.ATTENTION, "_gradients", operators.record_eagerly)
    return kernel_device


def attention_inputs(device):
    return [torch.randn(1, 9, 2, 16, device=device, dtype=torch.float16) for _ in range(4)]


def through_the_operators(q, k, v, d_out, **options):
    return gradients(lambda *x: tw.attention(*x, return_lse=True, **options)[0], (q, k, v), [d_out])


def test_attention_in_training_follows_what_autograd_hands_it(eager_device):
    hooks = torch.autograd.graph.saved_tensors_hooks

    def biased():
        bias = torch.randn(9, device=eager_device)
        return {"score_mod": lambda score, b, h, i, j: score + bias[j]}

    for relaid, saved, options in [
        (torch.clone, torch.clone, {}),
        (torch.clone, torch.clone, {}),
        (strided, torch.clone, {}),
        (torch._neg_view, torch.clone, {}),
        (lambda x: torch._efficientzerotensor(x.shape, dtype=x.dtype, device=x.device), torch.clone, {}),
        (torch.clone, misaligned, {}),
        (torch.clone, torch.clone, {"causal": True, "dropout": 0.5, "seed": torch.tensor([3], device=eager_device)}),
        (torch.clone, torch.clone, biased()),
        (torch.clone, torch.clone, biased()),
    ]:
        *tensors, d_out = attention_inputs(eager_device)
        d_out, leaves = relaid(d_out), [x.requires_grad_() for x in tensors]
        with hooks(torch.Tensor.detach, saved):
            out = tw.attention(*leaves, **options)
        assert out.grad_fn.name() == "_EagerBackward"
        found = torch.autograd.grad(out, leaves, d_out)
        torch.testing.assert_close(found, through_the_operators(*tensors, d_out, **options))


def test_a_repeat_in_training_follows_its_tensors_and_options(kernel_device):
    cases = [(torch.clone, options) for options in ({}, {"causal": True}, {"scale": 0.1}, {"window": (3, 1)})]
    cases += [(relaid, {}) for relaid in (strided, misaligned, torch._neg_view, torch.Tensor.float)]
    for relaid, options in [case for case in cases for _ in range(2)]:
        *tensors, d_out = map(relaid, attention_inputs(kernel_device))
        leaves = [x.requires_grad_() for x in tensors]
        out = tw.attention(*leaves, **options)
        torch.testing.assert_close(out, tw.attention(*leaves, return_lse=True, **options)[0])
        found = torch.autograd.grad(out, leaves, d_out)
        torch.testing.assert_close(found, through_the_operators(*tensors, d_out, **options))


def test_layers_that_take_turns_in_training_are_each_checked_once(kernel_device, monkeypatch):
    q, k, v, _ = (x.requires_grad_() for x in attention_inputs(kernel_device))
    layers = [(q, k.detach(), v), (q, k, v), (strided(q), k, v)]
    for tensors in layers:
        tw.attention(*tensors, dropout=0.1)
    monkeypatch.setattr(AttentionCall, "with_options", lambda *_: pytest.fail("a repeat took the long way"))
    assert all(tw.attention(*tensors, dropout=0.1).requires_grad for tensors in layers)


def test_a_repeat_of_attention_follows_its_tensors_and_options(kernel_device):
    cases = [(torch.clone, {name: value}) for name, values in OPTIONS.items() for value in values]
    cases += [(relaid, {}) for relaid in (torch.clone, strided, misaligned, torch._neg_view, torch.Tensor.float)]
    for relaid, options in [case for case in cases for _ in range(2)]:
        q, k, v, _ = attention_inputs(kernel_device)
        v = relaid(v)
        tensors = q.to(v.dtype), k.to(v.dtype), v
        oracle.assert_accurate(tw.attention(*tensors, **options), oracle.attention, *tensors, **options)


def test_a_repeat_of_attention_is_recorded_only_when_it_should_be(kernel_device):
    q, k, v, _ = attention_inputs(kernel_device)
    for mode, trained in itertools.product((torch.enable_grad, torch.no_grad, torch.inference_mode), (False, True) * 2):
        with mode():
            out, lse = tw.attention(q, k, v.requires_grad_(trained), return_lse=True)
            results = out, lse, tw.attention(q, k, v)
        assert {x.requires_grad for x in results} == {trained and mode is torch.enable_grad}


@pytest.mark.parametrize("relaid", [torch.clone, misaligned])
def test_one_tensor_may_be_q_k_and_v_of_a_repeat(kernel_device, monkeypatch, relaid):
    first, second, *_ = map(relaid, attention_inputs(kernel_device))
    tw.attention(first, first, first)
    monkeypatch.setattr(AttentionCall, "with_options", lambda *_: pytest.fail("a repeat took the long way"))
    oracle.assert_accurate(tw.attention(second, second, second), oracle.attention, second, second, second)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_repeat_of_attention_tells_other_kinds_of_tensor_apart(kernel_device):
    q, k, v, _ = attention_inputs(kernel_device)
    tw.attention(q, k, v)
    assert tw.attention(*(x.to("meta") for x in (q, k, v))).is_meta
    with pytest.raises(ValueError, match="k is on meta"):
        tw.attention(q, k.to("meta"), v)
    for other in (torch.nested.nested_tensor([v[0], v[0, :3]]), v.to_sparse()):
        with pytest.raises(RuntimeError):
            tw.attention(q, k, other)


def test_a_repeat_in_training_draws_a_seed_of_its_own(kernel_device):
    *tensors, d_out = attention_inputs(kernel_device)
    torch.manual_seed(1)
    found = [gradients(lambda *x: tw.attention(*x, dropout=0.5), tensors, [d_out]) for _ in range(3)]
    torch.manual_seed(1)
    torch.testing.assert_close(found, [through_the_operators(*tensors, d_out, dropout=0.5) for _ in range(3)])
    assert not torch.equal(found[1][0], found[2][0])


@pytest.mark.parametrize("trained", [False, True])
def test_a_repeat_of_attention_is_still_checked_counted_and_traced(kernel_device, trained):
    q, k, v, _ = (x.requires_grad_(trained) for x in attention_inputs(kernel_device))
    expected = tw.attention(q, k, v)
    with pytest.raises(ValueError, match="v has shape"):
        tw.attention(q, k, v[:, 1:])
    with FlopCounterMode(display=False) as counter:
        tw.attention(q, k, v)
    assert counter.get_total_flops() == 2 * (2 * 9 * 9) * 2 * 16
    traced = make_fx(lambda *x: tw.attention(*x), tracing_mode="symbolic")(q, k, v)
    torch.testing.assert_close(traced(q, k, v), expected)
    torch.testing.assert_close(torch.jit.trace(lambda *x: tw.attention(*x), (q, k, v))(q, k, v), expected)


def test_attention_in_training_takes_batched_gradients(eager_device):
    *tensors, d_out = attention_inputs(eager_device)
    leaves, d_outs = [x.requires_grad_() for x in tensors], torch.stack([d_out, d_out.flip(1)])
    out = tw.attention(*leaves)
    each = [torch.autograd.grad(out, leaves, d_out, retain_graph=True) for d_out in d_outs]
    found = torch.autograd.grad(out, leaves, d_outs, is_grads_batched=True)
    torch.testing.assert_close(found, tuple(map(torch.stack, zip(*each, strict=True))))


def test_batched_gradients_from_another_thread():
    """As on a GPU, where autograd has threads of its own, which know nothing of the caller's vmap."""
    x = torch.randn(1, 4, 2, 16, requires_grad=True)
    out, d_outs = tw.attention(x, x, x), torch.randn(3, *x.shape)
    expected = torch.autograd.grad(out, x, d_outs, is_grads_batched=True, retain_graph=True)[0]
    found = torch.autograd.grad(out, x, torch._add_batch_dim(d_outs, 0, 1))[0]
    torch.testing.assert_close(torch._remove_batch_dim(found, 1, 3, 0), expected)


@each_op
def test_batched_gradients_are_those_taken_one_by_one(fast_device, name):
    function, (first, *others) = calls(fast_device)[name]
    out = function(first.requires_grad_(), *others)
    d_outs = torch.stack([out.detach(), torch.ones_like(out)])
    each = [torch.autograd.grad(out, first, d_out, retain_graph=True)[0] for d_out in d_outs]
    torch.testing.assert_close(torch.autograd.grad(out, first, d_outs, is_grads_batched=True)[0], torch.stack(each))


def test_attention_in_training_keeps_no_tensor_alive(eager_device):
    *tensors, d_out = attention_inputs(eager_device)
    tw.attention(*(x.requires_grad_() for x in tensors), scale=0.37).backward(d_out)
    references = [weakref.ref(x) for x in (*tensors, d_out)]
    del tensors, d_out
    gc.collect()
    assert not any(reference() is not None for reference in references)


def test_a_backward_pass_alone_can_be_counted(eager_device):
    *tensors, d_out = attention_inputs(eager_device)
    out = tw.attention(*(x.requires_grad_() for x in tensors))
    out.backward(d_out, retain_graph=True)
    with FlopCounterMode(display=False) as counter:
        out.backward(d_out)
    assert counter.get_total_flops() == 2 * (2 * 9 * 9) * 5 * 16
