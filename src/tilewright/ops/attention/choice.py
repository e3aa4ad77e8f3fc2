"""Which kernel suits a call, and why the others do not."""

from typing import Literal

import torch

from tilewright.ops.attention.call import Call
from tilewright.ops.attention.fitting import DIM_MULTIPLE
from tilewright.ops.attention.hopper import launcher as hopper
from tilewright.runtime import tensor_map

KernelName = Literal["hopper", "mma", "general"]
FEW_QUERIES = 16
MANY_KEYS = 512


def best_kernel(call: Call) -> tuple[KernelName, str]:
    if reason := refusal(call) or _drawback(call):
        return "general", f"the CUDA kernels {reason}"
    if reason := hopper.refusal(call):
        return "mma", f"the Hopper kernel {reason}"
    return "hopper", "it is the fastest kernel on this card, and takes all of this call"


def has_work_for_a_gpu(call: Call) -> bool:
    return call.q.is_cuda and min(call.q.numel(), call.k.numel(), call.capacity, call.sequences) > 0


def refusal(call: Call) -> str | None:
    """Why neither CUDA kernel can take the call, even on copies of its tensors."""
    if not has_work_for_a_gpu(call):
        return "need a GPU, and tensors that are not empty"
    if call.q.dtype not in (torch.float16, torch.bfloat16):
        return f"take float16 and bfloat16, not {call.q.dtype}"
    if call.dropout:
        return "have no dropout"
    if call.softmax_scale < 1e-30:  # they scale a row's maximum, and mask with minus infinity
        return f"take a positive scale, not {call.scale}"
    return None


def _drawback(call: Call) -> str | None:
    """Why they would be slower than the general one."""
    in_cache = call.lengths is not None or call.block_table is not None
    if call.most_queries <= FEW_QUERIES and (call.ragged or call.likely_keys > MANY_KEYS):
        return f"would read K and V once for each head of q, to fill {call.most_queries} rows of a tile"
    if call.mask is not None and call.mask.shape[3] < call.capacity:
        return "would need a copy of the mask with a column for each key"
    for name, tensor in (("q", call.q), ("k", call.k), ("v", call.v)):
        if tensor.shape[3] % DIM_MULTIPLE:  # worth a padded copy, unless that is of a whole cache
            if in_cache:
                return f"would need a copy of the cache, since {name}'s dim is no multiple of {DIM_MULTIPLE}"
        elif not tensor_map.can_describe(tensor):
            return f"would need a copy of {name}, which is not made of aligned runs of 16 bytes"
    return None
