"""The gated delta rule: its two public functions, their checks and their operators."""

from collections.abc import Callable

import torch
from torch import Tensor

from tilewright.hardware.packages import gpu_packages
from tilewright.ops import checks
from tilewright.ops.delta import reference
from tilewright.runtime.registration import Operator

LARGEST_DIM, WIDEST_CONVOLUTION = 256, 8


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The output, shaped as v, and each sequence's last state if it is asked for. For each token and head:

        state = exp(g) * state
        state = state + outer(k, beta * (v - k @ state))
        out = scale * q @ state

    q and k are (batch, tokens, key_heads, dim), and v is (batch, tokens, heads, v_dim). Neighbouring heads share a key
    head. g, which is at most 0, and beta are (batch, tokens, heads). States are (sequences, heads, dim, v_dim), in
    float32. With `cu_seqlens`, the batch is 1, and sequence i has the tokens from `cu_seqlens[i]` to the next bound.
    """
    checks.require_tensor("q", q)
    checks.require_shape("q", q, batch=None, tokens=None, key_heads=None, dim=None)
    batch, tokens, key_heads, dim = q.shape
    checks.require_beside("k", k, "q", q)
    checks.require_same_shape("k", k, "q", q)
    checks.require_beside("v", v, "q", q)
    checks.require_shape("v", v, batch=batch, tokens=tokens, heads=None, v_dim=None)
    heads, v_dim = v.shape[2:]
    _require_sizes(key_heads, heads, dim, v_dim)
    for name, tensor in (("g", g), ("beta", beta)):
        checks.require_beside(name, tensor, "q", q, checks.FLOATS)
        checks.require_shape(name, tensor, batch=batch, tokens=tokens, heads=heads)
    if cu_seqlens is not None:
        checks.require_beside("cu_seqlens", cu_seqlens, "q", q, checks.INDICES)
        checks.require_shape("cu_seqlens", cu_seqlens, bounds=None)
        checks.require_shape("q", q, batch=1, tokens=None, key_heads=None, dim=None)
        checks.require_integer("the number of sequences in cu_seqlens", cu_seqlens.shape[0] - 1, 1)
    if initial_state is not None:
        checks.require_beside("initial_state", initial_state, "q", q, (torch.float32,))
        sequences = batch if cu_seqlens is None else cu_seqlens.shape[0] - 1
        checks.require_shape("initial_state", initial_state, sequences=sequences, heads=heads, dim=dim, v_dim=v_dim)
    scale = None if scale is None else checks.require_number("scale", scale)
    out, state = GATED_DELTA_RULE(q, k, v, g, beta, initial_state, cu_seqlens, scale, bool(use_qk_l2norm_in_kernel))
    return out, state if output_final_state else None


def gated_delta_step(
    qkv: Tensor,
    z: Tensor,
    a: Tensor,
    b: Tensor,
    *,
    state: Tensor,
    conv_state: Tensor,
    conv_weight: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    norm_weight: Tensor,
    eps: float = 1e-6,
    state_indices: Tensor | None = None,
) -> Tensor:
    """One token of each sequence through all that a gated DeltaNet layer does between its projections.

    `qkv`, (batch, channels), has every head's q, then k, then v. It goes through a causal convolution by `conv_weight`,
    (channels, width), and SiLU. Then comes the rule, on unit q and k, with `g = -exp(A_log) * softplus(a + dt_bias)`
    and `beta = sigmoid(b)`, where a and b are (batch, heads). The result is `rms_norm(out, norm_weight) * silu(z)`,
    and like z it is (batch, heads, v_dim).

    `state`, (slots, heads, dim, v_dim) in float32, and `conv_state`, (slots, channels, width) with the newest input
    last, are updated in place. Sequence i has slot i, or `state_indices[i]`. No two may have the same. A negative index
    skips its sequence, whose result is zeros.
    """
    checks.require_tensor("qkv", qkv)
    checks.require_shape("qkv", qkv, batch=None, channels=None)
    batch, channels = qkv.shape
    checks.require_beside("state", state, "qkv", qkv, (torch.float32,))
    checks.require_shape(
        "state", state, slots=batch if state_indices is None else None, heads=None, dim=None, v_dim=None
    )
    slots, heads, dim, v_dim = state.shape
    if not dim or channels <= heads * v_dim or (channels - heads * v_dim) % (2 * dim):
        raise ValueError(f"qkv has {channels} channels; it must have 2 * key_heads * {dim} + {heads} * {v_dim}")
    _require_sizes((channels - heads * v_dim) // (2 * dim), heads, dim, v_dim)
    checks.require_beside("conv_weight", conv_weight, "qkv", qkv, checks.FLOATS)
    checks.require_shape("conv_weight", conv_weight, channels=channels, width=None)
    checks.require_integer("the width of conv_weight", conv_weight.shape[1], 1, WIDEST_CONVOLUTION)
    for name, tensor, dtypes, axes in (
        ("z", z, (), {"batch": batch, "heads": heads, "v_dim": v_dim}),
        ("a", a, checks.FLOATS, {"batch": batch, "heads": heads}),
        ("b", b, checks.FLOATS, {"batch": batch, "heads": heads}),
        ("conv_state", conv_state, (), {"slots": slots, "channels": channels, "width": conv_weight.shape[1]}),
        ("A_log", A_log, checks.FLOATS, {"heads": heads}),
        ("dt_bias", dt_bias, checks.FLOATS, {"heads": heads}),
        ("norm_weight", norm_weight, checks.FLOATS, {"v_dim": v_dim}),
    ):
        checks.require_beside(name, tensor, "qkv", qkv, dtypes)
        checks.require_shape(name, tensor, **axes)
    if state_indices is not None:
        checks.require_beside("state_indices", state_indices, "qkv", qkv, checks.INDICES)
        checks.require_shape("state_indices", state_indices, batch=batch)
    eps = checks.require_number("eps", eps, 0)
    return GATED_DELTA_STEP(
        qkv, z, a, b, state, conv_state, conv_weight, A_log, dt_bias, norm_weight, eps, state_indices
    )


def mix_for(like: Tensor) -> Callable[[reference.MixCall], Tensor]:
    """What serves a model's step on this tensor's device: `reference.mix`, or its kernels."""
    if not GATED_DELTA_STEP.takes_kernel(like):
        return reference.mix
    with gpu_packages():
        from tilewright.ops.delta import mixer

    return mixer.mix


def _require_sizes(key_heads: int, heads: int, dim: int, v_dim: int) -> None:
    if not key_heads or heads % key_heads:
        raise ValueError(f"there are {heads} heads of v; that must be a multiple of the {key_heads} of q and k")
    checks.require_integer("dim", dim, 1, LARGEST_DIM)
    checks.require_integer("v_dim", v_dim, 1, LARGEST_DIM)


GATED_DELTA_RULE = Operator(
    "gated_delta_rule(Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor? initial_state, Tensor? cu_seqlens,"
    " float? scale, bool normalize) -> (Tensor, Tensor)",
    outputs=lambda *arguments: reference.RuleCall(*arguments).empty_results(),
    reference=reference.gated_delta_rule,
    kernel="tilewright.ops.delta.rule:launch",
)
GATED_DELTA_STEP = Operator(
    "gated_delta_step(Tensor qkv, Tensor z, Tensor a, Tensor b, Tensor(a!) state, Tensor(b!) conv_state,"
    " Tensor conv_weight, Tensor A_log, Tensor dt_bias, Tensor norm_weight, float eps, Tensor? state_indices)"
    " -> Tensor",
    outputs=lambda qkv, z, *_: z.new_empty(z.shape),
    reference=reference.gated_delta_step,
    kernel="tilewright.ops.delta.step:launch",
    interpretable=False,
)
