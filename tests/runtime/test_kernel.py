import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from cuda.bindings import driver

import tilewright as tw
from tilewright.runtime.launch import Launch, LoadedKernel

EXAMPLES = [
    path for path in sorted(Path(__file__).parents[2].glob("examples/*.py")) if "tw.Kernel(" in path.read_text()
]
ECHO = """extern "C" __global__ void echo(double* out, int a, float b, long long c, double d, bool e) {
  extern __shared__ double staged[];
  staged[LAST] = d + a + b + c + e;
  __syncthreads();
  out[(blockIdx.y * gridDim.x + blockIdx.x) * blockDim.y + threadIdx.y] = staged[LAST];
}"""
echo = tw.Kernel(ECHO, "echo", defines={"LAST": 9999})
SCALARS = (-3, 0.5, np.int64(2**40), np.float64(0.25), True)


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_the_examples_compile(path):
    used = runpy.run_path(path)["kernel"].resources("h100")
    assert (used.spill_bytes, used.shared_bytes // 1024) == (0, 16)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_the_examples_run(path, capsys):
    runpy.run_path(path, run_name="__main__")
    assert "tile" in capsys.readouterr().out


def test_the_header_has_every_cache_hint_and_refuses_an_older_card():
    source = """#include <tilewright/tma.cuh>
    extern "C" __global__ void f(const __grid_constant__ tw::TensorMap map, int hint) {
      __shared__ tw::Barrier done;
      tw::tma_load(nullptr, map, tw::Coord<1>{0}, done, tw::CacheHint(hint));
      tw::tma_reduce_add(map, tw::Coord<1>{0}, nullptr);
    }"""
    ptx = tw.Kernel(source, "f").ptx("h100")
    assert all(f"L2::evict_{hint}" in ptx for hint in ("normal", "first", "last"))
    with pytest.raises(RuntimeError, match=r"TMA needs compute capability 9\.0"):
        tw.Kernel(source, "f").resources("a100")


def test_an_ignored_setmaxnreg_is_not_blamed_on_another_kernel(caplog):
    source = """__global__ void trades() { asm volatile("setmaxnreg.inc.sync.aligned.u32 232;"); }
    __global__ void plain() {}"""
    for name in ("plain", "trades"):
        tw.Kernel(source, name).ptx("h100")
    assert [message.partition(":")[0] for message in caplog.messages if "setmaxnreg" in message] == ["trades"]


def test_occupancy_needs_no_gpu():
    assert echo.occupancy((16, 8), shared_bytes=80000, gpu="a100").blocks_per_sm == 2


def test_a_compile_error_shows_the_users_line():
    with pytest.raises(RuntimeError, match=r'echo\.cu\(3\): error: identifier "LAST" is undefined\s+staged\[LAST\] ='):
        tw.Kernel(ECHO, "echo").resources("h100")


def test_a_kernel_that_is_not_there_lists_those_that_are():
    with pytest.raises(ValueError, match=r"no __global__ function g; its kernels: f\(\)"):
        tw.Kernel("__global__ void f() {}", "g").resources("h100")


NAMED = """#include <tilewright/tile.cuh>
namespace ops {
template <int N, class T> __global__ void __launch_bounds__(N) fill(T* x) { x[threadIdx.x] = N; }
extern "C" __global__ void __launch_bounds__(32) plain() {}
}
static __global__ void __launch_bounds__(64) __cluster_dims__(2) local() {}
template <int N> __global__ void bare() {}"""


@pytest.mark.parametrize(("name", "threads"), [("ops::fill<96, unsigned char>", 96), ("plain", 32), ("local", 64)])
def test_a_kernel_is_named_as_in_cpp(name, threads):
    kernel = tw.Kernel(NAMED, name)
    fitting = [kernel.occupancy(block, gpu="h100").blocks_per_sm > 0 for block in (threads, threads + 32)]
    assert fitting == [True, False]
    assert f"Used {kernel.resources('h100').registers} registers" in kernel.log("h100")


@pytest.mark.parametrize("name", ["bare", "ops::fill<1>", "ops::absent"])
def test_a_name_that_means_no_one_kernel_is_an_error(name):
    with pytest.raises(RuntimeError, match=name.split("<")[0].split(":")[-1]):
        tw.Kernel(NAMED, name).ptx("h100")


@pytest.mark.gpu
@pytest.mark.hopper
def test_a_template_launches_and_within_its_bounds():
    x, kernel = torch.zeros(96, device="cuda"), tw.Kernel(NAMED, "ops::fill<96, float>")
    again = kernel.launch(1, 96, x)
    x.zero_()
    again()
    assert (x == 96).all()
    with pytest.raises(ValueError, match="at most 96 threads"):
        kernel.launch(1, 128, x)
    with pytest.raises(ValueError, match=r"__cluster_dims__\(2, 1, 1\)"):
        tw.Kernel(NAMED, "local").launch(4, 64, cluster=4)


@pytest.mark.parametrize(
    ("card", "target", "instruction"),
    [
        ("b200", "sm_100a", "tcgen05.fence::before_thread_sync;"),
        ("rtx5090", "sm_120a", "setmaxnreg.dec.sync.aligned.u32 24;"),
    ],
)
def test_blackwell_gets_its_own_instructions(card, target, instruction):
    source = f'__global__ void __launch_bounds__(128, 1) f() {{ asm volatile("{instruction}"); }}'
    assert f".target {target}" in tw.Kernel(source, "f").ptx(card)
    with pytest.raises(RuntimeError, match="wgmma needs a Hopper GPU"):
        tw.Kernel("#include <tilewright/wgmma.cuh>", "f").ptx(card)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"include_dirs": "."}, "must be a list"),
        ({"options": "--use_fast_math"}, "must be a list"),
        ({"include_dirs": ["no such folder"]}, "not a folder"),
        ({"options": ["-arch=sm_80"]}, "the target follows the card"),
        ({"options": ["-O7"]}, "unrecognized option -O7"),
    ],
)
def test_bad_folders_and_options_are_named(keywords, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        tw.Kernel("__global__ void f() {}", "f", **keywords).ptx("h100")


@pytest.mark.parametrize("card", ["a100", "h100"])
def test_a_static_overflow_comes_with_remedies(card):
    source = 'extern "C" __global__ void big(int* p) { __shared__ int s[16448]; s[*p] = 1; *p = s[p[1]]; }'
    with pytest.raises(
        RuntimeError, match=r"(?s)0x10100 bytes.*16,640 \(33.9%\) over.*extern __shared__.*fewer stages"
    ):
        tw.Kernel(source, "big").resources(card)


@pytest.mark.parametrize(
    ("grid", "options", "message"),
    [
        (1, {}, "the arguments are on cpu"),
        ((1, 70000), {}, "it must be at most"),
        (6, {"cluster": 4}, "a multiple of the cluster's"),
        (16, {"cluster": 16}, "at most 8 blocks"),
        (-1, {}, "grid is -1"),
    ],
)
def test_a_bad_launch_is_named(grid, options, message):
    with pytest.raises(ValueError, match=message):
        echo.launch(grid, 32, torch.zeros(1), *SCALARS, **options)


@pytest.mark.gpu
@pytest.mark.hopper
def test_the_planner_agrees_with_the_driver_on_the_kernels_that_we_ship(monkeypatch):
    agreed, launch = {}, Launch.__call__

    def checked(self):
        if not isinstance(self.kernel, LoadedKernel):  # Triton's
            return launch(self)
        kernel, threads, dynamic = self.kernel, np.prod(self.threads).item(), self._config.sharedMemBytes
        static = driver.cuFuncGetAttribute(
            driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, kernel.function
        )
        resident = driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(kernel.function, threads, dynamic)
        used = kernel.resources
        planned = tw.planner.occupancy(
            "current", threads=threads, registers=used.registers, shared_bytes=used.shared_bytes + dynamic
        )
        agreed[kernel.name] = (used.shared_bytes, planned.blocks_per_sm), (static[1], resident[1])
        return launch(self)

    monkeypatch.setattr(Launch, "__call__", checked)
    x = tw.tma.broadcast(tw.tma.transpose(tw.tma.copy(torch.ones(1, 16, 16, device="cuda"))), 2)
    tw.tma.gather_tiles(x, torch.zeros(1, 4, dtype=torch.int32, device="cuda"), (1, 1, 2, 2))
    points = torch.rand(2, 3, 16, 1, 1, 2, device="cuda")
    config = tw.DeformableTmaConfig(2, 16, 8)
    tw.deformable_attention(x.requires_grad_(), [(1, 1)], points, points[..., 0], config=config).sum().backward()
    tw.attention(*torch.ones(3, 1, 256, 1, 128, device="cuda").half().requires_grad_()).sum().backward()
    tw.linear(*torch.ones(2, 8, 64, device="cuda").half())
    assert len(agreed) == 12
    assert {name: pair for name, pair in agreed.items() if pair[0] != pair[1]} == {}


@pytest.mark.gpu
def test_scalars_of_every_size_and_large_shared_memory_from_a_new_thread():
    out = torch.zeros(2 * 3 * 4, dtype=torch.float64, device="cuda")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(echo.launch, (2, 3), (1, 4), out, *SCALARS, shared_bytes=80000).result()
    assert (out == 2**40 - 1.25).all()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("scalars", "options", "message"),
    [
        (SCALARS, {"shared_bytes": None}, "give its size as shared_bytes"),
        (SCALARS[:-1], {}, "takes 6 arguments, and got 5"),
        ((1, 2, *SCALARS[2:]), {}, "argument 2 is a int of 4 bytes, where the kernel takes a float"),
        ((1, 2.0, 3, *SCALARS[3:]), {}, "argument 3 .* of 8; NumPy scalars"),
        ((2**31, *SCALARS[1:]), {}, "too large for an int"),
        (SCALARS, {"shared_bytes": 300000}, "over the dynamic one"),
    ],
)
def test_arguments_that_the_kernel_would_misread_are_refused(scalars, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        echo.launch(
            1, 32, torch.zeros(1, dtype=torch.float64, device="cuda"), *scalars, **{"shared_bytes": 0} | options
        )
