"""The GEMV: a program owns a few rows of the weight, and its lanes read along them 16 bytes at a time."""

import triton.language as tl

from tilewright.runtime.triton_kernel import follow_previous_kernel, line_starts, prefetch_to_l2, steps, triton_kernel
from tilewright.runtime.triton_view import Rows, View, at, row_of

PREFETCHED_LINES = tl.constexpr(64)  # of each row; prefetching all of a long row measured slower


@triton_kernel()
def gemv(
    x: Rows,
    weight: View,
    bias: View | None,
    out: Rows,
    features: tl.tensor,
    width: tl.tensor,
    TOKENS: tl.constexpr,
    BLOCK_FEATURES: tl.constexpr,
    STEP: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token = tl.arange(0, TOKENS)[:, None, None]
    feature = tl.program_id(0) * BLOCK_FEATURES + tl.arange(0, BLOCK_FEATURES)[None, :, None]
    if OVERLAP:
        columns = line_starts(weight, width, PREFETCHED_LINES)[None, None, :]
        prefetch_to_l2(at(weight, (tl.minimum(feature, features - 1), columns)))
    follow_previous_kernel(OVERLAP)

    products = tl.zeros([TOKENS, BLOCK_FEATURES, STEP], tl.float32)
    for start in steps(0, width, STEP):
        column = start + tl.arange(0, STEP)[None, None, :]
        weights = tl.load(
            at(weight, (feature, column)),
            mask=(feature < features) & (column < width),
            other=0.0,
            eviction_policy="evict_first",  # read once, where x is read by every program
        )
        inputs = tl.load(row_of(x, token, (column,)), mask=column < width, other=0.0)
        products += weights.to(tl.float32) * inputs.to(tl.float32)

    sums = tl.sum(products, 2, keep_dims=True)
    if bias is not None:
        sums += tl.load(at(bias, (feature,)), mask=feature < features).to(tl.float32)
    tl.store(row_of(out, token, (feature,)), sums, mask=feature < features)
