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
        return cls(tensor.data_ptr(), *(stride * tensor.element_size() for stride in tensor.stride()[:3]))

    @property
    def argument(self) -> "StridedView":
        return self

    def point_at(self, address: int) -> None:
        self.data = address
