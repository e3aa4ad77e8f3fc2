"""Random cases of linear: plain, quantized, and with what a decoder fuses into it."""

from dataclasses import replace
from unittest import mock

import torch
import torch.nn.functional as F

import oracle
import tilewright as tw
from random_cases.case import HALVES
from random_cases.layers import check
from random_cases.pool import FEWEST_ELEMENTS
from tilewright.ops.linear.api import fused_linear_for
from tilewright.ops.linear.epilogue import Norm, Residual, Rotation, SwiGlu
from tilewright.ops.linear.weight import Weight
from tilewright.ops.linear.wide import gemm as wide_gemm
from tilewright.ops.linear.wide.gemm import WideGemm
from tilewright.runtime.device import gpu_of

FORMATS = ("int4", "fp8", "mxfp4", "fp8-block", "int8")
BATCHES = [(1, 1), (2, 2), (3, 8), (9, 16), (33, 64), (65, 128), (129, 256)]  # each takes one kernel


def linear(case):
    """The widths of a range take the same number of the GEMV's steps."""
    dtype, tokens = case.dtype(), case.in_turn((1,), (2,), (), (1, 1), (2, 1), None)
    width = case.size(*case.fixed.choice([(1, 31), (32, 255), (257, 511), (1024, 1024), (2049, 2559), (4097, 4607)]))
    tokens = (case.length(1, 3), case.length(3, 40)) if tokens is None else tokens
    features = case.size(FEWEST_ELEMENTS, case.most(300, 40))
    inputs = [case.floats((*tokens, width), dtype), case.floats((features, width), dtype)]
    inputs += [case.floats([features], dtype)] if case.chance(0.5) else []
    check(case, tw.linear, F.linear, inputs, backward=width >= FEWEST_ELEMENTS)


def quantized(case):
    """Half of the variants have whole groups of columns, as the Hopper GEMM needs."""
    format, whole = case.in_turn(*FORMATS), case.chance(0.5)
    case.tidy |= whole
    dtype, tokens = case.dtype(HALVES) if whole else case.dtype(), case.length(*case.fixed.choice(BATCHES))
    width = (
        128 * case.fixed.randint(1, case.most(9, 2))
        if whole
        else case.size(*case.fixed.choice([(33, 127), (1025, 1100)]))
    )
    weight = weights(case, (case.size(FEWEST_ELEMENTS, case.most(300, 70)), width), dtype, format)
    check(
        case,
        lambda x, bias: tw.linear(x, weight, bias),
        lambda x, bias: F.linear(x, values_of(weight, x.dtype), bias),
        [case.floats((tokens, width), dtype), case.floats(weight.shape[:1], dtype)],
    )


def wide(case):
    """The GEMM for many tokens, on so few SMs that a block takes several tiles."""
    config = case.in_turn(*(WideGemm(*shape) for shape in ((256, 2, 1), (192, 1, 1), (96, 1, 3), (128, 1, 2))))
    case.patches.enter_context(tw.reserve_sms(gpu_of(case.device).sm_count - 2))
    case.patches.enter_context(mock.patch.multiple(wide_gemm, default_config=lambda call: config, BUSY=0))
    fused(case, batches=[(257, 700)], formats=[None, None, None, "int4"], widths=[840, 1024])


def fused(case, batches=BATCHES, formats=(*FORMATS, None, None, None, None), widths=(128, 352, 1024)):
    """As a decoder calls it, on contiguous tensors."""
    fixed, kind = case.fixed, case.in_turn("gated", "rotated", "added")
    dtype, format = case.dtype(HALVES), fixed.choice(formats)
    tokens, width = case.length(*fixed.choice(batches[: case.most(None, 4)])), fixed.choice(widths)
    heads, kv_heads, dim = fixed.choice([1, 4]), fixed.choice([1, 2]), fixed.choice([48, 64, 128])
    features = (heads + 2 * kv_heads) * dim if kind == "rotated" else 16 * fixed.randint(4, case.most(70, 6))

    def floats(*shape, written=False):
        return case.floats(shape, dtype, layouts=["dense"], written=written)

    x, matrix = floats(tokens, width), weights(case, (features, width), dtype, format, ["dense"])
    bias, scale = floats(features) if case.chance(0.3) else None, floats(width) if kind != "added" else None

    norm = None if scale is None else Norm(scale, 1e-6)
    if norm and case.chance(0.5):  # the projection before may begin it
        earlier = Weight(weights(case, (width, width), dtype, None, ["dense"]))
        x = fused_linear_for(x)(x, earlier, then=Residual(floats(tokens, width, written=True), norm))

    def ours(then):
        return fused_linear_for(x)(x, Weight(matrix, bias), before=norm, then=then)

    def compare(result, then):
        inputs = [each if scale is None else oracle.rms_norm(each, scale) for each in (x.double(), x)]
        case.assert_close(
            "out", result, *(then(oracle.linear(each, values_of(matrix, each.dtype), bias)) for each in inputs)
        )

    if kind == "gated":
        activation = fixed.choice([SwiGlu(), SwiGlu(gelu=True), SwiGlu(limit=1.5)])
        compare(
            ours(activation), lambda y: oracle.gated(y, "gelu_tanh" if activation.gelu else "silu", activation.limit)
        )
    elif kind == "added":
        residual = floats(tokens, features, written=True)
        before = residual.clone()
        compare(ours(Residual(residual)), lambda y: y + before)
    else:
        angles, slots = torch.randn(48, dim // 2), torch.randperm(720)[:tokens]
        tables = [
            case.place(each, ["dense"]) for each in (angles.cos(), angles.sin(), torch.randint(48, [tokens]).int())
        ]
        caches = [case.place(torch.zeros(45, 16, kv_heads, dim, dtype=dtype), ["dense"], written=True) for _ in "kv"]
        norms = (Norm(floats(dim), 1e-6), Norm(floats(dim), 1e-6)) if case.chance(0.4) else None

        def rotated(y):
            q, k, v = y.unflatten(1, (-1, dim)).split([heads, kv_heads, kv_heads], 1)
            q, k = (oracle.rms_norm(q, norms[0].weight), oracle.rms_norm(k, norms[1].weight)) if norms else (q, k)
            return torch.cat([oracle.rope(q, *tables), oracle.rope(k, *tables), v], 1)

        q = ours(Rotation(*tables, case.place(slots.int(), ["dense"]), *caches, norms)).view(tokens, heads, dim)
        stored = torch.cat(caches, 2).flatten(0, 1)
        compare(torch.cat([q, stored[slots]], 1), rotated)
        assert not stored.index_fill(0, slots.to(case.device), 0).any(), "a slot of no token was written"


def weights(case, shape, dtype, format, layouts=None):
    """A matrix or a stack, whose products with normal inputs are about as large as they."""
    values = (torch.randn(shape) / shape[-1] ** 0.5).to(dtype)
    if format is None:
        return case.place(values, layouts)
    packed = tw.quantize(values, format, case.fixed.choice([None, None, 32, 64]) if "int" in format else None)
    return replace(packed, **{name: case.place(tensor, ["dense"]) for name, tensor in packed.tensors().items()})


def values_of(weight, dtype):
    return weight.to(dtype) if isinstance(weight, torch.Tensor) else weight.dequantize(dtype)
