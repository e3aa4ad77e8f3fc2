from dataclasses import asdict
from typing import Annotated

import typer

from tilewright import planner
from tilewright.cli.output import AsJson, print_json
from tilewright.cli.plan import views
from tilewright.planner.budget import Footprint


def launch(
    threads: Annotated[int, typer.Option(min=1, help="In a block.")],
    registers: Annotated[int, typer.Option(min=0, help="For each thread.")] = 32,
    shared_bytes: Annotated[int, typer.Option(min=0, help="For each block, static plus dynamic.")] = 0,
    blocks: Annotated[
        int | None, typer.Option("--blocks", "--grid", min=1, help="In the grid; adds the waves.")
    ] = None,
    reserved_sms: views.ReservedSms = 0,
    flops: Annotated[float, typer.Option(help="On tensor cores, in all; adds the roofline.")] = 0,
    bytes_moved: Annotated[float, typer.Option(help="To and from memory, in all; adds the roofline.")] = 0,
    gpu_name: views.GpuName = "h100",
    as_json: AsJson = False,
) -> None:
    """Occupancy, waves and advice for any kernel."""
    gpu = planner.find_gpu(gpu_name)
    report = views.block_report(gpu, Footprint(threads, registers, shared_bytes))
    if blocks is not None:
        views.add_waves(report, gpu, blocks, reserved_sms)
    elif reserved_sms:
        raise ValueError("--reserved-sms changes the waves, so it needs --blocks")
    if flops or bytes_moved:
        report["roofline"] = asdict(planner.roofline(gpu, flops=flops, bytes_moved=bytes_moved))
    if as_json:
        print_json({"gpu": gpu.name, **report})
        return
    print(f"{gpu.name}\n")
    views.print_block(gpu, report)
