from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import oracle
import tilewright as tw
from tilewright.ops.linear import dispatch, fp8_kernel
from tilewright.ops.linear.api import fused_linear_for, runs_in_fp8
from tilewright.ops.linear.epilogue import Norm, Residual, Rotation, SwiGlu
from tilewright.ops.linear.gemm_kernel import Gemm
from tilewright.ops.linear.quantized import pack, unpack
from tilewright.ops.linear.weight import Cut, Weight, cut_out, stack

each_format = pytest.mark.parametrize("format", ["fp8", "fp8-block", "int8", "int4", "mxfp4"])


def floats(device, *shapes, dtype=torch.float16):
    return [torch.randn(shape, device=device, dtype=dtype) / 4 for shape in shapes]


def check(result, naive, x, weight, *others):
    """The truth has the weight's exact values, and PyTorch has them in x's dtype."""
    truth = naive(*oracle.widened([x, weight.dequantize(torch.float64), *others]))
    oracle.assert_within_twice(result, truth, naive(x, weight.dequantize(x.dtype), *others))


@each_format
@pytest.mark.parametrize("leading", [(), (2, 9), (130,), (0,)], ids=str)
def test_matches_the_oracle(device, dtype, format, leading):
    x, weight, bias = floats(device, (*leading, 328), (136, 328), (136,), dtype=dtype)
    weight = tw.quantize(weight, format)
    check(result := tw.linear(x, weight, bias), oracle.linear, x, weight, bias)
    assert torch.equal(result, tw.linear(x, weight, bias))


@given(
    st.sampled_from(["fp8", "int8", "int4"]),
    st.integers(1, 40),
    st.integers(30, 70),
    st.integers(1, 300),
    st.integers(1, 150),
)
def test_any_sizes_and_groups(device, format, tokens, features, width, group_size):
    torch.manual_seed(0)
    x, weight = floats(device, (tokens, width, 2), (features, width))
    weight = tw.quantize(weight, format, group_size)
    check(tw.linear(x[..., 1], weight), oracle.linear, x[..., 1], weight)


@each_format
def test_the_kernel_unpacks_to_the_same_bits(kernel_device, dtype, format):
    weight = tw.quantize(floats(kernel_device, (2, 130, 300))[0], format)
    assert torch.equal(weight.dequantize(dtype), weight.dequantize(torch.float64).float().to(dtype))


@pytest.mark.parametrize("format", ["int8", "int4"])
def test_with_and_without_zeros(device, format):
    x, weight = floats(device, (3, 256), (40, 256))
    weight = tw.quantize(weight, format, 64)
    zeros = torch.randint(2**weight.bits, (40, 4), device=device, dtype=torch.uint8) if weight.zeros is None else None
    weight = replace(weight, zeros=zeros)
    check(tw.linear(x, weight), oracle.linear, x, weight)


@pytest.mark.parametrize("tokens", [1, 20, 130])
def test_the_prologues_and_epilogues(device, dtype, tokens, monkeypatch):
    monkeypatch.setattr(dispatch, "SLAB_BYTES", 2**14)
    x, gate_up, data, scale, residual = floats(
        device, (tokens, 200), (tokens, 400), (96, 200), (200,), (tokens, 96), dtype=dtype
    )
    linear, weight = fused_linear_for(x), tw.quantize(data, "int4")

    def added(gate_up, data, residual):
        return residual + oracle.linear(oracle.swiglu(*gate_up.chunk(2, -1)), data)

    def gated(x, data, scale):
        return oracle.swiglu(*oracle.linear(oracle.rms_norm(x, scale), data).chunk(2, -1))

    check(
        linear(gate_up, Weight(weight), before=SwiGlu(), then=Residual(residual.clone())),
        added,
        gate_up,
        weight,
        residual,
    )
    check(linear(x, Weight(weight), before=Norm(scale, 1e-6), then=SwiGlu()), gated, x, weight, scale)


@pytest.mark.parametrize("format", [None, "fp8-block"])
def test_the_gemm_norms_rotates_and_caches(kernel_device, format):
    x, data, scale, angles = floats(kernel_device, (5, 160), (4 * 48, 160), (160,), (9, 24))
    tables = angles.float().cos(), angles.float().sin(), torch.tensor([8, 0, 3, 5, 1], device=kernel_device)
    caches, slots = x.new_zeros(2, 2, 4, 1, 48), torch.tensor([7, 0, 2, 3, 5], device=kernel_device)
    weight = tw.quantize(data, format) if format else data
    q = Gemm(32, 128, 4, 3).launch(x, Weight(weight), norm=Norm(scale, 1e-6), then=Rotation(*tables, slots, *caches))

    def naive(x, data, scale, *tables):
        heads = oracle.linear(oracle.rms_norm(x, scale), data).unflatten(1, (4, 48))
        return torch.cat([oracle.rope(heads[:, :3], *tables), heads[:, 3:]], 1).flatten(1)

    result, values = torch.cat([q, *caches.view(2, 8, 48)[:, slots]], 1), weight.dequantize(x.dtype) if format else data
    oracle.assert_accurate(result, naive, x, values, scale, *tables)
    assert not caches.view(2, 8, 48)[:, [1, 4, 6]].any()


