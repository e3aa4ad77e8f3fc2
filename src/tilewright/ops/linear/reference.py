import torch

from tilewright.ops.cache.reference import store
from tilewright.ops.linear.epilogue import Epilogue, Norm, Residual, Rotation, SwiGlu
from tilewright.ops.linear.weight import Weight
from tilewright.ops.norm.api import RMS_NORM
from tilewright.ops.rope.api import ROPE
from tilewright.ops.swiglu.api import SWIGLU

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


def fused_linear(
    x: torch.Tensor, weight: Weight, *, norm: Norm | None = None, then: Epilogue | None = None
) -> torch.Tensor:
    out = linear(x if norm is None else _normed(x, norm), weight.data, weight.bias)
    match then:
        case Residual(residual):
            return residual.add_(out)
        case SwiGlu():
            gate, up = out.chunk(2, -1)
            return SWIGLU.implementation(x)(gate, up)
        case Rotation():
            return _rotate_and_cache(out, then)
    return out


def _normed(x: torch.Tensor, norm: Norm) -> torch.Tensor:
    return RMS_NORM.implementation(x)(x, norm.weight, norm.eps, None)[0]


def _rotate_and_cache(qkv: torch.Tensor, rotation: Rotation) -> torch.Tensor:
    kv_heads, dim = rotation.k_cache.shape[2:]
    qk, v = qkv.view(len(qkv), -1, dim).tensor_split([-kv_heads], 1)
    if rotation.head_norms:
        qk = torch.cat(list(map(_normed, qk.tensor_split([-kv_heads], 1), rotation.head_norms)), 1)
    qk = ROPE.implementation(qk)(qk, rotation.cos, rotation.sin, rotation.positions, False)
    q, k = qk.tensor_split([-kv_heads], 1)
    slots = rotation.slots
    if min(slots.tolist()) < 0:
        slots, k, v = (tensor[rotation.slots >= 0] for tensor in (slots, k, v))
    store(rotation.k_cache.flatten(0, 1), rotation.v_cache.flatten(0, 1), (slots,), k, v)
    return q.flatten(1)
