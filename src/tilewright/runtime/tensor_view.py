"""The host's side of `StridedView` in tensor_view.cuh."""

import ctypes

import torch


class StridedView(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        *((name, ctypes.c_int64) for name in ("batch_bytes", "row_bytes", "head_bytes")),
    )

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "StridedView":
        """An axis of one element stands for any number of them."""
        strides = (stride if size > 1 else 0 for size, stride in zip(tensor.shape[:3], tensor.stride(), strict=False))
        return cls(tensor.data_ptr(), *(stride * tensor.element_size() for stride in strides))

    @property
    def argument(self) -> "StridedView":
        return self

    def point_at(self, address: int) -> None:
        self.data = address
