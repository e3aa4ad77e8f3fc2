import math
from typing import Any

import torch
import torch.nn.functional as F

from tilewright.ops.sample.call import COLDEST, FIRST_MIX, GOLDEN, HOTTEST, LANES, SECOND_MIX, Call

LOGITS_AT_ONCE = 2**22


def sample(*arguments: Any) -> torch.Tensor:
    call = Call(*arguments)
    logits = call.logits.reshape(-1, call.logits.shape[-1])
    tokens = logits.argmax(-1)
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
        weights *= ~limited | (logits >= logits.topk(int(places.max()) + 1).values.gather(1, places))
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
    return (weights / -((bits.float() + 0.5) / 2**23).log()).argmax(1, keepdim=True)


def _mix(bits: torch.Tensor) -> torch.Tensor:
    bits = bits + GOLDEN
    bits = (bits ^ _shifted(bits, 30)) * FIRST_MIX
    bits = (bits ^ _shifted(bits, 27)) * SECOND_MIX
    return bits ^ _shifted(bits, 31)


def _shifted(bits: torch.Tensor, places: int) -> torch.Tensor:
    """To the right, as if unsigned."""
    return (bits >> places) & (2 ** (64 - places) - 1)
