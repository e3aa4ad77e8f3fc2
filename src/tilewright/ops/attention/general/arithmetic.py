"""As accurate as PyTorch's, where Triton's own would not be."""

import triton
import triton.language as tl

from tilewright.runtime.triton_kernel import INTERPRETED


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Near 0, where the quotient would lose its digits, by the series."""
    square, decay = x * x, tl.exp(-2 * tl.abs(x))
    series = 21844 / 6081075 + square * (-929569 / 638512875)
    series = 62 / 2835 + square * (-1382 / 155925 + square * series)
    series = -1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * series))
    quotient = (1 - decay) / (1 + decay)
    return tl.where(square < 0.25, x + x * square * series, tl.where(x < 0, -quotient, quotient))


@triton.jit
def dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if a.dtype.is_fp32():  # summed term by term, which stays as accurate as PyTorch only over short runs
        RUNS: tl.constexpr = a.shape[1] // 16
        left, right = a.reshape(a.shape[0], RUNS, 16).permute(1, 0, 2), b.reshape(RUNS, 16, b.shape[1])
        product = tl.sum(tl.dot(left, right, input_precision="ieee"), 0)
    elif INTERPRETED:  # which multiplies the bits of bfloat16 as if they were integers
        product = tl.dot(a.to(tl.float32), b.to(tl.float32), input_precision="ieee")
    else:
        product = tl.dot(a, b)
    return product


@triton.jit
def add_dot(total: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """`total + a @ b`, with a rounded to b's dtype. In float32 the sum must not be folded into the product's chain."""
    product = dot(a.to(b.dtype), b)
    return tl.fma(total, 1.0, product) if b.dtype.is_fp32() else total + product
