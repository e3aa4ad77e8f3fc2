"""How Triton kernels round to e4m3 and widen it. They take such a cache as integers: older cards lack the type."""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from tilewright.ops.cache.layout import FP8_LARGEST
from tilewright.runtime.triton_kernel import INTERPRETED

_LARGEST, _NAN = tl.constexpr(FP8_LARGEST), tl.constexpr(0x7F)
# Each takes two pairs, and widens the two bytes that `prmt` picks. ptxas keeps one `prmt` for both uses of the first.
_BY_INSTRUCTION = """{
    .reg .b32 sorted; .reg .b16 even, odd;
    prmt.b32 sorted, $1, 0, 0x3120;
    mov.b32 {even, odd}, sorted;
    cvt.rn.f16x2.e4m3x2 $0, %s;
}"""
# With one more bit before its exponent, e4m3 is a float16 that is 2^8 too small. That bit is set for NaN, by a carry.
_BY_SHIFTS = """{
    .reg .b32 high, size, carry, sign, gain;
    prmt.b32 high, $1, 0, %s;
    and.b32 sign, high, 0x80008000;
    and.b32 size, high, 0x7F007F00;
    add.u32 carry, size, 0x01000100;
    and.b32 carry, carry, 0x80008000;
    or.b32 size, size, carry;
    shr.u32 size, size, 1;
    or.b32 size, size, sign;
    mov.b32 gain, 0x5C005C00;
    mul.f16x2 $0, size, gain;
}"""
BY_INSTRUCTION = tl.constexpr((_BY_INSTRUCTION % "even", _BY_INSTRUCTION % "odd"))
BY_SHIFTS = tl.constexpr((_BY_SHIFTS % "0x2200", _BY_SHIFTS % "0x3210"))


@triton.jit
def rounded(x: tl.tensor, scale: float) -> tl.tensor:
    """The byte nearest to `x / scale`, ties to even. It saturates, so only NaN gives NaN."""
    x = tl.div_rn(x.to(tl.float32), scale)
    size = tl.minimum(tl.abs(x), _LARGEST)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)  # drops 20 bits; the biases are 127 and 7
    subnormal = (size + 2.0**14).to(tl.int32, bitcast=True) & 0xF  # the sum's last place is 2^-9, as e4m3's is
    code = tl.where(x == x, tl.where(size < 2.0**-6, subnormal, normal), _NAN)
    return (code | x.to(tl.int32, bitcast=True) >> 24 & 0x80).to(tl.uint8)


@triton.jit
def widened(pairs: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The even and the odd channels, exactly, in float16, from the int16 that holds each two."""
    if INTERPRETED:  # which runs no assembly
        even, odd = _interpreted(pairs), _interpreted(pairs >> 8)
    elif cuda_capability_geq(8, 9):
        even, odd = assembled(pairs, BY_INSTRUCTION)
    else:
        even, odd = assembled(pairs, BY_SHIFTS)
    return even, odd


@triton.jit
def assembled(pairs: tl.tensor, CODE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    even = tl.inline_asm_elementwise(CODE[0], "=r,r", [pairs], tl.float16, is_pure=True, pack=2)
    odd = tl.inline_asm_elementwise(CODE[1], "=r,r", [pairs], tl.float16, is_pure=True, pack=2)
    return even, odd


@triton.jit
def _interpreted(code: tl.tensor) -> tl.tensor:
    small = ((code & 0x80) << 8 | (code & 0x7F) << 7).to(tl.int16).to(tl.float16, bitcast=True)
    return tl.where(code & _NAN == _NAN, float("nan"), small * 256).to(tl.float16)
