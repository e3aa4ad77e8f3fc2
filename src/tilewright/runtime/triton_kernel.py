"""Triton kernels, cached with the CUDA ones and launched on their tensors' device."""

import ctypes
import functools
import json
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from cuda.bindings import driver
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.runtime import build
from triton.runtime.cache import FileCacheManager, triton_key
from triton.runtime.jit import mangle_type

from tilewright.hardware.gpus import WARP_SIZE
from tilewright.runtime import cache
from tilewright.runtime.device import gpu_of, start_triton
from tilewright.runtime.launch import Launch
from tilewright.runtime.prepared import PreparedLaunch
from tilewright.runtime.tuning.tunable import report_spills

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_cache_entry: ContextVar[Path | None] = ContextVar("cache_entry", default=None)
_loading = threading.Lock()
_SCALARS: dict[str, Any] = {
    "i1": ctypes.c_bool,
    "u1": ctypes.c_bool,
    "i32": ctypes.c_int32,
    "u32": ctypes.c_uint32,
    "i64": ctypes.c_int64,
    "u64": ctypes.c_uint64,
    "fp32": ctypes.c_float,
    "fp64": ctypes.c_double,
}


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


def _load_apart(load: Callable[[str, str], Any], name: str, path: str) -> Any:
    """Triton 3.6 gives all its launchers one name, and Python reloads a C module into the last one of that name.

    A thread that had just loaded its own could so be left with another kernel's launcher.
    """
    with _loading:
        module = load(name, path)
        sys.modules.pop(name, None)
    return module


build._load_module_from_path = functools.partial(_load_apart, build._load_module_from_path)


class _CachedJitFunction(triton.JITFunction):
    """Compiles into a sealed entry of our cache; Triton's own would neither announce nor repair itself."""

    def _do_compile(self, specialization: str, *arguments: Any) -> Any:
        def compile_in(folder: Path) -> Any:
            token = _cache_entry.set(folder)
            try:
                return triton.JITFunction._do_compile(self, specialization, *arguments)
            finally:
                _cache_entry.reset(token)

        target = triton.runtime.driver.active.get_current_target()
        return cache.build(self.__name__, (self.cache_key, specialization, target, triton.__version__), compile_in)


@functools.cache
def begin_setting_up(device: torch.device) -> list[Future[Any]]:
    """In threads, what a first launch would wait for. That launch will meet any error again."""
    if INTERPRETED:
        return []
    mangle_type(0)  # which imports, as is safe only in one thread at a time
    pool = ThreadPoolExecutor()
    begun: list[Future[Any]] = [
        pool.submit(torch.cuda.mem_get_info, device),  # makes the GPU's context
        pool.submit(start_triton, device),
        pool.submit(triton_key),  # a digest of its whole library
    ]
    pool.shutdown(wait=False)
    return begun


class TritonKernel:
    """A kernel whose last parameter is `OVERLAP`, which it hands to `follow_previous_kernel`."""

    def __init__(self, function: Callable[..., None], lengths: Sequence[str]) -> None:
        jit = triton.jit if INTERPRETED else _CachedJitFunction
        self.function = jit(function, do_not_specialize=lengths)

    def launch(self, device: torch.device, grid: tuple[int, ...], *arguments: Any, **keywords: Any) -> Any:
        """Returns the compiled kernel, if one ran."""
        if 0 in grid:
            return None
        overlap = gpu_of(device).capability >= (9, 0)
        start_triton(device)
        keywords["enable_fp_fusion"] = True  # the default, which Triton 3.9 warns is about to change
        with torch.cuda.device(device if device.type == "cuda" else -1):
            compiled = self.function.run(
                *arguments, **keywords, OVERLAP=overlap, launch_pdl=overlap, grid=grid, warmup=False
            )
        if compiled is not None:  # the interpreter compiles nothing
            report_spills(4 * compiled.n_spills)
        return compiled

    def prepare(self, device: torch.device, grid: tuple[int, ...], *arguments: Any, **keywords: Any) -> PreparedLaunch:
        """Takes what `launch` does, but neither launches nor keeps the tensors.

        Call the result with a tensor for each of them, of the same dtype, strides and alignment. They go in the order
        of the kernel's parameters, also where they were inside a `View`, `Rows` or other tuple.
        """
        names = self.function.arg_names
        given = dict(zip(names, arguments, strict=False)) | keywords
        blanks = {name: _blanked(given.pop(name)) for name in names if name in given}

        def launch_in_full(*tensors: torch.Tensor) -> Launch | None:
            remaining = iter(tensors)
            bound = {name: _filled(value, remaining) for name, value in blanks.items()}
            if next(remaining, None) is not None:
                raise TypeError(f"{self.function.__name__} was prepared for fewer tensors than {len(tensors)}")
            compiled = self.launch(device, grid, **bound, **given)
            return None if compiled is None else _repeat(compiled, device, grid, bound)

        return PreparedLaunch(launch_in_full)


