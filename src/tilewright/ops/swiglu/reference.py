import torch
import torch.nn.functional as F


def swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return F.silu(gate.float()).mul_(up).to(gate.dtype).contiguous()


def swiglu_backward(out_gradient: torch.Tensor, gate: torch.Tensor, up: torch.Tensor) -> list[torch.Tensor]:
    gradients, gates = out_gradient.float(), gate.float()
    gate_gradient = torch.ops.aten.silu_backward(gradients * up, gates)
    up_gradient = gradients * F.silu(gates)
    return [gate_gradient.to(gate.dtype).contiguous(), up_gradient.to(up.dtype).contiguous()]
