"""Descriptors that tell the TMA unit how a tensor lies in memory."""

import operator
from collections.abc import Sequence
from typing import Any, Literal

import torch

from tilewright.runtime.descriptor import ALIGNMENT, ELEMENT_BYTES, Descriptor
from tilewright.runtime.device import gpu_of

_RAW_TYPES = {1: "uint8", 2: "uint16", 4: "uint32", 8: "uint64"}


def can_describe(tensor: torch.Tensor) -> bool:
    """Whether TMA can address this view as it is."""
    offsets = (tensor.data_ptr(), *_byte_strides(tensor))
    return tensor.stride(-1) == 1 and all(offset % ALIGNMENT == 0 for offset in offsets)


def require_tma(device: torch.device) -> None:
    gpu = gpu_of(device)
    if gpu.capability < (9, 0):
        raise ValueError(
            f"TMA needs compute capability 9.0, and {gpu.name} has {gpu.capability[0]}.{gpu.capability[1]}"
        )


class TensorMap:
    """Describes `tensor` as boxes of shape `box`, in torch's order of axes. It validates on any device.

    `swizzle`, `interleave` and `l2_promotion` are in bytes, with 0 for none. `fill` is what a load brings from outside
    the tensor. `data_type` is one of the driver's, such as "tfloat32"; by default it follows the dtype.
    """

    def __init__(
        self,
        tensor: torch.Tensor,
        box: Sequence[int],
        *,
        swizzle: int = 0,
        element_strides: Sequence[int] | None = None,
        interleave: int = 0,
        l2_promotion: int = 128,
        fill: Literal["zero", "nan"] = "zero",
        data_type: str | None = None,
    ) -> None:
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"tensor must be a torch.Tensor, not {type(tensor).__name__}")
        if fill not in ("zero", "nan"):
            raise ValueError(f"fill is {fill!r}; it must be 'zero' or 'nan'")
        if tensor.dim() and tensor.shape[-1] > 1 and tensor.stride(-1) != 1:
            raise ValueError(
                f"TMA cannot serve this: the last axis has stride {tensor.stride(-1)}; it must be contiguous"
            )
        self._descriptor = Descriptor(
            tensor.data_ptr(),
            _data_type(tensor, data_type),
            tuple(tensor.shape),
            _byte_strides(tensor),
            _integers("box", box),
            (1,) * tensor.dim() if element_strides is None else _integers("element_strides", element_strides),
            swizzle,
            interleave,
            l2_promotion,
            nan_fill=fill == "nan",
        )
        if rule := self._descriptor.broken_rule():
            raise ValueError(f"TMA cannot serve this: {rule}")
        self.tensor, self.box, self.box_bytes = tensor, self._descriptor.box, self._descriptor.box_bytes

    def __repr__(self) -> str:
        return f"TensorMap({self.tensor.dtype}, shape={tuple(self.tensor.shape)}, box={self.box})"


def _byte_strides(tensor: torch.Tensor) -> tuple[int, ...]:
    """Torch lets an axis of one element have any stride; the driver does not."""
    sizes_and_strides = zip(tensor.shape[:-1], tensor.stride(), strict=False)
    return tuple(stride * tensor.element_size() if size > 1 else 2 * ALIGNMENT for size, stride in sizes_and_strides)


def _data_type(tensor: torch.Tensor, chosen: str | None) -> str:
    """A dtype that the driver has no name for is moved as unsigned integers of its size."""
    fitting = [name for name, size in ELEMENT_BYTES.items() if size == tensor.element_size()]
    if not fitting:
        raise ValueError(f"TMA cannot serve this: {tensor.dtype} has {tensor.element_size()} bytes, and the most is 8")
    if chosen is not None and chosen not in fitting:
        raise ValueError(f"data_type is {chosen!r}; for {tensor.dtype} it must be one of {', '.join(fitting)}")
    name = chosen or str(tensor.dtype).removeprefix("torch.")
    return name if name in fitting else _RAW_TYPES[tensor.element_size()]


def _integers(name: str, values: Any) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, values))
    except TypeError:
        raise TypeError(f"{name} is {values!r}; it must be a sequence of integers") from None
