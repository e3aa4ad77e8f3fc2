import ctypes
import subprocess
import sys

import pytest
import torch

from tilewright.hardware.driver import CudaError
from tilewright.runtime import timing
from tilewright.runtime.compiler import Source, compile_kernel
from tilewright.runtime.device import gpu_of
from tilewright.runtime.launch import Launch, LoadedKernel

pytestmark = pytest.mark.gpu
COUNT = Source("count", 'extern "C" __global__ void count(int* out) { out[threadIdx.x] = threadIdx.x; }', "count.cu")


def launch(out, threads, shared_bytes=0):
    kernel = LoadedKernel(compile_kernel(COUNT, gpu_of(out.device).target, {}), out.get_device(), shared_bytes)
    Launch(kernel, 1, threads, [ctypes.c_void_p(out.data_ptr())])()


def test_a_failed_launch_raises_and_the_next_one_works():
    out = torch.zeros(2048, dtype=torch.int32, device="cuda")
    with pytest.raises(CudaError, match="launching count with 1 blocks of 2048 threads: CUDA_ERROR_INVALID_VALUE"):
        launch(out, 2048)
    with pytest.raises(CudaError, match="loading count with 1,000,000 bytes of dynamic shared memory"):
        launch(out, 32, shared_bytes=1_000_000)
    launch(out, 32, shared_bytes=65536)
    assert out[:33].tolist() == [*range(32), 0]


def test_the_table_agrees_with_the_driver():
    gpu, properties = gpu_of(torch.device("cuda", 0)), torch.cuda.get_device_properties(0)
    assert (gpu.name, gpu.sm_count) == (properties.name, properties.multi_processor_count)
    assert gpu.sm.shared_bytes_per_block == properties.shared_memory_per_block_optin
    assert gpu.sm.max_threads == properties.max_threads_per_multi_processor


def test_timing_runs_every_contender_in_every_round():
    log = []
    contenders = {name: lambda name=name: (log.append(name), torch.cuda._sleep(10_000)) for name in "ab"}
    seconds = timing.gpu_seconds(contenders, timing.Pace(run_seconds=0, rest_seconds=0, rounds=3))
    assert all(seconds[name] > 0 for name in "ab")
    assert log.count("a") == log.count("b") == 4 * (1 + 3)


def test_first_calls_inside_a_capture_and_after_damage_to_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    program = """
import torch, tilewright as tw
x, graph = torch.ones(1, 8, 1, 64, device="cuda", dtype=torch.float16), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    out = tw.rms_norm(tw.attention(x, x, x), x[0, 0, 0])
graph.replay()
assert torch.equal(out, x)
"""
    for _ in range(2):
        log = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stderr
        assert log.count("Compiling") == 1
        next(tmp_path.rglob("rms_norm.cubin")).write_bytes(b"damaged")
