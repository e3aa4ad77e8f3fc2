"""Where a model runs, in which dtype, how much cache fits beside it, and its loading there."""

import bisect
import itertools
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace

import psutil
import torch

from tilewright.engine.block_pool import PAGE_SIZE, pages_for
from tilewright.engine.paging import most_pages
from tilewright.engine.parallel.group import Group
from tilewright.engine.runner import Runner, Sizes, memory_errors
from tilewright.engine.settings import Settings
from tilewright.engine.states import ADMISSION_SLOTS
from tilewright.models.checkpoint import Checkpoint
from tilewright.models.decoder import Architecture, Decoder
from tilewright.models.families import read_architecture
from tilewright.models.kv_cache import Layout
from tilewright.models.loader import WHOLE, Shard
from tilewright.models.quantization import CONVERSIONS, LAYERS, PLAIN, Quantization
from tilewright.runtime.device import gpu_of

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
CACHE_SHARE = 0.5  # of the memory left after the weights; a prompt's activations need the rest
# By default the cache has room for many requests, but leaves most of the machine to others.
BATCH_SHARE = 0.4
BATCH_TOKENS = {"cuda": 196608, "cpu": 16384}
STATE_SHARE = 0.25  # of the memory left after the weights, the most that recurrent states take by default
SPARE_STATES = 12  # beside two for each request: enough for one's drafts
WEIGHT_SHARE = 0.9  # advice is not to fill more of the free memory with weights
RANKS = 2, 3, 4, 6, 8, 16, 32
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


