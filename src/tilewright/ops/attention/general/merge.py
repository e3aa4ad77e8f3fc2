"""Joins the results of programs or tiles that each took a share of the same queries' keys."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright.ops.attention.call import AttentionCall, by_rows
from tilewright.ops.attention.general.scores import MINUS_INFINITY, finite, nonzero
from tilewright.runtime.triton_kernel import follow_previous_kernel, triton_kernel
from tilewright.runtime.triton_view import View, at, view

MOST_CHANNELS = 256  # of one program


class Merge:
    """`launch` takes a `workspace` and the outputs. It is compiled for `most_splits`, so that no length matters."""

    def __init__(
        self, call: AttentionCall, outputs: list[Tensor], splits: int, most_splits: int, skips_empty: bool = False
    ) -> None:
        out = by_rows(outputs[0], call.heads_first_out)
        batch, queries, heads, v_dim = out.shape
        self._shapes = (batch, queries, heads, splits, v_dim), (batch, heads, queries, splits, 2)
        parts, statistics = self.workspace(out)
        block_v_dim = min(triton.next_power_of_2(v_dim), MOST_CHANNELS)
        self.launch = merge_splits.prepare(
            out.device,
            (batch * heads * queries, triton.cdiv(v_dim, block_v_dim)),
            parts=view(parts),
            statistics=statistics,
            out=view(out),
            lse=outputs[1] if call.return_lse else None,
            queries=queries,
            heads=heads,
            splits=splits,
            V_DIM=v_dim,
            BLOCK_V_DIM=block_v_dim,
            BLOCK_SPLITS=most_splits,
            SKIPS_EMPTY=skips_empty,
            num_warps=max(most_splits // 16, 1),
        )

    def workspace(self, like: Tensor) -> list[Tensor]:
        """Each split's output, not normalized; and for each of its rows, what was subtracted and the sum."""
        return [like.new_empty(size=shape, dtype=torch.float32) for shape in self._shapes]


@triton_kernel(lengths=["queries", "heads", "splits"])
def merge_splits(
    parts: View,
    statistics: tl.tensor,
    out: View,
    lse: tl.tensor | None,
    queries: tl.tensor,
    heads: tl.tensor,
    splits: tl.tensor,
    V_DIM: tl.constexpr,
    BLOCK_V_DIM: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    SKIPS_EMPTY: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    follow_previous_kernel(OVERLAP)
    row = tl.program_id(0)
    sequence, head, query = row // queries // heads, row // queries % heads, row % queries
    split, channel = tl.arange(0, BLOCK_SPLITS), tl.program_id(1) * BLOCK_V_DIM + tl.arange(0, BLOCK_V_DIM)
    maxima = tl.load(statistics + (row * splits + split) * 2, split < splits, other=MINUS_INFINITY)
    totals = tl.load(statistics + (row * splits + split) * 2 + 1, split < splits, other=0.0)
    is_written = maxima != MINUS_INFINITY if SKIPS_EMPTY else split < splits  # skipping delays the next load
    in_parts = is_written[:, None] & (channel[None, :] < V_DIM)
    values = tl.load(at(parts, (sequence, query, head, split[:, None], channel[None, :])), in_parts, other=0.0)

    largest = tl.max(maxima)
    weights = tl.exp(maxima - finite(largest))
    total = nonzero(tl.sum(totals * weights))
    merged = tl.div_rn(tl.sum(values * weights[:, None], 0), total)
    tl.store(at(out, (sequence, query, head, channel)), merged, channel < V_DIM)
    if lse is not None:
        tl.store(lse + row, largest + tl.log(total), tl.program_id(1) == 0)
