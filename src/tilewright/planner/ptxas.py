"""Reads what ptxas prints: the resource report of `-v`, and its error for too much shared memory."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Resources:
    """What the assembler gave one kernel. Dynamic shared memory is chosen at launch, so it never appears here."""

    name: str
    target: str
    registers: int
    shared_bytes: int
    barriers: int
    stack_bytes: int
    spill_bytes: int  # stored; the loads that bring them back are not counted again
    serialized_wgmma: bool


@dataclass(frozen=True)
class Overflow:
    name: str
    shared_bytes: int
    limit: int


def parse_report(log: str) -> list[Resources]:
    """One entry for each kernel and target whose report is complete."""
    log, kernels = _plain(log), []
    serialized = re.findall(r"wgmma\.mma_async instructions are serialized[^']*'([^']+)'", log)
    _, *parts = re.split(r"Compiling entry function '([^']+)' for '([^']+)'", log)
    for name, target, text in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        used = re.search(r"Used (\d+) registers(?:, used (\d+) barriers)?((?:, [\d+]+ [^,:]+)*)", text)
        # Functions that the kernel calls have frames of their own, reported around the kernel's.
        frame = re.search(
            rf"properties for {re.escape(name)} (?:\S+ ){{0,4}}?(\d+) bytes stack frame, (\d+) bytes spill", text
        )
        if used:
            shared = re.search(r"([\d+]+) bytes smem", used[3])
            kernels.append(
                Resources(
                    name,
                    target,
                    registers=int(used[1]),
                    shared_bytes=sum(map(int, re.findall(r"\d+", shared[1]))) if shared else 0,
                    barriers=int(used[2] or 1),
                    stack_bytes=int(frame[1]) if frame else 0,
                    spill_bytes=int(frame[2]) if frame else 0,
                    serialized_wgmma=name in serialized,
                )
            )
    return kernels


def parse_overflows(log: str) -> list[Overflow]:
    """A build for several targets repeats the error; each is listed once."""
    pattern = r"(?:'([^' ]+)' )?uses too much shared data \((0x[^,]+), (0x[0-9a-fA-F]+) max\)"
    found = (
        Overflow(name or "a kernel", sum(int(part, 16) for part in re.findall(r"0x[0-9a-fA-F]+", used)), int(limit, 16))
        for name, used, limit in re.findall(pattern, _plain(log))
    )
    return list(dict.fromkeys(found))


def _plain(log: str) -> str:
    """Undoes what terminals and editors add: colours, curly quotes and wrapped lines."""
    log = re.sub(r"\x1b\[[0-9;]*[A-Za-z]", "", log)
    return " ".join(re.sub("[\u2018\u2019]", "'", log).split())
