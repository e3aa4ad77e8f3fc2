"""`linear` with a prologue and an epilogue, for callers whose arguments are right by construction.

Nothing is checked: on a CPU, the checks are a noticeable part of a small model's decode step. Tracers and autograd do
not see these calls. The weights, tables, positions and slots must not be written by any kernel still running.
"""

import torch

from tilewright.ops.linear.api import LINEAR
from tilewright.ops.linear.fusion import Epilogue, Norm, Projection, Residual, Rotation, SwiGlu
from tilewright.ops.norm.api import RMS_NORM
from tilewright.ops.rope.api import ROPE
from tilewright.ops.swiglu.api import SWIGLU


class FusedLinear:
    """For matrices on the device of `like`."""

    def __init__(self, like: torch.Tensor) -> None:
        self._linear, self._norm, self._rope, self._swiglu = (
            op.implementation(like) for op in (LINEAR, RMS_NORM, ROPE, SWIGLU)
        )
        self._has_kernels = LINEAR.takes_kernel(like)

    def __call__(
        self, x: torch.Tensor, projection: Projection, norm: Norm | None = None, then: Epilogue | None = None
    ) -> torch.Tensor:
        if self._has_kernels:
            from tilewright.ops.linear import launcher

            if config := launcher.gemv_for(x, projection):
                if isinstance(then, Rotation) and then.head_norms:  # a program has too little of a head
                    return self._rotate(launcher.run_gemv(config, x, projection, norm, settled=True), then)
                return launcher.run_gemv(config, x, projection, norm, then, settled=True)
        if norm is not None:
            (x,) = self._norm(x, *norm, None)
        match then:
            case Residual(stream) if x.is_cuda and projection.bias is None:
                return stream.addmm_(x, projection.weight.T)
            case Residual(stream):
                return stream.add_(self._linear(x, *projection))
            case SwiGlu():
                return self._swiglu(*self._linear(x, *projection).chunk(2, -1))
            case Rotation():
                return self._rotate(self._linear(x, *projection), then)
        return self._linear(x, *projection)

    def _rotate(self, qkv: torch.Tensor, rotation: Rotation) -> torch.Tensor:
        if self._has_kernels:
            from tilewright.ops.linear import rotation_kernel

            return rotation_kernel.launch(qkv, rotation)
        kv_heads, dim = rotation.k_cache.shape[2:]
        qk, v = qkv.view(len(qkv), -1, dim).tensor_split([-kv_heads], 1)
        if rotation.head_norms:
            parts = zip(qk.tensor_split([-kv_heads], 1), rotation.head_norms, strict=True)
            qk = torch.cat([self._norm(part, *norm, None)[0] for part, norm in parts], 1)
        q, k = self._rope(qk, rotation.cos, rotation.sin, rotation.positions, False).tensor_split([-kv_heads], 1)
        rotation.k_cache.flatten(0, 1)[rotation.slots] = k  # only a graph has rows to spare, so none is negative
        rotation.v_cache.flatten(0, 1)[rotation.slots] = v
        return q.flatten(1)
