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


SWIGLU = Operator(
    "swiglu(Tensor gate, Tensor up) -> Tensor",
    outputs=lambda gate, up: gate.new_empty(gate.shape),
    reference=reference.swiglu,
    kernel="tilewright.ops.swiglu.kernel:launch",
)
