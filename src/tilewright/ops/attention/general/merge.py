"""Joins the results of programs or tiles that each took a share of the same queries' keys."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.runtime.triton_kernel import follow_previous_kernel, triton_kernel
from tilewright.runtime.triton_view import View, at, view

MINUS_INFINITY = tl.constexpr(float("-inf"))


class Workspace(NamedTuple):
    parts: torch.Tensor  # (batch, queries, heads, splits, v_dim), not normalized
    statistics: torch.Tensor  # (batch, heads, queries, splits, 2): what was subtracted from the scores, and the sum


def workspace(out: torch.Tensor, splits: int) -> Workspace:
    batch, queries, heads, v_dim = out.shape
    shapes = (batch, queries, heads, splits, v_dim), (batch, heads, queries, splits, 2)
    return Workspace(*(out.new_empty(shape, dtype=torch.float32) for shape in shapes))


def launch(shares: Workspace, most_splits: int, out: torch.Tensor, lse: torch.Tensor | None = None) -> None:
    """Compiled for `most_splits`, a power of two, so that no length matters."""
    batch, queries, heads, splits, v_dim = shares.parts.shape
    merge_splits.launch(
        out.device,
        (batch * heads * queries,),
        *(view(shares.parts), shares.statistics, view(out), lse, queries, heads, splits),
        V_DIM=v_dim,
        BLOCK_V_DIM=triton.next_power_of_2(v_dim),
        BLOCK_SPLITS=most_splits,
        num_warps=max(most_splits // 16, 1),
    )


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
    OVERLAP: tl.constexpr,
) -> None:
    follow_previous_kernel(OVERLAP)
    row = tl.program_id(0)
    sequence, head, query = row // queries // heads, row // queries % heads, row % queries
    split, channel = tl.arange(0, BLOCK_SPLITS), tl.arange(0, BLOCK_V_DIM)
    maxima = tl.load(statistics + (row * splits + split) * 2, split < splits, other=MINUS_INFINITY)
    totals = tl.load(statistics + (row * splits + split) * 2 + 1, split < splits, other=0.0)
    in_parts = (split[:, None] < splits) & (channel[None, :] < V_DIM)
    values = tl.load(at(parts, (sequence, query, head, split[:, None], channel[None, :])), in_parts, other=0.0)

    largest = tl.max(maxima)
    weights = tl.exp(maxima - finite(largest))
    total = nonzero(tl.sum(totals * weights))
    merged = tl.div_rn(tl.sum(values * weights[:, None], 0), total)
    tl.store(at(out, (sequence, query, head, channel)), merged, channel < V_DIM)
    if lse is not None:
        tl.store(lse + row, largest + tl.log(total))


@triton.jit
def finite(largest: tl.tensor) -> tl.tensor:
    """What to subtract from a row's scores: its maximum, unless every one is minus infinity."""
    return tl.where(largest == MINUS_INFINITY, 0.0, largest)


@triton.jit
def nonzero(total: tl.tensor) -> tl.tensor:
    """A row that saw no key then gives zeros, and a log-sum-exp of minus infinity."""
    return tl.where(total == 0, 1.0, total)
