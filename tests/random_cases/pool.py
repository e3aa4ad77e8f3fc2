"""Holds the cases of a variant to the project's bound, with PyTorch's worst row taken over all of them.

The worst of a few rows is a matter of luck, and so is the relative error of a few numbers that may cancel. So the
cases share one yardstick, and narrow rows count together with their neighbours.
"""

import math
from collections import defaultdict
from typing import NamedTuple

import torch

FEWEST_ELEMENTS = 32  # that count as one row


class Errors(NamedTuple):
    worst: float
    bound: float  # if the case stood alone
    seed: int


class Pool:
    def __init__(self):
        self._errors = defaultdict(list)

    def add_rows(self, seed, name, result, truth, own, terms=None, fewest=FEWEST_ELEMENTS, dtype=None):
        """Relative to each row's norm, or to the size of its `terms` where they cancel. `dtype` is the inputs'."""
        assert (result.shape, result.dtype) == (own.shape, own.dtype), f"{name} has the wrong shape or dtype"
        if not result.numel():
            return
        precision, width = torch.finfo(dtype or result.dtype), result.shape[-1]
        squares = torch.stack([result - truth, own - truth, truth]).detach().square().sum(-1).reshape(3, -1).cpu()
        if terms is not None:
            terms = terms.expand(truth.shape[:-1]).flatten().square().cpu()
            assert not squares[0, terms == 0].any(), f"{name} is not zero where nothing flows"
            squares[2] = squares[2].maximum(terms).clamp(min=precision.tiny**2 * width)
        count, together = squares.shape[1], math.ceil(fewest / width)
        groups = (torch.arange(count) // together).clamp(max=max(count // together - 1, 0))
        norms = torch.zeros(3, count, dtype=torch.float64).index_add(1, groups, squares).sqrt()
        worst, own_worst = (norms[:2] / norms[2].clamp(min=1e-300)).amax(1).tolist()
        self._add(name, Errors(worst, max(2 * own_worst, precision.eps), seed))

    def add_lse(self, seed, lse, truth, own):
        """As `oracle.assert_lse_accurate`: `own` is PyTorch's in float32, and counts at no finer than a few ulps."""
        assert (lse.shape, lse.dtype) == (truth.shape, torch.float32)
        lse, truth, own = torch.stack([lse.double(), truth, own.double()]).cpu()
        seen = truth.isfinite()
        assert (lse[~seen] == -torch.inf).all(), "a row that sees no key has a log-sum-exp"
        if seen.any():
            worst, own_worst, largest = (x[seen].abs().max().item() for x in (lse - truth, own - truth, truth))
            ulp = torch.finfo(torch.float32).eps * max(largest, 1)
            self._add("lse", Errors(worst, max(2 * own_worst, 8 * ulp), seed))

    def assert_accurate(self):
        for name, errors in self._errors.items():
            (worst, _, seed), bound = max(errors), max(case.bound for case in errors)
            assert worst <= bound, f"with seed {seed}, a row of {name} is off by {worst:.3g}; the bound is {bound:.3g}"

    def _add(self, name, errors):
        assert errors.bound < 0.5, f"PyTorch's own {name} is too far off to judge by"
        assert errors.worst < 0.5, f"a row of {name} is off by {errors.worst:.3g}"
        self._errors[name].append(errors)
