"""Launches each step of docs/tutorial.md, checks it, and times it beside PyTorch. Needs a Hopper GPU."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from math import ceil
from pathlib import Path

import torch
from torch import Tensor

import tilewright as tw

Launch = Callable[[], object]
for_tile = tw.tma.TensorMap.for_tile
SHARED_BYTES = 227 * 1024
KERNELS = [
    tw.Kernel(path.read_text(), "copy" if "copy" in path.name else "gemm", defines={"SHARED_BYTES": SHARED_BYTES})
    for path in sorted(Path(__file__).parent.glob("*.cu"))
]


def copy(src: Tensor, dst: Tensor) -> Launch:
    rows, columns = src.shape
    grid = (ceil(columns / 256), ceil(rows / 32))
    return KERNELS[0].launch(grid, 1, for_tile(src, (32, 256)), for_tile(dst, (32, 256)))


def multiply(a: Tensor, b: Tensor, c: Tensor) -> Launch:
    (m, n), k = c.shape, a.shape[1]
    maps = for_tile(a, (64, 64)), for_tile(b, (128, 64)), for_tile(c, (64, 128))
    return KERNELS[1].launch((ceil(n / 128), ceil(m / 64)), 128, *maps, k)


def specialize(a: Tensor, b: Tensor, c: Tensor) -> Launch:
    (m, n), k = c.shape, a.shape[1]
    maps = for_tile(a, (128, 64)), for_tile(b, (256, 64)), for_tile(c, (64, 256))
    return KERNELS[2].launch((ceil(n / 256), ceil(m / 128)), 288, *maps, k, shared_bytes=SHARED_BYTES)


def gemm(a: Tensor, b: Tensor, c: Tensor) -> Launch:
    (m, n), k = c.shape, a.shape[1]
    maps = for_tile(a, (128, 64)), for_tile(b, (256, 64), cluster=2), for_tile(c, (64, 128))
    blocks = torch.cuda.get_device_properties(c.device).multi_processor_count // 2 * 2
    return KERNELS[3].launch(blocks, 288, *maps, m, n, k, shared_bytes=SHARED_BYTES)


def report(title: str, amount: float, launches: dict[str, Launch], calls: int) -> None:
    """A GPU under load slows down, so the contenders take turns, each after a rest. The first is the peer."""
    rates: dict[str, list[float]] = {name: [] for name in launches}
    for name in [*launches] * 7:
        time.sleep(0.05)
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        launches[name]()
        start.record()
        for _ in range(calls):
            launches[name]()
        end.record()
        end.synchronize()
        rates[name].append(amount * calls / start.elapsed_time(end) / 1e9)
    medians = [statistics.median(each) for each in rates.values()]
    print(title)
    for name, rate in zip(rates, medians, strict=True):
        print(f"  {name:12}{rate:6.3g}{rate / medians[0]:6.2f}", flush=True)


def main() -> None:
    src, dst = torch.randn(2, 16384, 16384, device="cuda", dtype=torch.bfloat16)
    launches = {"torch": partial(dst.copy_, src), "copy": copy(src, dst)}
    assert torch.equal(src, dst)
    report("A copy of 512 MB, in TB/s", 2 * src.nbytes, launches, calls=20)

    for side, calls in ((4096, 40), (8192, 5)):
        a, b, c = torch.randn(3, side, side, device="cuda", dtype=torch.bfloat16)
        launches = {"cuBLAS": partial(torch.matmul, a, b.T, out=c)}
        for step in (multiply, specialize, gemm):
            launches[step.__name__] = step(a, b, c.fill_(torch.nan))
            torch.testing.assert_close(c, a @ b.T, rtol=2**-7, atol=0.01)
        report(f"A product of {side:,} cubed, in TFLOP/s", 2 * side**3, launches, calls)


if __name__ == "__main__":
    main()
