"""A mask function together with the lists of the blocks that it leaves visible."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.hardware.packages import gpu_packages
from tilewright.ops import checks
from tilewright.ops.attention.score.program import of_mask
from tilewright.ops.attention.score.reference import Evaluation
from tilewright.ops.attention.score.trace import default_device, trace
from tilewright.runtime.device import uses_kernels

BLOCK = 128  # queries, and keys
_PLAIN_TYPES = {Tensor, torch.nn.Parameter}


@dataclass(eq=False)
class BlockMask:
    """What `block_mask` returns. Attention brings the lists up to date if what the function captures has changed."""

    mask_mod: Callable[..., Any]
    batch: int | None
    heads: int | None
    queries: int
    keys: int
    device: torch.device
    key_blocks: Tensor | None = None  # see lists.py; None where no kernel runs, and inside a traced program
    query_blocks: Tensor | None = None

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.batch or 1, self.heads or 1, self.queries, self.keys

    def to_dense(self) -> Tensor:
        """(batch, heads, blocks of queries, blocks of keys): whether any of a block's pairs is visible."""
        traced = trace(None, self.mask_mod, self.device)
        program, tensors = of_mask(traced, self.shape)
        *outer, query, key = torch.meshgrid(*(torch.arange(n, device=self.device) for n in self.shape), indexing="ij")
        blocks = torch.zeros(*self.shape[:2], *(-(-n // BLOCK) for n in self.shape[2:]), device=self.device).bool()
        for row, queries in enumerate(query[:1, :1, :, :1].split(BLOCK, 2) if blocks.numel() else ()):
            inputs = *(x[:, :, :1, :1] for x in outer), queries, key[:1, :1, :1], key.new_zeros(())
            visible: Any = Evaluation(program, tensors, inputs, torch.float32).visible()
            columns = visible.expand(*self.shape[:2], queries.shape[2], self.keys).any(2)
            blocks[:, :, row] = F.pad(columns, (0, -self.keys % BLOCK)).unflatten(2, (-1, BLOCK)).any(3)
        return blocks

    def sparsity(self) -> float:
        """The percentage of blocks that are skipped."""
        return 100 * (1 - self.to_dense().float().mean().item())

    def to(self, device: torch.device | str) -> "BlockMask":
        return block_mask(self.mask_mod, self.batch, self.heads, self.queries, self.keys, device)

    def __repr__(self) -> str:
        return f"BlockMask({getattr(self.mask_mod, '__name__', self.mask_mod)}, shape={self.shape})"


def block_mask(
    mask_mod: Callable[..., Any],
    batch: int | None,
    heads: int | None,
    queries: int,
    keys: int,
    device: torch.device | str | None = None,
) -> BlockMask:
    """For `attention`'s `mask`: query i sees key j where `mask_mod(b, h, i, j)` is true. Hidden blocks cost nothing.

    With `batch` or `heads` None, it serves any number of them. The device is by default that of the tensors that the
    function captures, or else the current GPU, if there is one.
    """
    is_traced, sizes = torch.compiler.is_compiling(), (batch or 1, heads or 1, queries, keys)
    for name, size in zip(("batch", "heads", "queries", "keys"), sizes, strict=True):
        if not (is_traced or (type(size) is int and size >= 0)):
            checks.require_integer(name, size, 0)
    like = None if device is None else torch.empty(0, device=device)  # whose device has its index
    traced, lists = trace(None, mask_mod, None if like is None else like.device), ()
    if like is None:
        like = torch.empty(0, device=traced.captured[0].device if traced.captured else default_device())
    is_plain = not is_traced and _PLAIN_TYPES.issuperset(map(type, (like, *(traced.captured or ()))))
    if is_plain and queries and keys and uses_kernels(like):
        lists = _lists().for_block_mask(traced, sizes, like)
    return BlockMask(mask_mod, batch, heads, queries, keys, like.device, *lists)


@functools.cache
def _lists() -> Any:
    with gpu_packages():
        from tilewright.ops.attention.score import lists
    return lists
