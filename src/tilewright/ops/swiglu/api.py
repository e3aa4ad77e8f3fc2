"""SwiGLU: the public function, its gradients, its reference in plain PyTorch, and its operators."""

from typing import Any

import torch

from tilewright.ops import checks
from tilewright.runtime.prepared import checked_when_prepared
from tilewright.runtime.registration import Operator


def swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    """`silu(gate) * up`, computed in float32 and rounded once."""
    if not checked_when_prepared(gate):
        check(gate, up)
    return SWIGLU(gate, up)


def check(gate: torch.Tensor, up: torch.Tensor) -> None:
    checks.require_tensor("gate", gate)
    checks.require_beside("up", up, "gate", gate)
    checks.require_axes("gate", gate, "width")
    checks.require_same_shape("up", up, "gate", gate)


class _WithGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        out = SWIGLU(gate, up)
        ctx.save_for_backward(gate, up)
        return out

    @staticmethod
    def backward(ctx: Any, out_gradient: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(SWIGLU_BACKWARD(out_gradient, *ctx.saved_tensors))


def _reference(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return torch.ops.aten.silu.default(gate.float()).mul_(up).to(gate.dtype).contiguous()


def _reference_backward(out_gradient: torch.Tensor, gate: torch.Tensor, up: torch.Tensor) -> list[torch.Tensor]:
    gradients, gates = out_gradient.float(), gate.float()
    gate_gradient = torch.ops.aten.silu_backward(gradients * up, gates)
    up_gradient = gradients * torch.ops.aten.silu.default(gates)
    return [gate_gradient.to(gate.dtype).contiguous(), up_gradient.to(up.dtype).contiguous()]


SWIGLU = Operator(
    "swiglu(Tensor gate, Tensor up) -> Tensor",
    outputs=lambda gate, up: gate.new_empty(gate.shape),
    reference=_reference,
    kernel="tilewright.ops.swiglu.kernel:forward",
    gradients=_WithGradients,
)
SWIGLU_BACKWARD = Operator(
    "swiglu_backward(Tensor out_gradient, Tensor gate, Tensor up) -> Tensor[]",
    outputs=lambda _, gate, up: [gate.new_empty(gate.shape), up.new_empty(up.shape)],
    reference=_reference_backward,
    kernel="tilewright.ops.swiglu.kernel:backward",
)
