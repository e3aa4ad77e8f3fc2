"""A decoder's attention. On Hopper, plain decoding takes a kernel of its own, which layout.cuh describes."""

import ctypes
import functools
import math
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.hardware.gpus import KB, WARP_SIZE
from tilewright.ops.attention.call import AttentionCall
from tilewright.ops.attention.dispatch import attention
from tilewright.runtime.compiler import Binary, Source, compile_kernel
from tilewright.runtime.device import gpu_of, reserved_sms
from tilewright.runtime.encoded_map import EncodedMap
from tilewright.runtime.launch import Launch, LoadedKernel
from tilewright.runtime.prepared import Prepared
from tilewright.runtime.tensor_map import TensorMap

SOURCE = Source.from_file("decode_attention", Path(__file__).with_name("forward.cu"))
PAGE_SIZE, PANEL, MOST_GROUP, MOST_SEQUENCES = 16, 64, 16, 512
WARPS, MOST_HEADS = 8, 4
RING_BYTES = 16 * KB  # of each warp; more is no faster, and keeps the next kernel's blocks off the SM
UNSHARED_PAGES, SHARE_PAGES = 32, 16  # of a sequence's table; a merge would take longer than sharing fewer saves
PART_BYTES = 32
_ELEMENTS = {torch.float16: "Float16", torch.bfloat16: "BFloat16"}


class DecodeConfig(NamedTuple):
    heads: int  # of k and v, to a block
    shares: int


def for_decoder() -> Callable[..., list[Tensor]]:
    """As the attention operator's kernel, for the calls of one `Step` after another, which are known to be right.

    No running kernel may write the lengths or the block table.
    """
    workspaces: dict[int, tuple[Tensor, Tensor]] = {}  # graphs hold their addresses

    def prepare(*fields: Any) -> Callable[..., list[Tensor]]:
        if not suits(call := AttentionCall(*fields)):
            return attention
        config = default_config(call)
        if (part_bytes := config.heads * call.group * call.dim // 4 * PART_BYTES) not in workspaces:
            blocks, empty = gpu_of(call.q.device).sm_count, call.q.new_empty
            parts, arrivals = empty(2 * blocks * part_bytes, dtype=torch.uint8), empty(blocks, dtype=torch.int32)
            workspaces.setdefault(part_bytes, (parts, arrivals.zero_()))
        return Launcher(call, config, *workspaces[part_bytes])

    return Prepared(prepare)


def suits(call: AttentionCall) -> bool:
    q, k, v, gpu = call.q, call.k, call.v, gpu_of(call.q.device)
    if call.lengths is None or call.block_table is None or not gpu.is_hopper:
        return False
    is_plain = call.queries == 1 and call.left is None and call.sinks is None and not call.has_functions
    fits = call.group <= MOST_GROUP and call.sequences <= MOST_SEQUENCES and call.kv_heads <= gpu.sm_count
    in_tiles = q.dtype == k.dtype in _ELEMENTS and call.dim in (64, 128) and k.shape[1:] == v.shape[1:]
    is_contiguous = all(tensor.is_contiguous() for tensor in (q, k, v, call.block_table))
    return is_plain and fits and in_tiles and k.shape[1] == PAGE_SIZE and is_contiguous


def default_config(call: AttentionCall) -> DecodeConfig:
    """Memory is read faster in longer runs, which more heads to a block give. But more blocks then share a sequence."""
    assert call.block_table is not None
    width, sms = call.block_table.shape[1], gpu_of(call.q.device).sm_count - reserved_sms()
    heads = math.gcd(call.kv_heads, MOST_HEADS) if call.sequences >= 64 else 1
    by_length = call.sequences * (1 if width <= UNSHARED_PAGES else width // SHARE_PAGES)
    filling = max(sms * heads // call.kv_heads, 1)
    filling -= filling % 8 * (filling >= 32)  # a round number less often cuts sequences of one length
    return DecodeConfig(heads, min(filling, by_length))


def defines(call: AttentionCall, config: DecodeConfig) -> dict[str, object]:
    parts_and_barriers = call.group * (4 * call.dim + 8) + 64
    constants = {
        "element": _ELEMENTS[call.q.dtype],
        "dim": call.dim,
        "group": call.group,
        "warps": WARPS,
        "heads": config.heads,
        "stages": RING_BYTES // (2 * PAGE_SIZE * call.dim * call.q.itemsize),
        "most_sequences": MOST_SEQUENCES,
        "shared_bytes": -(-(WARPS * (RING_BYTES + parts_and_barriers) + 4 * (MOST_SEQUENCES + 1)) // KB) * KB,
    }
    return {f"CONFIG_{name.upper()}": value for name, value in constants.items()}


def build(call: AttentionCall, config: DecodeConfig) -> Binary:
    return compile_kernel(SOURCE, "sm_90a", defines(call, config))


@functools.cache
def _load(constants: tuple[tuple[str, Any], ...], device: int) -> LoadedKernel:
    named = dict(constants)
    return LoadedKernel(compile_kernel(SOURCE, "sm_90a", named), device, named["CONFIG_SHARED_BYTES"])


class Problem(ctypes.Structure):
    """Mirrors `Problem` in layout.cuh."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("out", "q", "lengths", "block_table", "parts", "arrivals")),
        *((name, ctypes.c_int) for name in ("sequences", "table_width")),
        ("scale", ctypes.c_float),
    )


class Launcher:
    """All of a launch that depends only on shapes and strides. It takes an `AttentionCall`'s fields."""

    def __init__(self, call: AttentionCall, config: DecodeConfig, parts: Tensor, arrivals: Tensor) -> None:
        assert call.block_table is not None
        self._problem = Problem(
            parts=parts.data_ptr(),
            arrivals=arrivals.data_ptr(),
            sequences=call.sequences,
            table_width=call.block_table.shape[1],
            scale=call.softmax_scale / math.log(2),
        )
        self._k, self._v = _pages_map(call.k), _pages_map(call.v)
        self._lock = threading.Lock()  # the arguments are ours until the driver has copied them
        grid = call.kv_heads // config.heads, config.shares, 1
        kernel = _load(tuple(defines(call, config).items()), call.q.get_device())
        arguments = [self._k.argument, self._v.argument, self._problem]
        self._launch = Launch(kernel, grid, WARPS * WARP_SIZE, arguments, overlap=True)

    def __call__(self, *fields: Any) -> list[Tensor]:
        call, problem = AttentionCall(*fields), self._problem
        out = torch.empty_like(call.q)
        with self._lock:
            self._k.point_at(call.k.data_ptr())
            self._v.point_at(call.v.data_ptr())
            for name in ("q", "lengths", "block_table"):
                setattr(problem, name, getattr(call, name).data_ptr())
            problem.out = out.data_ptr()
            self._launch()
        return [out]


def _pages_map(cache: Tensor) -> EncodedMap:
    """A box is a page of one head, as panels of 64 channels."""
    by_panel = cache.view(len(cache) * PAGE_SIZE, -1, PANEL).transpose(0, 1)
    box = cache.shape[3] // PANEL, PAGE_SIZE, PANEL
    return EncodedMap.of(TensorMap(by_panel, box, swizzle=2 * PANEL))
