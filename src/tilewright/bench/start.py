"""The time to a first answer from a new process, and the rate at which weights load beside that of their disk."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import Annotated

import torch
import typer
from safetensors.torch import save_file

from tilewright.bench import decode
from tilewright.bench.method import new_run
from tilewright.bench.table import OURS, Row, Run, Suite, Table, number
from tilewright.engine.placement import choose_device
from tilewright.models.checkpoint import WEIGHTS, Checkpoint

SUITE: Suite = {"starting": {}}
READERS, READ_BYTES = 16, 2**23
STAGES = "Importing torch", "Importing the engine", "Loading", "Answering"
_PROGRAM = """
import sys, time, torch
print(time.time())
from tilewright import LLM, SamplingParams
print(time.time())
llm = LLM(sys.argv[1], weights=sys.argv[2], device=sys.argv[3])
print(time.time())
llm.generate([list(range(32))], SamplingParams(max_tokens=32, temperature=0, ignore_eos=True))
print(time.time())
"""


def measure(
    model: Annotated[str | None, typer.Option(help=f"{decode.MODEL_HELP}  [default: 8b; CPU: 135m]")] = None,
    saved: Annotated[
        str | None, typer.Option(help="A plain shape, to save in TMPDIR and load.  [default: 1b; CPU: 135m]")
    ] = None,
    device: decode.Device = None,
) -> Run:
    place = choose_device(device)
    usual = ("8b", "1b") if place.type == "cuda" else ("135m", "135m")
    model, saved = model or usual[0], saved or usual[1]
    if saved not in (plain := [name for name, shape in decode.SHAPES.items() if "quantization_config" not in shape]):
        raise ValueError(f"--saved is {saved!r}; it must be one of {', '.join(plain)}")
    with decode.folder_of(model) as source, tempfile.TemporaryDirectory() as caches:
        arguments = source, "random" if model in decode.SHAPES else "checkpoint", str(place)
        starts = {case: _stages(arguments, caches) for case in ("empty caches", "full caches")}
    return new_run("start", place) | {"model": model, "starts": starts, "saved": saved, "rates": _rates(saved, place)}


def tables(run: Run) -> Iterator[Table]:
    rows = [
        Row(f"{run['model']}, {case}", {OURS: sum(stages.values())}, notes={k: number(v) for k, v in stages.items()})
        for case, stages in run["starts"].items()
    ]
    yield Table("start", "From a new process to an answer of 32 tokens", "s", rows)
    rows = [Row(f"{run['saved']}, {case}", rates) for case, rates in run["rates"].items()]
    yield Table("loading", "Loading weights, beside only reading their file", "GB/s", rows)


def _stages(arguments: tuple[str, ...], caches: str) -> dict[str, float]:
    folders = {name: f"{caches}/{name}" for name in ("TILEWRIGHT_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")}
    start, command = time.time(), [sys.executable, "-c", _PROGRAM, *arguments]
    ended = subprocess.run(command, env=os.environ | folders, capture_output=True, text=True, check=False)
    if ended.returncode:
        raise RuntimeError(f"the model did not start: {ended.stderr.strip().splitlines()[-1:] or ended.returncode}")
    times = pairwise([start, *map(float, ended.stdout.split())])
    return {stage: stop - begin for stage, (begin, stop) in zip(STAGES, times, strict=True)}


def _rates(shape: str, device: torch.device) -> dict[str, dict[str, float]]:
    with decode.folder_of(shape) as folder, decode.load(shape, folder, device=device, max_length=16) as llm:
        runner, path = llm._engine._runner, Path(folder, WEIGHTS)
        save_file({name: part.tensor.to("cpu", copy=True) for name, part in runner.decoder.weights.parts.items()}, path)

        def load() -> None:
            with torch.inference_mode():
                runner.decoder.load(Checkpoint(folder))
            runner.wait()

        with path.open("rb", buffering=0) as file:
            size, blocks = path.stat().st_size, [bytearray(READ_BYTES) for _ in range(READERS)]

            def read_share(first: int) -> None:
                for offset in range(first * READ_BYTES, size, READERS * READ_BYTES):
                    os.preadv(file.fileno(), [blocks[first]], offset)

            def read() -> None:
                with ThreadPoolExecutor(READERS) as pool:
                    list(pool.map(read_share, range(READERS)))

            def rate(work: Callable[[], None], *, evicted: bool) -> float:
                if evicted:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                start = time.perf_counter()
                work()
                return size / (time.perf_counter() - start) / 1e9

            os.fsync(file.fileno())  # or it could not be evicted
            return {
                case: {OURS: rate(load, evicted=evicted), "reading": rate(read, evicted=evicted)}
                for case, evicted in (("from the disk", True), ("from the page cache", False))
            }
