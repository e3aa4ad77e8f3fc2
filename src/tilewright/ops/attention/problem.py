"""What every attention implementation agrees on: which tensors fit together, and what comes back."""

import ctypes
import math

import torch

from tilewright.ops import checks

LARGEST_DIM = 256
ELEMENTS = {torch.float16: "Float16", torch.bfloat16: "BFloat16"}  # as numeric.cuh names them
LOG2_E = math.log2(math.e)


def check_tensors(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> None:
    checks.require_tensor("q", q)
    checks.require_beside("k", k, "q", q)
    checks.require_beside("v", v, "q", q)
    checks.require_shape("q", q, batch=None, queries=None, heads=None, dim=None)
    checks.require_shape("k", k, batch=q.shape[0], keys=None, kv_heads=None, dim=None)
    checks.require_shape("v", v, batch=q.shape[0], keys=k.shape[1], kv_heads=k.shape[2], v_dim=None)
    check_heads(q, k, v, "k", "v")


def check_heads(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, k_name: str, v_name: str) -> None:
    heads, kv_heads = q.shape[2], k.shape[2]
    if kv_heads == 0 or heads % kv_heads:
        raise ValueError(
            f"q has {heads} heads; it must have a multiple of {k_name}'s {kv_heads} "
            "(the axes are batch, sequence, heads, dim)"
        )
    if k.shape[3] != q.shape[3]:
        raise ValueError(f"{k_name} has dim {k.shape[3]}; it must be {q.shape[3]}, as q's")
    for name, tensor in (("q", q), (v_name, v)):
        if not 0 < tensor.shape[3] <= LARGEST_DIM:
            raise ValueError(f"{name} has dim {tensor.shape[3]}; it must be from 1 to {LARGEST_DIM}")


def empty_outputs(q: torch.Tensor, v: torch.Tensor, return_lse: bool) -> list[torch.Tensor]:
    batch, queries, heads, _ = q.shape
    out = q.new_empty((batch, queries, heads, v.shape[3]))
    return [out, q.new_empty((batch, heads, queries), dtype=torch.float32)] if return_lse else [out]


def scale_or_default(scale: float | None, q: torch.Tensor) -> float:
    return q.shape[3] ** -0.5 if scale is None else scale


class Problem(ctypes.Structure):
    """Mirrors `Problem` in problem.cuh."""

    _fields_ = (
        ("lse", ctypes.c_void_p),
        *((name, ctypes.c_int) for name in ("batch", "heads", "queries", "keys", "group")),
        ("scale_log2", ctypes.c_float),
    )

    @classmethod
    def of(cls, q: torch.Tensor, k: torch.Tensor, scale: float) -> "Problem":
        batch, queries, heads, _ = q.shape
        return cls(None, batch, heads, queries, k.shape[1], heads // k.shape[2], scale * LOG2_E)
