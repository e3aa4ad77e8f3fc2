"""What the launchers of the CUDA attention kernels share."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from tilewright.ops.attention import problem
from tilewright.runtime.launch import Launch, LoadedKernel
from tilewright.runtime.tuning import spills


class Call(NamedTuple):
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    scale: float
    left: int | None
    right: int | None
    return_lse: bool

    @property
    def causal(self) -> bool:
        return self.right == 0

    @property
    def dim(self) -> int:
        return max(self.q.shape[3], self.v.shape[3])

    def tiles(self, rows: int) -> int:
        batch, queries, heads, _ = self.q.shape
        return batch * heads * -(-queries // rows)


def refusal(call: Call) -> str | None:
    """Why neither CUDA kernel can take the call, if neither can. Strides are seen to elsewhere."""
    if call.q.dtype not in problem.ELEMENTS:
        return f"takes float16 and bfloat16, not {call.q.dtype}"
    for dim in (call.q.shape[3], call.v.shape[3]):
        if dim % 8:
            return f"takes dims that are multiples of 8, not {dim}"
    if call.left is not None or call.right not in (None, 0):
        return "takes no window"
    if call.scale < 1e-30:  # they scale a row's maximum, and mask with minus infinity
        return f"takes a positive scale, not {call.scale}"
    return None


class Plan:
    """All of a launch that depends only on shapes and strides. A call fills in the addresses.

    `views` describes q, k, v and the output to the kernel, as objects with an `argument` and a `point_at`.
    """

    def __init__(
        self,
        call: Call,
        kernel: LoadedKernel,
        blocks: int,
        threads: int,
        views: Callable[..., list[Any]],
        *,
        overlap: bool = False,
    ) -> None:
        spills.report(kernel.resources.spill_bytes)
        batch, queries, heads, _ = call.q.shape
        (out,) = problem.empty_outputs(call.q, call.v, return_lse=False)
        self._out_shape, self._lse_shape = tuple(out.shape), (batch, heads, queries) if call.return_lse else None
        self._views = views(call.q, call.k, call.v, out)
        self._problem = problem.Problem.of(call.q, call.k, call.scale)
        self._lock = threading.Lock()  # the arguments are ours until the driver has copied them
        arguments = [*(view.argument for view in self._views), self._problem]
        self.launch = Launch(kernel, blocks, threads, arguments, overlap=overlap)

    def __call__(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> list[torch.Tensor]:
        outputs = [q.new_empty(size=self._out_shape)]  # by keyword, torch parses it faster
        q_view, k_view, v_view, out_view = self._views
        with self._lock:
            q_view.point_at(q.data_ptr())
            k_view.point_at(k.data_ptr())
            v_view.point_at(v.data_ptr())
            out_view.point_at(outputs[0].data_ptr())
            if self._lse_shape:
                outputs.append(q.new_empty(size=self._lse_shape, dtype=torch.float32))
                self._problem.lse = outputs[1].data_ptr()
            self.launch()
        return outputs
