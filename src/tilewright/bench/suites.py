"""Each benchmark as a function that gives one run: plain data, ready for JSON, that `tables` can lay out."""

import datetime
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial

import torch

from tilewright.bench import ablation as mma_fields
from tilewright.bench import attention as forward
from tilewright.bench import (
    attention_backward,
    attention_options,
    cached_attention,
    machine,
    reductions,
    row_ops,
    small_ops,
)
from tilewright.bench import decode as engine
from tilewright.bench import deformable as deformable_shapes
from tilewright.bench import tma as copies
from tilewright.bench.table import Run
from tilewright.engine.placement import choose_device
from tilewright.runtime.device import gpu_of
from tilewright.runtime.terminal import progress

LENGTHS = (1024, 4096, 16384)


def everything() -> list[tuple[str, Callable[[], Run]]]:
    machine.require_gpu("full")
    one_shape = partial(attention, (128,), (4096,), sustained=False)
    return [
        ("attention", attention),
        ("attention on wide logits", partial(one_shape, spread=8)),
        ("attention in float16", partial(one_shape, "float16")),
        ("attention on wide logits in float16", partial(one_shape, "float16", spread=8)),
        ("attention backward", partial(backward, sustained=False)),
        ("attention's options", options),
        ("cached attention", cached),
        ("the mma kernel", ablation),
        ("deformable attention", deformable),
        ("TMA", tma),
        ("the small ops", ops),
        ("decoding 135m and 1b", partial(decode, ("135m", "1b"), peer=True)),
        ("decoding 8b", partial(decode, ("8b",), peer=True, prefill=4096)),
        ("decoding 8b at batch 64", partial(decode, ("8b",), batch=64)),
        ("the server", serve),
    ]


def attention(
    dims: Sequence[int] | None = None,
    lengths: Sequence[int] | None = None,
    dtype: str = "bfloat16",
    sustained: bool = True,
    spread: float = 1,
) -> Run:
    run, cases = _begin("attention"), forward.cases(dims or (64, 128, 256), lengths or LENGTHS)
    results = [forward.throughput(case, getattr(torch, dtype), sustained, spread) for case in progress(cases, "Timing")]
    host = forward.host_microseconds(getattr(torch, dtype))
    return run | {"dtype": dtype, "spread": spread, "cases": results, "host_microseconds": host}


def backward(
    dims: Sequence[int] | None = None,
    lengths: Sequence[int] | None = None,
    dtype: str = "bfloat16",
    sustained: bool = True,
) -> Run:
    run, cases = _begin("backward"), progress(forward.cases(dims or (64, 128), lengths or LENGTHS), "Timing")
    results = [attention_backward.throughput(case, getattr(torch, dtype), sustained) for case in cases]
    return run | {"dtype": dtype, "cases": results}


def options() -> Run:
    run = _begin("options")
    return run | {"options": list(attention_options.costs()), "small_shapes": list(attention_options.small_shapes())}


def cached() -> Run:
    run = _begin("cached")
    return run | {"cases": [cached_attention.measure(*shape) for shape in progress(cached_attention.SHAPES, "Timing")]}


def ablation(length: int = 4096, causal: bool = False) -> Run:
    return _begin("ablation") | mma_fields.measure(length, causal)


def deformable() -> Run:
    run, shapes = _begin("deformable"), deformable_shapes.SHAPES
    run["versions"]["deformops"] = machine.version_of("deformops")
    seconds = {name: deformable_shapes.measure(shapes[name]) for name in progress(shapes, "Timing")}
    return run | {"seconds": seconds, "bytes_moved": {name: shape.bytes_moved() for name, shape in shapes.items()}}


def tma() -> Run:
    return _begin("tma") | {"bytes_per_second": copies.measure()}


def ops() -> Run:
    run = _begin("ops")
    return run | {"cases": [*small_ops.gemv(), *row_ops.measure(), *small_ops.sampling(), *reductions.measure()]}


def decode(
    models: Sequence[str] | None,
    *,
    tokens: int = 256,
    batch: int = 1,
    prefill: int = 0,
    peer: bool = False,
    device: str | None = None,
    dtype: str = "auto",
) -> Run:
    place = choose_device(device)
    measure = partial(
        engine.measure, device=device, dtype=dtype, tokens=tokens, peer=peer, batch=batch, prefill=prefill
    )
    models = models or (("135m", "1b") if place.type == "cuda" else ("135m",))
    return _begin("decode", place) | {"models": [measure(model) for model in progress(models, "Timing")]}


def serve(
    model: str | None = None,
    *,
    clients: int | None = None,
    tokens: int | None = None,
    requests: int | None = None,
    device: str | None = None,
    dtype: str = "auto",
) -> Run:
    from tilewright.bench import serve as server  # which needs an extra

    place = choose_device(device)
    on_gpu = place.type == "cuda"
    return _begin("serve", place) | server.measure(
        model or ("1b" if on_gpu else "135m"),
        device=device,
        dtype=dtype,
        clients=clients or (64 if on_gpu else 4),
        tokens=tokens or (256 if on_gpu else 8),
        requests=requests or (10 if on_gpu else 2),
    )


def _begin(benchmark: str, device: torch.device | None = None) -> Run:
    device = device or machine.require_gpu(benchmark)
    return {
        "benchmark": benchmark,
        "date": datetime.date.today().isoformat(),
        "device": machine.device_name(device),
        "gpu": asdict(gpu_of(device)) if device.type == "cuda" else None,
        "versions": machine.versions(),
    }
