import ctypes
import itertools
import random
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from cuda.bindings import driver
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright as tw
from tilewright import planner
from tilewright.hardware.driver import check, installed_gpu
from tilewright.ops.attention.general import forward_kernel as general_kernel
from tilewright.runtime.compiler import Source, compile_kernel
from tilewright.runtime.launch import LoadedKernel

cards = st.sampled_from(list(planner.GPUS))


@pytest.mark.parametrize(
    ("gpu", "threads", "registers", "shared_bytes", "blocks", "limited_by"),
    [
        ("h100", 256, 32, 0, 8, "threads"),
        ("h100", 256, 33, 0, 6, "registers"),  # 33 is allocated as 40
        ("h100", 96, 136, 0, 4, "registers"),  # three warps to each scheduler, though the SM's total would hold 15
        ("h100", 32, 16, 0, 32, "blocks"),
        ("h100", 256, 255, 0, 1, "registers"),
        ("h100", 288, 255, 0, 0, "registers"),
        ("h100", 32, 256, 0, 0, "registers"),
        ("h100", 1025, 16, 0, 0, "threads"),
        ("h100", 128, 32, 115712, 2, "shared_memory"),
        ("h100", 128, 32, 115713, 1, "shared_memory"),  # each block also carries the driver's 1 KB
        ("h100", 128, 32, 232448, 1, "shared_memory"),
        ("h100", 128, 32, 232449, 0, "shared_memory"),
        ("a100", 128, 32, 166913, 0, "shared_memory"),
        ("t4", 256, 32, 0, 4, "threads"),
        ("t4", 64, 32, 32768, 2, "shared_memory"),
        ("v100", 64, 32, 4097, 22, "shared_memory"),
        ("rtx3090", 32, 16, 0, 16, "blocks"),
        ("RTX 4090", 1024, 16, 0, 1, "threads"),
    ],
)
def test_occupancy(gpu, threads, registers, shared_bytes, blocks, limited_by):
    found = planner.occupancy(gpu, threads=threads, registers=registers, shared_bytes=shared_bytes)
    assert (found.blocks_per_sm, found.limited_by) == (blocks, limited_by)


CALCULATOR = """#include <cuda_occupancy.h>
extern "C" int blocks(int major, int minor, int sm_threads, int sm_bytes, int reserved,
                      int threads, int registers, int bytes, int barriers) {
  cudaOccDeviceProp card;
  card.computeMajor = major, card.computeMinor = minor, card.numSms = 1, card.warpSize = 32;
  card.maxThreadsPerBlock = 1024, card.maxThreadsPerMultiprocessor = sm_threads;
  card.regsPerBlock = card.regsPerMultiprocessor = 65536;
  card.sharedMemPerBlock = 49152, card.sharedMemPerMultiprocessor = sm_bytes;
  card.sharedMemPerBlockOptin = sm_bytes - reserved, card.reservedSharedMemPerBlock = reserved;
  cudaOccFuncAttributes kernel;
  kernel.maxThreadsPerBlock = 1024, kernel.numRegs = registers, kernel.numBlockBarriers = barriers;
  kernel.shmemLimitConfig = FUNC_SHMEM_LIMIT_OPTIN, kernel.maxDynamicSharedSizeBytes = sm_bytes - reserved;
  cudaOccDeviceState state;
  cudaOccResult result;
  if (cudaOccMaxActiveBlocksPerMultiprocessor(&result, &card, &kernel, &state, threads, bytes)) return -1;
  return result.activeBlocksPerMultiprocessor;
}"""


def test_occupancy_is_that_of_nvidias_calculator_on_every_card(tmp_path):
    header = next(Path(torch.__file__).parents[1].glob("nvidia/*/include/cuda_occupancy.h"), None)
    if header is None or shutil.which("c++") is None:
        pytest.skip("needs a C++ compiler, and the CUDA headers that come with PyTorch's CUDA build")
    command = ["c++", "-xc++", "-shared", "-fPIC", f"-I{header.parent}", "-o", tmp_path / "calculator.so", "-"]
    subprocess.run(command, input=CALCULATOR, text=True, check=True)
    calculator, draw = ctypes.CDLL(tmp_path / "calculator.so"), random.Random(0)
    one_of_each_kind = {gpu.capability: gpu for gpu in planner.GPUS.values()}
    for gpu, _ in itertools.product(one_of_each_kind.values(), range(1500)):
        tops = {"threads": (130, 1100), "registers": (40, 255), "shared_bytes": (5000, 240000), "barriers": (1, 16)}
        block = {name: draw.randint(1, draw.choice(choices)) for name, choices in tops.items()}
        card = (*gpu.capability, gpu.sm.max_threads, gpu.sm.shared_bytes, gpu.sm.reserved_shared_bytes)
        assert planner.occupancy(gpu, **block).blocks_per_sm == calculator.blocks(*card, *block.values())