@pytest.mark.parametrize("before", ["nothing", "norm", "swiglu"])
def test_each_token_is_rounded_to_fp8_under_its_own_scale(kernel_device, before):
    wide, scale = floats(kernel_device, (5, 544), (272,))
    wide[1] *= 30
    wide[2] = 0
    x = wide[:, :272]
    given, prologue, truth = {
        "nothing": (x, None, x.double()),
        "norm": (x, Norm(scale, 1e-6), oracle.rms_norm(x.double(), scale)),
        "swiglu": (wide, SwiGlu(), oracle.swiglu(*wide.double().chunk(2, -1))),
    }[before]
    codes, scales = fp8_kernel.rounded_tokens(given, prologue, groups=3)
    torch.testing.assert_close(scales[:5].double(), truth.abs().amax(1, True).expand(5, 3) / 448, rtol=1e-5, atol=1e-30)
    errors = (codes.double() * scales[:, :1])[:5] - truth
    assert (errors.abs() <= 1.001 * torch.maximum(truth.abs() / 16, scales[:5, :1] / 1024)).all()


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["fp8", "fp8-block"])
def test_fp8_tensor_cores_lose_little_beyond_the_rounding_of_x(dtype, format):
    x, data, bias = floats("cuda", (131, 14336), (384, 14336), (384,), dtype=dtype)
    uneven = 0.5 + torch.rand(3, 112, device="cuda").repeat_interleave(128, 0).repeat_interleave(128, 1)
    weight = Weight(tw.quantize(data * uneven, format), bias, fp8_activations=True)
    if not runs_in_fp8(x, weight):
        pytest.skip("this card, CUDA version or dtype has no such product")
    (codes, scales), values = fp8_kernel.rounded_tokens(x, None, 1), weight.data.dequantize(torch.float64)
    truth, own = (oracle.linear(inputs, values, bias) for inputs in (x.double(), (codes.double() * scales)[:131]))
    errors = [oracle.row_errors(result, truth).max() for result in (fused_linear_for(x)(x, weight), own)]
    assert errors[0] <= 1.1 * errors[1]


@each_format
@given(st.integers(0, 200), st.integers(0, 250), st.booleans())
def test_cutting_and_stacking_keep_the_values(format, row, column, scattered):
    torch.manual_seed(0)
    weight = tw.quantize(torch.randn(260, 256), format, 32 if format in ("int4", "int8") else None)
    values, groups = weight.dequantize(), None
    if scattered:  # the same weight, with its columns shuffled
        order = torch.randperm(256)
        values, groups = values[:, order], order // weight.group_size
        codes = unpack(weight.data).byte() if weight.bits == 4 else weight.data
        weight = replace(weight, data=pack(codes[:, order]) if weight.bits == 4 else codes[:, order])
    rows, columns = (slice(row, 230), slice(230, 260)), slice(column, 253)
    (stacked,) = stack([cut_out(weight, Cut(260, 256, part, columns), groups) for part in rows])
    assert torch.equal(stacked.dequantize(), values[row:, columns])
    x = torch.randn(2, 253 - column)
    torch.testing.assert_close(tw.linear(x, stacked), x @ values[row:, columns].T, atol=1e-4, rtol=0)


def test_x_and_the_bias_have_gradients(fast_device, dtype):
    x, weight, bias, incoming = floats(fast_device, (2, 3, 160), (48, 160), (48,), (2, 3, 48), dtype=dtype)
    weight = tw.quantize(weight, "int4")
    compiled = torch.compile(lambda x, bias: tw.linear(x, weight, bias), fullgraph=True, backend="aot_eager")
    for linear in (lambda x, bias: tw.linear(x, weight, bias), compiled):
        leaves = x.clone().requires_grad_(), bias.clone().requires_grad_()
        x_gradient, bias_gradient = torch.autograd.grad(linear(*leaves), leaves, incoming)
        check(x_gradient, torch.matmul, incoming, weight)
        oracle.assert_accurate(bias_gradient, lambda incoming: incoming.sum((0, 1)), incoming)


def test_explain_names_the_kernel(kernel_device):
    x, weight = floats(kernel_device, (200, 64), (32, 64))
    assert "Gemm(" in str(tw.explain(tw.linear, x[:4], tw.quantize(weight, "int8")))
    assert "Cublas(" in str(tw.explain(tw.linear, x, tw.quantize(weight, "int8")))


@pytest.mark.parametrize(
    ("shape", "message"), [((3, 5), r"\(3, 5\); it must be .*width=4"), ((2, 3, 4), r"\(2, 3, 4\)")]
)
def test_a_weight_of_the_wrong_shape_is_named(shape, message):
    with pytest.raises(ValueError, match=f"weight has shape {message}"):
        tw.linear(torch.ones(4), tw.quantize(torch.ones(shape), "int4"))
