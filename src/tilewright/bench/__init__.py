"""Benchmarks. Each is a module, named as its command is, that checks its results before it times them.

A module has `measure`, whose parameters are the command's options and whose result is a run: plain data, ready for
JSON. Its `tables` lays a run out, with no GPU. Its `SUITE` has the options of each run that `bench all` makes.
"""

from collections.abc import Sequence
from importlib import import_module
from types import ModuleType

from tilewright.bench.table import Run, Table

BENCHMARKS = {  # here, so that listing them does not import torch
    "attention": "Attention forward against PyTorch's SDPA and FlashAttention-3: 16,384 tokens, hidden size 2,048.",
    "backward": "Attention backward against PyTorch's SDPA: 16,384 tokens, hidden size 2,048.",
    "training": "Attention forward and backward against PyTorch's SDPA, on the shapes of nine models.",
    "options": "Attention with each option against plain attention, and on small shapes against SDPA, at dim 128.",
    "variants": "Attention with score and mask functions against FlexAttention: 2 x 8,192 tokens, 16 heads of 128.",
    "cached": "Attention over a KV cache against SDPA: one query, 32 heads over 8, dim 128.",
    "latent": "Decoding with latent attention, 576/512, from 16 to 128 heads.",
    "ablation": "The mma attention kernel from its plainest config to its best, one field at a time, at dim 128.",
    "delta": "The gated delta rule in bfloat16, against flash-linear-attention if it is installed.",
    "deformable": "Deformable attention in float16, against deformops if it is installed.",
    "tma": "The TMA operations on 512 MB, against torch's copies.",
    "linear": "An 8B model's projections for 1 to 64 rows, against cuBLAS, and in FP8 and int4 CUTLASS and Marlin.",
    "ops": "The GEMV, the row ops, sampling, reductions and sorting against torch.",
    "decode": "Tokens per second through LLM.generate.",
    "vllm": "The same through vLLM, if it is installed. It takes a minute or two to start on each model.",
    "sampling": "Tokens per second with every request under a schema, or with penalties, beside plain requests.",
    "speculate": "Speculative decoding: its costs on shapes with random weights, or its acceptance on a checkpoint.",
    "start": "From a new process to its first answer, with empty caches and with full ones; and loading weights.",
    "serve": "The server's throughput and latency, beside LLM.generate's rate.",
}


def load(name: str) -> ModuleType:
    if name not in BENCHMARKS:
        raise ValueError(f"no benchmark is called {name!r}")
    return import_module(f"{__name__}.{name}")


def tables(runs: Sequence[Run]) -> list[Table]:
    """Those of one name are joined."""
    if len(devices := {run["device"] for run in runs}) > 1:
        raise ValueError(f"the runs are from several devices: {', '.join(sorted(devices))}")
    joined: dict[str, Table] = {}
    for table in (table for run in runs for table in load(run["benchmark"]).tables(run)):
        first = joined.setdefault(table.name, table)
        if first.title != table.title:
            raise ValueError(f"one table cannot hold both {first.title!r} and {table.title!r}")
        if first is not table:
            for row in table.rows:
                first.add(row)
    return list(joined.values())
