"""A CUDA kernel from source to launch: for users' own, and for ours that need no prepared plan."""

import functools
import logging
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from tilewright import planner
from tilewright.hardware.gpus import STATIC_SHARED_BYTES, Gpu
from tilewright.planner import advice
from tilewright.planner.budget import Footprint, LaunchBounds
from tilewright.planner.cards import require_at_least
from tilewright.planner.ptxas import (
    Overflow,
    Resources,
    demangle,
    parse_losses,
    parse_overflows,
    parse_report,
)
from tilewright.runtime import libraries, tile_map
from tilewright.runtime.compiler import Binary, CompileError, Source, compile_kernel, nvrtc_version
from tilewright.runtime.device import gpu_of
from tilewright.runtime.launch import Launch, LoadedKernel
from tilewright.runtime.signature import Signature, body_of
from tilewright.runtime.tensor_map import TensorMap
from tilewright.runtime.tile_map import LARGEST_CLUSTER

Extent = int | Sequence[int]
LARGEST_GRID = (2**31 - 1, 65535, 65535)
_NAME = re.compile(r"(?:\w+::)*([A-Za-z_]\w*) ?(?:<[^\n;]*>)?", re.ASCII)
_DIRECTIVE = re.compile(r"^[ \t]*#[ \t]*(\w+)[ \t]*(<tilewright/[\w/.]+>)?", re.MULTILINE)
_OF_THE_NAME = "__nv_name_map"  # the file that NVRTC blames for a name that the source lacks


