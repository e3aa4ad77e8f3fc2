"""Integers that compare as torch orders the values, and words that hold such a key above its column."""

import torch
import triton
import triton.language as tl


def key_dtype(x: torch.Tensor) -> torch.dtype:
    return torch.int64 if x.element_size() == 8 else torch.int32


@triton.constexpr_function
def greatest(dtype: tl.dtype) -> int:
    """Of the signed integers as wide as `dtype`."""
    return 2 ** (dtype.primitive_bitwidth - 1) - 1


@triton.constexpr_function
def integer_like(dtype: tl.dtype) -> tl.dtype:
    return tl.dtype(f"int{dtype.primitive_bitwidth}")


@triton.jit
def ordered_key(values: tl.tensor) -> tl.tensor:
    """The two zeros are equal, and so are all NaNs, above infinity. A key needs no more bits than its value."""
    KEY: tl.constexpr = tl.int64 if values.dtype.primitive_bitwidth == 64 else tl.int32
    if values.dtype.is_floating():
        bits = values.to(integer_like(values.dtype), bitcast=True).to(KEY)
        magnitude = bits & greatest(values.dtype)
        wide = values.to(tl.float32) if values.dtype.primitive_bitwidth == 16 else values
        keys = tl.where(wide != wide, greatest(values.dtype), tl.where(bits < 0, -magnitude, magnitude))
    else:
        keys = values.to(KEY)
    return keys


@triton.jit
def pack(keys: tl.tensor, columns: tl.tensor, WORD: tl.constexpr) -> tl.tensor:
    """No two words of a row are equal, and the column breaks ties: so any sort of them is a stable one."""
    return (keys.to(WORD) << WORD.primitive_bitwidth // 2) | columns.to(WORD)


@triton.jit
def column_of(words: tl.tensor) -> tl.tensor:
    return words.to(tl.uint32 if words.dtype.primitive_bitwidth == 64 else tl.uint16).to(tl.int64)
