"""The host's side of `Problem` in problem.cuh."""

import ctypes
import math

from tilewright.ops.attention.call import Call
from tilewright.ops.attention.variant import Variant
from tilewright.runtime.tensor_view import StridedView

INPUTS = ("query_bounds", "key_bounds", "lengths", "starts", "block_table", "alibi_slopes", "sinks")
_COUNTS = ("sequences", "heads", "group", "queries", "keys", "v_dim", "pages", "table_stride", "slopes_stride")


class Problem(ctypes.Structure):
    _fields_ = (
        ("out", StridedView),
        ("mask", StridedView),
        *((name, ctypes.c_void_p) for name in ("lse", "parts", "statistics", "tickets", *INPUTS)),
        *((name, ctypes.c_int) for name in (*_COUNTS, "left", "right", "splits", "tiles", "sorted_tiles")),
        ("scale", ctypes.c_float),
        ("softcap", ctypes.c_float),
    )

    @classmethod
    def of(cls, call: Call) -> "Problem":
        """With the addresses, and how the work is cut up, left to fill in."""
        slopes, (left, right) = call.alibi_slopes, call.window
        return cls(
            mask=StridedView() if call.mask is None else StridedView.of(call.mask.transpose(1, 2)),
            sequences=call.sequences,
            heads=call.heads,
            group=call.group,
            queries=call.q.shape[1],
            keys=call.capacity,
            v_dim=call.v.shape[3],
            pages=call.k.shape[0],
            table_stride=0 if call.block_table is None else call.block_table.stride(0),
            slopes_stride=0 if slopes is None or len(slopes) == 1 else slopes.stride(0),
            left=left,
            right=right,
            scale=call.softmax_scale * (1 if Variant.of(call).changes_scores else math.log2(math.e)),
            softcap=call.softcap or 0,
        )
