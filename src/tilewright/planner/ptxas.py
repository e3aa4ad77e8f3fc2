"""Reads what ptxas prints: the resource report of `-v`, and its error for too much shared memory."""

import re
from dataclasses import dataclass
from typing import NamedTuple

# Each is matched wherever it stands, so what a build tool puts before a line does not matter.
_LINES = re.compile(
    r"Compiling entry function '(?P<entry>[^']+)' for '(?P<target>[^']+)'"
    r"|Function properties for (?P<function>\S+)"
    r"|(?P<stack>\d{1,12}) bytes stack frame, (?P<spill>\d+) bytes spill stores"
    r"|Used (?P<registers>\d+) registers(?:, used (?P<barriers>\d+) barriers)?"
    r"(?P<memory>(?:, [\d+]+ (?:bytes )?(?!byte)(?:cumulative stack size|[a-z]{4,}(?:\[\d+\])?))*)(?P<cut>,)?"
)
_COLOURS = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\(B|\]8;[^\x07\x1b]*(?:\x07|\x1b\\))")


@dataclass(frozen=True)
class Resources:
    """What the assembler gave one kernel. Dynamic shared memory is chosen at launch, so it never appears here."""

    name: str
    target: str
    registers: int
    shared_bytes: int
    barriers: int
    stack_bytes: int | None  # None, like the next, if a log lacks their line
    spill_bytes: int | None  # stored; the loads that bring them back are not counted again
    serialized_wgmma: bool


@dataclass(frozen=True)
class Overflow:
    name: str
    shared_bytes: int
    limit: int


class Report(NamedTuple):
    kernels: list[Resources]
    unclear: list[str]  # kernels whose lines are cut short, or cannot be told from another's


@dataclass(eq=False)
class _Entry:
    """The lines of one kernel and target, as far as they are known to be its own."""

    name: str
    target: str
    has_properties: bool = False
    is_mixed_up: bool = False
    frame: re.Match[str] | None = None
    usage: re.Match[str] | None = None


def parse_report(log: str) -> Report:
    """One entry for each kernel and target."""
    log = _plain(log)
    serialized = re.findall(r"wgmma\.mma_async instructions are serialized[^']*'([^']+)'", log)
    report = Report([], [])
    for entry in _entries(log):
        used, frame = entry.usage, entry.frame
        if used is None or used["cut"] or entry.is_mixed_up:
            report.unclear.append(entry.name)
            continue
        shared = re.search(r"([\d+]+) bytes smem", used["memory"])
        resources = Resources(
            name=entry.name,
            target=entry.target,
            registers=int(used["registers"]),
            shared_bytes=sum(map(int, re.findall(r"\d+", shared[1]))) if shared else 0,
            barriers=int(used["barriers"] or 1),
            stack_bytes=int(frame["stack"]) if frame else None,
            spill_bytes=int(frame["spill"]) if frame else None,
            serialized_wgmma=entry.name in serialized,
        )
        report.kernels.append(resources)
    return report


def _entries(log: str) -> list[_Entry]:
    """The lines with figures name no kernel, and a parallel build interleaves them with those of other compilers.

    So such a line counts only when just one kernel can be waiting for it.
    """
    entries: list[_Entry] = []
    waiting: list[_Entry] = []  # for their "Used" line
    frames_due = 0
    owner = None  # of the next stack frame; a function that a kernel calls has a frame, but no entry
    for line in _LINES.finditer(log):
        if line["entry"]:
            entries.append(_Entry(line["entry"], line["target"]))
            waiting.append(entries[-1])
        elif line["function"]:
            named = [entry for entry in waiting if entry.name == line["function"]]  # one for each target
            for entry in named:
                entry.has_properties = True
            owner = named[0] if len(named) == 1 and not frames_due else None
            frames_due += 1
        elif line["stack"]:
            if owner:
                owner.frame = line
            owner, frames_due = None, max(frames_due - 1, 0)
        else:
            ready = [entry for entry in waiting if entry.has_properties] or waiting
            if len(ready) != 1:  # with none, the last kernel may have taken the line of one whose start is lost
                for entry in ready or entries[-1:]:
                    entry.is_mixed_up = True
            if ready:
                ready[0].usage = line
                waiting.remove(ready[0])
    return entries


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
    return " ".join(re.sub("[\u2018\u2019]", "'", _COLOURS.sub("", log)).split())
