"""What a random case draws its choices and tensors from."""

import math
import random
from contextlib import ExitStack

import torch

from random_cases.guards import Guards

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)


class Case:
    """Whatever a kernel is compiled for comes from `fixed`, which is the same for all the cases of a variant.

    The rest comes from `free`. So that they stay in step, no use of `fixed` may depend on what `free` gave.
    """

    def __init__(self, op, variant, seed, mode, pool):
        self.variant, self.seed = variant, seed
        self.fixed, self.free = random.Random(f"{op} variant {self.variant}"), random.Random(f"{op} case {seed}")
        self.device, self.interpreted = torch.device("cuda:0" if mode == "gpu" else "cpu"), mode == "interpreter"
        self.pool, self.guards, self.patches = pool, Guards(), ExitStack()
        self.tidy = self.chance(0.6)  # every tensor is then made of aligned runs, if its width allows
        torch.manual_seed(self.free.getrandbits(32))

    def chance(self, probability):
        return self.fixed.random() < probability

    def in_turn(self, *choices):
        """For the choice that matters most, so that a few variants are sure to cover it."""
        return choices[self.variant % len(choices)]

    def dtype(self, dtypes=FLOATS):
        dtype = self.fixed.choice(dtypes)
        return torch.float16 if self.interpreted and dtype == torch.bfloat16 else dtype  # it would truncate

    def most(self, usual, interpreted):
        return interpreted if self.interpreted else usual

    def length(self, low, high):
        return _near_edges(self.free, low, high)

    def size(self, low, high):
        """A length that costs no compile. Triton's kernels are specific to which integers are 1 or divide by 16."""
        model = _near_edges(self.fixed, low, high)
        while True:
            size = self.length(low, high)
            if (size == 1, math.gcd(size, 16)) == (model == 1, math.gcd(model, 16)):
                return size

    def floats(self, shape, dtype, **options):
        return self.place(torch.randn(shape).to(dtype), **options)

    def indices(self, values):
        return self.place(torch.as_tensor(values).to(self.fixed.choice([torch.int32, torch.int32, torch.int64])))

    def place(self, values, layouts=None, written=False):
        """The values as a view on the device, with poison before, between and after them."""
        layout = self.fixed.choice(layouts or ["dense", "aligned", *(() if self.tidy else ("odd", "scattered"))])
        axes = list(range(values.dim()))
        if layout != "dense":
            moved = len(axes) if layout == "scattered" else max(len(axes) - 1, 0)
            axes[:moved] = self.fixed.sample(axes[:moved], moved)
        strides, reach = [0] * len(axes), self.fixed.choice([1, 2, 3]) if layout == "scattered" else 1
        for axis in reversed(axes):
            strides[axis] = reach
            reach *= max(values.shape[axis], 1)
            if layout != "dense":
                reach = (reach // 16 + self.free.randint(1, 2)) * 16 + (layout != "aligned")
        offset = 0 if layout in ("dense", "aligned") else self.free.choice([1, 3, 5])
        return self.guards.house(values, strides, offset, self.device, written)

    def assert_close(self, name, result, truth, own, **options):
        self.pool.add_rows(self.seed, name, result, truth, own, **options)


def _near_edges(source, low, high):
    """Tiles end at multiples of 16, and faults gather there and in the smallest sizes."""
    kind = source.random()
    if kind < 0.35:
        step = source.choice([16, 64, 128])
        near = source.randint(low // step, high // step + 1) * step + source.choice([-1, 0, 0, 1])
        if low <= near <= high:
            return near
    if kind > 0.8:
        return low - 1 + round((high - low + 1) ** source.random())
    return source.randint(low, high)
