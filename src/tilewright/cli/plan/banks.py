"""The bank conflicts of a tile in shared memory."""

from dataclasses import asdict
from typing import Annotated

import typer

from tilewright import planner
from tilewright.cli.output import AsJson, print_json
from tilewright.cli.plan import views
from tilewright.planner import advice


def banks(
    rows: Annotated[int, typer.Option(min=1, help="Of the tile.")],
    columns: Annotated[int, typer.Option(min=1, help="Of the tile, in elements.")],
    access: Annotated[
        str, typer.Option(help='row, column, ldmatrix, accumulator, or each lane\'s ROW,COLUMN, as in "0,0 2,0 4,0".')
    ],
    element_bytes: Annotated[int, typer.Option(min=1, help="2 for halves, 4 for floats.")] = 2,
    vector: Annotated[int | None, typer.Option(min=1, help="Elements that a lane moves at once.")] = None,
    padding: Annotated[int, typer.Option(min=0, help="Elements after each row.")] = 0,
    swizzle: Annotated[str, typer.Option(help="TMA's 32, 64 or 128 bytes, or CuTe's BITS,BASE,SHIFT.")] = "0",
    as_json: AsJson = False,
) -> None:
    """A tile's bank conflicts, and the swizzle or padding that removes them."""
    numbers = _integers("--swizzle", swizzle, 1, 3)
    places = [_integers("--access", place, 2) for place in access.replace(", ", ",").split()] if "," in access else []
    found = planner.bank_conflicts(
        rows=rows,
        columns=columns,
        element_bytes=element_bytes,
        access=[(row, column) for row, column in places] or access,
        vector=vector,
        padding=padding,
        swizzle=planner.Swizzle(*numbers) if len(numbers) == 3 else numbers[0],
    )
    if as_json:
        print_json({**asdict(found), "advice": advice.on_banks(found)})
        return
    print("No bank conflicts." if found.ways == 1 else f"{found.ways}-way bank conflicts.")
    views.print_advice(advice.on_banks(found))


def _integers(option: str, text: str, *counts: int) -> list[int]:
    parts = [part.strip() for part in text.split(",")]
    if len(parts) not in counts or not all(map(str.isdecimal, parts)):
        raise ValueError(f"{option} has {text!r}; give {' or '.join(map(str, counts))} integers, joined by commas")
    return list(map(int, parts))
