"""What a compiled kernel asks of a launch, read from its PTX, and the arguments in the form that it takes them."""

import ctypes
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from tilewright.hardware.gpus import Gpu
from tilewright.planner.budget import LaunchBounds
from tilewright.planner.ptxas import demangle, parse_bounds
from tilewright.runtime.compiler import Binary
from tilewright.runtime.encoded_map import EncodedMap
from tilewright.runtime.tensor_map import TensorMap
from tilewright.runtime.tile_map import TileLayout, layouts_in

MAP_BYTES = 128


class Signature(NamedTuple):
    symbol: str
    parameters: list[tuple[str, int]]  # the kind ("f" for a float) and the bytes of each
    tile_maps: dict[int, TileLayout]  # by their places among those
    bounds: LaunchBounds
    cluster: tuple[int, ...] | None  # its __cluster_dims__
    has_extern_shared: bool
    copied: set[int]  # the places of parameters that it may copy to local memory, where TMA cannot read a map

    @classmethod
    def of(cls, binary: Binary, gpu: Gpu) -> "Signature":
        header = "".join(re.findall(rf"\.entry {re.escape(binary.kernel)}\(([^{{;]*)", binary.ptx)[:1])
        found = re.findall(r"\.param(?: \.align \d+)? \.([a-z])(\d+)[^,\[]*(?:\[(\d+)\])?", header)
        cluster = re.search(r"\.reqnctapercluster (\d+), (\d+), (\d+)", header)
        body, extern = body_of(binary), re.findall(r"\.extern \.shared [^;]* ([\w$]+)\[\];", binary.ptx)
        read = re.findall(r"ld\.param[^;]*_param_(\d+)\]", body) if "cvta.local" in body and ".tensor." in body else []
        return cls(
            symbol=binary.kernel,
            parameters=[(kind, int(bits) // 8 * int(count or 1)) for kind, bits, count in found],
            tile_maps=layouts_in(binary.ptx),
            bounds=parse_bounds(binary.ptx, gpu.target)[binary.kernel],
            cluster=tuple(map(int, cluster.groups())) if cluster else None,
            has_extern_shared=any(re.search(rf"[ \[]{re.escape(name)}[;+\]]", body) for name in extern),
            copied=set(map(int, read)),
        )

    def convert(self, arguments: Sequence[Any], cluster_blocks: int) -> list[Any]:
        if len(arguments) != len(self.parameters):
            raise TypeError(f"{demangle(self.symbol)} takes {len(self.parameters)} arguments, and got {len(arguments)}")
        for place, wanted in self.tile_maps.items():
            _check_tiles(place, arguments[place], wanted, cluster_blocks)
        for place in self.copied:
            if isinstance(arguments[place], TensorMap):
                raise TypeError(f"argument {place} is a map, so its parameter must be `const __grid_constant__`")
        return [
            EncodedMap.of(value, as_tiles=True).argument
            if i in self.tile_maps
            else _as_argument(i, value, *self.parameters[i])
            for i, value in enumerate(arguments)
        ]


def body_of(binary: Binary) -> str:
    """The kernel's own PTX, without that of others in its source."""
    return binary.ptx.partition(f".entry {binary.kernel}(")[2].partition(".entry ")[0]


def _check_tiles(place: int, value: Any, wanted: TileLayout, cluster_blocks: int) -> None:
    """With another layout the kernel would read garbage, or wait for ever for its bytes."""
    given = value._tiles if isinstance(value, TensorMap) else None
    if given is None:
        raise TypeError(f"argument {place} must come from TensorMap.for_tile: the kernel takes {wanted}")
    if not wanted.takes(given):
        raise ValueError(f"argument {place} has {given}, but the kernel takes {wanted}")
    if cluster_blocks % wanted.cluster:
        raise ValueError(
            f"{wanted.cluster} blocks share each tile of argument {place}, but a cluster has {cluster_blocks}; "
            f"launch with cluster={wanted.cluster}"
        )


def _as_argument(place: int, value: Any, kind: str, size: int) -> Any:
    """A ctypes object. The driver would take the wrong size or kind, and the kernel would read garbage."""
    argument: Any
    if isinstance(value, torch.Tensor) or value is None:
        argument = ctypes.c_void_p(None if value is None else value.data_ptr())
    elif isinstance(value, TensorMap):
        if value._tiles and size > MAP_BYTES:
            raise TypeError(
                f"argument {place} is a map of tiles, but no TileMap was found there; make it a parameter of its own, "
                "and name the kernel with its namespace"
            )
        argument = EncodedMap.of(value).argument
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
