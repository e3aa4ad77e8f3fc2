"""The backward pass of `tw.attention` beside that of each backend of PyTorch's SDPA."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import torch

from tilewright.bench.attention import CHECKED_ROWS, LARGEST_ERROR, Case, peers, rates
from tilewright.bench.table import OURS
from tilewright.ops.attention.api import attention

DETERMINISTIC = "deterministic"
FLOPS_OVER_FORWARD = 2.5  # five products to its two, however many a kernel spends


def throughput(case: Case, dtype: torch.dtype, sustained: bool) -> dict[str, Any]:
    """TFLOP/s by contender, through autograd."""
    q, k, v = inputs = [x.requires_grad_() for x in case.inputs(dtype)]
    d_out = torch.randn_like(q)
    outs = {
        OURS: attention(q, k, v, causal=case.causal),
        DETERMINISTIC: attention(q, k, v, causal=case.causal, deterministic=True),
        **{name: forward() for name, forward in peers(q, k, v, case.causal)},
    }
    contenders = {name: partial(_gradients, out, inputs, d_out) for name, out in outs.items()}
    expected = expected_gradients(inputs, d_out, case.causal)
    for name, work in contenders.items():
        require_correct(name, work(), expected)
    flops = FLOPS_OVER_FORWARD * case.flops
    return asdict(case) | {"flops": flops, "bytes_moved": 8 * q.nbytes} | rates(contenders, flops, sustained)


def expected_gradients(inputs: Sequence[torch.Tensor], d_out: torch.Tensor, causal: bool) -> list[torch.Tensor]:
    """Of the last head of the last sequence, in float32."""
    q, k, v = head = [x[-1, :, -1].detach().float().requires_grad_() for x in inputs]
    for first in range(0, len(q), CHECKED_ROWS):
        rows = slice(first, first + CHECKED_ROWS)
        scores = q[rows] @ k.T * q.shape[1] ** -0.5
        if causal:
            scores = scores + torch.full_like(scores, -torch.inf).triu(first + 1)
        (scores.softmax(-1) @ v).backward(d_out[-1, rows, -1].float())
    return [x.grad for x in head if x.grad is not None]


def require_correct(name: str, gradients: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> None:
    """By runs of 16 rows, since one row's gradient may cancel to nothing."""
    for of, found, truth in zip("qkv", gradients, expected, strict=True):
        pairs = zip((found[-1, :, -1] - truth).split(16), truth.split(16), strict=True)
        error = float(torch.stack([wrong.norm() / right.norm() for wrong, right in pairs]).max())
        if not error < LARGEST_ERROR:
            raise AssertionError(
                f"{name}'s d{of} is wrong by {error:.3g} on {tuple(found.shape)}, so its time would mean nothing"
            )


def _gradients(out: Any, inputs: Sequence[torch.Tensor], d_out: torch.Tensor) -> Sequence[torch.Tensor]:
    """On this thread: a model's backward pass is handed to autograd's own once, not for each layer."""
    with torch.autograd.set_multithreading_enabled(False):
        return torch.autograd.grad(out, inputs, d_out, retain_graph=True)
