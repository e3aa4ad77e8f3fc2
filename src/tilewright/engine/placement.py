"""Where a model runs, in which dtype, how much cache fits beside it, and its loading there."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import psutil
import torch

from tilewright.engine.block_pool import PAGE_SIZE, pages_for
from tilewright.engine.parallel.group import Group
from tilewright.engine.runner import Runner, Sizes, memory_errors
from tilewright.engine.settings import Settings
from tilewright.models.checkpoint import Checkpoint
from tilewright.models.decoder import Architecture, Decoder
from tilewright.models.families import read_architecture
from tilewright.models.kv_cache import KVCache
from tilewright.models.loader import WHOLE
from tilewright.runtime.device import gpu_of

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
CACHE_SHARE = 0.5  # of the memory left after the weights; a prompt's activations need the rest
# By default the cache has room for many requests, but leaves most of the machine to others.
BATCH_SHARE = 0.25
BATCH_TOKENS = {"cuda": 131072, "cpu": 16384}
SAMPLER_BYTES = 32  # for each request of a batch and token of the vocabulary: logits, their copies, and the penalties


def choose_device(requested: str | torch.device | None) -> torch.device:
    if requested is None:
        requested = "cuda" if torch.cuda.is_available() else "cpu"
    kind, colon, index = str(requested).partition(":")
    if kind not in ("cpu", "cuda") or (colon and not index.isdecimal()):
        raise ValueError(f"device is {str(requested)!r}; it must be 'cpu', 'cuda' or 'cuda:N'")
    if kind == "cpu":
        return torch.device("cpu")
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


def free_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return psutil.virtual_memory().available
    idle_in_torch = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + idle_in_torch


@dataclass(frozen=True)
class Plan:
    """What to load, in the terms that are the same for every rank."""

    architecture: Architecture
    dtype: torch.dtype
    settings: Settings  # without a model or a device, which each rank has of its own

    @classmethod
    def of(cls, checkpoint: Checkpoint, settings: Settings) -> "Plan":
        architecture = read_architecture(checkpoint, settings.quantize)
        name = str(settings.dtype).removeprefix("torch.")
        if name == "auto":
            saved = architecture.dtype or (None if settings.weights == "random" else checkpoint.weights_dtype())
            name = str(saved).removeprefix("torch.")
        elif name not in DTYPES:
            raise ValueError(f"dtype is {name!r}; it must be auto, {', '.join(DTYPES)}")
        return cls(architecture, DTYPES.get(name, torch.float32), replace(settings, model="", device=None))

    @property
    def cache_dtype(self) -> torch.dtype:
        return torch.float8_e4m3fn if self.settings.cache_dtype == "fp8" else self.dtype

    def fit(self, device: torch.device, group: Group | None = None) -> Sizes:
        """What the settings leave open is the model's whole context, or as much of it as fits."""
        architecture, dtype, settings = self.architecture, self.dtype, self.settings
        longest, max_length, cache_tokens = architecture.context_length, settings.max_length, settings.cache_tokens
        if max_length is not None and max_length > longest:
            raise ValueError(f"max_length is {max_length:,}; the model has positions for {longest:,} tokens")
        if max_length is not None and cache_tokens is not None and max_length > cache_tokens:
            raise ValueError(f"cache_tokens is {cache_tokens:,}; it must be at least max_length, {max_length:,}")

        shard = group.shard if group else WHOLE
        weight_bytes = architecture.weight_bytes(dtype, shard)
        page_bytes = KVCache.page_bytes(architecture.layers, page_size=PAGE_SIZE, dtype=self.cache_dtype, shard=shard)
        free = free_bytes(device) // (group.sharers if group else 1)
        affordable = max(1, int((free - weight_bytes) * CACHE_SHARE / page_bytes)) * PAGE_SIZE
        wanted = min(BATCH_TOKENS[device.type], int(affordable * BATCH_SHARE / CACHE_SHARE))
        if settings.gpu_memory_share is not None and device.type == "cuda":
            sampler_bytes = settings.max_batch * architecture.vocab_size * SAMPLER_BYTES
            room = int(free * settings.gpu_memory_share) - weight_bytes - sampler_bytes
            # Where the weights leave little, a share that was meant to enlarge the cache does not shrink it.
            wanted = affordable = max(room // page_bytes * PAGE_SIZE, wanted, PAGE_SIZE)
        max_length = max_length or min(longest, cache_tokens or affordable)
        tokens = cache_tokens or max(max_length, min(settings.max_batch * max_length, wanted))
        pages = pages_for(tokens)
        if weight_bytes + pages * page_bytes > free:
            where = gpu_of(device).name if device.type == "cuda" else "this machine"
            needs = f"the model's weights take {weight_bytes / 1e9:,.2f} GB in {str(dtype).removeprefix('torch.')}"
            if weight_bytes < free:
                needs += f" and a cache of {tokens:,} tokens {pages * page_bytes / 1e9:,.2f} GB"
            each = " for each rank" if shard.ranks > 1 else ""
            advice = "lower max_length and cache_tokens" if weight_bytes < free else "use a smaller model, or quantize"
            raise MemoryError(f"{needs}{each}, but {where} has {free / 1e9:,.2f} GB free{each}; {advice}")
        return Sizes(pages, max_length, settings.max_batch, min(settings.prefill_chunk, pages * PAGE_SIZE))

    def load(
        self,
        checkpoint: Checkpoint,
        device: torch.device,
        sizes: Sizes,
        group: Group | None = None,
        check: Callable[[], None] | None = None,
    ) -> Runner:
        """`check` is called before each tensor, and may raise to give up."""
        with memory_errors("loading the model"), torch.inference_mode():
            decoder = Decoder(
                self.architecture,
                dtype=self.dtype,
                device=device,
                max_length=sizes.max_length,
                shard=group.shard if group else WHOLE,
                all_reduce=group.all_reduce if group else None,
            )
            if self.settings.weights == "random":
                decoder.randomize()
            else:
                decoder.load(checkpoint, check)
            return Runner(decoder, sizes, group, cache_dtype=self.cache_dtype)
