"""The plans that suit any kernel: from its figures, or from the assembler's log."""

from dataclasses import asdict
from typing import Annotated

import typer

from tilewright import planner
from tilewright.cli.output import AsJson, print_json
from tilewright.cli.plan import views
from tilewright.hardware.gpus import Gpu
from tilewright.planner import advice
from tilewright.planner.budget import Footprint
from tilewright.planner.cards import gpu_for_target
from tilewright.planner.ptxas import Overflow, Resources, parse_overflows, parse_report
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
    threads: Annotated[int | None, typer.Option(min=1, help="In a block.  [default: the best for each kernel]")] = None,
    dynamic_bytes: Annotated[int, typer.Option(min=0, help="Dynamic shared memory, which no log shows.")] = 0,
    gpu_name: Annotated[str | None, typer.Option("--gpu", help=f"{views.GPU_HELP}  [default: by the log]")] = None,
    as_json: AsJson = False,
) -> None:
    """Explain the log of `nvcc -Xptxas -v`, or a "uses too much shared data" error."""
    chosen = planner.find_gpu(gpu_name) if gpu_name else None
    if log.isatty():
        raise ValueError("give a log file, or pipe one in: nvcc -Xptxas -v kernel.cu 2>&1 | tilewright plan ptxas")
    content = log.read(LARGEST_LOG + 1)
    if len(content) > LARGEST_LOG:
        raise ValueError(f"the log is over {LARGEST_LOG >> 20} MB; filter it with grep -E 'ptxas|stack frame'")
    text = content.decode("utf-8", errors="replace")  # only ptxas's own lines matter, and they are ASCII
    (kernels, unclear), overflows = parse_report(text), parse_overflows(text)
    if not (kernels or unclear or overflows):
        raise ValueError(
            "the log has no ptxas report. Compile with -Xptxas -v, capture standard error too (2>&1), "
            "and save it as UTF-8 (Windows PowerShell's > writes UTF-16)"
        )

    explained = [(chosen or gpu_for_target(kernel.target), kernel) for kernel in kernels]
    errors = []
    for overflow in overflows:
        failed = [
            (gpu, k) for gpu, k in explained if (k.name, k.shared_bytes) == (overflow.name, overflow.shared_bytes)
        ]
        errors += [_error_report(gpu, overflow) for gpu, _ in failed] or [_error_report(chosen, overflow)]
        explained = [entry for entry in explained if entry not in failed]  # what did not assemble has no occupancy
    reports = [_kernel_report(gpu, kernel, threads, dynamic_bytes) for gpu, kernel in explained]
    unclear = [name for name in dict.fromkeys(unclear) if all(name != overflow.name for overflow in overflows)]
    if as_json:
        print_json({"errors": errors, "kernels": reports, "unclear": unclear})
    else:
        _print_log(errors, reports, chosen, "" if threads else ", at its best block size")
    if unclear:
        raise ValueError(
            f"the lines of {', '.join(unclear)} are cut short, or interleaved with another kernel's, so their figures "
            "are left out. Build with `make --output-sync` or one job at a time, and keep the log's lines whole"
        )


def _print_log(errors: list[views.Report], kernels: list[views.Report], gpu: Gpu | None, suffix: str) -> None:
    for error in errors:
        print(visible(f"{error['name']} uses too much shared data; on {error['gpu']}:"))
        views.print_advice(error["advice"])
        print()
    for kernel in kernels:
        print(visible(f"{kernel['name']} for {kernel['target']}, on {kernel['gpu']}{suffix}\n"))
        views.print_block(gpu or gpu_for_target(kernel["target"]), kernel)
        print()


def _error_report(known: Gpu | None, error: Overflow) -> views.Report:
    gpu = known or planner.GPUS["h100"]
    fits = planner.shared_memory(gpu, shared_bytes=error.shared_bytes).fits
    caveat = [] if known else ["The log names no target, and other cards have lower limits: say which with --gpu."]
    return {**asdict(error), "gpu": gpu.name, "fits_dynamic": fits, "advice": advice.on_overflow(gpu, error) + caveat}


def _kernel_report(gpu: Gpu, kernel: Resources, threads: int | None, dynamic_bytes: int) -> views.Report:
    shared_bytes = kernel.shared_bytes + dynamic_bytes
    size = threads or planner.best_block_size(gpu, registers=kernel.registers, shared_bytes=shared_bytes) or 32
    report = views.block_report(gpu, Footprint(size, kernel.registers, shared_bytes), kernel.barriers, is_dynamic=True)
    caveat = [] if threads else ["A log shows neither the block size nor __launch_bounds__: give yours with --threads."]
    return {**asdict(kernel), "gpu": gpu.name, **report, "advice": advice.on_report(kernel) + report["advice"] + caveat}
