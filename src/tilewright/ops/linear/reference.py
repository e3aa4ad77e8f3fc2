from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from tilewright.ops.cache.reference import store
from tilewright.ops.linear.epilogue import Epilogue, Norm, Prologue, Residual, Rotation, SwiGlu
from tilewright.ops.linear.quantized import SLAB, QuantizedWeight, values_of
from tilewright.ops.linear.weight import Matrix, Weight
from tilewright.ops.norm.api import RMS_NORM
from tilewright.ops.rope.api import ROPE
from tilewright.runtime.registration import Function

# Without half-precision instructions, PyTorch multiplies several rows of halves three times slower than floats.
_HAS_INSTRUCTIONS = {
    torch.bfloat16: torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported(),
    torch.float16: torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_fp16_supported(),
    torch.float32: True,
}
ROWS_WORTH_WIDENING = 8
torch_linear = torch._C._nn.linear  # `F.linear`, over which a user may have patched ours


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    if _HAS_INSTRUCTIONS[x.dtype] or x.numel() < ROWS_WORTH_WIDENING * x.shape[-1]:
        return torch_linear(x, weight, bias)
    return torch_linear(x.float(), weight.float(), None if bias is None else bias.float()).to(x.dtype)


def quantized_linear(x: torch.Tensor, data: torch.Tensor, bias: torch.Tensor | None, *layout: Any) -> torch.Tensor:
    return product(x, QuantizedWeight(data, *layout), bias)


def product(x: torch.Tensor, matrix: Matrix, bias: torch.Tensor | None) -> torch.Tensor:
    if isinstance(matrix, torch.Tensor):
        return linear(x, matrix, bias)
    wide, slabs = x.float(), matrix.slabs(SLAB * (1 if x.shape[:-1].numel() < 128 else 4))
    out = torch.cat([torch_linear(wide, values_of(slab, torch.float32)) for _, slab in slabs], -1)
    return (out if bias is None else out.add_(bias)).to(x.dtype)


def gated(x: torch.Tensor, activation: SwiGlu) -> torch.Tensor:
    gate, up = x.float().tensor_split(2, -1)
    if activation.limit is None:
        gate = F.gelu(gate, approximate="tanh") if activation.gelu else torch.ops.aten.silu.default(gate)
        return gate.mul_(up).to(x.dtype)
    slope, _, limit, shift = activation.terms
    gate = gate.clamp(max=limit)
    return (gate * torch.sigmoid(slope * gate) * (up.clamp(-limit, limit) + shift)).to(x.dtype)


def prologue(x: torch.Tensor, before: Prologue | None, rms_norm: Function, gated: Function) -> torch.Tensor:
    if isinstance(before, Norm):
        return rms_norm(x, before.weight, before.eps, None)[0]
    return x if before is None else gated(x, before)


def project(
    x: torch.Tensor, weight: Weight, product: Callable[[torch.Tensor, Matrix, torch.Tensor | None], torch.Tensor]
) -> torch.Tensor:
    """By any weight, given the `product` with one matrix whose columns are in x's order."""
    outs, start = [], 0
    for matrix in weight.matrices:
        bias = None if weight.bias is None else weight.bias[start : (start := start + matrix.shape[0])]
        if isinstance(matrix, QuantizedWeight) and matrix.order is not None:
            outs.append(product(x.index_select(-1, matrix.order), matrix.as_stored(), bias))
        else:
            outs.append(product(x, matrix, bias))
    return torch.cat(outs, -1) if weight.below else outs[0]


class UnfusedLinear:
    """A `FusedLinear` out of the other ops' references, which it finds once for all its calls."""

    def __init__(self, like: torch.Tensor) -> None:
        self._rms_norm, self._rope = RMS_NORM.implementation(like), ROPE.implementation(like)

    def __call__(
        self, x: torch.Tensor, weight: Weight, *, before: Prologue | None = None, then: Epilogue | None = None
    ) -> torch.Tensor:
        x = prologue(x, before, self._rms_norm, gated)
        out = project(x, weight, product)
        match then:
            case Residual(residual):
                return residual.add_(out)
            case SwiGlu():
                return gated(out, then)
            case Rotation():
                return self.rotate_and_cache(out, then)
        return out

    def rotate_and_cache(self, qkv: torch.Tensor, rotation: Rotation, norms_v: bool = False) -> torch.Tensor:
        kv_heads, dim = rotation.k_cache.shape[2:]
        qk, v = qkv.view(qkv.shape[0], -1, dim).tensor_split([-kv_heads], 1)
        if rotation.head_norms:
            parts = zip(qk.tensor_split([-kv_heads], 1), rotation.head_norms, strict=True)
            qk = torch.cat([self._rms_norm(part, norm.weight, norm.eps, None)[0] for part, norm in parts], 1)
            if norms_v:
                v = self._rms_norm(v, v.new_ones(dim), rotation.head_norms[0].eps, None)[0]
        q, k = self._rope(qk, rotation.cos, rotation.sin, rotation.positions, False).tensor_split([-kv_heads], 1)
        slots = rotation.slots
        if min(slots.tolist()) < 0:
            slots, k, v = (tensor[rotation.slots >= 0] for tensor in (slots, k, v))
        store(
            rotation.k_cache.flatten(0, 1),
            rotation.v_cache.flatten(0, 1),
            (slots,),
            k,
            v,
            rotation.k_scale,
            rotation.v_scale,
        )
        return q.flatten(1)
