"""What a figure was measured on."""

import importlib.metadata
import os
import platform
from typing import Any

import torch

import tilewright
from tilewright.runtime.cache import cache_dir

_PACKAGES = ("torch", "triton", "cuda-bindings", "transformers", "vllm")


def versions() -> dict[str, str | None]:
    found = {"tilewright": tilewright.__version__, "python": platform.python_version()}
    return {**found, **{name: version_of(name) for name in _PACKAGES}, "nvrtc": _nvrtc(), "cudnn": _cudnn()}


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} CPU, {torch.get_num_threads()} threads"


def describe() -> dict[str, Any]:
    gpus = [_describe_gpu(index) for index in range(torch.cuda.device_count())]
    return {"versions": versions(), "cache_dir": os.fspath(cache_dir()), "gpus": gpus}


def require_gpu(benchmark: str) -> torch.device:
    if not torch.cuda.is_available():
        raise ValueError(f"the {benchmark} benchmark needs a CUDA GPU, and PyTorch sees none")
    return torch.device("cuda", torch.cuda.current_device())


def _describe_gpu(index: int) -> dict[str, Any]:
    from tilewright.hardware.driver import installed_gpu
    from tilewright.runtime.device import OLDEST_CAPABILITY

    gpu = installed_gpu(index)
    return {
        "name": gpu.name,
        "capability": "{}.{}".format(*gpu.capability),
        "supported": gpu.capability >= OLDEST_CAPABILITY,
        "sm_count": gpu.sm_count,
        "shared_bytes_per_block": gpu.sm.shared_bytes_per_block,
        "memory_bytes": torch.cuda.get_device_properties(index).total_memory,
        "bytes_per_second": gpu.bytes_per_second,
    }


def version_of(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _nvrtc() -> str | None:
    try:
        from tilewright.runtime.compiler import nvrtc_version

        return "{}.{}".format(*nvrtc_version())
    except (ImportError, RuntimeError):
        return None


def _cudnn() -> str | None:
    number = torch.backends.cudnn.version() if torch.cuda.is_available() else None
    return None if number is None else f"{number // 10000}.{number // 100 % 100}"
