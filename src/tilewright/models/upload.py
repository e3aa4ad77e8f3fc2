"""Copies a tensor from a mapped file to a GPU as fast as the disk gives it. A plain copy reads in one thread."""

import ctypes
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import torch

READERS = 8
AHEAD = 2 * READERS  # chunks; torch keeps for good whatever pinned memory they have taken at once
SHARES = 4 * READERS  # of a tensor; the GPU holds one beside it, before its dtype is converted
SMALLEST_CHUNK, LARGEST_CHUNK = 2**19, 2**23  # bytes
_readers = ThreadPoolExecutor(READERS)  # whose threads start on first use


def copy_into(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    if not (target.is_cuda and source.is_cpu and source.nbytes > SMALLEST_CHUNK and source.dim()):
        return target.copy_(source)
    chunk_bytes = min(max(source.nbytes // SHARES, SMALLEST_CHUNK), LARGEST_CHUNK)
    rows = max(chunk_bytes // source[0].nbytes, 1)
    chunks = source.detach().split(rows)
    reading = deque(_readers.submit(_pinned, chunk) for chunk in chunks[:AHEAD])
    for later, part in enumerate(target.split(rows), AHEAD):
        part.copy_(reading.popleft().result().to(target.device))
        if later < len(chunks):
            reading.append(_readers.submit(_pinned, chunks[later]))
    return target


def moved(source: torch.Tensor, device: torch.device) -> torch.Tensor:
    return source if source.device == device else copy_into(torch.empty_like(source, device=device), source)


def _pinned(chunk: torch.Tensor) -> torch.Tensor:
    chunk, pinned = chunk.contiguous(), torch.empty(chunk.shape, dtype=chunk.dtype, device="cpu", pin_memory=True)
    ctypes.memmove(pinned.data_ptr(), chunk.data_ptr(), chunk.nbytes)  # `copy_` would start a team of threads for each
    return pinned
