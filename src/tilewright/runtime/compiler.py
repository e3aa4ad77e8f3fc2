"""Compiles CUDA C++ with NVRTC. Needs neither a GPU nor a driver."""

import functools
import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tilewright.hardware.packages import gpu_packages
from tilewright.planner.ptxas import Resources, parse_report
from tilewright.runtime import cache
from tilewright.runtime.libraries import Libraries
from tilewright.runtime.terminal import visible

with gpu_packages():
    from cuda.bindings import nvrtc

INCLUDE_DIR = Path(__file__).parents[1] / "include"
# Anything that makes the preprocessor look for a file, with the file's name unless a macro gives it.
_INCLUDE = re.compile(
    rb"(?:(?:#|%:)(?:\s|/\*(?:[^*]|\*(?!/))*\*/)*include|__has_include)\w*"
    rb'[ \t(]*(?:"([^"\n]+)"|<([^>\n]+)>)?'
)
# In options that stand one to a line. A value may also be the next option.
_FOLDER_OPTION = re.compile(r"^\s*(?:-I|--include-path)[=\s]*(.+)", re.MULTILINE)
_HEADER_OPTION = re.compile(r"^\s*(?:-include|--pre-include)[=\s]+(.+)", re.MULTILINE)


class CompileError(RuntimeError):
    """NVRTC refused the source, or is missing or too old."""


@dataclass(frozen=True)
class Source:
    """A translation unit and a kernel in it, which is `extern "C"` unless `expression` names it in C++."""

    kernel: str
    text: str
    file_name: str  # NVRTC looks for headers beside it, so a bare name means in the working directory
    include_dirs: tuple[Path, ...] = (INCLUDE_DIR,)
    options: tuple[str, ...] = ()
    libraries: Libraries = field(default_factory=Libraries)
    expression: str | None = None

    @classmethod
    def from_file(cls, kernel: str, path: Path, *, include_dir: Path | None = None) -> "Source":
        return cls(kernel, path.read_text(encoding="utf-8"), str(path), (INCLUDE_DIR, include_dir or path.parent))

    def headers(self, options: Sequence[str] = ()) -> list[tuple[bytes, int, bytes]] | None:
        """Each file that it could include, however deeply: the name used, which folder has it, and its digest.

        None if that cannot be known, because a macro names a header. The libraries' own files are left out.
        """
        home, command = Path(self.file_name).parent, "\n".join(options)
        folders = (home, *map(Path, _FOLDER_OPTION.findall(command)), *self.include_dirs)
        first = _HEADER_OPTION.sub(r'#include "\1"', command)
        pending, seen, found = [(home, f"{first}\n{self.text}".encode())], set(), []
        for folder, text in pending:  # which grows
            for quoted, bracketed in _INCLUDE.findall(re.sub(rb"\\\s*\n", b"", text)):
                if not (name := quoted or bracketed):
                    return None
                for index, root in enumerate((folder, *folders)):
                    path = root / os.fsdecode(name)
                    with suppress(OSError, ValueError):  # there is no such file
                        content = path.read_bytes()
                        found.append((name, index, hashlib.sha256(content).digest()))
                        if (place := (path.parent.resolve(), path.name)) not in seen:
                            seen.add(place)
                            pending.append((path.parent, content))
        return found


@dataclass(frozen=True)
class Binary:
    kernel: str  # its symbol, which is mangled unless it is `extern "C"`
    cubin: bytes
    ptx: str
    log: str

    @functools.cached_property
    def resources(self) -> Resources:
        return next(found for found in parse_report(self.log).kernels if found.name == self.kernel)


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
    options = [f"--gpu-architecture={target}", "--ptxas-options=-v", *source.options]
    if not any(option.startswith(("-std", "--std")) for option in source.options):
        options.append("--std=c++17")
    options += [f"-D{name}={int(value) if isinstance(value, bool) else value}" for name, value in defines.items()]
    if nvrtc_version() >= (12, 9):
        options.append("--no-cache")  # a hit in NVRTC's own cache comes without the resource report
    headers = source.headers(options)
    own = {os.fsdecode(name) for name, _, _ in headers or ()}  # such as a "math.h", which one in memory would hide
    in_memory = {name: text for name, text in source.libraries.standard_headers.items() if name not in own}
    compile_once = functools.cache(lambda: _run_nvrtc(source, options, in_memory))

    def compile_in(folder: Path) -> dict[str, bytes]:
        if not any(folder.iterdir()):
            for name, content in compile_once().items():
                (folder / name).write_bytes(content)
        return {name: (folder / name).read_bytes() for name in ("cubin", "symbol", "ptx", "log")}

    key = (source.text, source.expression, headers, in_memory, source.libraries.releases, options, nvrtc_version())
    files = compile_once() if headers is None else cache.build(source.kernel, key, compile_in, in_memory=compile_once)
    symbol, ptx, log = (files[name].decode(errors="replace") for name in ("symbol", "ptx", "log"))
    return Binary(kernel=symbol, cubin=files["cubin"], ptx=ptx, log=log)


def _require_target(target: str) -> None:
    """NVRTC itself only calls the option invalid."""
    version = "{}.{}".format(*nvrtc_version())
    known, wanted = _check(nvrtc.nvrtcGetSupportedArchs()), int(target.removeprefix("sm_").removesuffix("a"))
    if wanted not in known:
        age = "an older" if wanted < min(known) else "a newer"
        raise CompileError(
            f"NVRTC {version} cannot compile for {target}; install PyTorch's build for {age} CUDA, which brings its own"
        )


def _run_nvrtc(source: Source, options: list[str], headers: dict[str, str]) -> dict[str, bytes]:
    text = source.text.removeprefix("\ufeff").encode()
    names, texts = [name.encode() for name in headers], [header.encode() for header in headers.values()]
    program = _check(nvrtc.nvrtcCreateProgram(text, os.fsencode(source.file_name), len(names), texts, names))

    def output(kind: str) -> bytes:
        content = bytearray(_check(getattr(nvrtc, f"nvrtcGet{kind}Size")(program)))
        _check(getattr(nvrtc, f"nvrtcGet{kind}")(program, content))
        return bytes(content)

    try:
        if source.expression:
            _check(nvrtc.nvrtcAddNameExpression(program, source.expression.encode()))
        folders = [f"-I{path}" for path in (*source.include_dirs, *source.libraries.folders)]
        arguments = list(map(os.fsencode, options + folders))
        (failure,) = nvrtc.nvrtcCompileProgram(program, len(arguments), arguments)
        log = output("ProgramLog").rstrip(b"\0")
        if failure:
            said = visible(log.decode(errors="replace").replace("\r\n", "\n"))  # it quotes the source's lines
            said = said.replace("\ufeff", "<a byte-order mark: save the file without it>")
            raise CompileError(f"{source.kernel} did not compile ({failure.name}):\n{said}")
        symbol = source.kernel.encode()
        if source.expression:
            symbol = _check(nvrtc.nvrtcGetLoweredName(program, source.expression.encode()))
        return {"cubin": output("CUBIN"), "symbol": symbol, "ptx": output("PTX").rstrip(b"\0"), "log": log}
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _check(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise CompileError(f"NVRTC failed: {result[0].name}")
    return result[-1]
