import torch

from tilewright.ops import checks
from tilewright.ops.rope import reference
from tilewright.runtime.registration import Operator


def rope(
    x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, positions: torch.Tensor, *, interleaved: bool = False
) -> torch.Tensor:
    """Rotary position embedding of x, (..., heads, dim), at `positions`, which broadcast to its leading axes.

    The tables are (max_position, rotary_dim / 2), and channels past rotary_dim pass through. Channel i turns with
    channel i + rotary_dim / 2 or, if `interleaved`, 2i with 2i + 1.
    """
    checks.require_tensor("x", x)
    checks.require_axes("x", x, "heads", "dim")
    checks.require_beside("cos", cos, "x", x, checks.FLOATS)
    checks.require_beside("sin", sin, "cos", cos)
    checks.require_shape("cos", cos, max_position=None, pairs=None)
    checks.require_same_shape("sin", sin, "cos", cos)
    if cos.shape[0] == 0 or not 0 < 2 * cos.shape[1] <= x.shape[-1]:
        raise ValueError(
            f"cos has shape {tuple(cos.shape)}; it needs at least one row, and from 1 to {x.shape[-1] // 2} columns: "
            f"one for each pair of x's {x.shape[-1]} channels that turns"
        )
    checks.require_beside("positions", positions, "x", x, checks.INDICES)
    tokens = x.shape[:-2]
    aligned = zip(reversed(positions.shape), reversed(tokens), strict=False)
    if positions.dim() > len(tokens) or any(size != 1 and size != wanted for size, wanted in aligned):
        raise ValueError(f"positions has shape {tuple(positions.shape)}; it must broadcast to {tuple(tokens)}")
    return ROPE(x, cos, sin, positions, bool(interleaved))


ROPE = Operator(
    "rope(Tensor x, Tensor cos, Tensor sin, Tensor positions, bool interleaved) -> Tensor",
    outputs=lambda x, *_: x.new_empty(x.shape),
    reference=reference.rope,
    kernel="tilewright.ops.rope.kernel:launch",
)
