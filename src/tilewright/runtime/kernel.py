"""A CUDA kernel from source to launch: for users' own, and for ours that need no prepared plan."""

import ctypes
import functools
import logging
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tilewright import planner
from tilewright.hardware.gpus import STATIC_SHARED_BYTES, Gpu
from tilewright.planner import advice
from tilewright.planner.budget import Footprint
from tilewright.planner.cards import require_at_least
from tilewright.planner.ptxas import (
    Overflow,
    Resources,
    demangle,
    parse_bounds,
    parse_losses,
    parse_overflows,
    parse_report,
)
from tilewright.runtime.compiler import Binary, CompileError, Source, compile_kernel
from tilewright.runtime.device import gpu_of
from tilewright.runtime.encoded_map import EncodedMap
from tilewright.runtime.launch import Launch, LoadedKernel
from tilewright.runtime.tensor_map import TensorMap

Extent = int | Sequence[int]
LARGEST_GRID = (2**31 - 1, 65535, 65535)
LARGEST_CLUSTER = 8


class Kernel:
    """`name` is an `extern "C" __global__` function in `source`. It compiles on first use for each kind of card."""

    def __init__(self, source: str | Source, name: str, *, defines: Mapping[str, object] | None = None) -> None:
        if not isinstance(source, str | Source):
            raise TypeError(f"source must be CUDA C++ as a string, not {type(source).__name__}")
        if not (isinstance(name, str) and name.isascii() and name.isidentifier()):
            raise ValueError(f"name is {name!r}; it must be the name of a function")
        self.name, self._defines = name, dict(defines or {})
        self._source = Source(name, source, f"{name}.cu") if isinstance(source, str) else source
        self._binaries: dict[Gpu, Binary] = {}
        self._loaded: dict[torch.device, tuple[LoadedKernel, list[tuple[str, int]]]] = {}

    def resources(self, gpu: str | Gpu = "current") -> Resources:
        """`.registers`, `.shared_bytes` (static) and `.spill_bytes`. Given a card's name, it needs no GPU."""
        return self._binary(planner.find_gpu(gpu)).resources

    def occupancy(self, block: Extent, *, shared_bytes: int = 0, gpu: str | Gpu = "current") -> planner.Occupancy:
        card = planner.find_gpu(gpu)
        binary = self._binary(card)
        used, bounds = binary.resources, parse_bounds(binary.ptx, card.target)[self.name]
        footprint = Footprint(math.prod(_extent("block", block)), used.registers, used.shared_bytes + shared_bytes)
        return planner.occupancy(gpu, **footprint._asdict(), barriers=used.barriers, bounds=bounds)

    def launch(
        self, grid: Extent, block: Extent, *arguments: Any, shared_bytes: int = 0, cluster: Extent | None = None
    ) -> Launch | None:
        """On the tensors' device and its current stream. `shared_bytes` is dynamic, and opted in to as needed.

        Returns the launch, for an op to repeat without these checks; None if the grid was empty.
        """
        blocks, threads = _extent("grid", grid, lowest=0), _extent("block", block)
        clusters = None if cluster is None else _extent("cluster", cluster)
        require_at_least(0, shared_bytes=shared_bytes)
        _check_grid(blocks, clusters)
        device = _device_of(arguments)
        if device not in self._loaded:
            binary = self._binary(gpu_of(device))
            room = gpu_of(device).sm.shared_bytes_per_block - binary.resources.shared_bytes
            self._loaded[device] = LoadedKernel(binary, device.index, room), _parameters(binary)
        kernel, parameters = self._loaded[device]

        footprint = Footprint(
            math.prod(threads), kernel.resources.registers, kernel.resources.shared_bytes + shared_bytes
        )
        if planner.occupancy(gpu_of(device), **footprint._asdict()).blocks_per_sm == 0:
            raise ValueError(f"{self.name} cannot launch. {' '.join(advice.on_block(gpu_of(device), footprint))}")
        if clusters and gpu_of(device).capability < (9, 0):
            raise ValueError(f"cluster needs compute capability 9.0, which {gpu_of(device).name} lacks")
        if len(arguments) != len(parameters):
            raise TypeError(f"{self.name} takes {len(parameters)} arguments, and got {len(arguments)}")
        values = [_as_argument(i, value, *parameters[i]) for i, value in enumerate(arguments)]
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
            binary = compile_kernel(self._source, gpu.target, self._defines)
        except CompileError as error:
            raise _with_remedies(str(error), parse_overflows(str(error)), gpu) from None
        names = [kernel.name for kernel in parse_report(binary.log).kernels]
        if self.name not in names:
            found = ", ".join(map(demangle, names)) or "none"
            raise ValueError(f'the source has no extern "C" __global__ function {self.name}; its kernels: {found}')
        static = binary.resources.shared_bytes
        # Only Hopper's own target lets this pass, and the kernel would run nowhere else.
        if static > STATIC_SHARED_BYTES:
            overflow = Overflow(self.name, static, STATIC_SHARED_BYTES)
            raise _with_remedies(f"{self.name} uses too much shared data ({static:#x} bytes)", [overflow], gpu)
        for loss in parse_losses(binary.log):
            if loss.function == self.name or loss.function not in names:  # not another kernel's in the same source
                logging.getLogger("tilewright").warning("%s: %s", self.name, advice.on_loss(loss))
        return binary


