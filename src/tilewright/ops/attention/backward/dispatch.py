"""Chooses between the two backward passes on a GPU."""

from typing import Any

import torch

from tilewright.ops.attention.backward import launcher as general
from tilewright.ops.attention.backward import problem
from tilewright.ops.attention.backward.problem import Backward
from tilewright.ops.attention.hopper_backward import launcher as hopper
from tilewright.runtime.descriptor import ALIGNMENT


def gradients(*arguments: Any) -> list[torch.Tensor]:
    backward = problem.described(*arguments)
    call = backward.call
    d_scores = None
    if backward.wants_mask:  # a place for every score, since a sum over the mask's shared axes would need atomics
        d_scores = backward.lse.new_zeros(*backward.lse.shape, call.capacity)
    if min(call.q.numel(), call.k.numel(), call.sequences) == 0:
        return problem.results(backward, [x.new_zeros(x.shape) for x in call[:3]], d_scores)
    d_lse = None if backward.d_lse is None else _plain(backward.d_lse)
    given = call, _plain(backward.out), _plain(backward.lse), _plain(backward.d_out), d_lse
    if _suits_hopper(backward):
        return problem.results(backward, list(hopper.run(*given)), None)
    return problem.results(backward, general.run(*given, d_scores=d_scores), d_scores)


def _suits_hopper(backward: Backward) -> bool:
    """That kernel adds up dq in whatever order its blocks arrive."""
    deterministic = backward.deterministic or torch.are_deterministic_algorithms_enabled()
    if deterministic or backward.wants_mask or not backward.out.is_cuda:
        return False
    return hopper.refusal(backward.call) is None


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    """Autograd hands over any view, such as a sum's one element broadcast."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % ALIGNMENT else tensor
