"""Hopper's tensor memory accelerator from Python."""

from tilewright.ops.tma.api import broadcast, copy, gather_tiles, multicast_mask, reduce, transpose
from tilewright.runtime.tensor_map import TensorMap

__all__ = ["TensorMap", "broadcast", "copy", "gather_tiles", "multicast_mask", "reduce", "transpose"]
