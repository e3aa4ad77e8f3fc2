"""Compiles the kernels of some steps side by side, where taking the steps would compile one after another.

The decoder is run with stand-ins for its ops. Each hands the call to a thread, unless it has seen one like it, and
gives zeros at once. The threads' results are dropped, and nothing is written to the cache.
"""

import contextlib
import copy
import dataclasses
import logging
import os
import threading
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextvars import copy_context
from typing import Any

import torch

from tilewright.engine.batch import Batch
from tilewright.engine.block_pool import pages_for
from tilewright.engine.params import NEUTRAL, SamplingParams
from tilewright.engine.request import Job, Piece
from tilewright.engine.sampler import Sampler
from tilewright.hardware.packages import gpu_packages
from tilewright.models.decoder import Decoder
from tilewright.models.kv_cache import KVCache
from tilewright.models.layers import Rank
from tilewright.ops.attention.call import AttentionCall
from tilewright.ops.linear.epilogue import Epilogue, Rotation, SwiGlu
from tilewright.ops.linear.weight import Weight

MOST_THREADS = 48
Submit = Callable[..., None]


def blank_piece(size: int, groups: int, **options: Any) -> Piece:
    """A prompt of zeros, all on the first page and with the first recurrent state."""
    job = Job([0] * size, SamplingParams(**NEUTRAL | options), seed=0, limit=size + 1)
    job.pages = [array("i", [0] * pages_for(size))] * groups
    job.states = defaultdict(int)
    return Piece(job, 0, size, samples=True)


def set_up(device: torch.device) -> list[Future[Any]]:
    """Starts what compiling needs and the model has no part in, so that it is done while the model loads."""
    if device.type != "cuda":
        return []
    with gpu_packages():
        from tilewright.runtime.triton_kernel import begin_setting_up

    return begin_setting_up(device)


def precompile(decoder: Decoder, cache: KVCache, sampler: Sampler, batches: Sequence[Batch]) -> None:
    """They are of blank pieces. No rank waits for another."""
    wait(set_up(decoder.device))
    cache = copy.copy(cache)
    cache.tensors = [
        [torch.zeros_like(tensor[:1]) for tensor in tensors] if states else tensors
        for tensors, states in zip(cache.tensors, cache.layout.states, strict=True)
    ]
    with _threads(decoder.device) as submit, _standing_in(decoder.layers[0].rank, submit):
        for batch in batches:
            with _on_trial():
                words = torch.frombuffer(bytearray(4 * batch.origin) + batch.words, dtype=torch.int32)
                step = batch.step(buffer := words.to(decoder.device))
                for group in step.by_group():
                    group.slots.fill_(-1)
                logits = decoder(step, cache)
                submit(sampler.sample, logits, batch, buffer)


@contextlib.contextmanager
def _standing_in(rank: Rank, submit: Submit) -> Iterator[None]:
    real = {name: getattr(rank, name) for name in ("linear", "attention", "moe", "all_reduce")}

    def linear(x: torch.Tensor, weight: Weight, *, then: Epilogue | None = None, **options: Any) -> torch.Tensor:
        submit(real["linear"], x, weight, then=then, **options)
        features = sum(matrix.shape[0] for matrix in weight.matrices)
        if isinstance(then, Rotation):
            features -= 2 * then.k_cache.shape[2:].numel()
        return x.new_zeros(*x.shape[:-1], features // 2 if isinstance(then, SwiGlu) else features)

    def attention(*fields: Any) -> list[torch.Tensor]:
        submit(real["attention"], *fields)
        return [out.zero_() for out in AttentionCall(*fields).empty_outputs()]

    def moe(x: torch.Tensor, *others: Any, **options: Any) -> torch.Tensor:
        submit(real["moe"], x, *others, **options)
        return torch.zeros_like(x)

    vars(rank).update(linear=linear, attention=attention, moe=moe, all_reduce=rank.all_reduce and (lambda x: x))
    try:
        yield
    finally:
        vars(rank).update(real)


@contextlib.contextmanager
def _threads(device: torch.device) -> Iterator[Submit]:
    count, seen = min(3 * (os.cpu_count() or 1), MOST_THREADS), set()  # many only wait for another's kernel
    idle = threading.Semaphore(count)  # calls that queued would hold their tensors

    def run(op: Callable[..., Any], arguments: Any, options: Any) -> None:
        with _on_trial(), torch.inference_mode():
            if device.type == "cuda":
                torch.cuda.set_device(device)
                torch.cuda.current_stream().query()  # gives the thread its context
            op(*arguments, **options)
        idle.release()

    def submit(op: Callable[..., Any], *arguments: Any, **options: Any) -> None:
        if (key := (op, _likeness((*arguments, *options.values())))) not in seen:
            seen.add(key)
            idle.acquire()
            pool.submit(copy_context().run, run, op, arguments, options)

    with ThreadPoolExecutor(count) as pool:
        yield submit


def _likeness(value: Any) -> object:
    """Calls that agree in it nearly always take the same kernels."""
    if isinstance(value, torch.Tensor):
        return value.shape, value.dtype
    if isinstance(value, tuple):
        return type(value), *map(_likeness, value)
    if dataclasses.is_dataclass(value):
        return _likeness(tuple(vars(value).values()))
    return value if isinstance(value, int | str) else type(value)


@contextlib.contextmanager
def _on_trial() -> Iterator[None]:
    """A step that is really taken will meet the same error, and knows what to do about it."""
    try:
        yield
    except Exception:
        logging.getLogger("tilewright").debug("A call failed while its kernels were being compiled", exc_info=True)
