"""How Triton kernels round to e4m3 and widen it. They take such a cache as integers: older cards lack the type."""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from tilewright.ops.cache.layout import FP8_LARGEST
from tilewright.runtime.triton_kernel import INTERPRETED

_LARGEST, _NAN = tl.constexpr(FP8_LARGEST), tl.constexpr(0x7F)
# Of two pairs: puts their first bytes in `even` and their second in `odd`. ptxas keeps one `prmt` for both halves.
_SORT = "{ .reg .b32 sorted; .reg .b16 even, odd; prmt.b32 sorted, $1, 0, 0x3120; mov.b32 {even, odd}, sorted;"
_WIDEN_EVEN, _WIDEN_ODD = (tl.constexpr(f"{_SORT} cvt.rn.f16x2.e4m3x2 $0, {half}; }}") for half in ("even", "odd"))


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
    if not INTERPRETED and cuda_capability_geq(8, 9):
        even = tl.inline_asm_elementwise(_WIDEN_EVEN, "=r,r", [pairs], tl.float16, is_pure=True, pack=2)
        odd = tl.inline_asm_elementwise(_WIDEN_ODD, "=r,r", [pairs], tl.float16, is_pure=True, pack=2)
    else:
        even, odd = _from_high_byte(pairs << 8), _from_high_byte(pairs)
    return even, odd


@triton.jit
def _from_high_byte(bits: tl.tensor) -> tl.tensor:
    """With a zero before its exponent, e4m3 is a float16 that is 2^8 too small."""
    small = (bits >> 1 & -0x4080).to(tl.int16).to(tl.float16, bitcast=True)  # the mask is 0xBF80
    return tl.where(bits & (_NAN << 8) == _NAN << 8, float("nan"), small * 256).to(tl.float16)
