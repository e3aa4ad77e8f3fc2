"""What every attention implementation agrees on: which tensors fit together, and what comes back."""

import torch

from tilewright.ops import checks
from tilewright.ops.attention.call import Call

LARGEST_DIM = 256


def checked(call: Call) -> Call:
    """`tw.attention` leaves this to whatever serves it; the other two functions have done their own."""
    if not call.ragged:
        check_tensors(call.q, call.k, call.v)
    return call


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
            "(the last three axes are sequence, heads, dim)"
        )
    if k.shape[3] != q.shape[3]:
        raise ValueError(f"{k_name} has dim {k.shape[3]}; it must be {q.shape[3]}, as q's")
    for name, tensor in (("q", q), (v_name, v)):
        if not 0 < tensor.shape[3] <= LARGEST_DIM:
            raise ValueError(f"{name} has dim {tensor.shape[3]}; it must be from 1 to {LARGEST_DIM}")


def empty_outputs(call: Call) -> list[torch.Tensor]:
    batch, queries, heads, _ = call.q.shape
    out = call.q.new_empty((batch, queries, heads, call.v.shape[3]))
    return [out, out.new_empty((batch, heads, queries), dtype=torch.float32)] if call.return_lse else [out]
