"""What the launchers of the CUDA attention kernels share."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from tilewright import planner
from tilewright.ops.attention import problem
from tilewright.ops.attention.arguments import INPUTS, Problem
from tilewright.ops.attention.call import Call
from tilewright.ops.attention.general import merge
from tilewright.runtime import tickets
from tilewright.runtime.device import gpu_of
from tilewright.runtime.launch import Launch, LoadedKernel
from tilewright.runtime.reservation import reserved_sms
from tilewright.runtime.tensor_view import StridedView
from tilewright.runtime.tuning import spills

MOST_SPLITS = 16
FEWEST_KEYS_TO_SPLIT = 2048  # or the merge would take as long as it saves
FEWEST_KEYS_PER_SPLIT = 512
SORTED_WAVES = 2  # see scheduler.cuh; more would balance no better, and crowd L2
_MASK = Call._fields.index("mask")


def split_count(call: Call, rows: int, blocks_per_sm: int) -> int:
    """Into how many parts the keys are cut, when tiles of so many rows would leave the card half empty."""
    most = call.likely_keys // FEWEST_KEYS_PER_SPLIT if call.likely_keys >= FEWEST_KEYS_TO_SPLIT else 1
    return planner.split_count(
        gpu_of(call.q.device),
        blocks=call.heads * call.likely_tiles(rows),
        blocks_per_sm=blocks_per_sm,
        most=min(most, MOST_SPLITS),
        reserved_sms=reserved_sms(),
    )


class Grid(NamedTuple):
    threads: int
    rows: int  # of a tile
    splits: int
    persistent: bool  # a block then loops over tiles, and may start before the previous kernel ends


class Plan:
    """All of a launch that depends only on shapes and strides. A call fills in the addresses.

    `views` describes q, k, v and perhaps the output to the kernel, as objects with an `argument` and a `point_at`.
    """

    def __init__(self, call: Call, kernel: LoadedKernel, grid: Grid, views: Callable[..., list[Any]]) -> None:
        spills.report(kernel.resources.spill_bytes)
        (out,) = problem.empty_outputs(call._replace(return_lse=False))
        batch, queries, heads, _ = self._out_shape = tuple(out.shape)
        self._lse_shape = (batch, heads, queries) if call.return_lse else None
        self._splits = grid.splits

        tiles = call.tiles(grid.rows) * heads * grid.splits
        at_once = planner.persistent_grid(
            gpu_of(out.device),
            tiles=tiles,
            blocks_per_sm=kernel.occupancy(grid.threads).blocks_per_sm,
            reserved_sms=reserved_sms(),
        )
        self._problem = described = Problem.of(call)
        described.out, described.splits = StridedView.of(out), grid.splits
        described.tiles, described.sorted_tiles = tiles, SORTED_WAVES * at_once
        # Tiles that all cost the same are dealt in turn.
        self._draws_tickets = (
            grid.persistent and tiles > at_once and (call.ragged or call.right is not None or call.left is not None)
        )

        self._views = views(call.q, call.k, call.v, out)
        self._out_view = self._views[3] if len(self._views) > 3 else described.out
        self._inputs = [(name, Call._fields.index(name)) for name in INPUTS if getattr(call, name) is not None]
        self._has_mask = call.mask is not None
        self._lock = threading.Lock()  # the arguments are ours until the driver has copied them
        arguments = [*(view.argument for view in self._views), described]
        blocks = at_once if grid.persistent else tiles
        self.launch = Launch(kernel, blocks, grid.threads, arguments, overlap=grid.persistent)

    def __call__(self, call: Sequence[Any]) -> list[torch.Tensor]:
        """Takes the fields of a `Call` as a plain tuple, which is quicker to come by."""
        q, described, views = call[0], self._problem, self._views
        outputs = [q.new_empty(size=self._out_shape)]  # by keyword, torch parses it faster
        with self._lock:
            views[0].point_at(q.data_ptr())
            views[1].point_at(call[1].data_ptr())
            views[2].point_at(call[2].data_ptr())
            self._out_view.point_at(outputs[0].data_ptr())
            for name, place in self._inputs:
                setattr(described, name, call[place].data_ptr())
            if self._has_mask:
                described.mask.point_at(call[_MASK].data_ptr())
            if self._lse_shape:
                outputs.append(q.new_empty(size=self._lse_shape, dtype=torch.float32))
                described.lse = outputs[1].data_ptr()
            if self._draws_tickets:
                counter = tickets.counter(q.device)
                described.tickets = counter.address
            if self._splits > 1:
                workspace = merge.workspace(outputs[0], self._splits)
                described.parts, described.statistics = (tensor.data_ptr() for tensor in workspace)
            self.launch()
        if self._splits > 1:
            merge.launch(workspace, MOST_SPLITS, *outputs)
        return outputs
