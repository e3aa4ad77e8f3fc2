"""The ops with no checks, for callers whose arguments are right by construction.

On a CPU, the checks are a noticeable part of a small model's decode step. Tracers and autograd do not see these calls.
"""

import torch

from tilewright.ops.attention.api import ATTENTION
from tilewright.ops.cache.api import APPEND_TO_CACHE
from tilewright.ops.linear.api import LINEAR
from tilewright.ops.norm.api import RMS_NORM
from tilewright.ops.rope.api import ROPE
from tilewright.ops.swiglu.api import SWIGLU


class UncheckedOps:
    """For tensors on the device of `like`. Each takes the arguments of its operator's schema."""

    def __init__(self, like: torch.Tensor) -> None:
        self.attention = ATTENTION.implementation(like)
        self.append_to_cache = APPEND_TO_CACHE.implementation(like)
        self.linear = LINEAR.implementation(like)
        self.rms_norm = RMS_NORM.implementation(like)
        self.rope = ROPE.implementation(like)
        self.swiglu = SWIGLU.implementation(like)
