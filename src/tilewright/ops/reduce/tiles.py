"""What a `combine` written for scalars can do to tiles: tuples of parts, each with the rows along its last axis."""

from types import SimpleNamespace
from typing import Any

import triton
import triton.language as tl

from tilewright.runtime.triton_kernel import INTERPRETED


@triton.jit
def combine_tiles(earlier: tl.tuple, later: tl.tuple, combine: tl.constexpr) -> tl.tuple:
    """Element by element, since `combine` may branch on its arguments."""
    if INTERPRETED:  # which has no map_elementwise, so it scans pairs
        pairs = [tl.join(earlier[i], later[i]) for i in range(len(later))]
        parts: tl.tuple = [tl.split(pair)[1] for pair in scan_tile(tuple(pairs), combine)]
    elif len(later) == 1:
        parts = (tl.map_elementwise(_boxed(combine).function, earlier[0], later[0]),)
    else:
        parts = tl.map_elementwise(_boxed(combine).function, *earlier, *later)
    return parts


@triton.jit
def scan_tile(parts: tl.tuple, combine: tl.constexpr) -> tl.tuple:
    return tl.associative_scan(parts, len(parts[0].shape) - 1, _boxed(combine).function)


@triton.jit
def last_column(part: tl.tensor) -> tl.tensor:
    """By a sum of integers, which keeps every bit."""
    bits = part.to(tl.core.get_int_dtype(part.dtype.primitive_bitwidth, False), bitcast=True)
    is_last = tl.arange(0, part.shape[1]) == part.shape[1] - 1
    return tl.sum(tl.where(is_last[None, :], bits, 0), 1, keep_dims=True).to(bits.dtype).to(part.dtype, bitcast=True)


@triton.jit
def fold_in_order(parts: tl.tuple, combine: tl.constexpr) -> tl.tuple:
    """`tl.reduce` swaps and interleaves its operands on a GPU; a scan keeps their order."""
    return [last_column(part) for part in scan_tile(parts, combine)]


@triton.jit
def fold_in_any_order(parts: tl.tuple, combine: tl.constexpr) -> tl.tuple:
    return (tl.reduce(parts[0], 1, _boxed(combine).function, keep_dims=True),)


@triton.constexpr_function
def _boxed(function: Any) -> SimpleNamespace:
    """Triton's scan refuses a function that came as an argument, but takes one that is an attribute."""
    return SimpleNamespace(function=function)
