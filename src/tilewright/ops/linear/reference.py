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


class UnfusedLinear:
    """A `FusedLinear` out of the other ops' references, which it finds once for all its calls."""

    def __init__(self, like: torch.Tensor) -> None:
        self._rms_norm, self._rope, self._swiglu = (op.implementation(like) for op in (RMS_NORM, ROPE, SWIGLU))

    def __call__(
        self, x: torch.Tensor, weight: Weight, *, norm: Norm | None = None, then: Epilogue | None = None
    ) -> torch.Tensor:
        if norm is not None:
            (x,) = self._rms_norm(x, norm.weight, norm.eps, None)
        out = linear(x, weight.data, weight.bias)
        match then:
            case Residual(residual):
                return residual.add_(out)
            case SwiGlu():
                gate, up = out.chunk(2, -1)
                return self._swiglu(gate, up)
            case Rotation():
                return self._rotate_and_cache(out, then)
        return out

    def _rotate_and_cache(self, qkv: torch.Tensor, rotation: Rotation) -> torch.Tensor:
        kv_heads, dim = rotation.k_cache.shape[2:]
        qk, v = qkv.view(qkv.shape[0], -1, dim).tensor_split([-kv_heads], 1)
        if rotation.head_norms:
            parts = zip(qk.tensor_split([-kv_heads], 1), rotation.head_norms, strict=True)
            qk = torch.cat([self._rms_norm(part, norm.weight, norm.eps, None)[0] for part, norm in parts], 1)
        q, k = self._rope(qk, rotation.cos, rotation.sin, rotation.positions, False).tensor_split([-kv_heads], 1)
        slots = rotation.slots
        if min(slots.tolist()) < 0:
            slots, k, v = (tensor[rotation.slots >= 0] for tensor in (slots, k, v))
        store(rotation.k_cache.flatten(0, 1), rotation.v_cache.flatten(0, 1), (slots,), k, v)
        return q.flatten(1)
