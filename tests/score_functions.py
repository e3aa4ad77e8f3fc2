"""Seeded random score and mask functions. They are plain torch code, so the oracle runs them on whole tensors."""

import random

import torch
import torch.nn.functional as F

LONGEST = 400


class RandomFunctions:
    """`score_mod` takes the tensors in `learned` as keywords, in case they are to be replaced."""

    def __init__(self, seed, device, batch, heads):
        self.choices = random.Random(seed)
        generator = torch.Generator().manual_seed(seed)

        def noise(*shape):
            return torch.randn(shape, generator=generator).to(device)

        self.documents = (noise(batch, LONGEST) > 2.4).cumsum(1)
        self.codes = (noise(2 * LONGEST) * 9).to(torch.int16)[::2]
        self.flags = noise(LONGEST, heads).T > -1
        self.learned = {"table": noise(heads, 2 * LONGEST), "gains": noise(heads), "marks": noise(batch, LONGEST)}
        self._mask, self._score = self._region(2), self._changed(3)

    def mask_mod(self, b, h, i, j):
        return self._mask(b, h, i, j)

    def score_mod(self, score, b, h, i, j, **learned):
        return self._score(score, (b, h, i, j), self.learned | learned)

    def _integer(self, depth):
        n, pick = self.choices.randint(2, 40), self.choices.choice
        if depth == 0:
            return pick([
                lambda b, h, i, j: i,
                lambda b, h, i, j: j + n * h,
                lambda b, h, i, j: i - j - b,
                lambda b, h, i, j: self.codes[j].long(),
                lambda b, h, i, j: self.documents[b, i],
            ])  # fmt: skip
        x, y = self._integer(depth - 1), self._integer(depth - 1)
        operation = pick([
            lambda x, y: x // n + y,
            lambda x, y: (x - y) % n,
            lambda x, y: x % (y.abs() + 1),
            lambda x, y: torch.minimum(x, y * n),
            lambda x, y: (x ^ y) >> 1,
            lambda x, y: x * 2654435761 % n - y,
            lambda x, y: torch.where(x > y, -x, y.clamp(max=n)),
        ])  # fmt: skip
        return lambda *index: operation(x(*index), y(*index))

    def _region(self, depth):
        n, pick = self.choices.randint(20, 250), self.choices.choice
        if depth == 0:
            x, y = self._integer(1), self._integer(1)
            return pick([
                lambda b, h, i, j: i + n // 4 >= j,
                lambda b, h, i, j: (i - j).abs() < n + 30 * h,
                lambda b, h, i, j: self.documents[b, i] == self.documents[b, j],
                lambda b, h, i, j: i // n == j // n,
                lambda b, h, i, j: self.flags[h, i] & (j > n // 2),
                lambda *index: x(*index) <= y(*index),
            ])  # fmt: skip
        x, y = self._region(depth - 1), self._region(depth - 1)
        operation = pick([torch.logical_and, lambda x, y: x & y, lambda x, y: x | y, lambda x, y: x | ~y])
        return lambda *index: operation(x(*index), y(*index))

    def _changed(self, depth):
        if depth == 0:
            return lambda score, index, learned: score
        inner, number, region = self._changed(depth - 1), self._integer(1), self._region(0)
        c = self.choices.uniform(1, 4)
        step = self.choices.choice([
            lambda s, index, t: c * torch.tanh(s / c),
            lambda s, index, t: s + t["table"][index[1], index[2] - index[3]],
            lambda s, index, t: s + t["table"][index[1], number(*index) % 50] * s.sigmoid(),
            lambda s, index, t: s * (1 + t["gains"][index[1]] / 4),
            lambda s, index, t: s - t["marks"][index[0], index[3]].square(),
            lambda s, index, t: torch.where(region(*index), s, F.softplus(s) - c),
            lambda s, index, t: s - (number(*index).abs() + c).log() / 2,
            lambda s, index, t: (s * s + c).sqrt() + s.sin() / 2,
        ])  # fmt: skip
        return lambda score, index, learned: step(inner(score, index, learned), index, learned)
