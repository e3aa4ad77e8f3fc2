"""Runs an op on the local shards of DTensors. Their module takes a second to import, so it loads with the first one."""

import math
from collections.abc import Callable
from typing import Any

import torch


def is_distributed(value: object) -> bool:
    return type(value).__name__ == "DTensor"


def on_shards(op: Callable[..., Any], leader: Any, *operands: Any, whole_axes: int) -> Any:
    """For an op that needs only the last `whole_axes` axes whole, and whose results differ from `leader` only in those.

    The other operands broadcast from the right, and may be None. They are sharded as `leader` is.
    """
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    if not all(x is None or is_distributed(x) for x in operands):
        raise TypeError("one tensor is a DTensor, so the others must be too")
    mesh, given = leader.device_mesh, [x for x in operands if x is not None]
    # For each axis of the mesh, the tensors' axis that it shards, counted from the right.
    axes = [each.dim % leader.dim() - leader.dim() if isinstance(each, Shard) else None for each in leader.placements]

    def can_stay_sharded(axis: int | None) -> bool:
        if axis is None or axis >= -whole_axes:
            return False
        size, shards = leader.shape[axis], math.prod([mesh.size(i) for i, each in enumerate(axes) if each == axis])
        # Grouped heads stay with their group only if both counts divide evenly.
        return all(_size(x, axis) in (1, size) or _size(x, axis) % shards == size % shards == 0 for x in given)

    kept = [axis if can_stay_sharded(axis) else None for axis in axes]

    def placements(x: Any, shared: Any) -> list[Any]:
        return [
            Replicate() if axis is None else Shard(x.dim() + axis) if x is leader or _spans(x, leader, axis) else shared
            for axis in kept
        ]

    def local(x: Any) -> torch.Tensor:
        """Each rank holds a part of the gradient of what all the shards share."""
        return x.redistribute(mesh, placements(x, Replicate())).to_local(grad_placements=placements(x, Partial()))

    def distributed(shard: torch.Tensor) -> Any:
        shape = (*leader.shape[:-whole_axes], *shard.shape[-whole_axes:])
        strides = _strides_like(shard, shape)
        return DTensor.from_local(shard, mesh, placements(leader, None), shape=torch.Size(shape), stride=strides)

    results = op(local(leader), *[None if x is None else local(x) for x in operands])
    return tuple(map(distributed, results)) if isinstance(results, tuple) else distributed(results)


def _size(x: torch.Tensor, axis: int) -> int:
    return x.shape[axis] if -axis <= x.dim() else 1


def _spans(x: torch.Tensor, leader: torch.Tensor, axis: int) -> bool:
    return -axis <= x.dim() and (x.shape[axis] > 1 or leader.shape[axis] == 1)


def _strides_like(shard: torch.Tensor, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Of the whole tensor, with its axes in the order that the shard's have in memory."""
    strides = shard.stride()
    order = sorted(range(shard.dim()), key=lambda axis: (-strides[axis], shard.shape[axis] == 1))
    return tuple(math.prod([shape[inner] for inner in order[order.index(axis) + 1 :]]) for axis in range(shard.dim()))