def _states(settings: Settings, room: int, state_bytes: int) -> tuple[int, int]:
    """How many recurrent states to make room for, and the batch that they allow: a third are for snapshots."""
    states = 2 * settings.max_batch + SPARE_STATES
    is_asked_for = settings.gpu_memory_share is not None or settings.max_batch != Settings.max_batch
    if state_bytes:
        affordable = int(room * (CACHE_SHARE if is_asked_for else STATE_SHARE) / state_bytes)
        states = max(min(states, affordable), 1 + ADMISSION_SLOTS)
    return states, min(settings.max_batch, (states - 1) * 2 // 3)


@dataclass(frozen=True)
class Plan:
    """What to load, in the terms that are the same for every rank."""

    architecture: Architecture
    dtype: torch.dtype
    settings: Settings  # without what only rank 0 needs, or each rank has of its own
    draft: "Plan | None" = None  # rank 0 holds all of it, with a cache of as many tokens

    @classmethod
    def of(cls, checkpoint: Checkpoint, settings: Settings) -> "Plan":
        architecture = read_architecture(checkpoint, settings.quantize)
        name = str(settings.dtype).removeprefix("torch.")
        if name == "auto":
            saved = architecture.dtype or (None if settings.weights == "random" else checkpoint.weights_dtype())
            name = str(saved).removeprefix("torch.")
        elif name not in DTYPES:
            raise ValueError(f"dtype is {name!r}; it must be auto, {', '.join(DTYPES)}")
        return cls(
            architecture,
            DTYPES.get(name, torch.float32),
            replace(settings, model="", device=None, chat_template=None, speculate=False),
        )

    @property
    def cache_dtype(self) -> torch.dtype:
        return torch.float8_e4m3fn if self.settings.cache_dtype == "fp8" else self.dtype

    def fit(self, device: torch.device, group: Group | None = None) -> Sizes:
        """What the settings leave open is the model's whole context, or as much of it as fits."""
        shard, free = group.shard if group else WHOLE, free_bytes(device) // (group.sharers if group else 1)
        sizes, weight_bytes, cache_bytes = self._needs(device, free, shard)
        if weight_bytes + cache_bytes <= free:
            if sizes.max_batch < (asked := self.settings.max_batch):
                logging.getLogger("tilewright").log(
                    logging.INFO if asked == Settings.max_batch else logging.WARNING,
                    f"max_batch is {sizes.max_batch}, not {asked}: there is memory for no more recurrent states",
                )
            return sizes
        if self.draft is not None:
            replace(self, draft=None).fit(device, group)  # raises if the draft is not the trouble
            raise MemoryError(
                f"the draft does not fit beside the model: their weights take {weight_bytes / 1e9:,.2f} GB and their "
                f"caches {cache_bytes / 1e9:,.2f} GB, of {free / 1e9:,.2f} GB free; "
                "use a smaller draft or speculate='lookup', or quantize the model, or lower max_length and cache_tokens"
            )
        where = gpu_of(device).name if device.type == "cuda" else "this machine"
        precision = self.settings.quantize or str(self.dtype).removeprefix("torch.")
        needs = f"the model's weights take {weight_bytes / 1e9:,.2f} GB"
        needs += f" in {precision}" if self._is_plain else " as they are quantized"
        remedies = self._remedies(device, free, shard)
        if weight_bytes < free:
            tokens = self.settings.cache_tokens or sizes.max_length
            needs += f" and a cache of {tokens:,} tokens {cache_bytes / 1e9:,.2f} GB"
            remedies.insert(0, "a lower max_length and cache_tokens")
        each = " for each rank" if shard.ranks > 1 else ""
        advice = f"it would fit with {', or with '.join(remedies)}"
        if not remedies:
            advice = "use a smaller model, since neither quantize nor tensor_parallel would make it fit"
        raise MemoryError(f"{needs}{each}, but {where} has {free / 1e9:,.2f} GB free{each}; {advice}")

    @property
    def _is_plain(self) -> bool:
        """The checkpoint, whatever it is converted to."""
        return self.settings.quantize is not None or self.architecture.quantization == PLAIN

    def _needs(self, device: torch.device, free: int, shard: Shard) -> tuple[Sizes, int, int]:
        """The sizes for so much memory, and the bytes of the weights and the cache."""
        architecture, settings = self.architecture, self.settings
        longest, max_length, cache_tokens = architecture.context_length, settings.max_length, settings.cache_tokens
        layout = Layout(architecture.layers, PAGE_SIZE, shard)

        def chunk(tokens: int | None) -> int:
            """A window's pages must also hold a chunk, which should not crowd them out."""
            if tokens is not None and any(window for window, _ in layout.groups):
                tokens = max(tokens // 4, PAGE_SIZE)
            return min(settings.prefill_chunk, tokens or settings.prefill_chunk)

        def pages_of(length: int) -> int:
            return -(-most_pages(layout.groups, length, chunk(cache_tokens)) // len(layout.groups))

        if max_length is not None and max_length > longest:
            raise ValueError(f"max_length is {max_length:,}; the model has positions for {longest:,} tokens")
        if max_length and cache_tokens and (least := min(max_length, pages_of(max_length) * PAGE_SIZE)) > cache_tokens:
            enough = (
                f"max_length, {least:,}" if least == max_length else f"{least:,} for a max_length of {max_length:,}"
            )
            raise ValueError(f"cache_tokens is {cache_tokens:,}; it must be at least {enough}")

        weight_bytes, page_bytes = architecture.weight_bytes(self.dtype, shard), layout.page_bytes(self.cache_dtype)
        state_bytes = layout.state_bytes(self.dtype)
        if (draft := self.draft) is not None and shard.rank == 0:
            weight_bytes += draft.architecture.weight_bytes(draft.dtype)
            its_layout = Layout(draft.architecture.layers, PAGE_SIZE)
            page_bytes += its_layout.page_bytes(draft.cache_dtype)
            state_bytes += its_layout.state_bytes(draft.dtype)
        share = settings.gpu_memory_share if device.type == "cuda" else None
        granted = int(free * (share or 1))
        states, max_batch = _states(settings, granted - weight_bytes, state_bytes)
        free -= states * state_bytes
        affordable = max(1, int((free - weight_bytes) * CACHE_SHARE / page_bytes))
        wanted = min(pages_for(BATCH_TOKENS[device.type]), int(affordable * BATCH_SHARE / CACHE_SHARE))
        if share is not None:
            sampler_bytes = max_batch * architecture.vocab_size * SAMPLER_BYTES
            room = granted - weight_bytes - states * state_bytes - sampler_bytes
            # Where the weights leave little, a share that was meant to enlarge the cache does not shrink it.
            wanted = affordable = max(room // page_bytes, wanted, 1)
        if max_length is None:
            whole_pages = cache_tokens // PAGE_SIZE if cache_tokens else affordable
            fitting = bisect.bisect_right(range(1, longest + 1), whole_pages, key=pages_of)
            max_length = min(longest, max(fitting, cache_tokens or 0))
        one = pages_of(max_length)
        pages = pages_for(cache_tokens) if cache_tokens else max(one, min(max_batch * one, wanted))
        sizes = Sizes(pages, max_length, max_batch, chunk(cache_tokens or pages * PAGE_SIZE), states)
        return sizes, weight_bytes, pages * page_bytes + states * state_bytes

    def _remedies(self, device: torch.device, free: int, shard: Shard) -> list[str]:
        """The settings under which it would fit, with room to work in. Ranks on a CPU share its memory."""
        formats = [name for name in CONVERSIONS if name != self.settings.quantize] if self._is_plain else []
        splits = [ranks for ranks in RANKS if ranks > shard.ranks and device.type == "cuda"]

        def fits(quantize: str | None, ranks: int) -> bool:
            model = self.architecture
            if quantize is not None:
                model = replace(model, quantization=Quantization(((LAYERS, CONVERSIONS[quantize]),)))
            try:
                model.require_divisible(ranks)
                _, weight_bytes, cache_bytes = replace(self, architecture=model)._needs(device, free, Shard(0, ranks))
            except ValueError:
                return False
            return weight_bytes <= free * WEIGHT_SHARE and weight_bytes + cache_bytes <= free

        remedies = []
        if enough := [repr(name) for name in formats if fits(name, shard.ranks)]:
            remedies.append(f"quantize={' or '.join(enough)}")
        if ranks := next((ranks for ranks in splits if fits(None, ranks)), None):
            remedies.append(f"tensor_parallel={ranks}")
        both = (f"quantize={name!r} and tensor_parallel={n}" for n in splits for name in formats if fits(name, n))
        return remedies or list(itertools.islice(both, 1))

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
