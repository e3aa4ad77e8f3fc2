"""The sampler in plain PyTorch. The kernel follows the same method, so that a seed draws one token on every device.

A row is dealt to `LANES` lanes, token i to lane i % LANES. A draw is two races, among the lanes and then among the
winner's tokens: each entrant's weight is divided by an exponential variate, and the largest wins. Unlike a search of
the running sum, a race keeps its winner when the logits differ by a rounding.

Top-p needs no sort. If the tokens ahead of the drawn one already weigh `top_p`, the draw is repeated among those.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

LOGITS_AT_ONCE = 2**22
LANES = 8192
COLDEST, HOTTEST = 1e-30, 1e30  # anything below the first is argmax
# The constants of SplitMix64, as signed integers.
GOLDEN, FIRST_MIX, SECOND_MIX = 0x9E3779B97F4A7C15 - 2**64, 0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64


class SampleCall(NamedTuple):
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


def sample(*arguments: Any) -> torch.Tensor:
    call = SampleCall(*arguments)
    logits = call.logits.reshape(-1, call.logits.shape[-1])
    tokens = torch.ops.aten.argmax(logits, -1)
    settings = (
        _setting("temperature", call.temperatures, call.temperature, len(logits), math.inf),
        _setting("top_k", call.top_ks, call.top_k, len(logits), math.inf),
        _setting("top_p", call.top_ps, call.top_p, len(logits), 1),
        _setting("min_p", call.min_ps, call.min_p, len(logits), 1),
    )
    drawn = (settings[0] >= COLDEST) & logits.gather(1, tokens[:, None]).isfinite()
    if drawn.any():
        offsets = 0 if call.offsets is None else call.offsets.reshape(-1, 1).long()
        states = _mix(_mix(call.seeds.reshape(-1, 1).long()) + offsets * GOLDEN)
        for rows in drawn[:, 0].nonzero()[:, 0].split(max(LOGITS_AT_ONCE // logits.shape[1], 1)):
            tokens[rows] = _draw(logits[rows].float(), states[rows], *(setting[rows] for setting in settings))
    return tokens.view(call.logits.shape[:-1])


def _setting(name: str, for_each: torch.Tensor | None, for_all: float, rows: int, highest: float) -> torch.Tensor:
    if for_each is None:
        return torch.full((rows, 1), for_all, dtype=torch.float64)
    for value in for_each.flatten().tolist():
        if not 0 <= value <= highest:
            raise ValueError(f"{name} holds {value}; it must be {'at least 0' if highest > 1 else 'from 0 to 1'}")
    return for_each.reshape(-1, 1).double()


def _draw(
    logits: torch.Tensor,
    states: torch.Tensor,
    temperature: torch.Tensor,
    top_k: torch.Tensor,
    top_p: torch.Tensor,
    min_p: torch.Tensor,
) -> torch.Tensor:
    length = logits.shape[1]
    weights = ((logits - logits.amax(1, keepdim=True)) / temperature.clamp(max=HOTTEST).float()).exp()
    limited = (top_k > 0) & (top_k < length)
    if limited.any():
        places = top_k.where(limited, 1).long() - 1
        weights *= ~limited | (logits >= torch.ops.aten.topk(logits, int(places.max()) + 1)[0].gather(1, places))
    enough = (top_p * weights.sum(1, keepdim=True)).where(top_p < 1, math.inf)
    weights *= weights >= min_p.float()

    tokens, undecided = torch.zeros_like(states), torch.ones_like(limited)
    attempt = 0
    while undecided.any():
        tokens = _two_races(weights, states, attempt).where(undecided, tokens)
        logit = logits.gather(1, tokens)
        weights *= (logits > logit) | ((logits == logit) & (torch.arange(length) < tokens))
        ahead = weights.sum(1, keepdim=True)
        undecided &= (ahead >= enough) & (ahead > 0)
        attempt += 1
    return tokens[:, 0]


def _two_races(weights: torch.Tensor, states: torch.Tensor, attempt: int) -> torch.Tensor:
    lanes = min(LANES, weights.shape[1])
    dealt = F.pad(weights, (0, -weights.shape[1] % lanes)).unflatten(1, (-1, lanes))
    lane = _race(dealt.sum(1), states, 2 * attempt)
    return _race(dealt.take_along_dim(lane[:, None], 2)[..., 0], states, 2 * attempt + 1) * lanes + lane


def _race(weights: torch.Tensor, states: torch.Tensor, number: int) -> torch.Tensor:
    bits = _shifted(_mix(states + (torch.arange(weights.shape[1]) + (number << 32)) * GOLDEN), 41)
    return torch.ops.aten.argmax(weights / -((bits.float() + 0.5) / 2**23).log(), 1, keepdim=True)


def _mix(bits: torch.Tensor) -> torch.Tensor:
    bits = bits + GOLDEN
    bits = (bits ^ _shifted(bits, 30)) * FIRST_MIX
    bits = (bits ^ _shifted(bits, 27)) * SECOND_MIX
    return bits ^ _shifted(bits, 31)


def _shifted(bits: torch.Tensor, places: int) -> torch.Tensor:
    """To the right, as if unsigned."""
    return (bits >> places) & (2 ** (64 - places) - 1)
