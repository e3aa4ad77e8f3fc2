"""Where a model runs, in which dtype, and how much cache fits beside it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

from tilewright.engine.block_pool import PAGE_SIZE, pages_for
from tilewright.models.architecture import Architecture
from tilewright.models.decoder import cache_shape
from tilewright.models.shard import WHOLE, Shard
from tilewright.models.weights import Weights
from tilewright.runtime.device import gpu_of

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
CACHE_SHARE = 0.5  # of the memory left after the weights; a prompt's activations need the rest
# By default the cache has room for many requests, but leaves most of the machine to others.
BATCH_SHARE = 0.25
BATCH_TOKENS = {"cuda": 131072, "cpu": 16384}


def choose_device(requested: str | torch.device | None) -> torch.device:
    if requested is None:
        requested = "cuda" if torch.cuda.is_available() else "cpu"
    kind, colon, index = str(requested).partition(":")
    if kind == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or (colon and not index.isdecimal()):
        raise ValueError(f"device is {str(requested)!r}; it must be 'cpu', 'cuda' or 'cuda:N'")
    if int(index or 0) >= torch.cuda.device_count():
        raise ValueError(
            f"device is {str(requested)!r}, but PyTorch sees {torch.cuda.device_count()} GPUs; "
            "check that nvidia-smi lists yours and that PyTorch is a CUDA build"
        )
    device = torch.device("cuda", int(index) if index else torch.cuda.current_device())
    gpu_of(device)  # refuses a card that is too old before anything is loaded
    return device


def devices_from(first: torch.device, ranks: int) -> list[torch.device]:
    """For so many ranks on this machine."""
    if first.type == "cpu":
        return [first] * ranks
    if first.index + ranks > torch.cuda.device_count():
        raise ValueError(
            f"tensor_parallel needs {ranks} GPUs on this machine, from {first} on, but PyTorch sees "
            f"{torch.cuda.device_count()}; there is room for {torch.cuda.device_count() - first.index} of the ranks"
        )
    return [torch.device("cuda", first.index + rank) for rank in range(ranks)]


def choose_dtype(requested: str | torch.dtype, architecture: Architecture) -> torch.dtype:
    if requested == "auto":
        return DTYPES.get(str(architecture.dtype).removeprefix("torch."), torch.float32)
    name = str(requested).removeprefix("torch.")
    if name not in DTYPES:
        raise ValueError(f"dtype is {name!r}; it must be auto, {', '.join(DTYPES)}")
    return DTYPES[name]


def free_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return psutil.virtual_memory().available
    idle_in_torch = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + idle_in_torch


@contextmanager
def memory_errors(doing: str) -> Iterator[None]:
    """For what `fit_cache` cannot foresee: activations, and other programs on the card."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise MemoryError(f"the GPU ran out of memory while {doing}; lower cache_tokens or max_batch") from None


def fit_cache(
    architecture: Architecture,
    dtype: torch.dtype,
    device: torch.device,
    max_length: int | None,
    cache_tokens: int | None,
    max_batch: int,
    shard: Shard = WHOLE,
    sharers: int = 1,
) -> tuple[int, int]:
    """(max_length, pages). What the caller leaves open is the model's whole context, or as much of it as fits."""
    longest = architecture.max_position_embeddings
    if max_length is not None and max_length > longest:
        raise ValueError(f"max_length is {max_length:,}; the model has positions for {longest:,} tokens")
    if max_length is not None and cache_tokens is not None and max_length > cache_tokens:
        raise ValueError(f"cache_tokens is {cache_tokens:,}; it must be at least max_length, {max_length:,}")

    weight_bytes = Weights(architecture, dtype, torch.device("meta"), shard).nbytes
    page_bytes = math.prod(cache_shape(architecture, 1, PAGE_SIZE, shard)) * dtype.itemsize
    free = free_bytes(device) // sharers
    affordable = max(1, int((free - weight_bytes) * CACHE_SHARE / page_bytes)) * PAGE_SIZE
    max_length = max_length or min(longest, cache_tokens or affordable)
    for_a_batch = min(max_batch * max_length, BATCH_TOKENS[device.type], int(affordable * BATCH_SHARE / CACHE_SHARE))
    tokens = cache_tokens or max(max_length, for_a_batch)
    cache_bytes = pages_for(tokens) * page_bytes
    if weight_bytes + cache_bytes > free:
        where = gpu_of(device).name if device.type == "cuda" else "this machine"
        needs = f"the model's weights take {weight_bytes / 1e9:,.2f} GB in {str(dtype).removeprefix('torch.')}"
        if weight_bytes < free:
            needs += f" and a cache of {tokens:,} tokens {cache_bytes / 1e9:,.2f} GB"
        each = " for each rank" if shard.ranks > 1 else ""
        advice = "lower max_length and cache_tokens" if weight_bytes < free else "use a smaller model"
        raise MemoryError(f"{needs}{each}, but {where} has {free / 1e9:,.2f} GB free{each}; {advice}")
    return max_length, pages_for(tokens)
