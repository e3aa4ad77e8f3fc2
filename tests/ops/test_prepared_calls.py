"""A repeated call is prepared once. That must not show in any result."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import oracle
import tilewright as tw
from op_calls import calls
from oracle_gradients import gradients
from tilewright.ops.swiglu import kernel as swiglu
from tilewright.runtime import prepared
from tilewright.runtime.triton_kernel import TritonKernel
from tilewright.runtime.tuning.tunable import Blocking

each_op = pytest.mark.parametrize("name", ["rms_norm", "rope", "swiglu", "deformable_attention", "linear"])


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
