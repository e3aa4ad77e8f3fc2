"""One rank's share of a model that is split over several."""

import math
from typing import NamedTuple

from tilewright.models.architecture import Architecture

ALIGNMENT = 16  # elements; cuBLAS is slower on sizes that are not multiples of this


class Shard(NamedTuple):
    rank: int
    ranks: int

    def of(self, size: int, unit: int | None = None) -> slice:
        """Its part of so many features, cut between units. The ranks' parts differ by one unit at most."""
        unit = unit or (math.gcd(size, ALIGNMENT) if size >= ALIGNMENT * self.ranks else 1)
        start, stop = (size // unit * rank // self.ranks * unit for rank in (self.rank, self.rank + 1))
        return slice(start, stop)


WHOLE = Shard(0, 1)


def require_divisible(architecture: Architecture, ranks: int) -> None:
    heads, kv_heads = architecture.num_attention_heads, architecture.num_key_value_heads
    most = min(kv_heads, architecture.intermediate_size, architecture.vocab_size)
    possible = [count for count in range(1, most + 1) if kv_heads % count == 0]
    if ranks not in possible:
        raise ValueError(
            f"tensor_parallel is {ranks}, but the model's {heads} query heads and {kv_heads} key-value heads "
            f"cannot be shared out among so many ranks; the sizes that work are {', '.join(map(str, possible))}"
        )
