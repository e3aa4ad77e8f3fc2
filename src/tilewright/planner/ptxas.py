"""Reads the resource report that `ptxas -v` prints."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Resources:
    """What the assembler gave one kernel. Dynamic shared memory is chosen at launch, so it never appears here."""

    name: str
    target: str
    registers: int
    shared_bytes: int
    stack_bytes: int
    spill_bytes: int  # stored; the loads that bring them back are not counted again
    serialized_wgmma: bool


def parse_report(log: str) -> list[Resources]:
    """One entry for each kernel and target in the log."""
    kernels = []
    serialized = re.findall(r"wgmma\.mma_async instructions are serialized.*?function '(.+?)'", log)
    _, *parts = re.split(r"Compiling entry function '(.+?)' for '(.+?)'", log)
    for name, target, text in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        kernels.append(
            Resources(
                name,
                target,
                registers=_number(r"Used (\d+) registers", text),
                shared_bytes=_number(r"(\d+) bytes smem", text),
                stack_bytes=_number(r"(\d+) bytes stack frame", text),
                spill_bytes=_number(r"(\d+) bytes spill stores", text),
                serialized_wgmma=name in serialized,
            )
        )
    return kernels


def _number(pattern: str, text: str) -> int:
    match = re.search(pattern, text)
    return int(match[1]) if match else 0
