"""The host's side of `TiledView` in tiled_view.cuh, which explains its five axes."""

import math
import struct
from dataclasses import replace

import torch

from tilewright.runtime.encoded_map import EncodedMap
from tilewright.runtime.tensor_map import ALIGNMENT, TensorMap

PANEL_COLUMNS = 64
FAR = 2**30


def can_tile(tensor: torch.Tensor) -> bool:
    """Whether the coordinates fit 32 bits, as they do for any tensor under 32 GB."""
    step, _, _, ends = _steps(tensor)
    return ends < 2**31 and step < 2**64 // FAR and _stride(tensor, 1) < 2**64 // FAR


def tiled_view(tensor: torch.Tensor, rows: int) -> EncodedMap:
    """Of a (batch, sequence, heads, dim) tensor of halves."""
    plain = TensorMap(tensor, (1, rows, 1, PANEL_COLUMNS), swizzle=2 * PANEL_COLUMNS)._descriptor
    (batch, _, heads, dim), row_bytes = tensor.shape, _stride(tensor, 1)
    step, batch_steps, row_steps, ends = _steps(tensor)
    windowed = replace(
        plain,
        shape=(FAR + 1, ends, heads, FAR, dim),
        byte_strides=(2**64 // FAR - row_bytes, step, _stride(tensor, 2), row_bytes),
        box=(1, 1, 1, rows, PANEL_COLUMNS),
        element_strides=(1,) * 5,
    )
    return EncodedMap(tensor, windowed, followed_by=struct.pack("Iii", batch, batch_steps, row_steps))


def _steps(tensor: torch.Tensor) -> tuple[int, int, int, int]:
    """The bytes of one step, the steps of a batch and of a row, and how many places the window can end at."""
    batch_bytes, row_bytes = _stride(tensor, 0), _stride(tensor, 1)
    step = math.gcd(batch_bytes, row_bytes) or ALIGNMENT
    last = (tensor.shape[0] - 1) * batch_bytes + tensor.shape[1] * row_bytes
    return step, batch_bytes // step, row_bytes // step, last // step + 1


def _stride(tensor: torch.Tensor, axis: int) -> int:
    return tensor.stride(axis) * tensor.element_size() if tensor.shape[axis] > 1 else 0
