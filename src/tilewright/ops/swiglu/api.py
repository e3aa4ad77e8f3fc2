from typing import Any

import torch

from tilewright.ops import checks
from tilewright.ops.swiglu import reference
from tilewright.runtime.registration import Operator


def swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    """`silu(gate) * up`, computed in float32 and rounded once."""
    checks.require_tensor("gate", gate)
    checks.require_beside("up", up, "gate", gate)
    checks.require_axes("gate", gate, "width")
    checks.require_same_shape("up", up, "gate", gate)
    return SWIGLU(gate, up)


class _WithGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(gate, up)
        return SWIGLU(gate, up)

    @staticmethod
    def backward(ctx: Any, out_gradient: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(SWIGLU_BACKWARD(out_gradient, *ctx.saved_tensors))


SWIGLU = Operator(
    "swiglu(Tensor gate, Tensor up) -> Tensor",
    outputs=lambda gate, up: gate.new_empty(gate.shape),
    reference=reference.swiglu,
    kernel="tilewright.ops.swiglu.kernel:launch",
    gradients=_WithGradients,
)
SWIGLU_BACKWARD = Operator(
    "swiglu_backward(Tensor out_gradient, Tensor gate, Tensor up) -> Tensor[]",
    outputs=lambda _, gate, up: [gate.new_empty(gate.shape), up.new_empty(up.shape)],
    reference=reference.swiglu_backward,
    kernel="tilewright.ops.swiglu.backward_kernel:launch",
)
