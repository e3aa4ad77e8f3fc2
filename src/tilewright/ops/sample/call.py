"""What the kernel and the reference agree on, so that a seed draws the same token on every device.

A row is dealt to `LANES` lanes, token i to lane i % LANES. A draw is two races, among the lanes and then among the
winner's tokens: each entrant's weight is divided by an exponential variate, and the largest wins. Unlike a search of
the running sum, a race keeps its winner when the logits differ by a rounding.

Top-p needs no sort. If the tokens ahead of the drawn one already weigh `top_p`, the draw is repeated among those.
"""

from typing import NamedTuple

import torch

SCHEMA = (
    "sample(Tensor logits, Tensor seeds, Tensor? offsets, Tensor? temperatures, Tensor? top_ks, Tensor? top_ps,"
    " Tensor? min_ps, float temperature, float top_k, float top_p, float min_p) -> Tensor"
)
LANES = 8192
COLDEST, HOTTEST = 1e-30, 1e30  # anything below the first is argmax
# The constants of SplitMix64, as signed integers.
GOLDEN, FIRST_MIX, SECOND_MIX = 0x9E3779B97F4A7C15 - 2**64, 0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64


class Call(NamedTuple):
    """The tensors have one entry for each row. Where one is absent, the number of like name serves all rows."""

    logits: torch.Tensor
    seeds: torch.Tensor
    offsets: torch.Tensor | None
    temperatures: torch.Tensor | None
    top_ks: torch.Tensor | None
    top_ps: torch.Tensor | None
    min_ps: torch.Tensor | None
    temperature: float = 1.0
    top_k: float = 0.0
    top_p: float = 1.0
    min_p: float = 0.0