@pytest.mark.gpu
@pytest.mark.parametrize("cap", [24, 40, 72, 104, 136, 168, 255])
def test_occupancy_is_the_drivers(cap):
    text = """extern "C" __global__ void __maxnreg__(CAP) busy(volatile float* data) {
      float values[250];
      for (int i = 0; i < 250; ++i) values[i] = data[i];
      __syncthreads();
      for (int i = 0; i < 250; ++i) data[i] = values[249 - i];
    }""".replace("for (", '_Pragma("unroll") for (')
    torch.zeros(1, device="cuda")  # makes the context current
    gpu = planner.find_gpu("current")
    binary = compile_kernel(Source("busy", text, "busy.cu"), gpu.target, {"CAP": cap})
    function, registers = LoadedKernel(binary, 0, gpu.sm.shared_bytes_per_block).function, binary.resources.registers
    assert registers > cap - 8
    for threads, size in itertools.product(range(1, 1025, 31), range(0, gpu.sm.shared_bytes_per_block, 2311)):
        expected = check(driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(function, threads, size), "occupancy")
        assert planner.occupancy(gpu, threads=threads, registers=registers, shared_bytes=size).blocks_per_sm == expected


@settings(max_examples=40)
@given(cards, st.integers(1, 1024), st.integers(1, 8))
def test_the_register_limit_is_the_last_count_that_fits(gpu, threads, blocks):
    def resident(registers):
        return planner.occupancy(gpu, threads=threads, registers=registers, shared_bytes=0).blocks_per_sm

    limit = planner.register_limit(gpu, threads=threads, blocks_per_sm=blocks)
    assert resident(1) < blocks if limit is None else resident(limit) >= blocks > resident(limit + 1)


def test_the_best_block_size():
    assert [planner.best_block_size("h100", registers=count) for count in (32, 40, 255, 256)] == [1024, 768, 256, None]


@pytest.mark.parametrize(
    ("blocks", "reserved", "count", "efficiency"),
    [(264, 0, 1, 1), (265, 0, 2, 265 / 528), (264, 8, 2, 264 / 496), (1, 0, 1, 1 / 264), (0, 0, 0, 1)],
)
def test_waves(blocks, reserved, count, efficiency):
    found = planner.waves("h100", blocks=blocks, blocks_per_sm=2, reserved_sms=reserved)
    assert (found.count, found.efficiency) == (count, efficiency)


@given(cards, st.integers(1, 500), st.integers(1, 4), st.integers(0, 39))
def test_splits_and_persistent_grids_fill_one_wave_and_no_more(gpu, blocks, blocks_per_sm, reserved_sms):
    card = {"blocks_per_sm": blocks_per_sm, "reserved_sms": reserved_sms}
    splits = planner.split_count(gpu, blocks=blocks, most=10**6, **card)
    assert splits == 1 or planner.waves(gpu, blocks=blocks * splits, **card).count == 1
    assert planner.waves(gpu, blocks=blocks * (splits + 1), **card).count > 1
    assert planner.waves(gpu, blocks=planner.persistent_grid(gpu, tiles=blocks, **card), **card).count == 1


def test_reserved_sms_reach_the_split_count(kernel_device, monkeypatch):
    grids = []
    monkeypatch.setattr(general_kernel.general_attention, "launch", lambda _, grid, *a, **k: grids.append(grid))
    q, cache = (torch.zeros(1, tokens, 1, 16, device=kernel_device) for tokens in (1, 4096))
    lengths = torch.ones(1, dtype=torch.int32, device=kernel_device)
    with tw.reserve_sms(planner.find_gpu("current" if q.is_cuda else "a100").sm_count - 3):
        tw.attention_cached(q, cache, cache, lengths)
    tw.attention_cached(q, cache, cache, lengths)
    assert grids == [(1, 6), (1, 32)]


@pytest.mark.parametrize(
    ("name", "tflops"),
    [
        ("NVIDIA L4", 121),
        ("NVIDIA L40S", 362),
        ("NVIDIA L40", 181),
        ("NVIDIA H200 NVL", 835),
        ("NVIDIA H100 PCIe", 756),
        ("Tesla V100-SXM2-32GB", 125),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        ("NVIDIA GeForce RTX 4090 D", None),
        ("NVIDIA GeForce RTX 3090 Ti", None),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", None),
    ],
)
def test_an_installed_card_gets_its_own_rate_or_none(name, tflops, monkeypatch):
    monkeypatch.setattr("tilewright.hardware.driver._device", int)
    monkeypatch.setattr(driver, "cuDeviceGetName", lambda *_: (0, name.encode() + b"\0 "))
    monkeypatch.setattr(driver, "cuDeviceGetAttribute", lambda *_: (0, 8))
    assert installed_gpu.__wrapped__(0).tensor_flops == (tflops and tflops * 1e12)


def test_roofline():
    assert planner.roofline("h100", flops=989e9, bytes_moved=1e6).seconds == pytest.approx(1e-3)
    found = planner.roofline("h100", flops=1e9, bytes_moved=3.35e9)
    assert (found.seconds, found.limited_by, round(found.ridge)) == (pytest.approx(1e-3), "memory", 295)


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda: planner.find_gpu("h1000"), "'h1000'; it must be one of t4, v100, a100, .*rtx5090, or current"),
        (lambda: planner.occupancy("h100", threads=0, registers=1, shared_bytes=0), "threads is 0"),
        (lambda: planner.waves("h100", blocks=1, blocks_per_sm=0), "blocks_per_sm is 0"),
        (lambda: planner.waves("t4", blocks=1, blocks_per_sm=1, reserved_sms=40), "less than the 40"),
        (lambda: tw.reserve_sms(-1).__enter__(), "count is -1"),
    ],
)
def test_bad_arguments_are_named(ask, message):
    with pytest.raises(ValueError, match=message):
        ask()
