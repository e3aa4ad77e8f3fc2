"""Builds and launches the TMA kernels, on the boxes that layout.py cuts."""

import ctypes
import math
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.hardware.gpus import KB
from tilewright.ops.tma import layout, reference
from tilewright.runtime.device import gpu_of
from tilewright.runtime.encoded_map import EncodedMap
from tilewright.runtime.kernel import Kernel, shipped_kernel
from tilewright.runtime.launch import Launch
from tilewright.runtime.prepared import Launcher, Prepared
from tilewright.runtime.tensor_map import TensorMap, require_tma

BOX_SECONDS = 1.8e-6  # how long a block holds its box, when the memory is just kept busy
CLUSTER = 4
BOXES_DOWN, BOXES_ACROSS = 2, 1
BARRIER_ROOM = 128
GATHER_THREADS = 128
_HERE = Path(__file__).parent
_RAW = {1: "unsigned char", 2: "unsigned short", 4: "u32", 8: "u64"}


def move_kernel(rank: int, op: str) -> Kernel:
    return shipped_kernel(_HERE / "move.cu", rank=rank, **{} if op == "copy" else {"reduction": op.upper()})


def broadcast_kernel(rank: int, cluster: int, multicast: bool) -> Kernel:
    return shipped_kernel(
        _HERE / "broadcast.cu", rank=rank, cluster=cluster, multicast=multicast, stage_bytes=layout.STAGE_BYTES
    )


def transpose_kernel(rank: int, element_bytes: int) -> Kernel:
    boxes = {"boxes_down": BOXES_DOWN, "boxes_across": BOXES_ACROSS}
    return shipped_kernel(_HERE / "transpose.cu", rank=rank, element=_RAW[element_bytes], **boxes)


def gather_kernel(rank: int, element_bytes: int) -> Kernel:
    return shipped_kernel(_HERE / "gather.cu", rank=rank, element=_RAW[element_bytes])


class _Repeater:
    """Launches in full once. After that it only moves its maps to the tensors' addresses.

    `cut` gives the transfers of two tensors and the ends of their rows, which PyTorch combines by `op`.
    """

    def __init__(self, cut: Callable[..., layout.Cut], launch: Callable[..., Launch | None], op: str = "copy") -> None:
        self._cut, self._launch, self._op = cut, launch, op
        self._launches: list[tuple[Launch, list[tuple[EncodedMap, int]]]] | None = None
        self._ends: list[list[_Place]] = []
        self._lock = threading.Lock()  # the driver reads the maps with the GIL released

    def __call__(self, src: Tensor, dst: Tensor, *_: object) -> None:
        with self._lock:
            if self._launches is None:
                self._launch_in_full(src, dst)
            else:
                for launch, maps in self._launches:
                    for (encoded, offset), tensor in zip(maps, (src, dst), strict=True):
                        encoded.point_at(tensor.data_ptr() + offset * tensor.itemsize)
                    launch()
        for source, target in self._ends:
            reference.combine(source.within(src), target.within(dst), self._op)

    def _launch_in_full(self, *tensors: Tensor) -> None:
        require_tma(tensors[0].device)
        transfers, ends = self._cut(*tensors)
        launches = []
        for transfer in transfers:
            if launch := self._launch(*transfer):
                maps = zip(transfer, tensors, strict=True)
                launches.append((launch, [(EncodedMap.of(m), _Place.of(m.tensor, x).offset) for m, x in maps]))
        self._launches, self._ends = launches, [list(map(_Place.of, end, tensors)) for end in ends]


class _Place(NamedTuple):
    """Of a view within a tensor, which it does not keep alive."""

    shape: torch.Size
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, view: Tensor, whole: Tensor) -> "_Place":
        return cls(view.shape, view.stride(), int(view.storage_offset() - whole.storage_offset()))

    def within(self, whole: Tensor) -> Tensor:
        return whole.as_strided(self.shape, self.strides, whole.storage_offset() + self.offset)


@Prepared
def move(src: Tensor, dst: Tensor, op: str) -> Launcher:
    layout.require_apart(src, dst)
    src_bytes, dst_bytes = layout.span_bytes(src), layout.span_bytes(dst)
    data_type = "uint64" if dst.dtype == torch.int64 and op == "add" else None  # TMA adds only those, to the same bits

    def launch(source: TensorMap, target: TensorMap) -> Launch | None:
        # It asks for shared memory that it does not use, since more boxes under way than fill the bus only crowd L2.
        gpu = gpu_of(target.tensor.device)
        resident = math.ceil(gpu.bytes_per_second * BOX_SECONDS / gpu.sm_count / target.box_bytes)
        share = gpu.sm.shared_bytes // max(resident, 2) - 2 * KB  # less the driver's own, and the barrier
        return move_kernel(len(target.box), op).launch(
            layout.tile_count(target.tensor.shape, target.box),
            1,
            source,
            target,
            _coord(target.tensor.shape),
            _coord(target.box),
            target.box_bytes,
            shared_bytes=max(share, target.box_bytes),
        )

    repeat = _Repeater(lambda src, dst: layout.transfers(src, dst.expand_as(src), data_type=data_type), launch, op)

    def checked(src: Tensor, dst: Tensor, _: str) -> None:
        if -dst_bytes < dst.data_ptr() - src.data_ptr() < src_bytes:
            layout.require_apart(src, dst)
        repeat(src, dst)

    return checked


def broadcast(src: Tensor, copies: int, multicast: bool = True) -> Tensor:
    out = src.new_empty((copies, *src.shape))
    _broadcast(src, out, multicast)
    return out


@Prepared
def _broadcast(_: Tensor, out: Tensor, multicast: bool) -> Launcher:
    cluster = min(len(out), CLUSTER)

    def launch(source: TensorMap, target: TensorMap) -> Launch | None:
        return broadcast_kernel(len(target.box), cluster, multicast).launch(
            layout.tile_count(target.tensor.shape[1:], target.box[1:]) * cluster,
            1,
            source,
            target,
            _coord(target.tensor.shape),
            _coord(target.box),
            target.box_bytes,
            shared_bytes=layout.STAGE_BYTES + BARRIER_ROOM,
            cluster=cluster if multicast else None,
        )

    return _Repeater(lambda src, out: layout.transfers(src.expand_as(out), out, keep_first=True), launch)


def transpose(src: Tensor) -> Tensor:
    out = src.new_empty(src.mT.shape)
    _transpose(src, out)
    return out


@Prepared
def _transpose(*_: Tensor) -> Launcher:
    def launch(source: TensorMap, target: TensorMap) -> Launch | None:
        src, boxes = source.tensor, BOXES_DOWN * BOXES_ACROSS
        tile = (*source.box[:-2], BOXES_DOWN * source.box[-2], BOXES_ACROSS * source.box[-1])
        return transpose_kernel(src.dim(), src.element_size()).launch(
            layout.tile_count(src.shape, tile),
            64 * boxes,
            source,
            target,
            _coord(src.shape),
            _coord(tile),
            shared_bytes=boxes * source.box_bytes + KB,
        )

    return _Repeater(lambda src, out: ([layout.transposition(src, out)] if out.numel() else [], []), launch)


def gather_tiles(src: Tensor, origins: Tensor, box: list[int]) -> Tensor:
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
