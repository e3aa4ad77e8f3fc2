"""In place of `flash_attn.bert_padding`: from a padded batch to packed sequences, and back."""

import torch

from tilewright.compat.flash_attn.conventions import bounds_of


def index_first_axis(input: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    return input.index_select(0, indices)


def index_first_axis_residual(input: torch.Tensor, indices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return input.index_select(0, indices), input


def index_put_first_axis(values: torch.Tensor, indices: torch.Tensor, first_axis_dim: int) -> torch.Tensor:
    """Zeros, with `values` in the rows `indices`."""
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


def unpad_input(
    hidden_states: torch.Tensor, attention_mask: torch.Tensor, unused_mask: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, int, torch.Tensor]:
    """The tokens that either mask keeps, their indices, their bounds, the longest length and the lengths in use."""
    kept = attention_mask if unused_mask is None else attention_mask + unused_mask
    return *_packed(hidden_states, kept, kept.sum(-1)), attention_mask.sum(-1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: torch.Tensor, attention_mask_in_length: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, int]:
    """Each row of the mask lists the lengths of the sequences in that row of the batch, and then zeros."""
    lengths = attention_mask_in_length
    kept = torch.arange(lengths.shape[1], device=lengths.device) < lengths.sum(1, keepdim=True)
    return _packed(hidden_states, kept, lengths[lengths != 0])


def pad_input(hidden_states: torch.Tensor, indices: torch.Tensor, batch: int, seqlen: int) -> torch.Tensor:
    """Undoes `unpad_input`, with zeros for the padding."""
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(0, (batch, seqlen))


def _packed(
    padded: torch.Tensor, kept: torch.Tensor, lengths: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, int]:
    indices = kept.flatten().nonzero()[:, 0]
    longest: int = lengths.max().long().item()  # type: ignore[assignment]
    return index_first_axis(padded.flatten(0, 1), indices), indices, bounds_of(lengths), longest
