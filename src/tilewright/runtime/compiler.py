"""Compiles CUDA C++ with NVRTC. Needs neither a GPU nor a driver."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilewright.hardware.packages import gpu_packages
from tilewright.planner.ptxas import Resources, parse_report
from tilewright.runtime import cache

with gpu_packages():
    from cuda.bindings import nvrtc

INCLUDE_DIR = Path(__file__).parents[1] / "include"


class CompileError(RuntimeError):
    """NVRTC refused the source, or is missing or too old."""


@dataclass(frozen=True)
class Source:
    """A translation unit and the `extern "C"` kernel in it."""

    kernel: str
    text: str
    file_name: str
    include_dirs: tuple[Path, ...] = (INCLUDE_DIR,)

    @classmethod
    def from_file(cls, kernel: str, path: Path, *, include_dir: Path | None = None) -> "Source":
        return cls(kernel, path.read_text(encoding="utf-8"), path.name, (INCLUDE_DIR, include_dir or path.parent))

    @functools.cached_property
    def digest(self) -> str:
        """Changes with the text and with any header that it could include."""
        headers = [path for folder in self.include_dirs for path in sorted(folder.rglob("*.cuh"))]
        return cache.digest(self.kernel, self.text, [path.read_bytes() for path in headers])


@dataclass(frozen=True)
class Binary:
    kernel: str
    cubin: bytes
    ptx: str
    log: str

    @functools.cached_property
    def resources(self) -> Resources:
        return next(found for found in parse_report(self.log) if found.name == self.kernel)


@functools.cache
def nvrtc_version() -> tuple[int, int]:
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except RuntimeError as error:
        raise CompileError(
            "NVRTC was not found. It comes with PyTorch's CUDA build, or with `pip install nvidia-cuda-nvrtc` "
            "(nvidia-cuda-nvrtc-cu12 beside cuda-bindings 12)."
        ) from error
    return major, minor


def compile_kernel(source: Source, target: str, defines: Mapping[str, object]) -> Binary:
    """The kernel's machine code for `target` (such as "sm_90a"), from the disk cache if it is there."""
    _require_target(target)
    options = [f"--gpu-architecture={target}", "--std=c++17", "--ptxas-options=-v"]
    options += [f"-D{name}={int(value) if isinstance(value, bool) else value}" for name, value in defines.items()]
    if nvrtc_version() >= (12, 9):
        options.append("--no-cache")  # a hit in NVRTC's own cache comes without the resource report
    with cache.entry(source.kernel, source.digest, options, nvrtc_version()) as folder:
        if not any(folder.iterdir()):
            for name, content in _run_nvrtc(source, options).items():
                (folder / name).write_bytes(content)
        ptx, log = ((folder / name).read_text(encoding="utf-8") for name in ("ptx", "log"))
        return Binary(source.kernel, (folder / "cubin").read_bytes(), ptx, log)


def _require_target(target: str) -> None:
    """NVRTC itself only calls the option invalid."""
    version = "{}.{}".format(*nvrtc_version())
    known, wanted = _check(nvrtc.nvrtcGetSupportedArchs()), int(target.removeprefix("sm_").removesuffix("a"))
    if wanted not in known:
        age = "an older" if wanted < min(known) else "a newer"
        raise CompileError(
            f"NVRTC {version} cannot compile for {target}; install PyTorch's build for {age} CUDA, which brings its own"
        )


def _run_nvrtc(source: Source, options: list[str]) -> dict[str, bytes]:
    program = _check(nvrtc.nvrtcCreateProgram(source.text.encode(), source.file_name.encode(), 0, [], []))

    def output(kind: str) -> bytes:
        content = bytearray(_check(getattr(nvrtc, f"nvrtcGet{kind}Size")(program)))
        _check(getattr(nvrtc, f"nvrtcGet{kind}")(program, content))
        return bytes(content)

    try:
        arguments = [option.encode() for option in options] + [f"-I{path}".encode() for path in source.include_dirs]
        (failure,) = nvrtc.nvrtcCompileProgram(program, len(arguments), arguments)
        log = output("ProgramLog").rstrip(b"\0")
        if failure:
            raise CompileError(f"{source.kernel} did not compile ({failure.name}):\n{log.decode()}")
        return {"cubin": output("CUBIN"), "ptx": output("PTX").rstrip(b"\0"), "log": log}
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _check(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise CompileError(f"NVRTC failed: {result[0].name}")
    return result[-1]
