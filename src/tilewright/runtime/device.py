"""Which implementation serves a tensor, and on what card."""

import functools
import os

import torch

from tilewright.hardware.gpus import GPUS, Gpu

OLDEST_CAPABILITY = (8, 0)


def uses_kernels(tensor: torch.Tensor) -> bool:
    """GPU tensors take the kernels, always. CPU tensors take the reference, except under Triton's interpreter."""
    return tensor.is_cuda or os.environ.get("TRITON_INTERPRET") == "1"


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    """The card that a tensor's kernels are fitted to. The interpreter stands in for the oldest one supported."""
    if device.type != "cuda":
        return GPUS["a100"]
    from tilewright.hardware.driver import installed_gpu

    gpu = installed_gpu(device.index)
    if gpu.capability < OLDEST_CAPABILITY:
        raise ValueError(
            f"{gpu.name} has compute capability {'.'.join(map(str, gpu.capability))} and tilewright's kernels "
            "need 8.0 (Ampere) or later; use the CPU on this machine"
        )
    return gpu
