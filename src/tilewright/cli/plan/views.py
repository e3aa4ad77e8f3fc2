"""The options and tables that the plans share."""

from collections.abc import Iterable
from dataclasses import asdict
from typing import Annotated, Any

import typer

from tilewright import planner
from tilewright.cli.output import print_table
from tilewright.hardware import gpus
from tilewright.hardware.gpus import Gpu
from tilewright.planner import advice
from tilewright.planner.budget import UNBOUNDED, Footprint, LaunchBounds
from tilewright.runtime.terminal import bar

Report = dict[str, Any]
GPU_HELP = f"{', '.join(planner.GPUS)}, or current."
GpuName = Annotated[str, typer.Option("--gpu", help=GPU_HELP)]
ReservedSms = Annotated[int, typer.Option(min=0, help="SMs held by others, such as NCCL.")]


def block_report(
    gpu: Gpu, block: Footprint, barriers: int = 1, is_dynamic: bool = False, bounds: LaunchBounds | None = None
) -> Report:
    fit = planner.shared_memory(gpu, shared_bytes=block.shared_bytes)
    return {
        **block._asdict(),
        "fits_static": fit.fits_static,
        "occupancy": asdict(planner.occupancy(gpu, **block._asdict(), barriers=barriers, bounds=bounds or UNBOUNDED)),
        "advice": advice.on_block(gpu, block, barriers, is_dynamic, bounds),
    }


def add_waves(report: Report, gpu: Gpu, blocks: int, reserved_sms: int) -> None:
    per_sm = report["occupancy"]["blocks_per_sm"]
    if per_sm:
        grid = planner.waves(gpu, blocks=blocks, blocks_per_sm=per_sm, reserved_sms=reserved_sms)
        report["waves"] = {"blocks": blocks, **asdict(grid)}
        report["advice"] += advice.on_grid(gpu, grid, blocks, per_sm, reserved_sms)


def print_block(gpu: Gpu, report: Report) -> None:
    found = report["occupancy"]
    limits = found["limits"]

    def row(name: str, used: int, limit: int, key: str = "") -> tuple[object, ...]:
        return name, f"{used:,}", f"{limit:,}", bar(used, limit), limits.get(key, "")

    rows = [
        row("threads", report["threads"], gpus.MAX_THREADS_PER_BLOCK, "threads"),
        row("registers a thread", report["registers"], gpus.MAX_REGISTERS_PER_THREAD),
        row("registers", found["registers_per_block"], gpus.REGISTERS_PER_SM, "registers"),
        row("shared bytes", report["shared_bytes"], gpu.sm.shared_bytes_per_block, "shared_memory"),
    ]
    print_table(("a block's", "used", "limit", "", "blocks per SM"), rows)
    limit = found["limited_by"].replace("_", " ").replace("blocks", "the most blocks an SM takes")
    print()
    if found["blocks_per_sm"] == 0:
        print(f"It cannot launch: limited by {limit}.")
    else:
        resident = f"blocks per SM: {found['blocks_per_sm']} ({found['warps_per_sm']} warps), limited by {limit}"
        print(f"Occupancy  {bar(found['fraction'], 1)}  {resident}")
    if grid := report.get("waves"):
        shape = f"waves: {grid['count']:,}; blocks at once: {grid['slots']:,}; in the last wave: {grid['last_wave']:,}"
        print(f"Slots used {bar(grid['efficiency'], 1)}  {shape}")
    if limit := report.get("roofline"):
        print(f"Roofline   at least {limit['seconds'] * 1e6:,.3f} µs, limited by {limit['limited_by']}")
    print_advice(report["advice"])


def print_advice(sentences: Iterable[str]) -> None:
    for sentence in sentences:
        print(f"- {sentence}")
