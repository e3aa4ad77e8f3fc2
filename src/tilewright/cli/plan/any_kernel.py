"""The plans that suit any kernel: from its figures, or from the assembler's log."""

from dataclasses import asdict
from typing import Annotated, BinaryIO

import typer

from tilewright import planner
from tilewright.cli.output import AsJson, print_json
from tilewright.cli.plan import views
from tilewright.hardware.gpus import Gpu
from tilewright.planner import advice
from tilewright.planner.budget import UNBOUNDED, Footprint, LaunchBounds
from tilewright.planner.cards import gpu_for_target, runs_on
from tilewright.planner.ptxas import (
    Overflow,
    Resources,
    demangle,
    parse_bounds,
    parse_losses,
    parse_overflows,
    parse_report,
)
from tilewright.runtime.terminal import visible

LARGEST_LOG = 64 << 20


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


def ptxas(
    log: Annotated[typer.FileBinaryRead, typer.Argument(help="A file, or - for standard input.")] = "-",  # type: ignore[assignment]
    threads: Annotated[int | None, typer.Option(min=1, help="In a block.  [default: its bound, or the best]")] = None,
    dynamic_bytes: Annotated[int, typer.Option(min=0, help="Dynamic shared memory, which no log shows.")] = 0,
    ptx: Annotated[typer.FileBinaryRead | None, typer.Option(help="The kernels' PTX, for their launch bounds.")] = None,
    gpu_name: Annotated[str | None, typer.Option("--gpu", help=f"{views.GPU_HELP}  [default: by the log]")] = None,
    as_json: AsJson = False,
) -> None:
    """Explain the log of `nvcc -Xptxas -v`, or a "uses too much shared data" error."""
    chosen = planner.find_gpu(gpu_name) if gpu_name else None
    if log.isatty():
        raise ValueError("give a log file, or pipe one in: nvcc -Xptxas -v kernel.cu 2>&1 | tilewright plan ptxas")
    text = _read(log, "the log", "filter it with grep -E 'ptxas|stack frame'")
    (kernels, unclear), overflows, losses = parse_report(text), parse_overflows(text), parse_losses(text)
    if not (kernels or unclear or overflows or losses):
        raise ValueError(
            "the log has no ptxas report. Compile with -Xptxas -v, capture standard error too (2>&1), "
            "and save it as UTF-8 (Windows PowerShell's > writes UTF-16)"
        )
    code = _read(ptx, "the PTX", "give that of one source file") if ptx else ""
    bounds = {target: parse_bounds(code, target) for target in {kernel.target for kernel in kernels}}
    if ptx and kernels and not any(kernel.name in bounds[kernel.target] for kernel in kernels):
        raise ValueError("--ptx has none of the log's kernels; make it with nvcc -ptx and the same -arch, in UTF-8")

    explained = [(chosen if chosen and runs_on(k.target, chosen) else gpu_for_target(k.target), k) for k in kernels]
    errors = []
    for overflow in overflows:
        failed = [
            (gpu, k) for gpu, k in explained if (k.name, k.shared_bytes) == (overflow.name, overflow.shared_bytes)
        ]
        errors += [_error_report(gpu or chosen, overflow) for gpu, _ in failed] or [_error_report(chosen, overflow)]
        explained = [entry for entry in explained if entry not in failed]  # what did not assemble has no occupancy
    reports = []
    for gpu, kernel in explained:
        report = _kernel_report(gpu, kernel, threads, dynamic_bytes, bounds[kernel.target].get(kernel.name))
        if chosen and gpu is not chosen:
            report["advice"].insert(0, f"This build does not run on {chosen.name}; compile with -arch={chosen.target}.")
        reports.append(report)
    unclear = [name for name in dict.fromkeys(unclear) if all(name != overflow.name for overflow in overflows)]
    if as_json:
        fixes = [{**loss._asdict(), "fix": advice.fix_for(loss)} for loss in losses]
        print_json({"errors": errors, "kernels": reports, "losses": fixes, "unclear": unclear})
    else:
        _print_log(errors, reports, [gpu for gpu, _ in explained])
        views.print_advice(visible(advice.on_loss(loss)) for loss in losses)
    if unclear:
        raise ValueError(
            f"the lines of {', '.join(map(demangle, unclear))} are cut short, or interleaved with another kernel's, so "
            "their figures are left out. Build with `make --output-sync` or one job at a time, and keep the log's "
            "lines whole"
        )


def _read(file: BinaryIO, what: str, remedy: str) -> str:
    content = file.read(LARGEST_LOG + 1)
    if len(content) > LARGEST_LOG:
        raise ValueError(f"{what} is over {LARGEST_LOG >> 20} MB; {remedy}")
    return content.decode("utf-8", errors="replace")  # only the compiler's own lines matter, and they are ASCII


def _print_log(errors: list[views.Report], kernels: list[views.Report], cards: list[Gpu | None]) -> None:
    for error in errors:
        print(visible(f"{error['signature']} uses too much shared data; on {error['gpu']}:"))
        views.print_advice(error["advice"])
        print()
    for kernel, gpu in zip(kernels, cards, strict=True):
        title = visible(f"{kernel['signature']} for {kernel['target']}")
        if gpu:
            print(f"{title}, on {gpu.name}\n")
            views.print_block(gpu, kernel)
        else:
            print(f"{title}: {kernel['registers']} registers, {kernel['shared_bytes']:,} bytes of shared memory")
            views.print_advice(kernel["advice"])
        print()


def _error_report(known: Gpu | None, error: Overflow) -> views.Report:
    gpu = known or planner.GPUS["h100"]
    caveat = [] if known else ["The card is a guess, and others have lower limits: say which with --gpu."]
    return {
        **asdict(error),
        "signature": demangle(error.name),
        "gpu": gpu.name,
        "fits_dynamic": planner.shared_memory(gpu, shared_bytes=error.shared_bytes).fits,
        "advice": advice.on_overflow(gpu, error) + caveat,
    }


def _kernel_report(
    gpu: Gpu | None, kernel: Resources, threads: int | None, dynamic_bytes: int, bounds: LaunchBounds | None
) -> views.Report:
    figures = {**asdict(kernel), "signature": demangle(kernel.name)}
    if gpu is None:
        too_old = "That target is older than any card in the table, so it has no occupancy here."
        return {**figures, "gpu": None, "occupancy": None, "advice": [too_old, *advice.on_report(kernel)]}
    shared_bytes, caveat = kernel.shared_bytes + dynamic_bytes, []
    if not threads and bounds and bounds != UNBOUNDED:
        threads = bounds.threads
    if not threads:
        threads = planner.best_block_size(gpu, registers=kernel.registers, shared_bytes=shared_bytes) or 32
        caveat = ["This is its best block size; give yours with --threads."]
        caveat += [] if bounds else ["No log shows __launch_bounds__, which may forbid it; --ptx reads them."]
    block = Footprint(threads, kernel.registers, shared_bytes)
    report = views.block_report(gpu, block, kernel.barriers, is_dynamic=True, bounds=bounds)
    return {**figures, "gpu": gpu.name, **report, "advice": advice.on_report(kernel) + report["advice"] + caveat}
