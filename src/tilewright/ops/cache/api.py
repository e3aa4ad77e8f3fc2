import torch

from tilewright.ops import checks
from tilewright.ops.cache import layout, reference
from tilewright.runtime.registration import Operator


def append_to_cache(
    k_cache: torch.Tensor,
    v_cache: torch.Tensor | None,
    k: torch.Tensor,
    v: torch.Tensor | None,
    starts: torch.Tensor | int,
    *,
    block_table: torch.Tensor | None = None,
    cache_indices: torch.Tensor | None = None,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
) -> None:
    """Writes k and v, (batch, tokens, kv_heads, dim), into the caches in place, from slot `starts[b]` on.

    `starts` is one integer for the whole batch, or a tensor, in which a negative start skips its sequence.
    `block_table` and `cache_indices` say where a sequence lies, as for `attention_cached`. A token with no slot is
    a `ValueError`. Indices on a GPU cannot be read without a stall, so there it comes from a later call of any op.

    Caches in `torch.float8_e4m3fn` take `k / k_scale` and `v / v_scale`, which saturate at 448.
    For latent attention, whose values are part of its keys, `v_cache` and `v` are both None.
    """
    checks.require_tensor("k_cache", k_cache, (*checks.FLOATS, layout.FP8))
    if v_cache is None or v is None:
        if v_cache is not v:
            raise TypeError("v_cache and v go together: pass both, or None for both")
        checks.require_tensor("k", k, checks.FLOATS)
        v_cache, v = (x.new_empty((*x.shape[:-1], 0)) for x in (k_cache, k))
    checks.require_beside("v_cache", v_cache, "k_cache", k_cache)
    for name, tensor in (("k", k), ("v", v)):
        checks.require_beside(name, tensor, "k_cache", k_cache, checks.FLOATS if k_cache.dtype == layout.FP8 else ())
    scales = layout.checked_scale("k_scale", k_scale, k_cache), layout.checked_scale("v_scale", v_scale, v_cache)
    checks.require_shape("k", k, batch=None, tokens=None, kv_heads=None, dim=None)
    batch, tokens = k.shape[:2]
    block_table = layout.checked_table(k_cache, v_cache, block_table, cache_indices, batch)
    checks.require_shape("k", k, batch=batch, tokens=tokens, kv_heads=k_cache.shape[2], dim=k_cache.shape[3])
    checks.require_shape("v", v, batch=batch, tokens=tokens, kv_heads=v_cache.shape[2], v_dim=v_cache.shape[3])
    if isinstance(starts, checks.INTEGERS):
        starts = int(starts)
        reference.require_room(starts, tokens, layout.capacity(k_cache, block_table))
        starts = k.new_full((batch,), starts, dtype=torch.int32)
    checks.require_beside("starts", starts, "k_cache", k_cache, checks.INDICES)
    checks.require_shape("starts", starts, batch=batch)
    APPEND_TO_CACHE(k_cache, v_cache, k, v, starts, block_table, *scales)


APPEND_TO_CACHE = Operator(
    "append_to_cache(Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor k, Tensor v, Tensor starts, Tensor? block_table,"
    " float k_scale=1.0, float v_scale=1.0) -> ()",
    outputs=lambda *_: None,
    reference=reference.append_to_cache,
    kernel="tilewright.ops.cache.store:launch",
)
