"""What a model does between its projections and latent attention: the latent's norm, RoPE and the cache write."""

from torch import Tensor, cat

from tilewright.ops.cache.reference import store
from tilewright.ops.norm.api import RMS_NORM
from tilewright.ops.rope.api import ROPE
from tilewright.runtime.registration import Operator


def reference(
    pages: Tensor,  # (pages, page_size, 1, rank + tail)
    q: Tensor,  # (tokens, heads, dim), whose last channels are its tail
    wide_q: Tensor,  # takes the rotated tails of the first tokens, as many as it has; the others' stay in q
    latent: Tensor,  # (tokens, rank + tail)
    norm: Tensor,
    positions: Tensor,
    slots: Tensor,
    cos: Tensor,
    sin: Tensor,
    eps: float,
    interleaved: bool,
) -> None:
    rank, tail = len(norm), 2 * cos.shape[1]
    tails = ROPE.implementation(q)(cat([q[..., -tail:], latent[:, None, rank:]], 1), cos, sin, positions, interleaved)
    wide_q[..., -tail:], q[len(wide_q) :, :, -tail:] = tails[:, :-1].tensor_split([len(wide_q)])
    normed = RMS_NORM.implementation(q)(latent[:, :rank], norm, eps, None)[0]
    cache, kept = pages.flatten(0, 2), slots >= 0
    store(cache[:, :rank], cache[:, rank:], (slots[kept],), normed[kept], tails[kept, -1])


STORE_LATENT = Operator(
    "store_latent(Tensor(a!) pages, Tensor(b!) q, Tensor(c!) wide_q, Tensor latent, Tensor norm, Tensor positions,"
    " Tensor slots, Tensor cos, Tensor sin, float eps, bool interleaved) -> ()",
    outputs=lambda *_: None,
    reference=reference,
    kernel="tilewright.ops.attention.latent.store_kernel:launch",
)
