"""Penalties, biases and masks, applied to logits in one pass. The engine is the only caller, so nothing is checked."""

from typing import Any, NamedTuple

import torch

from tilewright.runtime.registration import Operator

IN_PROMPT, WRITTEN = 1, 2  # what a token's entry in `seen` gains: once if the prompt has it, and each time it is drawn


class AdjustCall(NamedTuple):
    """All but the logits are contiguous."""

    logits: torch.Tensor  # (rows, vocabulary)
    seats: torch.Tensor  # for each row, its row of `seen` and of `biases`
    mask_rows: torch.Tensor  # and of `masks`; negative for none
    penalties: torch.Tensor  # (rows, 3): repetition, presence, frequency
    seen: torch.Tensor  # (seats, vocabulary), int32
    biases: torch.Tensor  # likewise, float32
    masks: torch.Tensor  # int32; token t is allowed if word t // 32 has bit t % 32
    drafts: torch.Tensor | None = None  # (rows, depth): tokens that count as written too; negative for none


def reference(*arguments: Any) -> torch.Tensor:
    call = AdjustCall(*arguments)
    logits, seen = call.logits.float(), call.seen[call.seats]
    if call.drafts is not None:
        seen.scatter_add_(1, call.drafts.clamp(min=0).long(), WRITTEN * (call.drafts >= 0).int())
    repetition, presence, frequency = call.penalties[:, :, None].unbind(1)
    logits = torch.where(seen > 0, torch.where(logits > 0, logits / repetition, logits * repetition), logits)
    logits += call.biases[call.seats] - presence * (seen >= WRITTEN) - frequency * (seen // WRITTEN)
    masked = call.mask_rows >= 0
    bits = call.masks[call.mask_rows[masked], :, None] >> torch.arange(32, dtype=torch.int32) & 1
    logits[masked] = logits[masked].masked_fill(bits.flatten(1)[:, : logits.shape[1]] == 0, -torch.inf)
    return logits


ADJUST = Operator(
    "adjust_logits(Tensor logits, Tensor seats, Tensor mask_rows, Tensor penalties, Tensor seen, Tensor biases,"
    " Tensor masks, Tensor? drafts=None) -> Tensor",
    outputs=lambda logits, *_: logits.new_empty(logits.shape, dtype=torch.float32),
    reference=reference,
    kernel="tilewright.ops.sample.adjust_kernel:launch",
)
