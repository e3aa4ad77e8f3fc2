"""Triton kernels, cached with the CUDA ones and launched on their tensors' device."""

import functools
import json
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.runtime.cache import FileCacheManager

from tilewright.runtime import cache
from tilewright.runtime.device import gpu_of, start_triton
from tilewright.runtime.tuning import spills

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_cache_entry: ContextVar[Path | None] = ContextVar("cache_entry", default=None)


class _EntryManager(FileCacheManager):
    def __init__(self, folder: Path, key: str) -> None:
        (folder / key).mkdir(exist_ok=True)
        self.key, self.cache_dir, self.lock_path = key, str(folder / key), str(folder / key / "lock")

    def get_group(self, filename: str) -> dict[str, str] | None:
        """Triton's list of the files has absolute paths, which are wrong once the cache has been moved or copied."""
        listing = self.get_file(f"__grp__{filename}")
        if listing is None:
            return None
        names = json.loads(Path(listing).read_bytes())["child_paths"]
        return {name: str(Path(self.cache_dir, name)) for name in names}


def _choose_manager(others: Callable[..., Any], key: str, **options: Any) -> Any:
    folder = _cache_entry.get()
    return others(key, **options) if folder is None or options else _EntryManager(folder, key)


# Triton's cache folder is one setting for the whole process. This gives each compile of ours its own, whatever the
# thread, and leaves everyone else's kernels where they were.
triton.knobs.cache.manager_class = functools.partial(
    _choose_manager, triton.knobs.cache.manager_class or FileCacheManager
)


class _CachedJitFunction(triton.JITFunction):
    """Compiles into a sealed entry of our cache; Triton's own would neither announce nor repair itself."""

    def _do_compile(self, specialization: str, *arguments: Any) -> Any:
        target = triton.runtime.driver.active.get_current_target()
        with cache.entry(self.__name__, self.cache_key, specialization, target, triton.__version__) as folder:
            token = _cache_entry.set(folder)
            try:
                return super()._do_compile(specialization, *arguments)
            finally:
                _cache_entry.reset(token)


class TritonKernel:
    """A kernel whose last parameter is `OVERLAP`, which it hands to `follow_previous_kernel`."""

    def __init__(self, function: Callable[..., None], lengths: Sequence[str]) -> None:
        jit = triton.jit if INTERPRETED else _CachedJitFunction
        self.function = jit(function, do_not_specialize=lengths)

    def launch(self, device: torch.device, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        if 0 in grid:
            return
        overlap = gpu_of(device).capability >= (9, 0)
        start_triton(device)
        constants["enable_fp_fusion"] = True  # the default, which Triton 3.9 warns is about to change
        with torch.cuda.device(device if device.type == "cuda" else -1):
            compiled = self.function.run(
                *arguments, **constants, OVERLAP=overlap, launch_pdl=overlap, grid=grid, warmup=False
            )
        if compiled is not None:  # the interpreter compiles nothing
            spills.report(4 * compiled.n_spills)


def triton_kernel(*, lengths: Sequence[str] = ()) -> Callable[[Callable[..., None]], TritonKernel]:
    """`triton.jit` for an entry point. Triton recompiles for integers that are 1 or divide by 16, except `lengths`."""
    return lambda function: TritonKernel(function, lengths)


@triton.jit
def follow_previous_kernel(OVERLAP: tl.constexpr) -> None:
    """Call before the first access to memory: from Hopper on, a kernel starts while the one before it still runs."""
    if OVERLAP:
        gdc_launch_dependents()
        gdc_wait()


def _interpreted_range(start: Any, stop: Any, step: int) -> range:
    start, stop = (bound.handle.data.item() if isinstance(bound, tl.tensor) else bound for bound in (start, stop))
    return range(start, stop, step)


# For loops with a run-time bound: under NumPy 2.4, the interpreter of Triton 3.6 cannot pass one to `range`.
steps = _interpreted_range if INTERPRETED else tl.range


def _keep_booleans(builder: Any, splat: Callable[..., Any], block_type: Any, scalar: Any) -> Any:
    return splat(builder, block_type, replace(scalar, dtype=tl.int1) if scalar.data.dtype == bool else scalar)


if INTERPRETED:  # which spreads a comparison of scalars as integers, and in Triton 3.9 then refuses them as a mask
    from triton.runtime.interpreter import InterpreterBuilder

    InterpreterBuilder.create_splat = functools.partialmethod(_keep_booleans, InterpreterBuilder.create_splat)
