"""The general backward pass. Each gradient is written once, by one program, so it is deterministic."""

from typing import Any

import torch

from tilewright.ops.attention.backward import statistics
from tilewright.ops.attention.backward.config import BackwardConfig, Tiles, default_config
from tilewright.ops.attention.backward.key_kernel import key_gradients
from tilewright.ops.attention.backward.query_kernel import query_gradient
from tilewright.ops.attention.call import Call
from tilewright.ops.attention.general import dropout
from tilewright.ops.attention.general.launcher import block_dims, contiguous
from tilewright.runtime.device import gpu_of
from tilewright.runtime.triton_view import view


def run(
    call: Call,
    out: torch.Tensor,
    lse: torch.Tensor,
    d_out: torch.Tensor,
    d_lse: torch.Tensor | None = None,
    *,
    d_scores: torch.Tensor | None = None,
    config: BackwardConfig | None = None,
) -> list[torch.Tensor]:
    """dq, dk and dv. `lse` and `d_lse` are contiguous, as is `d_scores`: zeros, to take the gradient of each score.

    `config` takes the place of the default tiles, as when comparing candidates.
    """
    q, k, v = call.q, call.k, call.v
    config = config or default_config(call, gpu_of(q.device))
    dq, dk, dv = (x.new_empty(x.shape) for x in (q, k, v))
    recount = _must_recount(call)
    shared = _shared_arguments(call, d_out, recount)
    query_gradient.launch(
        q.device,
        (call.tiles(config.queries.rows) * call.heads,),
        *(view(dq), d_scores, view(out), lse, d_lse, contiguous(call.sinks) if recount else None),
        **shared,
        **_tiling(config.queries),
    )
    key_tiles = call._replace(q=k).tiles(config.keys.rows)
    key_gradients.launch(q.device, (key_tiles * k.shape[2],), view(dk), view(dv), **shared, **_tiling(config.keys))
    return [dq, dk, dv]


def _must_recount(call: Call) -> bool:
    """Whether the log-sum-exp is too coarse to recover the weights from.

    Its rounding shows in float32 gradients, and beside a mask of -1e9 it has lost the sum altogether.
    """
    return call.q.dtype == torch.float32 or (call.mask is not None and call.mask.is_floating_point())


def _shared_arguments(call: Call, d_out: torch.Tensor, recount: bool) -> dict[str, Any]:
    slopes, (left, right), (block_dim, block_v_dim) = contiguous(call.alibi_slopes), call.window, block_dims(call)
    mask_strides = (0,) * 4 if call.mask is None else view(call.mask).strides
    records = statistics.allocate(call, recount)
    return {
        "q": view(call.q),
        "k": view(call.k),
        "v": view(call.v),
        "d_out": view(d_out),
        "statistics": records,
        "statistics_blocks": records.deltas.shape[1],
        "query_bounds": contiguous(call.query_bounds),
        "key_bounds": contiguous(call.key_bounds),
        "sequences": call.sequences,
        "total_queries": call.q.shape[1],
        "total_keys": call.k.shape[1],
        "heads": call.heads,
        "group": call.group,
        "left": left,
        "right": right,
        "scale": call.softmax_scale,
        "softcap": call.softcap,
        "alibi_slopes": slopes,
        "slopes_stride": 0 if slopes is None or len(slopes) == 1 else call.heads,
        "mask": call.mask,
        "mask_batch_stride": mask_strides[0],
        "mask_head_stride": mask_strides[1],
        "mask_query_stride": mask_strides[2],
        "mask_key_stride": mask_strides[3],
        "dropout": dropout.argument(call),
        "RECOUNT": recount,
        "DIM": call.q.shape[3],
        "V_DIM": call.v.shape[3],
        "BLOCK_DIM": block_dim,
        "BLOCK_V_DIM": block_v_dim,
    }


def _tiling(tiles: Tiles) -> dict[str, int]:
    return {"ROWS": tiles.rows, "STEP": tiles.step, "num_warps": tiles.warps, "num_stages": tiles.stages}
