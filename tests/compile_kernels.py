"""Compiles every kernel for each card, with no GPU, and checks that it would launch there.

A program of its own, since a process either interprets Triton or compiles it.
"""

import argparse
import logging
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import triton
from triton.backends.compiler import GPUTarget

import kernel_cases
import tilewright
from kernel_names import kernels_in
from tilewright.hardware.gpus import GPUS, REGISTERS_PER_SM
from tilewright.ops.attention.dispatch import attention
from tilewright.runtime.compiler import nvrtc_version
from tilewright.runtime.device import gpu_of
from tilewright.runtime.kernel import Kernel
from tilewright.runtime.registration import Operator
from tilewright.runtime.triton_kernel import _CachedJitFunction

CARDS = {name: GPUS[name] for name in ("a100", "rtx3090", "rtx4090", "h100", "b200", "rtx5090")}
HOPPER_ONLY = {
    "hopper_attention",
    "hopper_attention_backward",
    "hopper_gemm",
    "hopper_grouped_gemm",
    "hopper_mxfp4_gemv",
    "wide_gemm",
    "decode_attention",
    "latent_attention",
    "hopper_backward_prepare",
    "hopper_backward_finish",
}
NEED_TMA = {"tma_move", "tma_broadcast", "tma_transpose", "tma_gather", "deformable_staged"}
# Of the wait: weights, tables, positions and recurrent states, which no running kernel writes.
READ_AHEAD = {"gemv", "down_gemv", "rotate_and_cache", "delta_step"}
TENSOR_MEMORY_COLUMNS = 512
WARPGROUP = 128


class Build(NamedTuple):
    name: str
    language: str
    shared_bytes: int
    ptx: str


class Card:
    """Stands in for Triton's driver, and takes note of each kernel in place of launching it."""

    def __init__(self, gpu):
        self.gpu, self.builds, self.faults = gpu, set(), []

    def get_current_device(self):
        return self.gpu.target

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", 10 * self.gpu.capability[0] + self.gpu.capability[1], 32)

    def plug_in(self):
        GPUS["a100"] = self.gpu  # the card that CPU tensors stand for
        gpu_of.cache_clear()
        attention.forget()
        triton.runtime.driver.set_active(self)
        Operator.takes_kernel = lambda *_: True
        _CachedJitFunction.run = lambda function, *arguments, **options: self.record_triton(
            triton.JITFunction.run(function, *arguments, **options | {"warmup": True})
        )
        Kernel.launch = lambda kernel, grid, threads, *_, shared_bytes=0, cluster=None: self.record_cuda(
            kernel._binary(self.gpu), threads, shared_bytes
        )

    def record_triton(self, kernel):
        name, ptx = kernel.name, kernel.asm["ptx"]
        self.record(Build(name, "Triton", kernel.metadata.shared, ptx))
        if (kernel.metadata.tmem_size or 0) > TENSOR_MEMORY_COLUMNS:
            self.faults.append(f"{name} needs {kernel.metadata.tmem_size} columns of tensor memory")
        if ("griddepcontrol.wait" in ptx) != (self.gpu.capability >= (9, 0)):
            self.faults.append(f"{name} must wait for the previous kernel from Hopper on, and only there")
        elif "griddepcontrol.wait" in ptx and name not in READ_AHEAD:
            early = ptx.partition("griddepcontrol.wait")[0]
            if "ld.global.nc" in ptx or re.search(r"\b(ld|st|atom|red|cp\.async)\S*\.global", early):
                self.faults.append(f"{name} may touch memory before the previous kernel has ended")
        if name == "gemv":
            loads = re.findall(r"ld\.global\S*evict_first\S*", ptx)
            if not loads or not all(re.search(r"\.v4\.b32|\.v2\.b64", load) for load in loads):
                self.faults.append("gemv must read its weights 16 bytes at a time, and as evict_first")

    def record_cuda(self, binary, threads, shared_bytes):
        used = binary.resources
        self.record(Build(binary.kernel, "CUDA", used.shared_bytes + shared_bytes, binary.ptx))
        if used.registers * threads > REGISTERS_PER_SM:
            self.faults.append(f"{binary.kernel} needs {used.registers} registers for each of {threads} threads")
        # Consumers that ask for more than the block was launched with would wait for ever.
        if trades := dict(re.findall(r"setmaxnreg\.(inc|dec)\S* (\d+)", binary.ptx)):
            givers = WARPGROUP * (2 if binary.kernel == "latent_attention" else 1)
            wanted = givers * int(trades["dec"]) + (threads - givers) * int(trades["inc"])
            if wanted > used.registers * threads:
                self.faults.append(f"{binary.kernel} trades {wanted} registers, and has {used.registers * threads}")

    def record(self, build):
        self.builds.add(build)
        if build.shared_bytes > self.gpu.sm.shared_bytes_per_block:
            self.faults.append(f"{build.name} needs {build.shared_bytes:,} bytes of shared memory")

    def check_coverage(self):
        expected = kernels_in(Path(tilewright.__file__).parent)
        expected -= set() if self.gpu.is_hopper else HOPPER_ONLY
        expected -= set() if self.gpu.capability >= (9, 0) else NEED_TMA
        for name in sorted(expected ^ {build.name for build in self.builds}):
            self.faults.append(f"{name} is in only one of the source and kernel_cases.each_kernel")

    def check_lengths(self):
        before = set(self.builds)
        for length in (17, 32, 33, 64, 127):
            kernel_cases.every_op(length=length)
        self.faults += [f"{build.name} compiles again for another length" for build in self.builds - before]

    def summary(self):
        def count(language):
            names = [build.name for build in self.builds if build.language == language]
            return f"{len(set(names))} {language} kernels in {len(names)} builds"

        largest = max(self.builds, key=lambda build: build.shared_bytes)
        room = f"{largest.shared_bytes:,} of {self.gpu.sm.shared_bytes_per_block:,} bytes ({largest.name})"
        return f"{self.gpu.target}: {count('Triton')}, {count('CUDA')}; most shared memory {room}"


def check(name, groups):
    logging.getLogger("tilewright").setLevel(logging.ERROR)
    card = Card(CARDS[name])
    card.plug_in()
    for group in groups:
        kernel_cases.GROUPS[group](card.gpu, card.record_cuda)
        if group == "each_kernel":
            card.check_coverage()
            card.check_lengths()
    print(f"{name}, {card.summary()}", *(f"  FAULT: {fault}" for fault in card.faults), sep="\n", flush=True)
    return len(card.faults)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cards", nargs="*", default=CARDS, help=f"of {', '.join(CARDS)}; by default all")
    parser.add_argument("--only", action="append", choices=kernel_cases.GROUPS, help="a group of calls; by default all")
    options = parser.parse_args()
    if unknown := set(options.cards) - set(CARDS):
        parser.error(f"{', '.join(unknown)}: the cards are {', '.join(CARDS)}")
    print("Triton {}, NVRTC {}.{}".format(triton.__version__, *nvrtc_version()), flush=True)
    # A process for each card, since an op keeps the configs that it chose for the first.
    with ProcessPoolExecutor(max_tasks_per_child=1) as pool:
        run = map if len(options.cards) == 1 else pool.map  # which would import torch a second time
        faults = list(run(partial(check, groups=options.only or list(kernel_cases.GROUPS)), options.cards))
    sys.exit(any(faults))


if __name__ == "__main__":
    main()