class Kernel:
    """`name` is a `__global__` function in `source`, as C++ would name it: "fill", or "ops::gemm<128, true>".

    It compiles on first use for each kind of card. `options` are NVRTC's.
    """

    def __init__(
        self,
        source: str | Source,
        name: str,
        *,
        defines: Mapping[str, object] | None = None,
        include_dirs: Sequence[str | os.PathLike[str]] = (),
        options: Sequence[str] = (),
    ) -> None:
        if not isinstance(source, str | Source):
            raise TypeError(f"source must be CUDA C++ as a string, not {type(source).__name__}")
        if not (isinstance(name, str) and _NAME.fullmatch(name)):
            raise ValueError(f"name is {name!r}; it must be the name of a function, with any template arguments")
        self.name, self._defines = name, dict(defines or {})
        self._source, self._options = source, _options(include_dirs, options)
        self._binaries: dict[Gpu, Binary] = {}
        self._loaded: dict[torch.device, tuple[LoadedKernel, Signature]] = {}

    def ptx(self, gpu: str | Gpu = "current") -> str:
        return self._binary(planner.find_gpu(gpu)).ptx

    def log(self, gpu: str | Gpu = "current") -> str:
        """The compiler's warnings and the assembler's report, which `tilewright plan ptxas` explains."""
        return self._binary(planner.find_gpu(gpu)).log

    def resources(self, gpu: str | Gpu = "current") -> Resources:
        """`.registers`, `.shared_bytes` (static) and `.spill_bytes`. Given a card's name, it needs no GPU."""
        return self._binary(planner.find_gpu(gpu)).resources

    def occupancy(self, block: Extent, *, shared_bytes: int = 0, gpu: str | Gpu = "current") -> planner.Occupancy:
        card = planner.find_gpu(gpu)
        binary = self._binary(card)
        used, bounds = binary.resources, Signature.of(binary, card).bounds
        footprint = Footprint(math.prod(_extent("block", block)), used.registers, used.shared_bytes + shared_bytes)
        return planner.occupancy(gpu, **footprint._asdict(), barriers=used.barriers, bounds=bounds)

    def launch(
        self,
        grid: Extent,
        block: Extent,
        *arguments: Any,
        shared_bytes: int | None = None,
        cluster: Extent | None = None,
    ) -> Launch | None:
        """On the tensors' device and its current stream. `shared_bytes` is dynamic, and opted in to as needed.

        Returns a function that repeats the launch without these checks, on the same memory; None for an empty grid.
        """
        blocks, threads = _extent("grid", grid, lowest=0), _extent("block", block)
        clusters = None if cluster is None else _extent("cluster", cluster)
        require_at_least(0, shared_bytes=shared_bytes or 0)
        _check_grid(blocks, clusters)
        device = _device_of(arguments)
        gpu = gpu_of(device)
        if device not in self._loaded:
            binary = self._binary(gpu)
            room = gpu.sm.shared_bytes_per_block - binary.resources.shared_bytes
            self._loaded[device] = LoadedKernel(binary, device.index, room), Signature.of(binary, gpu)
        kernel, signature = self._loaded[device]

        if shared_bytes is None and signature.has_extern_shared:
            raise ValueError(f"{self.name} uses `extern __shared__` memory; give its size as shared_bytes")
        shared_bytes, used, bounds = shared_bytes or 0, kernel.resources, signature.bounds
        footprint = Footprint(math.prod(threads), used.registers, used.shared_bytes + shared_bytes)
        if not _fits(gpu, footprint, bounds):
            raise ValueError(f"{self.name} cannot launch. {' '.join(advice.on_block(gpu, footprint, bounds=bounds))}")
        if clusters and gpu.capability < (9, 0):
            raise ValueError(f"cluster needs compute capability 9.0, which {gpu.name} lacks")
        if clusters and signature.cluster not in (None, clusters):
            raise ValueError(f"cluster is {clusters}, but {self.name} has __cluster_dims__{signature.cluster}")
        _check_grid(blocks, signature.cluster)
        values = signature.convert(arguments, math.prod(clusters or signature.cluster or (1,)))
        if 0 in blocks:
            return None
        launch = Launch(kernel, blocks, threads, values, shared_bytes=shared_bytes, cluster=clusters)
        launch()
        return launch

    def _binary(self, gpu: Gpu) -> Binary:
        if gpu not in self._binaries:
            self._binaries[gpu] = self._build(gpu)
        return self._binaries[gpu]

    def _build(self, gpu: Gpu) -> Binary:
        try:
            binary = self._compile(gpu.target)
        except CompileError as error:
            raise _with_remedies(str(error), parse_overflows(str(error)), gpu) from None
        names = [kernel.name for kernel in parse_report(binary.log).kernels]
        if binary.kernel not in names:
            found = ", ".join(map(demangle, names)) or "none"
            raise ValueError(f"the source has no __global__ function {self.name}; its kernels: {found}")
        static = binary.resources.shared_bytes
        # Only a card's own target, such as sm_90a, lets this pass, and the kernel would run nowhere else.
        if static > STATIC_SHARED_BYTES:
            overflow = Overflow(self.name, static, STATIC_SHARED_BYTES)
            raise _with_remedies(f"{self.name} uses too much shared data ({static:#x} bytes)", [overflow], gpu)
        for loss in parse_losses(binary.log):
            is_anothers = loss.function in names or ("setmaxnreg" in loss.what and "setmaxnreg" not in body_of(binary))
            if loss.function == binary.kernel or not is_anothers:  # of the kernels in one source
                logging.getLogger("tilewright").warning("%s: %s", self.name, advice.on_loss(loss))
        return binary

    def _compile(self, target: str) -> Binary:
        if isinstance(self._source, Source):
            return compile_kernel(self._source, target, self._defines)
        function = self.name.partition("<")[0].strip().rpartition(":")[2]
        installed = libraries.installed(nvrtc_version()[0])
        text = _our_headers_first(self._source, self._defines)
        plain = Source(function, text, f"{function}.cu", options=self._options, libraries=installed)
        text = f'{plain.text}\n\n#line 1 "{_OF_THE_NAME}"\n{tile_map.describing(self.name)}'
        try:
            return compile_kernel(replace(plain, text=text, expression=self.name), target, self._defines)
        except CompileError as error:
            if not (self.name.isidentifier() and re.search(rf"{_OF_THE_NAME}\(\d+\): error", str(error))):
                raise
            if "undefined" not in str(error):  # as for a template with no arguments
                raise
        # One that is extern "C" has this name in any namespace. If there is none, this lists the kernels.
        return compile_kernel(plain, target, self._defines)


def _our_headers_first(source: str, defines: Mapping[str, object]) -> str:
    """Ahead of the user's macros, since STAGES, N or WARP_SIZE are names in them too. NVRTC has no `push_macro`."""
    source, includes, depth = source.removeprefix("\ufeff"), [], 0
    for directive, ours in _DIRECTIVE.findall(source):
        depth += directive.startswith("if") - (directive == "endif")
        includes += [f"#include {ours}"] * (bool(ours) and depth == 0)
    if not includes:
        return source
    hidden = [f"#undef {name.partition('(')[0]}" for name in defines]
    restored = [f"#define {name} {int(value) if isinstance(value, bool) else value}" for name, value in defines.items()]
    return "\n".join([*hidden, *includes, *restored, "#line 1", source])


