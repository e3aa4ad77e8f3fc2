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

LARGEST_LOG = 64 << 20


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
        raise ValueError(f"the log is over {LARGEST_LOG >> 20} MB; keep only its lines with ptxas in them")
    text = content.decode("utf-8", errors="replace")  # only ptxas's own lines matter, and they are ASCII
    kernels, overflows = parse_report(text), parse_overflows(text)
    if not kernels and not overflows:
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
    if as_json:
        print_json({"errors": errors, "kernels": reports})
        return
    for error in errors:
        print(f"{error['name']} uses too much shared data; on {error['gpu']}:")
        views.print_advice(error["advice"])
        print()
    for (gpu, kernel), report in zip(explained, reports, strict=True):
        print(f"{kernel.name} for {kernel.target}, on {gpu.name}{'' if threads else ', at its best block size'}\n")
        views.print_block(gpu, report)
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
