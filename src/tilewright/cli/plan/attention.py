from collections import Counter
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from tilewright import planner
from tilewright.cli.output import AsJson, print_json, print_table
from tilewright.cli.plan import views
from tilewright.hardware.gpus import Gpu
from tilewright.runtime.terminal import bar, progress

if TYPE_CHECKING:
    from tilewright.ops.attention.mma.config import FlashForwardKernelConfig

Count = Annotated[int | None, typer.Option(help="8 x 8 fragments loaded at a time; 0 is the whole tile.")]
_COLUMNS = ("dtype", "d_head", "B_r", "B_c", "warps", "async", "eager", "swizzled", "Q", "K", "V", "double", "fused")


def attention(
    dtype: Annotated[Literal["bfloat16", "float16"] | None, typer.Option(help="[default: bfloat16]")] = None,
    d_head: Annotated[int, typer.Option(help="The head size.")] = 128,
    b_r: Annotated[int | None, typer.Option(help="Query rows to a block.")] = None,
    b_c: Annotated[int | None, typer.Option(help="Keys to a step.")] = None,
    n_warps: Annotated[int | None, typer.Option(help="In a block.")] = None,
    async_copy: Annotated[bool | None, typer.Option(help="cp.async, or copies through registers.")] = None,
    eager_load_blocks: Annotated[bool | None, typer.Option(help="Load K and V once their buffers are free.")] = None,
    swizzled: Annotated[bool | None, typer.Option(help="Shared memory free of bank conflicts.")] = None,
    q_tiles: Count = None,
    k_tiles: Count = None,
    v_tiles: Count = None,
    double_buffer: Annotated[bool | None, typer.Option(help="Load fragments a step ahead.")] = None,
    optimized_softmax: Annotated[bool | None, typer.Option(help="Scale and shift in one instruction.")] = None,
    grid: Annotated[
        bool, typer.Option("--grid", help="Every config of the tuner's grid with the fields given.")
    ] = False,
    compile_it: Annotated[bool, typer.Option("--compile", help="Ask NVRTC for the true registers and spills.")] = False,
    batch: Annotated[int, typer.Option(min=1, help="Of the problem, for the waves and the roofline.")] = 4,
    heads: Annotated[int, typer.Option(min=1, help="Likewise.")] = 16,
    length: Annotated[int, typer.Option(min=1, help="Likewise.")] = 4096,
    causal: Annotated[bool, typer.Option("--causal", help="With the causal mask.")] = False,
    reserved_sms: views.ReservedSms = 0,
    gpu_name: views.GpuName = "h100",
    as_json: AsJson = False,
) -> None:
    """Judge a config of the mma attention kernel. Fields left out are the planner's choice for the card."""
    gpu = planner.find_gpu(gpu_name)
    import torch

    from tilewright.ops.attention.mma import config as configs
    from tilewright.ops.attention.mma.rules import completed, ranked_configs

    chosen = (dtype and getattr(torch, dtype), d_head, b_r, b_c, n_warps, async_copy, eager_load_blocks, swizzled)
    rest = (q_tiles, k_tiles, v_tiles, double_buffer, optimized_softmax)
    names = configs.FlashForwardKernelConfig.__dataclass_fields__
    given: views.Report = {
        name: value for name, value in zip(names, (*chosen, *rest), strict=True) if value is not None
    }
    if grid and reserved_sms:
        raise ValueError("--reserved-sms changes the waves, which --grid does not show")
    if grid:
        matching = list(dict.fromkeys(replace(config, **given) for config in configs.grid()))
        _show_grid(gpu, [_report(config, gpu, compile_it, causal) for config in progress(matching, "Judging")], as_json)
        return

    known_d_head = d_head if d_head in configs.D_HEADS else 128
    ranked = ranked_configs(gpu, torch.bfloat16, known_d_head, batch * heads, length, reserved_sms)
    config = completed(given, ranked, gpu, compile_it=compile_it, causal=causal)
    report = _report(config, gpu, compile_it, causal)
    if "occupancy" in report:
        views.add_waves(report, gpu, batch * heads * -(-length // config.B_r), reserved_sms)
        elements = batch * heads * length * d_head
        flops = 4 * elements * length / (2 if causal else 1)
        if gpu.tensor_flops:
            report["roofline"] = asdict(planner.roofline(gpu, flops=flops, bytes_moved=4 * 2 * elements))
    _show_one(gpu, report, as_json)


def _report(config: "FlashForwardKernelConfig", gpu: Gpu, compile_it: bool, causal: bool) -> views.Report:
    from tilewright.ops.attention.mma.config import fragments
    from tilewright.ops.attention.mma.rules import judge

    verdict = judge(config, gpu, compile_it=compile_it, causal=causal)
    fields = asdict(config) | {"dtype": str(config.dtype).removeprefix("torch.")}
    report: views.Report = {"config": fields, "verdict": verdict.kind, "rule": verdict.rule, "reason": verdict.reason}
    if verdict.block:
        held = {name: {**asdict(part), "registers": part.registers} for name, part in fragments(config).items()}
        # The general advice is about block sizes and launch bounds, which here follow from the config.
        report |= {"fragments": held, "spill_bytes": verdict.spill_bytes, **views.block_report(gpu, verdict.block)}
        report["advice"] = []
    return report


def _show_one(gpu: Gpu, report: views.Report, as_json: bool) -> None:
    if as_json:
        print_json({"gpu": gpu.name, **report})
        return
    print_table(("", ""), report["config"].items(), f"The mma attention kernel on {gpu.name}\n")
    if "fragments" in report:
        rows = (
            (name, f"{part['rows']} x {part['columns']}", part["registers"], bar(part["registers"], 255))
            for name, part in report["fragments"].items()
        )
        print_table(("a warp's", "8 x 8 fragments", "registers a thread", ""), rows, " ")
        print()
        views.print_block(gpu, report)
        if report["spill_bytes"] is None:
            views.print_advice(["The registers are an estimate; --compile gives the assembler's."])
    print(f"\nVerdict: {report['verdict']}" + (f" ({report['rule']}: {report['reason']})" if report["rule"] else ""))


def _show_grid(gpu: Gpu, reports: list[views.Report], as_json: bool) -> None:
    if as_json:
        print_json({"gpu": gpu.name, "configs": reports})
        return
    rows = (
        (
            *(int(value) if isinstance(value, bool) else value for value in report["config"].values()),
            report.get("registers", ""),
            report.get("shared_bytes", ""),
            report["occupancy"]["blocks_per_sm"] if "occupancy" in report else "",
            report["verdict"],
            report["rule"] or "",
        )
        for report in reports
    )
    print_table((*_COLUMNS, "registers", "shared", "blocks", "verdict", "rule"), rows, f"The grid on {gpu.name}\n")
    counts = Counter((report["verdict"], report["rule"] or "") for report in reports)
    reasons = {report["rule"] or "": report["reason"] or "" for report in reports}
    summary = ((count, kind, rule, reasons[rule]) for (kind, rule), count in sorted(counts.items()))
    print_table(("configs", "verdict", "rule", "reason"), summary, " ")