def _with_remedies(message: str, overflows: list[Overflow], gpu: Gpu) -> CompileError:
    remedies = [line for overflow in overflows for line in advice.on_overflow(gpu, overflow)]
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


def _parameters(binary: Binary) -> list[tuple[str, int]]:
    """The kind ("f" for a float) and the bytes of each, from the kernel's signature in the PTX."""
    signature = re.search(rf"\.entry {binary.kernel}\((.*?)\)", binary.ptx, re.DOTALL)
    found = re.findall(
        r"\.param(?: \.align \d+)? \.([a-z])(\d+)[^,\[]*(?:\[(\d+)\])?", signature[1] if signature else ""
    )
    return [(kind, int(bits) // 8 * int(count or 1)) for kind, bits, count in found]


def _as_argument(place: int, value: Any, kind: str, size: int) -> Any:
    """A ctypes object. The driver would take the wrong size or kind, and the kernel would read garbage."""
    argument: Any
    if isinstance(value, torch.Tensor) or value is None:
        argument = ctypes.c_void_p(None if value is None else value.data_ptr())
    elif isinstance(value, TensorMap):
        encoded = EncodedMap.of(value)
        argument = type(encoded.argument).from_buffer_copy(encoded.argument)
    elif isinstance(value, np.generic):
        argument = ctypes.create_string_buffer(value.tobytes(), value.nbytes)
    elif isinstance(value, int):
        if not -(2**31) <= value < 2**31:
            raise ValueError(f"argument {place} is {value:,}, too large for an int; pass a numpy.int64 or uint32")
        argument = ctypes.c_bool(value) if isinstance(value, bool) and size == 1 else ctypes.c_int(value)
    elif isinstance(value, float):
        argument = ctypes.c_float(value)
    elif isinstance(value, ctypes.Structure | ctypes.Array):
        argument = value
    else:
        raise TypeError(f"argument {place} is a {type(value).__name__}; it must be a tensor, a TensorMap or a number")
    mixes_kinds = kind != "b" and (kind == "f") != isinstance(value, float | np.floating)
    if ctypes.sizeof(argument) != size or mixes_kinds:
        wanted = {"f": "a float", "b": "a value"}.get(kind, "an integer or pointer")
        raise TypeError(
            f"argument {place} is a {type(value).__name__} of {ctypes.sizeof(argument)} bytes, "
            f"where the kernel takes {wanted} of {size}; NumPy scalars have every size"
        )
    return argument
