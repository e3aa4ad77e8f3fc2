import itertools
import json
import random

import pytest

from command_line import run
from tilewright.planner import BankConflicts, Swizzle, bank_conflicts


def lay_out(rows, columns, element_bytes, padding, swizzle):
    """Fills shared memory slot by slot, and gives each element's slot."""
    if isinstance(swizzle, Swizzle) or not swizzle:
        slots = dict(zip(itertools.product(range(rows), range(columns + padding)), itertools.count()))
        for place, slot in slots.items() if swizzle else ():
            digits = [slot >> bit & 1 for bit in range(64)]
            for bit in range(swizzle.base, swizzle.base + swizzle.bits):
                digits[bit] ^= digits[bit + swizzle.shift]
            slots[place] = sum(digit << bit for bit, digit in enumerate(digits))
        return slots
    chunks, each = swizzle // 16, 16 // element_bytes
    order = [
        (row, left + (chunk ^ row // (8 // chunks) % chunks) * each + element)
        for left in range(0, columns, chunks * each)
        for row, chunk, element in itertools.product(range(rows), range(chunks), range(each))
    ]
    return dict(zip(order, itertools.count()))


def turns_taken(rows, columns, element_bytes, vector, access, padding=0, swizzle=0):
    """Serves every byte that the lanes want, one word of each bank in a turn."""
    slots = lay_out(rows, columns, element_bytes, padding, swizzle)
    assert sorted(slots.values()) == list(range(rows * (columns + padding)))
    lanes, worst = {16: 8, 8: 16}.get(vector * element_bytes, 32), 0
    for first in range(0, len(access), lanes):
        wanted, turns = set(), 0
        for row, column in access[first : first + lanes]:
            start = slots[row, column]
            assert start % vector == 0
            assert [slots[row, column + i] for i in range(vector)] == list(range(start, start + vector))
            wanted |= set(range(start * element_bytes, (start + vector) * element_bytes))
        while wanted:
            served = {byte // 4 % 32: byte // 4 for byte in wanted}
            wanted, turns = {byte for byte in wanted if byte // 4 not in served.values()}, turns + 1
        worst = max(worst, turns)
    return worst


@pytest.mark.parametrize("seed", range(3))
def test_conflicts_and_remedies_agree_with_a_simulation(seed):
    draw, seen = random.Random(seed), set()
    for _ in range(30):
        size, rows = draw.choice([1, 2, 4, 8]), draw.choice([8, 16, 24, 32])
        vector, columns = draw.choice([n for n in (1, 2, 4, 8, 16) if n * size <= 16]), draw.choice([16, 32, 48, 64])
        tile = {"rows": rows, "columns": columns, "element_bytes": size, "vector": vector}
        step, across = draw.randint(1, 3), range(0, columns, vector)
        access = draw.choice(
            [
                [(draw.randrange(rows), draw.choice(across)) for _ in range(draw.randint(1, 40))],
                [(lane * step % rows, across[lane // rows % len(across)]) for lane in range(32)],
            ]
        )
        layouts = [{"padding": vector * draw.randint(0, 3)}, {"swizzle": Swizzle(2, 4, draw.randint(2, 5))}]
        layouts += [{"swizzle": width} for width in (32, 64, 128) if columns * size % width == 0]
        layout = draw.choice(layouts)
        found = bank_conflicts(**tile, access=access, **layout)
        assert found.ways == turns_taken(**tile, access=access, **layout)
        if found.swizzle is not None:
            assert turns_taken(**tile, access=access, swizzle=found.swizzle) == 1
        paddings = range(0, 128 // size, vector)[:8]
        least = next((n for n in paddings if turns_taken(**tile, access=access, padding=n) == 1), None)
        assert least == (found.padding if found.padding in paddings else None)
        seen |= {found.ways, type(found.swizzle)}
    assert seen >= {1, 2, int, Swizzle}


@pytest.mark.parametrize(
    ("columns", "element_bytes", "access", "expected"),
    [
        (32, 4, "row", (1, 0, 0)),
        (32, 4, "column", (32, Swizzle(5, 0, 5), 1)),
        (16, 2, "ldmatrix", (2, 32, 8)),
        (32, 2, "ldmatrix", (4, 64, 8)),
        (64, 2, "ldmatrix", (8, 128, 8)),
        (128, 2, "ldmatrix", (8, 128, 8)),
        (72, 2, "ldmatrix", (1, 0, 0)),
        (64, 2, "accumulator", (8, 128, 8)),
        (64, 4, "accumulator", (4, 32, 8)),
        (32, 4, [(3, 5)] * 32, (1, 0, 0)),
    ],
)
def test_the_well_known_tiles(columns, element_bytes, access, expected):
    found = bank_conflicts(rows=32, columns=columns, element_bytes=element_bytes, access=access)
    assert found == BankConflicts(*expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"access": "diagonal"}, "must be row, column"),
        ({"access": [(64, 0)]}, r"access has \(64, 0\)"),
        ({"access": [(0, 1)], "vector": 2}, "where a vector starts"),
        ({"access": []}, "must be a .row, column."),
        ({"access": "row", "vector": 3}, "6 bytes"),
        ({"vector": 4}, "a lane moves 8"),
        ({"padding": 1}, "multiples of the 8"),
        ({"rows": 12}, "8 x 8"),
        ({"rows": 10**9}, "larger than any card"),
        ({"swizzle": 16}, "0, 32, 64 or 128"),
        ({"swizzle": 128, "columns": 32}, "rows of 128 bytes"),
        ({"swizzle": Swizzle(3, 0, 6)}, "raise its base"),
        ({"swizzle": Swizzle(3, 3, 2)}, "shift at least bits"),
    ],
)
def test_a_layout_that_cannot_be_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        bank_conflicts(**{"rows": 64, "columns": 64, "element_bytes": 2, "access": "ldmatrix", **change})


def test_the_command():
    tile = ("plan", "banks", "--rows", 32, "--columns", 32, "--element-bytes", 4, "--access")
    text = run(*tile, "column").out
    assert all(part in text for part in ("32-way", "Swizzle<5, 0, 5>", "i ^ ((i >> 5) & 0x1f)", "padding of 1 "))
    assert run(*tile, "column", "--swizzle", "5, 0, 5").out == "No bank conflicts.\n"
    assert "128-byte swizzle" in run(*tile, "ldmatrix").out
    assert json.loads(run(*tile, "column", "--swizzle", 128, "--json").out)["ways"] == 4
    assert json.loads(run(*tile, "0,0 1,0 2, 0", "--json").out)["ways"] == 3
    assert "--access has '1,x'" in run(*tile, "0,0 1,x").err
