"""Builds and launches the TMA kernels, on the boxes that layout.py cuts."""

import ctypes
import math
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from tilewright.hardware.gpus import KB
from tilewright.ops.tma import layout, reference
from tilewright.runtime.encoded_map import EncodedMap
from tilewright.runtime.kernel import Kernel, shipped_kernel
from tilewright.runtime.launch import Launch
from tilewright.runtime.prepared import Prepared
from tilewright.runtime.tensor_map import TensorMap, require_tma

STAGES = 4
CLUSTER = 4
TILES_PER_BLOCK = 8
BOXES_DOWN, BOXES_ACROSS = 2, 1
BARRIER_ROOM = 128
GATHER_THREADS = 128
_HERE = Path(__file__).parent
_RAW = {1: "unsigned char", 2: "unsigned short", 4: "u32", 8: "u64"}


def move_kernel(rank: int, op: str) -> Kernel:
    # A reduction comes back to dst, so its source should not push that out of L2.
    mode = {"hint": "NORMAL"} if op == "copy" else {"hint": "EVICT_FIRST", "reduction": op.upper()}
    return shipped_kernel(_HERE / "move.cu", rank=rank, stages=STAGES, stage_bytes=layout.STAGE_BYTES, **mode)


def broadcast_kernel(rank: int, cluster: int, multicast: bool) -> Kernel:
    return shipped_kernel(
        _HERE / "broadcast.cu", rank=rank, cluster=cluster, multicast=multicast, stage_bytes=layout.STAGE_BYTES
    )


def transpose_kernel(rank: int, element_bytes: int) -> Kernel:
    boxes = {"boxes_down": BOXES_DOWN, "boxes_across": BOXES_ACROSS}
    return shipped_kernel(_HERE / "transpose.cu", rank=rank, element=_RAW[element_bytes], **boxes)


def gather_kernel(rank: int, element_bytes: int) -> Kernel:
    return shipped_kernel(_HERE / "gather.cu", rank=rank, element=_RAW[element_bytes])


class _Move:
    """Launches in full once. After that it only moves its maps to the tensors' addresses."""

    def __init__(self, src: torch.Tensor, dst: torch.Tensor, op: str) -> None:
        require_tma(src.device)
        self._spans = layout.span_bytes(src), layout.span_bytes(dst)
        self._launches: list[tuple[Launch, list[tuple[EncodedMap, int]]]] | None = None
        self._ends: list[list[tuple[torch.Size, tuple[int, ...], int]]] = []
        self._lock = threading.Lock()  # the driver reads the maps with the GIL released

    def __call__(self, src: torch.Tensor, dst: torch.Tensor, op: str) -> None:
        addresses = src.data_ptr(), dst.data_ptr()
        if self._launches is None or -self._spans[1] < addresses[1] - addresses[0] < self._spans[0]:
            layout.require_apart(src, dst)
        with self._lock:
            if self._launches is None:
                self._launch_in_full(src, dst, op)
            else:
                for launch, maps in self._launches:
                    for (encoded, offset), address in zip(maps, addresses, strict=True):
                        encoded.point_at(address + offset)
                    launch()
        for views in self._ends:
            source, target = (
                whole.as_strided(shape, strides, whole.storage_offset() + offset)
                for whole, (shape, strides, offset) in zip((src, dst), views, strict=True)
            )
            reference.combine(source, target, op)

    def _launch_in_full(self, src: torch.Tensor, dst: torch.Tensor, op: str) -> None:
        def offset(part: torch.Tensor, whole: torch.Tensor) -> int:
            return int(part.storage_offset() - whole.storage_offset())

        unsigned = dst.dtype == torch.int64 and op == "add"  # the hardware adds only those, to the same bits
        transfers, ends = layout.transfers(src, dst.expand_as(src), data_type="uint64" if unsigned else None)
        launches = []
        for transfer in transfers:
            if launch := _move(*transfer, op):
                maps = zip(transfer, (src, dst), strict=True)
                launches.append((launch, [(EncodedMap.of(m), offset(m.tensor, x) * x.itemsize) for m, x in maps]))
        self._ends = [
            [(y.shape, y.stride(), offset(y, x)) for y, x in zip(end, (src, dst), strict=True)] for end in ends
        ]
        self._launches = launches


move = Prepared(_Move)


def _move(source: TensorMap, target: TensorMap, op: str) -> Launch | None:
    tiles = layout.tile_count(target.tensor.shape, target.box)
    return move_kernel(len(target.box), op).launch(
        -(-tiles // TILES_PER_BLOCK),
        1,
        source,
        target,
        _coord(target.tensor.shape),
        _coord(target.box),
        target.box_bytes,
        tiles,
        shared_bytes=STAGES * layout.STAGE_BYTES + BARRIER_ROOM,
    )


def broadcast(src: torch.Tensor, copies: int, multicast: bool = True) -> torch.Tensor:
    require_tma(src.device)
    out = src.new_empty((copies, *src.shape))
    cluster = min(copies, CLUSTER)
    transfers, ends = layout.transfers(src.expand_as(out), out, keep_first=True)
    for end in ends:
        reference.combine(*end, "copy")
    for source, target in transfers:
        tiles = layout.tile_count(target.tensor.shape[1:], target.box[1:])
        broadcast_kernel(len(target.box), cluster, multicast).launch(
            tiles * cluster,
            1,
            source,
            target,
            _coord(target.tensor.shape),
            _coord(target.box),
            target.box_bytes,
            shared_bytes=layout.STAGE_BYTES + BARRIER_ROOM,
            cluster=cluster if multicast else None,
        )
    return out


def transpose(src: torch.Tensor) -> torch.Tensor:
    require_tma(src.device)
    out = src.new_empty(src.mT.shape)
    if out.numel():
        source, target = layout.transposition(src, out)
        tile = (*source.box[:-2], BOXES_DOWN * source.box[-2], BOXES_ACROSS * source.box[-1])
        boxes = BOXES_DOWN * BOXES_ACROSS
        transpose_kernel(src.dim(), src.element_size()).launch(
            layout.tile_count(src.shape, tile),
            64 * boxes,
            source,
            target,
            _coord(src.shape),
            _coord(tile),
            shared_bytes=boxes * source.box_bytes + KB,
        )
    return out


def gather_tiles(src: torch.Tensor, origins: torch.Tensor, box: list[int]) -> torch.Tensor:
    require_tma(src.device)
    out = src.new_empty((len(origins), *box))
    if out.numel() == 0 or src.numel() == 0:
        return out.zero_()
    source, columns = layout.gathering(src, box), layout.GATHERED_COLUMNS
    gather_kernel(src.dim(), src.element_size()).launch(
        (len(origins), -(-box[-1] // columns)),
        GATHER_THREADS,
        source,
        origins.contiguous(),
        out,
        _coord(src.shape),
        math.prod(box[:-1]),
        box[-1],
        columns,
        source.box[-1],
        shared_bytes=BARRIER_ROOM + source.box_bytes,
    )
    return out


def _coord(values: Sequence[int]) -> Any:
    return (ctypes.c_int * len(values))(*values)