def _options(include_dirs: Sequence[str | os.PathLike[str]], options: Sequence[str]) -> tuple[str, ...]:
    for name, values in (("include_dirs", include_dirs), ("options", options)):
        if isinstance(values, str | os.PathLike):
            raise TypeError(f"{name} is {values!r}; it must be a list")
    folders, options = [Path(folder).expanduser().absolute() for folder in include_dirs], tuple(options)
    for folder in folders:
        if not folder.is_dir():
            raise ValueError(f"include_dirs has {folder}, which is not a folder")
    for option in options:
        if not isinstance(option, str):
            raise TypeError(f"options has {option!r}; each must be a string")
        if option.startswith(("-arch", "--gpu-architecture", "-gencode")):
            raise ValueError(f"options has {option}; leave it out, since the target follows the card")
    # Headers such as CUTLASS's have functions that are not marked __device__, which NVRTC would refuse.
    return ("--device-as-default-execution-space", *(f"-I{folder}" for folder in folders), *options)


@functools.lru_cache
def _fits(gpu: Gpu, block: Footprint, bounds: LaunchBounds) -> bool:
    return planner.occupancy(gpu, **block._asdict(), bounds=bounds).blocks_per_sm > 0


def _with_remedies(message: str, overflows: list[Overflow], gpu: Gpu) -> CompileError:
    remedies = [line for overflow in overflows for line in advice.on_overflow(gpu, overflow)]
    missing = r'open source file "(?:\w+"|std\w+\.h|(?:math|float|limits|assert)\.h|(?:cuda|cute|cutlass|cub|nv|crt)/)'
    if re.search(r'open source file "(?:[a-z]*stream|iomanip|string|vector|map|thread)"', message):
        remedies.append("That header is for the host, and all of this source is device code.")
    elif re.search(missing, message):
        remedies.append(libraries.EXTRA)
    return CompileError("\n".join([message.rstrip(), *remedies]))


@functools.cache
def shipped_kernel(path: Path, **config: object) -> Kernel:
    """One of ours: FOLDER/FILE.cu defines the kernel FOLDER_FILE, and reads `config` as CONFIG_ macros."""
    source = Source.from_file(f"{path.parent.name}_{path.stem}", path)
    return Kernel(source, source.kernel, defines={f"CONFIG_{name.upper()}": value for name, value in config.items()})


def _extent(name: str, value: Any, lowest: int = 1) -> tuple[int, ...]:
    sides = tuple(value) if isinstance(value, Sequence) else (value,)
    if not 1 <= len(sides) <= 3:
        raise ValueError(f"{name} is {value!r}; it must be an integer, or up to three as (x, y, z)")
    for side in sides:
        require_at_least(lowest, **{name: side})
    return (*map(int, sides), 1, 1)[:3]


def _check_grid(blocks: tuple[int, ...], cluster: tuple[int, ...] | None) -> None:
    if any(side > most for side, most in zip(blocks, LARGEST_GRID, strict=True)):
        raise ValueError(f"grid is {blocks}; it must be at most {LARGEST_GRID}")
    if cluster and math.prod(cluster) > LARGEST_CLUSTER:
        raise ValueError(f"cluster is {cluster}; it must have at most {LARGEST_CLUSTER} blocks")
    if cluster and any(side % part for side, part in zip(blocks, cluster, strict=True)):
        raise ValueError(f"grid is {blocks}; each side must be a multiple of the cluster's, {cluster}")


def _device_of(arguments: Sequence[Any]) -> torch.device:
    tensors = (value.tensor if isinstance(value, TensorMap) else value for value in arguments)
    devices = {tensor.device for tensor in tensors if isinstance(tensor, torch.Tensor)}
    if not devices and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    if len(devices) != 1 or next(iter(devices)).type != "cuda":
        where = " and ".join(sorted(map(str, devices))) or "no GPU"
        raise ValueError(f"the arguments are on {where}; a launch needs them all on one GPU")
    return devices.pop()