class _Blank:
    """Where a prepared launch has a tensor."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.dtype = tensor.dtype


def _blanked(value: Any) -> Any:
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(_blanked, value))
    return _Blank(value) if isinstance(value, torch.Tensor) else value


def _filled(value: Any, tensors: Iterator[torch.Tensor]) -> Any:
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)([_filled(part, tensors) for part in value])
    if not isinstance(value, _Blank):
        return value
    tensor = next(tensors, None)
    if tensor is None or tensor.dtype != value.dtype:
        raise TypeError(f"a launch was prepared for a tensor of {value.dtype} that it was not given in that place")
    return tensor


class _Loaded(NamedTuple):
    """What `Launch` reads of a kernel. Triton keeps the module loaded for as long as `compiled` lives."""

    name: str
    device: int
    shared_bytes: int
    function: Any
    compiled: Any


def _repeat(compiled: Any, device: torch.device, grid: tuple[int, ...], bound: dict[str, Any]) -> Launch | None:
    """The launch that Triton has just made, for the driver alone."""
    needs = compiled.metadata
    if needs.global_scratch_size or needs.profile_scratch_size or needs.instrumentation_mode:
        return None  # Triton's launcher has more to do, as under its profiler
    loaded: Any = _Loaded(compiled.name, device.index, needs.shared, driver.CUfunction(compiled.function), compiled)
    threads = needs.num_warps * WARP_SIZE
    return Launch(loaded, (*grid, 1, 1)[:3], threads, parameters(compiled, bound), overlap=needs.launch_pdl)


def parameters(compiled: Any, bound: dict[str, Any]) -> list[Any]:
    """As the binary takes them: tuples flattened, constants left out, then two addresses of unused scratch memory."""

    def flattened(kind: Any, value: Any) -> Iterator[Any]:
        if isinstance(kind, tuple):
            for part in zip(kind, value, strict=True):
                yield from flattened(*part)
        elif kind != "constexpr":
            yield ctypes.c_void_p(value.data_ptr()) if kind.startswith("*") else _SCALARS[kind](value)

    kinds = compiled.src.signature
    return [*flattened(tuple(kinds.values()), map(bound.get, kinds)), ctypes.c_uint64(), ctypes.c_uint64()]


def triton_kernel(*, lengths: Sequence[str] = ()) -> Callable[[Callable[..., None]], TritonKernel]:
    """`triton.jit` for an entry point. Triton recompiles for integers that are 1 or divide by 16, except `lengths`."""
    return lambda function: TritonKernel(function, lengths)


@triton.jit
def follow_previous_kernel(OVERLAP: tl.constexpr) -> None:
    """Call before the first access to memory: from Hopper on, a kernel starts while the one before it still runs."""
    if OVERLAP:
        gdc_launch_dependents()
        gdc_wait()


def _interpreted_range(start: Any, stop: Any, step: int, **_: Any) -> range:
    start, stop = (bound.handle.data.item() if isinstance(bound, tl.tensor) else bound for bound in (start, stop))
    return range(start, stop, step)


# For loops with a run-time bound: under NumPy 2.4, the interpreter of Triton 3.6 cannot pass one to `range`.
steps = _interpreted_range if INTERPRETED else tl.range


def _keep_booleans(builder: Any, splat: Callable[..., Any], block_type: Any, scalar: Any) -> Any:
    return splat(builder, block_type, replace(scalar, dtype=tl.int1) if scalar.data.dtype == bool else scalar)


if INTERPRETED:  # which spreads a comparison of scalars as integers, and in Triton 3.9 then refuses them as a mask
    from triton.runtime.interpreter import InterpreterBuilder

    InterpreterBuilder.create_splat = functools.partialmethod(_keep_booleans, InterpreterBuilder.create_splat)
