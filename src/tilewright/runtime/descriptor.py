"""The fields of a TMA descriptor, and the driver's rules for them. The driver itself only ever says "invalid value"."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

ALIGNMENT = 16  # bytes
MOST_AXES = 5
LONGEST_BOX_SIDE = 256
LARGEST_BOX_BYTES = 228 * 1024  # all the shared memory of an SM
# By the driver's names for them.
ELEMENT_BYTES = {"uint8": 1, "uint16": 2, "float16": 2, "bfloat16": 2, "uint64": 8, "int64": 8, "float64": 8}
ELEMENT_BYTES |= dict.fromkeys(("uint32", "int32", "float32", "float32_ftz", "tfloat32", "tfloat32_ftz"), 4)
CHOICES = {"swizzle": (0, 32, 64, 128), "interleave": (0, 16, 32), "l2_promotion": (0, 64, 128, 256)}


@dataclass(frozen=True)
class Descriptor:
    """Axes are in torch's order."""

    address: int
    data_type: str
    shape: tuple[int, ...]
    byte_strides: tuple[int, ...]  # of all axes but the last, which is contiguous
    box: tuple[int, ...]
    element_strides: tuple[int, ...]
    swizzle: int = 0
    interleave: int = 0
    l2_promotion: int = 128
    nan_fill: bool = False

    @property
    def box_bytes(self) -> int:
        """What one load brings. Without interleaving, the last axis's element stride is ignored."""
        steps = self.element_strides if self.interleave else (*self.element_strides[:-1], 1)
        counts = (-(-side // step) for side, step in zip(self.box, steps, strict=True))
        return math.prod(counts) * ELEMENT_BYTES[self.data_type]

    def broken_rule(self) -> str | None:
        """The first, with its fix."""
        return next(self._broken_rules(), None)

    def _broken_rules(self) -> Iterator[str]:
        """Each check may assume that those before it passed."""
        for name, allowed in CHOICES.items():
            if getattr(self, name) not in allowed:
                yield f"{name} is {getattr(self, name)!r}; it must be {' or '.join(map(str, allowed))} (bytes)"
        yield from self._tensor_rules()
        yield from self._box_rules()
        if self.nan_fill and "float" not in self.data_type:
            yield f"the fill is NaN, which {self.data_type} does not have; fill with zeros"

    def _tensor_rules(self) -> Iterator[str]:
        rank, alignment = len(self.shape), max(ALIGNMENT, self.interleave)
        if not 1 <= rank <= MOST_AXES:
            yield f"the tensor has {rank} axes; TMA takes 1 to {MOST_AXES}, so reshape it"
        if self.interleave and rank < 3:
            yield f"the tensor has {rank} axes; an interleaved one needs at least 3"
        if self.address % alignment:
            yield f"the tensor starts {self.address % alignment} bytes past a multiple of {alignment}; clone it"
        for axis, size in enumerate(self.shape):
            if not 1 <= size <= 2**32:
                yield f"axis {axis} has {size:,} elements; it must have from 1 to 2**32"
        for axis, stride in enumerate(self.byte_strides):
            if stride % alignment:
                yield f"axis {axis} has a stride of {stride:,} bytes; pad the rows to a multiple of {alignment} bytes"
            if stride >= 2**40:
                yield f"axis {axis} has a stride of {stride:,} bytes; it must be less than 2**40"

    def _box_rules(self) -> Iterator[str]:
        for name, values, most in (("box", self.box, LONGEST_BOX_SIDE), ("element_strides", self.element_strides, 8)):
            if len(values) != len(self.shape) or not all(1 <= value <= most for value in values):
                yield f"{name} is {values}; it must have {len(self.shape)} entries, each from 1 to {most}"
        element_bytes = ELEMENT_BYTES[self.data_type]
        row_bytes = self.box[-1] * element_bytes
        if row_bytes % ALIGNMENT:
            yield f"the box's rows are {row_bytes} bytes; make its last side a multiple of {ALIGNMENT // element_bytes}"
        if self.swizzle and not self.interleave and row_bytes > self.swizzle:
            yield (
                f"the box's rows are {row_bytes} bytes, more than the swizzle's {self.swizzle}; "
                f"make its last side at most {self.swizzle // element_bytes}"
            )
        # The driver rounds down where a load rounds up, and so accepts some boxes that no block could hold.
        steps = math.prod(side // step for side, step in zip(self.box, self.element_strides, strict=True))
        if steps * element_bytes > LARGEST_BOX_BYTES:
            yield f"the box is {self.box_bytes:,} bytes; it must fit in shared memory, {LARGEST_BOX_BYTES:,}"
