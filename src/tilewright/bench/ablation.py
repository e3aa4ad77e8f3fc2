"""What each field of the `mma` kernel's config is worth."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any

import torch
import typer

import tilewright as tw
from tilewright.bench.attention import Case, peers, require_correct
from tilewright.bench.method import new_run
from tilewright.bench.table import OURS, Row, Run, Suite, Table, roofline
from tilewright.runtime import timing
from tilewright.runtime.device import gpu_of

SUITE: Suite = {"the mma kernel": {}}
PLAIN = tw.FlashForwardKernelConfig(
    dtype=torch.bfloat16,
    d_head=128,
    B_r=64,
    B_c=64,
    n_warps=4,
    async_copy=False,
    eager_load_blocks=False,
    swizzled=False,
    Q_mma_load_K_tiles=0,
    K_mma_load_K_tiles=0,
    V_mma_load_K_tiles=0,
    mma_double_buffer_loads=False,
    optimized_softmax=False,
)
CHANGES: list[tuple[str, Any]] = [
    ("async_copy", True),
    ("swizzled", True),
    ("eager_load_blocks", True),
    ("K_mma_load_K_tiles", 2),
    ("V_mma_load_K_tiles", 2),
    ("optimized_softmax", True),
    ("Q_mma_load_K_tiles", 2),
    ("B_r", 128),
    ("mma_double_buffer_loads", True),
]


def measure(
    length: Annotated[int, typer.Option(min=1, help="Of each sequence.")] = 4096,
    causal: Annotated[bool, typer.Option("--causal", help="With the causal mask.")] = False,
) -> Run:
    run = new_run("ablation")
    from tilewright.ops.attention.mma.forward import build, plain_variant

    case = Case(PLAIN.d_head, causal, length)
    q, k, v = case.inputs(PLAIN.dtype)
    config, configs = PLAIN, {"plain": PLAIN}
    for field, value in CHANGES:
        config = configs[f"{field} = {value}"] = replace(config, **{field: value})

    contenders: dict[str, timing.Work] = {"flash": dict(peers(q, k, v, causal))["flash"]}
    for change, config in configs.items():
        contenders[change] = functools.partial(tw.attention, q, k, v, causal=causal, config=config)
    for name, work in contenders.items():
        require_correct(name, work(), q, k, v, causal)
    seconds = timing.gpu_seconds(contenders, doing="Measuring")
    tflops = {name: case.flops / taken / 1e12 for name, taken in seconds.items()}

    steps = []
    for change, config in configs.items():
        used = build(config, gpu_of(q.device), plain_variant(config, causal)).resources
        steps.append(
            {"change": change, "registers": used.registers, "spill_bytes": used.spill_bytes, "tflops": tflops[change]}
        )
    return run | {"length": length, "causal": causal, "steps": steps, "flash_tflops": tflops["flash"]}


def tables(run: Run) -> Iterator[Table]:
    rows = [
        Row(
            step["change"],
            {OURS: step["tflops"], "flash": run["flash_tflops"]},
            roofline(run, 1, flops=1e12),
            {"Registers": str(step["registers"]), "Bytes spilled": str(step["spill_bytes"])},
        )
        for step in run["steps"]
    ]
    yield Table("ablation", "The mma kernel, one change at a time", "TFLOP/s", rows)
