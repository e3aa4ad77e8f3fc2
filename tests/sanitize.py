"""Runs every kernel under compute-sanitizer. It needs a Hopper GPU, and fails on any error or any kernel left out."""

import argparse
import json
import multiprocessing
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from sanitizer import launches

FLAGS = {
    # We check each driver call ourselves, and a launch from a thread with no context fails once by design.
    "memcheck": ["--padding=256", "--report-api-errors=no"],
    # It cannot count the barriers that inline PTX makes.
    "racecheck": ["--num-cuda-barriers=128"],
    "synccheck": ["--num-cuda-barriers=128"],
}
SHARDS = {"memcheck": 3, "racecheck": 8, "synccheck": 3}  # processes, each of which takes a while to start
SUMMARY = re.compile(r"ERROR SUMMARY: (\d+) error|RACECHECK SUMMARY: .*\((\d+) errors?, (\d+) warnings?\)")


class Outcome(NamedTuple):
    launched: Counter
    errors: int  # warnings included
    failure: str | None  # other than those


class Run:
    """One process under one tool."""

    def __init__(self, tool, name, workloads, kernels, options):
        self.tool, self.log = tool, options.logs / f"{name}.log"
        command = [
            *("compute-sanitizer", f"--tool={tool}", *FLAGS[tool], *shlex.split(options.flags)),
            *("--max-connections=64", f"--launch-timeout={options.timeout}"),
            *("--destroy-on-device-error=kernel", "--show-backtrace=device"),
            *(part for kernel in sorted(kernels) for part in ("--kernel-name", f"kne={kernel}")),  # so none of torch's
            *(sys.executable, "-m", launches.__name__, *workloads),
        ]
        path = os.pathsep.join([str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])])
        environment = os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"}
        if tool == "memcheck":  # or it would see one large allocation, not where each tensor ends
            environment["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
        with self.log.open("w") as log:
            print(shlex.join(command), file=log, flush=True)
            self.process = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT, env=environment)

    def stop(self):
        """The program under the tool too, which may be stuck in a kernel."""
        with suppress(psutil.NoSuchProcess):
            for process in (*self.process.children(recursive=True), self.process):
                process.kill()
        self.process.wait()

    def outcome(self):
        status, text = self.process.wait(), self.log.read_text(errors="replace")
        reports = re.findall(rf"^{launches.REPORT}(.*)", text, re.MULTILINE)
        summaries = SUMMARY.findall(text)
        failure = f"ended with status {status}" if status else None if summaries else "printed no summary"
        errors = sum(int(count or 0) for count in summaries[0]) if summaries else 0
        return Outcome(sum((Counter(json.loads(report)) for report in reports), Counter()), errors, failure)


def _rehearse(workload):
    with suppress(Exception):  # it will fail again under the tools, whose logs say why
        launches.launched_by(workload)


def compile_everything(timeout):
    """Without the sanitizer and on every core, so that no run has to. This process has not touched the GPU."""
    with multiprocessing.get_context("fork").Pool(min(os.cpu_count(), 16), torch.set_num_threads, [1]) as pool:
        pool.map_async(_rehearse, launches.WORKLOADS, chunksize=1).get(timeout)


def sanitize(options, kernels):
    """Prints the counts, and returns what went wrong."""
    workloads, problems = list(launches.WORKLOADS), []
    runs = [
        Run(tool, f"{tool}-{shard}", workloads[shard :: SHARDS[tool]], kernels, options)
        for tool in options.tools
        for shard in range(SHARDS[tool])
    ]
    controls = []
    if "memcheck" in options.tools:
        controls.append(Run("memcheck", "control", [launches.CONTROL], kernels | {launches.CONTROL}, options))
    try:
        psutil.wait_procs([run.process for run in runs + controls], options.timeout)
    finally:
        for run in runs + controls:
            if run.process.is_running():
                problems.append(f"{run.log}: not finished after {options.timeout} s")
                run.stop()
    problems += [f"{run.log}: a deliberate fault went unnoticed" for run in controls if not run.outcome().errors]

    for tool in options.tools:
        outcomes = {run.log: run.outcome() for run in runs if run.tool == tool}
        launched = sum((outcome.launched for outcome in outcomes.values()), Counter())
        errors = sum(outcome.errors for outcome in outcomes.values())
        covered = len(kernels & launched.keys())
        print(f"{tool}: {covered} of {len(kernels)} kernels, {launched.total()} launches, {errors} errors")
        for log, outcome in outcomes.items():
            if outcome.errors or outcome.failure:
                problems.append(f"{log}: {f'{outcome.errors} errors' if outcome.errors else outcome.failure}")
        if missing := kernels - launched.keys():
            problems.append(f"{tool} never ran {', '.join(sorted(missing))}")
        if unknown := launched.keys() - kernels:
            problems.append(f"{tool} did not check {', '.join(sorted(unknown))}, not found in the source")
    return problems


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tools", nargs="*", metavar="TOOL", help=f"of {', '.join(FLAGS)}; by default, all")
    parser.add_argument("--logs", type=Path, default=Path("build/sanitizer"), help="the folder for the full logs")
    parser.add_argument("--timeout", type=int, default=600, help="seconds for the compiles, and again for the tools")
    parser.add_argument("--flags", default="", help="more of compute-sanitizer's, as --flags='--print-limit=0'")
    options = parser.parse_args(arguments)
    options.tools = list(dict.fromkeys(options.tools or FLAGS))
    if unknown := set(options.tools) - FLAGS.keys():
        parser.error(f"no tool is called {', '.join(unknown)}; there are {', '.join(FLAGS)}")
    if not shutil.which("compute-sanitizer"):
        sys.exit("compute-sanitizer is not on PATH; it comes with the CUDA toolkit")
    options.logs.mkdir(parents=True, exist_ok=True)
    try:
        compile_everything(options.timeout)
    except multiprocessing.TimeoutError:
        sys.exit(f"the kernels had not compiled after {options.timeout} s")
    if problems := sanitize(options, launches.KERNELS):
        sys.exit("\n".join(problems))


if __name__ == "__main__":
    main()
