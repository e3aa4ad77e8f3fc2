"""The host's side of `TileMap` in tile.cuh: the layout that both sides must agree on, and the kernel's argument."""

import re
import struct
from typing import NamedTuple

import torch

SWIZZLE_ROWS = 8
LARGEST_CLUSTER = 8
_VARIABLE = "tilewright_tile_maps"
_UNKNOWN = ord("?")
# The letters of `kind_of` in tile_map.cuh.
_KINDS = {
    "f": (torch.float16, torch.float32, torch.float64),
    "b": (torch.bfloat16,),
    "4": (torch.float8_e4m3fn,),
    "5": (torch.float8_e5m2,),
    "i": (torch.int8, torch.int16, torch.int32, torch.int64),
    "u": (torch.uint8, torch.uint16, torch.uint32, torch.uint64),
}
_ELEMENTS = {dtype: (ord(kind), dtype.itemsize) for kind, dtypes in _KINDS.items() for dtype in dtypes}


class TileLayout(NamedTuple):
    """Mirrors `MapLayout` in tile_map.cuh."""

    kind: int
    element_bytes: int
    rows: int
    columns: int
    swizzle: int
    cluster: int
    rank: int

    @classmethod
    def of(cls, tensor: torch.Tensor, shape: tuple[int, ...], cluster: int, swizzle: int | None) -> "TileLayout":
        if tensor.dim() < 2:
            raise ValueError(f"tensor has shape {tuple(tensor.shape)}; tiles need at least two axes, so reshape it")
        if max(tensor.shape) >= 2**31:
            raise ValueError(f"tensor has shape {tuple(tensor.shape)}; a tile's coordinates end at 2**31")
        if len(shape) != 2 or min(shape) < 1:
            raise ValueError(f"tile_shape is {shape}; it must be the (rows, columns) of a tile of the last two axes")
        if not (isinstance(cluster, int) and 1 <= cluster <= LARGEST_CLUSTER):
            raise ValueError(f"cluster is {cluster!r}; from 1 to {LARGEST_CLUSTER} blocks can share a tile")
        (rows, columns), size = shape, tensor.element_size()
        if rows % (SWIZZLE_ROWS * cluster):
            raise ValueError(f"the tile has {rows} rows; with cluster={cluster}, make them a multiple of {8 * cluster}")
        if columns * size % 16:
            raise ValueError(f"the tile's rows are {columns * size} bytes; make its columns a multiple of {16 // size}")
        fitting = [*(width for width in (128, 64, 32) if columns * size % width == 0), 0]
        if swizzle is not None and swizzle not in fitting:
            raise ValueError(f"swizzle is {swizzle!r}; for rows of {columns * size} bytes it must be one of {fitting}")
        kind, _ = _ELEMENTS.get(tensor.dtype, (_UNKNOWN, size))
        return cls(kind, size, rows, columns, fitting[0] if swizzle is None else swizzle, cluster, tensor.dim())

    def box(self, longest: int) -> tuple[int, ...]:
        def side(whole: int, unit: int) -> int:
            return next(part for part in range(longest, 0, -unit) if whole % part == 0)

        width = self.swizzle // self.element_bytes or side(self.columns, 16 // self.element_bytes)
        return (*(1,) * (self.rank - 2), side(self.rows // self.cluster, SWIZZLE_ROWS), width)

    def takes(self, given: "TileLayout") -> bool:
        return given == (self._replace(kind=given.kind) if self.kind == _UNKNOWN else self)

    def __str__(self) -> str:
        names = (str(dtype) for dtype, element in _ELEMENTS.items() if element == (self.kind, self.element_bytes))
        return (
            f"tiles of ({self.rows}, {self.columns}) in {next(names, f'another type of {self.element_bytes} bytes')}, "
            f"with cluster={self.cluster} and swizzle={self.swizzle}, of a tensor with {self.rank} axes"
        )


def row_ends(tensor: torch.Tensor) -> tuple[int, bytes]:
    """The columns that TMA may store, and the `RowEnds` of tile_map.cuh for the rest."""
    rank, whole = tensor.dim(), tensor.shape[-1] - tensor.shape[-1] % (16 // tensor.element_size())
    return whole, struct.pack(f"Q{rank - 1}q{rank}ii", tensor.data_ptr(), *tensor.stride()[:-1], *tensor.shape, whole)


def describing(kernel: str) -> str:
    """What to add to a source, for `layouts_in` to find in its PTX."""
    variable = f"__device__ tw::detail::Signature<decltype(&{kernel})> {_VARIABLE};"
    return f"#ifdef TW_HAS_TILE_MAPS\n{variable}\n#endif\n"


def layouts_in(ptx: str) -> dict[int, TileLayout]:
    """Of the kernel's parameters that are a `TileMap`, by their places."""
    found = re.search(rf"{_VARIABLE}\[(\d+)\] = \{{([^}}]*)", ptx)
    content = bytes(map(int, found[2].split(","))).ljust(int(found[1]), b"\0") if found else b""
    each = struct.iter_unpack(f"{len(TileLayout._fields)}i", content)
    return {place: TileLayout(*fields) for place, fields in enumerate(each) if any(fields)}
