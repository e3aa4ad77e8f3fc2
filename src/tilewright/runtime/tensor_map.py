"""Descriptors that tell the TMA unit how a tensor lies in memory."""

import ctypes
from collections.abc import Sequence

import torch
from cuda.bindings import driver

from tilewright.hardware.driver import check
from tilewright.runtime.launch import DeviceContext

ALIGNMENT = 16  # bytes, of the address and of every stride but the last
_DESCRIPTOR_BYTES = 128
_DATA_TYPES = {torch.float16: "FLOAT16", torch.bfloat16: "BFLOAT16"}


def can_describe(tensor: torch.Tensor) -> bool:
    """Whether TMA can address this view as it is."""
    offsets = (tensor.data_ptr(), *_byte_strides(tensor)[:-1])
    return tensor.stride(-1) == 1 and all(offset % ALIGNMENT == 0 for offset in offsets)


def _byte_strides(tensor: torch.Tensor) -> list[int]:
    """Torch lets an axis of one element have any stride; the driver does not."""
    sizes_and_strides = zip(tensor.shape, tensor.stride(), strict=True)
    return [stride * tensor.element_size() if size > 1 else ALIGNMENT for size, stride in sizes_and_strides]


class TensorMap:
    """Describes `tensor` as boxes of shape `box`, both in torch's axis order, in the 128-byte swizzle."""

    def __init__(self, tensor: torch.Tensor, box: Sequence[int]) -> None:
        self._address, self._context = tensor.data_ptr(), DeviceContext(tensor.get_device())
        with self._context:
            encoded = driver.cuTensorMapEncodeTiled(
                getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{_DATA_TYPES[tensor.dtype]}"),
                tensor.dim(),
                self._address,
                [driver.cuuint64_t(size) for size in reversed(tensor.shape)],
                [driver.cuuint64_t(stride) for stride in reversed(_byte_strides(tensor)[:-1])],
                [driver.cuuint32_t(size) for size in reversed(box)],
                [driver.cuuint32_t(1)] * tensor.dim(),
                driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
                driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
                driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        self._descriptor = check(encoded, "describing a tensor to the TMA unit")
        self.argument = (ctypes.c_char * _DESCRIPTOR_BYTES).from_address(self._descriptor.getPtr())

    def point_at(self, address: int) -> None:
        """Moves the map to another tensor of the same shape and strides, which is far cheaper than a new map."""
        if address != self._address:
            if driver.cuTensorMapReplaceAddress(self._descriptor, address)[0]:  # as in a thread with no context yet
                with self._context:
                    check(driver.cuTensorMapReplaceAddress(self._descriptor, address), "moving a tensor map")
            self._address = address
