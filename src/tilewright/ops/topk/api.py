import torch

from tilewright.ops import axes, checks
from tilewright.ops.topk import reference
from tilewright.runtime.registration import Operator


def topk(x: torch.Tensor, k: int, dim: int = -1, *, largest: bool = True) -> torch.return_types.topk:
    """The `k` largest values along `dim` and their indices, largest first. Of equal values the lowest index leads."""
    checks.require_tensor("x", x, axes.DTYPES)
    rows = axes.with_an_axis(x)
    axis = axes.checked(rows, dim)
    if not isinstance(k, (*checks.INTEGERS, torch.SymInt)):
        raise TypeError(f"k must be an int, not {type(k).__name__}")
    if not 0 <= k <= rows.shape[axis]:
        raise ValueError(f"k is {k}; it must be from 0 to {rows.shape[axis]}, the size of x's axis {dim}")
    if not isinstance(largest, bool):
        raise TypeError(f"largest must be a bool, not {type(largest).__name__}")
    values, indices = TOPK(rows, k if isinstance(k, int | torch.SymInt) else int(k), axis, largest)
    return torch.return_types.topk((values, indices) if x.dim() else (values.squeeze(), indices.squeeze()))


def _outputs(x: torch.Tensor, k: int, dim: int, largest: bool) -> list[torch.Tensor]:
    shape = (*x.shape[:dim], k, *x.shape[dim + 1 :])
    return [x.new_empty(shape), x.new_empty(shape, dtype=torch.int64)]


TOPK = Operator(
    "topk(Tensor x, SymInt k, int dim, bool largest) -> Tensor[]",
    outputs=_outputs,
    reference=reference.topk,
    kernel="tilewright.ops.topk.kernel:launch",
)
