"""`sort` and `topk`: the public functions, their references in plain PyTorch, and their operators."""

import torch

from tilewright.ops import checks
from tilewright.runtime.registration import Operator

DTYPES = (*checks.NUMBERS, torch.bool)
aten = torch.ops.aten  # which stays torch's own when someone patches one of our functions over torch's


def sort(x: torch.Tensor, dim: int = -1, descending: bool = False, *, stable: bool = True) -> torch.return_types.sort:
    """As `torch.sort`: the values and their indices, with NaN the largest and the two zeros equal.

    It is always stable, which also serves a caller written for torch who says that it need not be.
    """
    checks.require_tensor("x", x, DTYPES)
    if not isinstance(descending, bool):
        raise TypeError(f"descending must be a bool, not {type(descending).__name__}")
    values, indices = SORT(*checks.with_axis(x, dim), descending)
    return torch.return_types.sort((values, indices) if x.dim() else (values[0], indices[0]))


def topk(x: torch.Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> torch.return_types.topk:
    """The `k` largest values along `dim` and their indices. Of equal values the lowest index leads.

    They are always sorted, which also serves a caller written for torch who says that they need not be.
    """
    checks.require_tensor("x", x, DTYPES)
    rows, axis = checks.with_axis(x, dim)
    k = checks.require_integer("k", k, 0, rows.shape[axis])
    if not isinstance(largest, bool):
        raise TypeError(f"largest must be a bool, not {type(largest).__name__}")
    values, indices = TOPK(rows, k, axis, largest)
    return torch.return_types.topk((values, indices) if x.dim() else (values.squeeze(), indices.squeeze()))


def _sort_reference(x: torch.Tensor, dim: int, descending: bool) -> list[torch.Tensor]:
    return [result.contiguous() for result in aten.sort.stable(x, stable=True, dim=dim, descending=descending)]


def _topk_reference(x: torch.Tensor, k: int, dim: int, largest: bool) -> list[torch.Tensor]:
    """Torch's top-k breaks ties anyhow. So this takes enough to hold all that tie with the k-th, and sorts those."""
    keys, length, count = x.byte() if x.dtype == torch.bool else x, x.shape[dim], k
    while True:
        count = min(2 * count, length)
        values, columns = aten.topk(keys, count, dim, largest)
        if count in (0, length):
            break
        kth, last = values.select(dim, k - 1), values.select(dim, -1)
        if not ((kth == last) | (kth.isnan() & last.isnan())).any():
            break
        count *= 8
    columns = _sort_reference(columns, dim, descending=False)[0]
    order = _sort_reference(x.gather(dim, columns), dim, descending=largest)[1]
    indices = columns.gather(dim, order.narrow(dim, 0, k))
    return [x.gather(dim, indices), indices]


def _topk_outputs(x: torch.Tensor, k: int, dim: int, largest: bool) -> list[torch.Tensor]:
    shape = (*x.shape[:dim], k, *x.shape[dim + 1 :])
    return [x.new_empty(shape), x.new_empty(shape, dtype=torch.int64)]


SORT = Operator(
    "sort(Tensor x, int dim, bool descending) -> Tensor[]",
    outputs=lambda x, dim, descending: [x.new_empty(x.shape), x.new_empty(x.shape, dtype=torch.int64)],
    reference=_sort_reference,
    kernel="tilewright.ops.sort.launcher:launch",
)
TOPK = Operator(
    "topk(Tensor x, SymInt k, int dim, bool largest) -> Tensor[]",
    outputs=_topk_outputs,
    reference=_topk_reference,
    kernel="tilewright.ops.sort.launcher:launch_topk",
)
