"""Copies tensors from mapped files to a GPU as fast as the disk gives them. A plain copy reads in one thread."""

import ctypes
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice

import torch
from torch import Tensor

READERS = 16
AHEAD = 2 * READERS  # chunks; torch keeps for good whatever pinned memory they have taken at once
CHUNK_BYTES = 2**22  # with less, the thread that copies them is the limit
CONVERTED_BYTES = 2**20  # at a time, since the GPU holds them beside their target
_readers = ThreadPoolExecutor(READERS)  # whose threads start on first use

Reading = tuple[Tensor, slice, Future[Tensor]]  # a source, some of its rows, and those in pinned memory


class Upload:
    """Brings tensors to a device, one by one. Reading runs on into the next ones, so that the disk never waits."""

    def __init__(self, sources: Iterable[Tensor], device: torch.device) -> None:
        self._sources, self._device = iter(sources), device
        self._later = (reading for source in self._sources for reading in _read(source))
        self._ahead: deque[Reading] = deque()

    def next(self, target: Tensor | None = None) -> Tensor:
        """The next source, copied into `target`. With none, it keeps its dtype."""
        if self._device.type != "cuda":
            return next(self._sources).to(self._device) if target is None else target.copy_(next(self._sources))
        while True:
            self._ahead.extend(islice(self._later, AHEAD - len(self._ahead)))
            source, rows, chunk = self._ahead.popleft()
            target = torch.empty_like(source, device=self._device) if target is None else target
            _copy(torch.atleast_1d(target)[rows], chunk.result())
            if rows.stop >= len(torch.atleast_1d(source)):
                return target


def copy_into(target: Tensor, source: Tensor) -> Tensor:
    return Upload([source], target.device).next(target) if source.is_cpu else target.copy_(source)


def _runs(tensor: Tensor, size: int) -> list[slice]:
    """Of rows, with about so many bytes in each. There is always one."""
    rows = max(size * len(tensor) // max(tensor.nbytes, 1), 1)
    return [slice(start, start + rows) for start in range(0, max(len(tensor), 1), rows)]


def _read(source: Tensor) -> Iterator[Reading]:
    whole = torch.atleast_1d(source.detach())
    for rows in _runs(whole, CHUNK_BYTES):
        yield source, rows, _readers.submit(_pinned, whole[rows])


def _pinned(chunk: Tensor) -> Tensor:
    chunk, pinned = chunk.contiguous(), torch.empty(chunk.shape, dtype=chunk.dtype, device="cpu", pin_memory=True)
    ctypes.memmove(pinned.data_ptr(), chunk.data_ptr(), chunk.nbytes)  # `copy_` would start a team of threads for each
    return pinned


def _copy(target: Tensor, chunk: Tensor) -> None:
    if chunk.dtype == target.dtype:
        target.copy_(chunk)
        return
    for rows in _runs(chunk, CONVERTED_BYTES):  # `copy_` alone would convert on the CPU
        target[rows].copy_(chunk[rows].to(target.device))
