"""The backward operator: which kernel serves a call, and the gradients that it allocates.

It returns the gradients of q, k and v, then those that are wanted of the sinks and of the `function_tensors`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.ops.attention import reference
from tilewright.ops.attention.call import LARGEST_DIM, AttentionCall, BackwardCall, by_rows
from tilewright.ops.attention.score.program import Program
from tilewright.runtime import tensor_map
from tilewright.runtime.prepared import Launcher, Prepared, allocator
from tilewright.runtime.registration import Operator, schema

# Fills in dq, dk and dv, adds to the learned tensors' gradients after them, and returns the sinks' if it is wanted.
Backend = Callable[[BackwardCall, AttentionCall, list[Tensor]], list[Tensor]]


def empty_gradients(call: AttentionCall) -> list[Tensor]:
    """Each lies as its input does, if that is a transposed view, so that undoing the view costs autograd no copy."""
    if not call.heads_first:
        return [x.new_empty(size=x.shape) for x in call[:3]]
    return [
        x.new_empty(size=x.shape) if x.is_contiguous() else x.new_empty(size=x.transpose(1, 2).shape).transpose(1, 2)
        for x in call[:3]
    ]


def _outputs(*arguments: Any) -> list[Tensor]:
    backward, call = BackwardCall.split(arguments)
    others = [call.sinks] if backward.wants_sinks and call.sinks is not None else []
    return empty_gradients(call) + [x.new_empty(x.shape) for x in others + backward.learned_tensors(call)]


def _run(backend: Backend, arguments: Sequence[Any], gradients: list[Tensor] | None = None) -> list[Tensor]:
    backward, call = BackwardCall.split(arguments)
    gradients = gradients or empty_gradients(call)
    if not backward.learned:
        return gradients + backend(backward, call, gradients)
    learned = backward.learned_tensors(call)
    sums = [x.new_zeros(x.shape, dtype=call.wide_dtype) for x in learned]
    gradients += backend(backward, call, gradients + sums)
    return gradients + [total.to(x.dtype) for total, x in zip(sums, learned, strict=True)]


def _prepare(in_order: bool, *arguments: Any) -> Launcher:
    from tilewright.ops.attention import cuda
    from tilewright.ops.attention.general import launcher as general
    from tilewright.ops.attention.hopper import backward as hopper
    from tilewright.ops.attention.score import lists

    backward, given = BackwardCall.split(arguments)
    call = given.normalized()._replace(deterministic=in_order or given.deterministic)
    if call.is_empty:
        return lambda _, *arguments: _without_scores(*arguments)
    # The kernels add to a learned tensor's gradient in any order.
    if general.refusal(call) or call.dim > LARGEST_DIM or (call.deterministic and backward.learned):
        return lambda _, *arguments: _run(reference.gradients, arguments)

    own_copies, option_copies = _copies(backward), cuda.option_copies(call)
    if own_copies or option_copies:

        def launch_on_copies(_: bool, *arguments: Any) -> list[Tensor]:
            backward, call = BackwardCall.split(arguments)
            found = launch(*cuda.copied(backward, own_copies), *cuda.copied(call, option_copies))
            if backward.wants_sinks and call.sinks is not None:
                found[3] = found[3].to(call.sinks.dtype)
            return found

        return launch_on_copies

    gradients = empty_gradients(given)
    dq, dk, dv = map(allocator, gradients)
    gradients = [by_rows(x, given.heads_first) for x in gradients]
    gradients += [x.new_empty(0, dtype=torch.float32) for x in backward.learned_tensors(call)]
    call, with_lists = lists.for_call(call) if call.sparse else (call, None)
    # Only the general kernels sum the terms that go to one address before they add them there.
    contends = backward.learned and not Program.of(call, backward.learned).learns_by_pair
    prepare = general.prepare_backward if contends or hopper.refusal(call) else hopper.Backward
    kernels: Backend = prepare(backward.normalized(call), call, gradients)
    backend = (
        kernels
        if with_lists is None
        else lambda own, call, found: kernels(own, with_lists(call, is_backward=True), found)
    )
    return lambda _, *arguments: _run(backend, arguments, [dq(), dk(), dv()])


def _without_scores(*arguments: Any) -> list[Tensor]:
    """With no keys, a sink is still its rows' log-sum-exp."""
    backward, call = BackwardCall.split(arguments)
    gradients = [x.zero_() for x in _outputs(*arguments)]
    sinks = reference.sink_gradient(backward.normalized(call), call)
    return [*gradients[:3], *sinks, *gradients[3 + len(sinks) :]]


def _copies(backward: BackwardCall) -> dict[str, Callable[[Tensor], Tensor]]:
    """Autograd hands over any view, such as a sum's one element broadcast."""
    needed: dict[str, Callable[[Tensor], Tensor]] = {}
    for name, tensor in zip(backward._fields, backward, strict=True):
        if isinstance(tensor, Tensor):
            is_plain = tensor.is_contiguous() and tensor.data_ptr() % tensor_map.ALIGNMENT == 0
            if not (is_plain or (name in ("d_out", "out") and tensor_map.can_describe(tensor))):
                needed[name] = lambda x: x.clone(memory_format=torch.contiguous_format)
    return needed


prepared = Prepared(_prepare)


def launch(*arguments: Any) -> list[Tensor]:
    return prepared(torch.are_deterministic_algorithms_enabled(), *arguments)


def _flops(*arguments: Any) -> int:
    _, call = BackwardCall.split(arguments)
    return 2 * call.scores * (3 * call.q.shape[-1] + 2 * call.v.shape[-1])


ATTENTION_BACKWARD = Operator(
    f"attention_backward({schema(BackwardCall, AttentionCall)}) -> Tensor[]",
    outputs=_outputs,
    reference=lambda *arguments: _run(reference.gradients, arguments),
    kernel="tilewright.ops.attention.backward:launch",
    flops=_flops,
    has_only_batches=lambda *arguments: BackwardCall.split(arguments)[1].has_only_batches,
)
