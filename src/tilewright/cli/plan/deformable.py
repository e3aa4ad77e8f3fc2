from dataclasses import asdict, replace
from typing import Annotated

import typer

from tilewright import planner
from tilewright.cli.output import AsJson, print_json, print_table
from tilewright.cli.plan import views
from tilewright.hardware.gpus import STATIC_SHARED_BYTES, Gpu
from tilewright.ops.deformable.budget import COMMON_SHAPES, Staging
from tilewright.runtime.terminal import bar


def deformable(
    stages: Annotated[int, typer.Option(min=1, help="Of the pipeline.")] = 2,
    warps: Annotated[int, typer.Option(min=1, help="In a block.")] = 16,
    queries_per_warp: Annotated[int, typer.Option(min=1, help="Whose tiles a stage holds.")] = 8,
    channels: Annotated[int, typer.Option(min=1, help="Of a head.")] = 32,
    element_bytes: Annotated[int, typer.Option(min=1, help="2 for halves, 4 for float32.")] = 2,
    registers: Annotated[int, typer.Option(min=1, help="Assumed for each thread.")] = 32,
    gpu_name: views.GpuName = "h100",
    as_json: AsJson = False,
) -> None:
    """The shared-memory budget for staging deformable attention's 2 x 2 tiles, and remedies when it overflows."""
    gpu = planner.find_gpu(gpu_name)
    asked = Staging(stages, warps, queries_per_warp, channels, element_bytes, registers)
    shapes = dict.fromkeys([*COMMON_SHAPES, (stages, warps, queries_per_warp)])
    table = [_budget(gpu, replace(asked, stages=s, warps=w, queries_per_warp=q)) for s, w, q in shapes]
    budget, remedies = _budget(gpu, asked), asked.remedies(gpu)
    notes = [] if gpu.capability >= (9, 0) else [f"{gpu.name} has no TMA, which needs compute capability 9.0."]
    if as_json:
        print_json({"gpu": gpu.name, **budget, "remedies": list(map(asdict, remedies)), "table": table, "notes": notes})
        return

    rows = (
        (
            ">" * (row == budget),
            *(row[key] for key in ("stages", "warps", "queries_per_warp", "threads")),
            f"{row['shared_bytes']:,}",
            bar(row["shared_bytes"], STATIC_SHARED_BYTES),
            "no" if not row["fits"] else "static" if row["fits_static"] else "dynamic",
            row["blocks_per_sm"],
        )
        for row in table
    )
    columns = ("", "stages", "warps", "queries", "threads", "bytes", "of the static limit", "fits", "blocks per SM")
    print_table(columns, rows, f"{channels} channels of {element_bytes} bytes, on {gpu.name}\n")
    print()
    fit = f"{planner.shared_memory(gpu, shared_bytes=budget['shared_bytes'])}."
    obstacles = [] if budget["fits"] else views.block_report(gpu, asked.footprint)["advice"]
    views.print_advice(dict.fromkeys([fit, *obstacles, *notes]))
    if remedies:
        ranked = (
            (rank, r.change, f"{r.shared_bytes:,}", r.threads, r.blocks_per_sm, f"{r.occupancy:.0%}", r.cost)
            for rank, r in enumerate(remedies, 1)
        )
        print_table(("", "remedy", "bytes", "threads", "blocks per SM", "occupancy", "cost"), ranked, " ")
    elif not budget["fits"]:
        print("No single change is enough; lower several.")


def _budget(gpu: Gpu, staging: Staging) -> views.Report:
    block = staging.footprint
    found = planner.occupancy(gpu, **block._asdict())
    return {
        **asdict(staging),
        **block._asdict(),
        "fits_static": block.shared_bytes <= STATIC_SHARED_BYTES,
        "fits": found.blocks_per_sm > 0,
        "blocks_per_sm": found.blocks_per_sm,
        "occupancy": found.fraction,
    }
