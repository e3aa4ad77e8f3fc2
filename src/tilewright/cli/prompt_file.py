"""Reads the file of `generate --prompts`. A line that is wrong fails alone."""

import json
import re
import sys
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, NamedTuple

from tilewright.engine.request import SamplingParams

_SETTINGS = [field.name for field in fields(SamplingParams)]
_KEYS = ["prompt", "messages", "id", *_SETTINGS]
_STARTS_OBJECT = re.compile(r"""\s*\{\s*["']""")  # even a broken one, which must not pass for a prompt


class Entry(NamedTuple):
    label: dict[str, Any]  # what its result starts with
    params: SamplingParams
    prompt: Any = None
    messages: Any = None
    error: Exception | None = None


def read(name: str, params: SamplingParams) -> list[Entry]:
    """`params` hold where a line does not say otherwise."""
    content = sys.stdin.buffer.read() if name == "-" else Path(name).expanduser().read_bytes()
    if b"\0" in content:
        raise ValueError(f"{name} holds NUL bytes, as UTF-16 and binary files do; save it as UTF-8")
    try:
        texts = [line.decode("utf-8-sig") for line in content.splitlines()]
    except UnicodeDecodeError as error:
        raise ValueError(f"{name} is not UTF-8 text (near {error.object[:40]!r}); save it as UTF-8") from None
    lines = [(number, text) for number, text in enumerate(texts, 1) if text.strip()]
    if not lines:
        raise ValueError(f"{name} holds no prompts")
    if Path(name).suffix.lower() == ".json" and not _is_object(lines[0][1]):
        raise ValueError(f"{name} is not JSON Lines; it must have one whole object on each line")
    if Path(name).suffix.lower() in (".jsonl", ".ndjson") or _STARTS_OBJECT.match(lines[0][1]):
        return [_entry(number, text, params) for number, text in lines]
    return [Entry({"line": number, "prompt": text}, params, text) for number, text in lines]


def _is_object(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict)
    except (ValueError, RecursionError):
        return False


def _number(text: str) -> float:
    number = float(text)
    return int(number) if number.is_integer() else number


def _entry(number: int, text: str, params: SamplingParams) -> Entry:
    label: dict[str, Any] = {"line": number}
    try:
        # Tables saved as JSON write 3 as 3.0, and a missing value as NaN.
        given = json.loads(text, parse_float=_number, parse_constant=lambda _: None)
    except (ValueError, RecursionError) as error:
        return Entry(label, params, error=ValueError(f"not valid JSON: {str(error).replace('line 1 ', '')}"))
    given = given if isinstance(given, dict) else {"prompt": given}
    given = {key: value for key, value in given.items() if value is not None}
    label |= {key: given[key] for key in ("id", "prompt") if key in given}
    try:
        if unknown := given.keys() - _KEYS:
            raise ValueError(f"the key {min(unknown)!r} is unknown; a line may have {', '.join(_KEYS)}")
        if ("prompt" in given) == ("messages" in given):
            raise ValueError('a line must have either "prompt" or "messages"')
        if given.get("prompt") == "":
            raise ValueError("the prompt is empty")
        params = replace(params, **{name: given[name] for name in _SETTINGS if name in given})
    except (ValueError, TypeError) as error:
        return Entry(label, params, error=error)
    return Entry(label, params, given.get("prompt"), given.get("messages"))
