import torch

from tilewright.ops import axes, checks
from tilewright.ops.sort import reference
from tilewright.runtime.registration import Operator


def sort(x: torch.Tensor, dim: int = -1, *, descending: bool = False) -> torch.return_types.sort:
    """As `torch.sort(stable=True)`: the values and their indices, with NaN the largest and the two zeros equal."""
    checks.require_tensor("x", x, axes.DTYPES)
    if not isinstance(descending, bool):
        raise TypeError(f"descending must be a bool, not {type(descending).__name__}")
    rows = axes.with_an_axis(x)
    values, indices = SORT(rows, axes.checked(rows, dim), descending)
    return torch.return_types.sort((values, indices) if x.dim() else (values[0], indices[0]))


SORT = Operator(
    "sort(Tensor x, int dim, bool descending) -> Tensor[]",
    outputs=lambda x, dim, descending: [x.new_empty(x.shape), x.new_empty(x.shape, dtype=torch.int64)],
    reference=reference.sort,
    kernel="tilewright.ops.sort.launcher:launch",
)
