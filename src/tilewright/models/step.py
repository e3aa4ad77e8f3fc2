"""What the layers are told about the tokens of one forward pass."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from tilewright.ops.attention.call import AttentionCall


@dataclass(frozen=True)
class Step:
    """First come the sequences that decode, `width` tokens each; then the chunks to prefill.

    A sequence with fewer tokens than that is padded in front, with tokens whose slots are negative. Keys are counted
    from the start of the block table, which under a sliding window is not the start of the sequence.
    """

    tokens: torch.Tensor
    positions: torch.Tensor
    slots: torch.Tensor  # where each goes in the paged cache; negative for none
    block_table: torch.Tensor  # a row for each decoding sequence, then for each chunk
    lengths: torch.Tensor  # of the decoding sequences, their new tokens included
    query_bounds: torch.Tensor  # of the chunks, as `attention_varlen` takes them
    key_bounds: torch.Tensor
    wanted: torch.Tensor | None  # the tokens whose logits to return; None is all
    # For recurrent layers: the slot that each decoding sequence and each chunk starts from, negative for zeros; and the
    # slot for the state after each decoded token and each chunk, negative for padding.
    state_sources: torch.Tensor | None = None
    state_targets: torch.Tensor | None = None
    width: int = 1  # over 1 where drafted tokens are checked, and then there are no chunks
    prefill_keys: int = 0  # at least the last of `key_bounds`; 0 with no chunks, as in every CUDA graph
    groups: tuple[dict[str, Any], ...] = ()  # the fields that differ for the cache's groups after the first

    def by_group(self) -> list["Step"]:
        return [self, *(replace(self, **fields) for fields in self.groups)]

    def attend(self, attention: Callable[..., Any], q: torch.Tensor, **options: Any) -> torch.Tensor:
        """Causal attention of q, (tokens, heads, dim), with the heads joined. Decode and prefill are a call each."""
        sequences, calls = len(self.lengths), []
        decoded = sequences * self.width
        if decoded > 0:
            queries, table = q[:decoded].unflatten(0, (sequences, self.width)), self.block_table[:sequences]
            calls.append(AttentionCall(q=queries, block_table=table, lengths=self.lengths, right=0, **options))
        if decoded < len(q):
            bounds: dict[str, Any] = {"query_bounds": self.query_bounds, "key_bounds": self.key_bounds}
            table = self.block_table[sequences:]
            calls.append(AttentionCall(q=q[decoded:], block_table=table, right=0, **bounds, **options))
        outs = [attention(*call)[0].flatten(0, -3).flatten(1) for call in calls]
        return outs[0] if len(outs) == 1 else torch.cat(outs)
