"""Bank conflicts of a tile in shared memory, and the layouts that have none. The banks are the same on every card."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tilewright.hardware.gpus import GPUS, WARP_SIZE
from tilewright.planner.cards import require_at_least

BANKS = 32
BANK_BYTES = 4
LINE_BYTES = BANKS * BANK_BYTES
CHUNK_BYTES = 16  # the most that a lane moves at once, and what TMA's swizzles permute
TMA_SWIZZLES = (128, 64, 32)
LARGEST_TILE = max(gpu.sm.shared_bytes for gpu in GPUS.values())
Place = tuple[int, int]  # row and column


class Swizzle(NamedTuple):
    """As CuTe's, on an element's offset: the `bits` bits from `base` up are XORed with those `shift` above them."""

    bits: int
    base: int
    shift: int

    @property
    def mask(self) -> int:
        return (1 << self.bits) - 1 << self.base

    def __call__(self, offset: int) -> int:
        return offset ^ (offset >> self.shift & self.mask)


@dataclass(frozen=True)
class BankConflicts:
    ways: int  # the most words that one bank must serve in turn; 1 is no conflict
    swizzle: int | Swizzle | None  # with which the unpadded tile has none: 0 if it needs none, None if none will do
    padding: int | None  # likewise, the fewest elements after each row of the unswizzled tile


@dataclass(frozen=True)
class _Layout:
    rows: int
    columns: int
    element_bytes: int
    vector: int
    padding: int = 0
    swizzle: int | Swizzle = 0

    def fault(self) -> str | None:
        """Why the tile cannot be laid out or accessed so."""
        stride, swizzle = self.columns + self.padding, self.swizzle
        if self.columns % self.vector or self.padding % self.vector:
            return f"columns and padding must be multiples of the {self.vector} elements that a lane moves"
        if self.rows * stride * self.element_bytes > LARGEST_TILE:
            return f"the tile is larger than any card's {LARGEST_TILE:,} bytes of shared memory"
        if isinstance(swizzle, Swizzle):
            if not (0 <= swizzle.bits <= swizzle.shift < 32 and 0 <= swizzle.base < 32):
                return f"swizzle is {swizzle}; each must be from 0 to 31, and shift at least bits"
            if 1 << swizzle.base < self.vector:
                return f"{swizzle} splits the {self.vector} elements that a lane moves; raise its base"
            if self.rows * stride % (1 << swizzle.base + swizzle.bits):
                return f"{swizzle} needs a tile of a multiple of {1 << swizzle.base + swizzle.bits} elements"
        elif swizzle not in (0, *TMA_SWIZZLES):
            return f"swizzle is {swizzle!r}; it must be 0, 32, 64 or 128 bytes, or a Swizzle(bits, base, shift)"
        elif swizzle:
            panels, rest = divmod(self.columns * self.element_bytes, swizzle)
            if self.padding or rest or (panels > 1 and self.rows % 8):
                return f"swizzle {swizzle} needs unpadded rows of {swizzle} bytes, or of a multiple with rows in eights"
        return None

    def address(self, row: int, column: int) -> int:
        offset = row * (self.columns + self.padding) + column
        if isinstance(self.swizzle, Swizzle):
            return self.swizzle(offset) * self.element_bytes
        if not self.swizzle:
            return offset * self.element_bytes
        panel, byte = divmod(column * self.element_bytes, self.swizzle)
        address = (panel * self.rows + row) * self.swizzle + byte
        return address ^ address // LINE_BYTES * CHUNK_BYTES % self.swizzle

    def ways(self, places: Sequence[Place]) -> Iterator[int]:
        """For each group of lanes that is served together. Vectors are aligned, so their first words tell."""
        lanes = min(WARP_SIZE, LINE_BYTES // (self.vector * self.element_bytes))
        for first in range(0, len(places), lanes):
            words = {self.address(*place) // BANK_BYTES for place in places[first : first + lanes]}
            yield max(Counter(word % BANKS for word in words).values())


def bank_conflicts(
    *,
    rows: int,
    columns: int,
    element_bytes: int,
    access: str | Sequence[Place],
    vector: int | None = None,
    padding: int = 0,
    swizzle: int | Swizzle = 0,
) -> BankConflicts:
    """`access` is "row", "column", "ldmatrix", "accumulator", or each lane's place, 32 for each instruction.

    A lane moves `vector` elements of a row at once. `swizzle` is one of TMA's, in bytes, or a `Swizzle`.
    """
    require_at_least(1, rows=rows, columns=columns, element_bytes=element_bytes)
    require_at_least(0, padding=padding)
    fixed = (
        {"ldmatrix": CHUNK_BYTES // element_bytes, "accumulator": 2}.get(access) if isinstance(access, str) else None
    )
    if fixed and vector not in (None, fixed):
        raise ValueError(f"vector is {vector}, but with {access} a lane moves {fixed} elements")
    vector = (fixed or 1) if vector is None else vector
    require_at_least(1, vector=vector)
    if CHUNK_BYTES % (vector * element_bytes):
        raise ValueError(f"a lane would move {vector * element_bytes} bytes; it must be 1, 2, 4, 8 or 16")
    plain = _Layout(rows, columns, element_bytes, vector)
    given = replace(plain, padding=padding, swizzle=swizzle)
    if fault := given.fault():
        raise ValueError(fault)
    places = _places(access, rows, columns, vector)

    def is_free(layout: _Layout) -> bool:
        return not layout.fault() and all(ways == 1 for ways in layout.ways(places))

    paddings = range(0, LINE_BYTES // element_bytes, vector)
    return BankConflicts(
        ways=max(given.ways(places)),
        swizzle=next((other for other in _swizzles(element_bytes) if is_free(replace(plain, swizzle=other))), None),
        padding=next((other for other in paddings if is_free(replace(plain, padding=other))), None),
    )


def _places(access: str | Sequence[Place], rows: int, columns: int, vector: int) -> Sequence[Place]:
    """Of each lane in turn. A named pattern covers the whole tile."""
    down, across = range(rows), range(0, columns, vector)
    if not isinstance(access, str):
        places = [tuple(place) for place in access]
        for place in places or [()]:
            if len(place) != 2 or place[0] not in down or place[1] not in across:
                raise ValueError(f"access has {place}; it must be a (row, column) of the tile, where a vector starts")
        return [(int(row), int(column)) for row, column in places]
    if access == "row":
        return list(itertools.product(down, across))
    if access in ("ldmatrix", "accumulator") and (rows % 8 or (access == "accumulator" and columns % 8)):
        raise ValueError(f"{access} works on matrices of 8 x 8, which do not fill a tile of {rows} x {columns}")
    if access in ("column", "ldmatrix"):
        return [(row, column) for column in across for row in down]
    if access == "accumulator":
        return [(row, left + pair) for left in range(0, columns, 8) for row in down for pair in (0, 2, 4, 6)]
    raise ValueError(f"access is {access!r}; it must be row, column, ldmatrix, accumulator, or the lanes' places")


def _swizzles(element_bytes: int) -> Iterator[int | Swizzle]:
    """TMA's come first, since it and wgmma take no other; then those that keep the longest runs of a row together."""
    yield from (0, *TMA_SWIZZLES)
    line_bits = (LINE_BYTES // element_bytes).bit_length() - 1
    for base in reversed(range(line_bits)):
        for bits in range(1, line_bits - base + 1):
            yield from (Swizzle(bits, base, shift) for shift in range(bits, LARGEST_TILE.bit_length() - base))
