import torch

from tilewright.ops.attention import choice, fitting
from tilewright.ops.attention.call import Call
from tilewright.ops.attention.hopper import launcher as forward
from tilewright.ops.attention.hopper_backward import kernel
from tilewright.ops.attention.hopper_backward.plan import QUERIES, Plan, padded_dim
from tilewright.ops.attention.variant import Variant
from tilewright.runtime.triton_view import view

MOST_PLANS = 256
_plans: dict[tuple[object, ...], Plan] = {}


def refusal(call: Call) -> str | None:
    """Why this kernel cannot take the backward pass of a dense or packed call, if it cannot."""
    if reason := choice.refusal(call) or forward.refusal(call):
        return reason
    if call.dim > max(QUERIES):
        return f"takes dims up to {max(QUERIES)}, not {call.dim}"
    if Variant.of(call).changes_scores or call.sinks is not None or call.dropout:
        return "takes no softcap, ALiBi, mask, sinks or dropout"
    if fitting.copies(call).keys() & {"q", "k", "v"}:
        return "takes only tensors made of aligned runs of 16 bytes"
    return None


def run(
    call: Call, out: torch.Tensor, lse: torch.Tensor, d_out: torch.Tensor, d_lse: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """dq, dk and dv, given contiguous results and gradients. The last bit of dq varies with the order of its sums."""
    q, k, v = call.q, call.k, call.v
    if call.packed:
        call = call._replace(**{name: copy(getattr(call, name)) for name, copy in fitting.copies(call).items()})  # type: ignore[arg-type]
    queries = QUERIES[padded_dim(call)]
    entries = call.tiles(queries) * call.heads
    row_terms, dq_sums = (
        q.new_empty((entries, size), dtype=torch.float32) for size in (2 * queries, kernel.SUMS.value)
    )
    dq, dk, dv = (x.new_empty(x.shape) for x in (q, k, v))

    rows = (call.query_bounds, call.sequences, q.shape[1], call.heads)
    given = (view(out), view(d_out), lse, d_lse, row_terms, dq_sums)
    kernel.prepare.launch(q.device, (entries,), *given, *rows, V_DIM=v.shape[3], QUERIES=queries, num_warps=8)
    _plan(call, d_out, dk, dv)(call, d_out, dk, dv, row_terms, dq_sums)
    kernel.unshuffle.launch(
        q.device, (entries,), dq_sums, view(dq), call.softmax_scale, *rows, DIM=q.shape[3], QUERIES=queries, num_warps=8
    )
    return dq, dk, dv


def _plan(call: Call, d_out: torch.Tensor, dk: torch.Tensor, dv: torch.Tensor) -> Plan:
    layouts = ((x.shape, x.stride()) for x in (call.q, call.k, call.v))
    key = (*layouts, call.q.dtype, call.q.device, call.packed, call.sequences, call.scale, call.left, call.right)
    plan = _plans.get(key)
    if plan is None:
        if len(_plans) >= MOST_PLANS:
            _plans.clear()
        plan = _plans[key] = Plan(call, d_out, dk, dv)
    return plan
