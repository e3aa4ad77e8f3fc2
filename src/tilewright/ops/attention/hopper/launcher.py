import functools
import threading
from pathlib import Path

import torch

from tilewright.ops.attention import problem
from tilewright.ops.attention.hopper import config as configs
from tilewright.ops.attention.hopper.config import HopperAttentionConfig
from tilewright.runtime.compiler import Binary, Source, compile_kernel
from tilewright.runtime.device import gpu_of
from tilewright.runtime.launch import Launch, LoadedKernel
from tilewright.runtime.tensor_map import TensorMap

_HERE = Path(__file__).parent
SOURCE = Source.from_file("hopper_attention", _HERE / "kernel.cu", include_dir=_HERE.parent)
ELEMENTS = {torch.float16: "Float16", torch.bfloat16: "BFloat16"}
PANEL_COLUMNS, WARP_ROWS = 64, 16


def refusal(q: torch.Tensor, v: torch.Tensor, scale: float, left: int | None, right: int | None) -> str | None:
    """Why this kernel cannot take the call, if it cannot. The caller sees to the strides."""
    gpu = gpu_of(q.device)
    if not gpu.is_hopper:
        return f"needs compute capability 9.0, and {gpu.name} has {gpu.capability[0]}.{gpu.capability[1]}"
    if q.dtype not in ELEMENTS:
        return f"takes float16 and bfloat16, not {q.dtype}"
    for dim in (q.shape[3], v.shape[3]):
        if dim % 8 or dim > max(configs.DIMS):
            return f"takes dims that are multiples of 8 up to {max(configs.DIMS)}, not {dim}"
    if left is not None or right not in (None, 0):
        return "takes no window"
    if scale < 1e-30:  # it scales a row's maximum and masks with minus infinity
        return f"takes a positive scale, not {scale}"
    return None


def build(config: HopperAttentionConfig, dtype: torch.dtype, dim: int, causal: bool) -> Binary:
    if reason := configs.misfit(config, dim):
        raise ValueError(f"{config} cannot run at dim {dim}: {reason}")
    defines = {
        "CONFIG_ELEMENT": ELEMENTS[dtype],
        "CONFIG_DIM": dim,
        "CONFIG_CAUSAL": causal,
        "CONFIG_BLOCK_M": config.block_m,
        "CONFIG_BLOCK_N": config.block_n,
        "CONFIG_STAGES": config.stages,
        "CONFIG_SHARED_BYTES": configs.shared_bytes(config, dim),
    }
    return compile_kernel(SOURCE, "sm_90a", defines)


@functools.cache
def _load(config: HopperAttentionConfig, dtype: torch.dtype, dim: int, causal: bool, device: int) -> LoadedKernel:
    return LoadedKernel(build(config, dtype, dim, causal), device, configs.shared_bytes(config, dim))


class Plan:
    """All of a launch that depends only on shapes and strides. A call fills in the addresses."""

    def __init__(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        scale: float,
        causal: bool,
        return_lse: bool,
        config: HopperAttentionConfig | None,
    ) -> None:
        batch, queries, heads, _ = q.shape
        # TMA pads smaller dims with zeros on the way in and trims them on the way out.
        dim = min(size for size in configs.DIMS if size >= max(q.shape[3], v.shape[3]))
        config = config or configs.default_config(dim, causal, queries)
        kernel = _load(config, q.dtype, dim, causal, q.get_device())

        (out,) = problem.empty_outputs(q, v, return_lse=False)
        box_rows = (configs.WARPGROUP_ROWS, config.block_n, config.block_n, WARP_ROWS)
        self._maps = [
            TensorMap(tensor, (1, rows, 1, PANEL_COLUMNS))
            for tensor, rows in zip((q, k, v, out), box_rows, strict=True)
        ]
        self._problem = problem.Problem.of(q, k, scale)
        self._out_shape, self._lse_shape = tuple(out.shape), (batch, heads, queries) if return_lse else None
        self._lock = threading.Lock()  # the arguments are ours until the driver has copied them

        tiles = batch * heads * -(-queries // config.block_m)
        arguments = [*(tensor_map.argument for tensor_map in self._maps), self._problem]
        blocks = min(tiles, gpu_of(q.device).sm_count)
        self._launch = Launch(kernel, blocks, configs.threads(config), arguments, overlap=True)

    def __call__(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> list[torch.Tensor]:
        outputs = [q.new_empty(size=self._out_shape)]  # by keyword, torch parses it faster
        q_map, k_map, v_map, out_map = self._maps
        with self._lock:
            q_map.point_at(q.data_ptr())
            k_map.point_at(k.data_ptr())
            v_map.point_at(v.data_ptr())
            out_map.point_at(outputs[0].data_ptr())
            if self._lse_shape:
                outputs.append(q.new_empty(self._lse_shape, dtype=torch.float32))
                self._problem.lse = outputs[1].data_ptr()
            self._launch()
        return outputs
