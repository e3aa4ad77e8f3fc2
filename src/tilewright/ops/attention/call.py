"""One description of an attention call, whichever public function it came through."""

from typing import NamedTuple

import torch

from tilewright.ops.cache import layout

ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, float? scale, SymInt? left, SymInt? right, bool return_lse, float? softcap=None,"
    " float dropout=0.0, SymInt? max_queries=None, SymInt? max_keys=None, int[]? config=None,"
    " Tensor? query_bounds=None, Tensor? key_bounds=None, Tensor? lengths=None, Tensor? starts=None,"
    " Tensor? block_table=None, Tensor? alibi_slopes=None, Tensor? sinks=None, Tensor? mask=None, Tensor? seed=None"
)
PLAIN = 7  # arguments, which are all that the commonest call passes: each one more costs it host time
OPTIONAL_TENSORS = slice(12, None)


class Call(NamedTuple):
    """An operator's `ARGUMENTS`. Sequences packed end to end are a batch of one, cut up by their bounds."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    scale: float | None = None
    left: int | None = None
    right: int | None = None  # causal is a window whose right side is 0
    return_lse: bool = False

    softcap: float | None = None
    dropout: float = 0.0
    max_queries: int | None = None  # the caller's word, which may steer the speed but never the result
    max_keys: int | None = None
    config: list[int] | None = None  # see pinning.py

    query_bounds: torch.Tensor | None = None
    key_bounds: torch.Tensor | None = None
    lengths: torch.Tensor | None = None  # where each sequence's keys end in its cache
    starts: torch.Tensor | None = None  # and where they begin
    block_table: torch.Tensor | None = None
    alibi_slopes: torch.Tensor | None = None  # (sequences or 1, heads)
    sinks: torch.Tensor | None = None
    mask: torch.Tensor | None = None  # four axes, each whole or of size 1
    seed: torch.Tensor | None = None  # one int64, given with any dropout

    @property
    def heads(self) -> int:
        return self.q.shape[2]

    @property
    def group(self) -> int:
        return self.q.shape[2] // self.k.shape[2]

    @property
    def dim(self) -> int:
        return max(self.q.shape[3], self.v.shape[3])

    @property
    def softmax_scale(self) -> float:
        return self.q.shape[3] ** -0.5 if self.scale is None else self.scale

    @property
    def packed(self) -> bool:
        return self.query_bounds is not None

    @property
    def ragged(self) -> bool:
        """Whether only the GPU knows the lengths."""
        return self.packed or self.lengths is not None

    @property
    def sequences(self) -> int:
        return self.q.shape[0] if self.query_bounds is None else self.query_bounds.shape[0] - 1

    @property
    def capacity(self) -> int:
        return layout.capacity(self.k, self.block_table)

    @property
    def window(self) -> tuple[int, int]:
        """Both sides as numbers that fit a kernel's integers."""
        left = self.capacity if self.left is None else min(self.left, self.capacity)
        right = self.q.shape[1] if self.right is None else min(self.right, self.q.shape[1])
        return left, right

    @property
    def most_queries(self) -> int:
        """That one sequence may have, if none is empty."""
        if self.max_queries is not None:
            return min(self.max_queries, self.q.shape[1])
        return max(self.q.shape[1] - self.sequences + 1, 1) if self.packed else self.q.shape[1]

    @property
    def likely_queries(self) -> int:
        """Of the sequences that take most of the time."""
        if self.packed and self.max_queries is None:
            return -(-self.q.shape[1] // max(self.sequences, 1))
        return self.most_queries

    @property
    def likely_keys(self) -> int:
        """That those queries see between them."""
        keys = self.capacity
        if self.max_keys is not None:
            keys = min(self.max_keys, keys)
        elif self.packed and self.block_table is None:
            keys = -(-keys // max(self.sequences, 1))
        return min(keys, self.window[0] + self.likely_queries)

    def tiles(self, rows: int, rows_per_query: int = 1) -> int:
        """Of one head. Packed sequences may start anywhere, so each is given one to spare."""
        if self.packed:
            return self.q.shape[1] * rows_per_query // rows + self.sequences + 1
        return self.sequences * -(-self.q.shape[1] * rows_per_query // rows)

    def likely_tiles(self, rows: int, rows_per_query: int = 1) -> int:
        """Of those, the ones that hold work."""
        if self.packed:
            return max(-(-self.q.shape[1] * rows_per_query // rows), self.sequences)
        return self.tiles(rows, rows_per_query)
