"""What the kernel for dq leaves to the kernel for dk and dv about each query.

Each sequence begins a new block, and padding gives weights of 0, so they are read in aligned runs without a mask.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.attention.call import Call

BLOCK = 128  # a multiple of every step
_BLOCK = tl.constexpr(BLOCK)


class Statistics(NamedTuple):
    offsets: Any  # to subtract from its scores: the log-sum-exp in base 2 or, when recounted, their maximum
    deltas: Any  # d_out·out - d_lse
    shares: Any  # when recounted, one over the sum of the exponentials


def allocate(call: Call, recount: bool) -> Statistics:
    """Each is (heads, blocks, BLOCK)."""
    blocks = call.q.shape[0] * call.q.shape[1] // BLOCK + call.sequences + 1
    deltas = call.q.new_zeros((call.heads, blocks, BLOCK), dtype=torch.float32)
    return Statistics(torch.full_like(deltas, torch.inf), deltas, torch.zeros_like(deltas) if recount else None)


@triton.jit
def first_statistic(head: tl.tensor, blocks: tl.tensor, sequence: tl.tensor, earlier_queries: tl.tensor) -> tl.tensor:
    return (tl.cast(head, tl.int64) * blocks + earlier_queries // _BLOCK + sequence) * _BLOCK
