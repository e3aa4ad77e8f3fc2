"""Has the driver turn a `TensorMap` into the 128 bytes that a kernel takes."""

import ctypes
from dataclasses import replace
from typing import Any

import torch
from cuda.bindings import driver

from tilewright.hardware.driver import check
from tilewright.runtime.device import gpu_of
from tilewright.runtime.launch import DeviceContext
from tilewright.runtime.tensor_map import Descriptor, TensorMap, require_tma
from tilewright.runtime.tile_map import row_ends

_DESCRIPTOR_BYTES, _ALIGNMENT = 128, 64
# On Blackwell, drivers can set bit 85 in the map of a small tensor, and its loads then fault now and then. NVIDIA's
# release notes (595.71.05) say to clear it. The driver's version does not tell whether it has the fault.
_BLACKWELL, _SMALL_BYTES = (10, 11, 12), 128 * 1024
_FAULTY_BYTE, _FAULTY_BIT = divmod(85, 8)


def encode(fields: Descriptor) -> tuple[Any, Any]:
    """The driver's own (status, result), with no check of ours before it."""

    def choice(kind: Any, prefix: str, size: int) -> Any:
        return getattr(
            kind, f"CU_TENSOR_MAP_{prefix}{size}B" if size else f"CU_TENSOR_MAP_{prefix.removesuffix('L2_')}NONE"
        )

    fill = "NAN_REQUEST_ZERO_FMA" if fields.nan_fill else "NONE"
    return driver.cuTensorMapEncodeTiled(
        getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{fields.data_type.upper()}"),
        len(fields.shape),
        fields.address,
        [driver.cuuint64_t(size) for size in reversed(fields.shape)],
        [driver.cuuint64_t(stride) for stride in reversed(fields.byte_strides or (0,))],  # never a null pointer
        [driver.cuuint32_t(side) for side in reversed(fields.box)],
        [driver.cuuint32_t(step) for step in reversed(fields.element_strides)],
        choice(driver.CUtensorMapInterleave, "INTERLEAVE_", fields.interleave),
        choice(driver.CUtensorMapSwizzle, "SWIZZLE_", fields.swizzle),
        choice(driver.CUtensorMapL2promotion, "L2_PROMOTION_L2_", fields.l2_promotion),
        getattr(driver.CUtensorMapFloatOOBfill, f"CU_TENSOR_MAP_FLOAT_OOB_FILL_{fill}"),
    )


class EncodedMap:
    """A descriptor of a tensor as a kernel's argument. It does not keep the tensor alive.

    `followed_by` is the rest of a struct that starts with the map.
    """

    def __init__(self, tensor: torch.Tensor, descriptor: Descriptor, followed_by: bytes = b"") -> None:
        require_tma(tensor.device)
        self._address, self._context = descriptor.address, DeviceContext(tensor.get_device())
        with self._context:
            encoded = check(encode(descriptor), f"encoding {descriptor}")
        size = _DESCRIPTOR_BYTES + len(followed_by) + -len(followed_by) % _ALIGNMENT
        memory = ctypes.create_string_buffer(size + _ALIGNMENT)
        self.argument = (ctypes.c_char * size).from_buffer(memory, -ctypes.addressof(memory) % _ALIGNMENT)
        self.argument.raw = ctypes.string_at(encoded.getPtr(), _DESCRIPTOR_BYTES) + followed_by
        self._encoded = driver.CUtensorMap(ctypes.addressof(self.argument))
        self._is_affected = gpu_of(tensor.device).capability[0] in _BLACKWELL and descriptor.span_bytes < _SMALL_BYTES
        if self._is_affected:
            self._clear_faulty_bit()

    @classmethod
    def of(cls, tensor_map: TensorMap, *, as_tiles: bool = False) -> "EncodedMap":
        """The map's own, encoded once. `as_tiles` gives the `TileMap` of tile.cuh."""
        if as_tiles not in tensor_map._encoded:
            tensor, whole, rest = tensor_map.tensor, tensor_map._descriptor, b""
            if as_tiles:
                columns, ends = row_ends(tensor)
                trimmed = replace(whole, shape=(*whole.shape[:-1], columns or 1))  # with no columns it is not used
                rest = cls(tensor, trimmed).argument.raw + ends
            tensor_map._encoded[as_tiles] = cls(tensor, whole, followed_by=rest)
        return tensor_map._encoded[as_tiles]

    def point_at(self, address: int) -> None:
        """Moves the map to another tensor of the same shape and strides, which is far cheaper than a new map."""
        if address != self._address:
            if driver.cuTensorMapReplaceAddress(self._encoded, address)[0]:  # as in a thread with no context yet
                with self._context:
                    check(driver.cuTensorMapReplaceAddress(self._encoded, address), "moving a tensor map")
            if self._is_affected:
                self._clear_faulty_bit()
            self._address = address

    def _clear_faulty_bit(self) -> None:
        ctypes.c_uint8.from_buffer(self.argument, _FAULTY_BYTE).value &= ~(1 << _FAULTY_BIT)
