"""Reads what ptxas prints: the resource report of `-v`, its notes on lost speed, and its error for too much shared
memory. Launch bounds are not among them, so they come from the PTX."""

import ctypes.util
import functools
import math
import re
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.planner.budget import UNBOUNDED, LaunchBounds
from tilewright.planner.cards import capability_of

# Each is matched wherever it stands, so what a build tool puts before a line does not matter.
_LINES = re.compile(
    r"Compiling entry function '(?P<entry>[^']+)' for '(?P<target>[^']+)'"
    r"|Function properties for (?P<function>\S+)"
    r"|(?P<stack>\d{1,12}) bytes stack frame, (?P<spill>\d+) bytes spill stores"
    r"|Used (?P<registers>\d+) registers(?:, used (?P<barriers>\d+) barriers)?"
    r"(?P<memory>(?:, [\d+]+ (?:bytes )?(?!byte)(?:cumulative stack size|[a-z]{4,}(?:\[\d+\])?))*)(?P<cut>,)?"
)
# Line ends are gone by then, so a note ends at its function's name, its full stop or ptxas's next line.
_LOSS = re.compile(
    r"Potential Performance Loss: ((?:(?! (?:in|for) the function '|\.(?: |$)| ptxas).){1,300})"
    r"(?: \w+ the function '([^']+)')?"
)
_IGNORED_BOUND = re.compile(r"Value of [\w ]{1,30} for entry (\S+) is out of range\. \.?(\w+) will be ignored")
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


class Loss(NamedTuple):
    """Something that the source asked for, and ptxas did not do."""

    what: str
    function: str | None  # None where ptxas does not say, as for setmaxnreg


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
    serialized = {loss.function for loss in parse_losses(log) if "are serialized" in loss.what}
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
            serialized_wgmma=entry.name in serialized and entry.target == "sm_90a",  # no other has wgmma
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


def parse_losses(log: str) -> list[Loss]:
    """Each "Potential Performance Loss", and each launch bound that was ignored, once."""
    log = _plain(log)
    losses = [Loss(what, function or None) for what, function in _LOSS.findall(log)]
    losses += [Loss(f"{bound} is out of range, and ignored", name) for name, bound in _IGNORED_BOUND.findall(log)]
    return list(dict.fromkeys(losses))


def parse_bounds(ptx: str, target: str) -> dict[str, LaunchBounds]:
    """By kernel. Of several modules, as `cuobjdump -ptx` prints them, the newest that `target` can take counts."""
    parts = re.split(r"\.target\s+(\w+)", ptx)
    modules = sorted(zip(map(capability_of, parts[1::2]), parts[2::2], strict=True))
    usable = "".join(module for capability, module in modules if capability <= capability_of(target))
    bounds = {}
    for name, header in re.findall(r"\.entry\s+([\w$]+)([^{;]*)", usable):
        bounds[name] = UNBOUNDED
        if found := re.search(r"\.(max|req)ntid\s([\d,\s]+)", header):
            threads = math.prod(map(int, re.findall(r"\d+", found[2])))
            bounds[name] = LaunchBounds(min(threads, UNBOUNDED.threads), is_exact=found[1] == "req")
    return bounds


@functools.cache
def demangle(name: str) -> str:
    """The C++ signature, or the name as it is if the C++ runtime cannot read it. Windows has no such runtime."""
    if not name.startswith("_Z") or not (runtime := _cpp_runtime()):  # it would read a kernel `f` as the type float
        return name
    signature = runtime.__cxa_demangle(name.encode(), None, None, None)
    text = ctypes.string_at(signature).decode(errors="replace") if signature else name
    runtime.free(signature)
    return text


@functools.cache
def _cpp_runtime() -> ctypes.CDLL | None:
    if not (path := ctypes.util.find_library("stdc++")):
        return None
    runtime = ctypes.CDLL(path)
    runtime.__cxa_demangle.restype = ctypes.POINTER(ctypes.c_char)
    return runtime


def _plain(log: str) -> str:
    """Undoes what terminals and editors add: colours, curly quotes and wrapped lines."""
    return " ".join(re.sub("[\u2018\u2019]", "'", _COLOURS.sub("", log)).split())
