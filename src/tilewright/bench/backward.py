"""The backward pass of `tw.attention` beside that of each backend of PyTorch's SDPA."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import partial
from typing import Annotated, Any

import torch
import torch.nn.functional as F
import typer

import tilewright as tw
from tilewright.bench.attention import (
    CHECKED_ROWS,
    DETERMINISTIC,
    Case,
    Half,
    Sustained,
    cases,
    peers,
    rate_tables,
    rates,
)
from tilewright.bench.method import new_run, require_close
from tilewright.bench.table import OURS, Run, Suite, Table

SUITE: Suite = {"attention backward": {"sustained": False}}
CHECKED_TOGETHER = 16  # rows, since one row's gradient may cancel to nothing
FLOPS_OVER_FORWARD = 2.5  # five products to its two, however many a kernel spends


def measure(
    dim: Annotated[list[int] | None, typer.Option(min=8, max=256, help="May repeat.  [default: 64, 128]")] = None,
    length: Annotated[list[int] | None, typer.Option(min=2, help="May repeat.  [default: 1024, 4096, 16384]")] = None,
    dtype: Half = "bfloat16",
    sustained: Sustained = True,
) -> Run:
    run = new_run("backward")
    results = [_throughput(case, getattr(torch, dtype), sustained) for case in cases(dim or (64, 128), length)]
    return run | {"dtype": dtype, "cases": results}


def tables(run: Run) -> Iterator[Table]:
    return rate_tables(run, "backward", f"Attention backward, {run['dtype']}")


def _throughput(case: Case, dtype: torch.dtype, sustained: bool) -> dict[str, Any]:
    """TFLOP/s by contender, through autograd."""
    q, k, v = inputs = [x.requires_grad_() for x in case.inputs(dtype)]
    d_out = torch.randn_like(q)
    outs = {
        OURS: tw.attention(q, k, v, causal=case.causal),
        DETERMINISTIC: tw.attention(q, k, v, causal=case.causal, deterministic=True),
        **{name: forward() for name, forward in peers(q, k, v, case.causal)},
    }
    contenders = {name: partial(_gradients, out, inputs, d_out) for name, out in outs.items()}
    expected = _expected_gradients(inputs, d_out, case.causal)
    for name, work in contenders.items():
        for of, found, truth in zip("qkv", work(), expected, strict=True):
            require_close(f"{name}'s d{of} on {case.shape}", _joined(found[-1, :, -1]), _joined(truth))
    flops = FLOPS_OVER_FORWARD * case.flops
    return asdict(case) | {"flops": flops, "bytes_moved": 8 * q.nbytes} | rates(contenders, flops, sustained)


def _expected_gradients(inputs: Sequence[torch.Tensor], d_out: torch.Tensor, causal: bool) -> list[torch.Tensor]:
    """Of the last head of the last sequence, in float32."""
    q, k, v = head = [x[-1, :, -1].detach().float().requires_grad_() for x in inputs]
    for first in range(0, len(q), CHECKED_ROWS):
        rows = slice(first, first + CHECKED_ROWS)
        scores = q[rows] @ k.T * q.shape[1] ** -0.5
        if causal:
            scores = scores + torch.full_like(scores, -torch.inf).triu(first + 1)
        (scores.softmax(-1) @ v).backward(d_out[-1, rows, -1].float())
    return [x.grad for x in head if x.grad is not None]


def _joined(rows: torch.Tensor) -> torch.Tensor:
    return F.pad(rows, (0, 0, 0, -len(rows) % CHECKED_TOGETHER)).reshape(-1, CHECKED_TOGETHER * rows.shape[1])


def _gradients(out: Any, inputs: Sequence[torch.Tensor], d_out: torch.Tensor) -> Sequence[torch.Tensor]:
    """On this thread: a model's backward pass is handed to autograd's own once, not for each layer."""
    with torch.autograd.set_multithreading_enabled(False):
        return torch.autograd.grad(out, inputs, d_out, retain_graph=True)
