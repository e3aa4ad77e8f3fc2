"""Reads the file of `generate --prompts`. A line that is wrong fails alone; a file in another format is refused."""

import contextlib
import csv
import itertools
import json
import math
import re
import sys
from collections.abc import Mapping
from dataclasses import fields, replace
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

from tilewright.engine.params import CONSTRAINTS, SamplingParams

DEEPEST, MOST_DIGITS = 64, 4000  # in a line of JSON; Python cannot print much more of either
_SETTINGS = [field.name for field in fields(SamplingParams)]
_CHAT = ["tools", "tool_choice", "parallel_tool_calls", "template_kwargs", "continue_final_message"]
_KEYS = ["prompt", "messages", "id", *_CHAT, *_SETTINGS]
# Even broken JSON, or what Python prints, must not pass for prompts.
_STARTS_OBJECT = re.compile(r"""\s*\{\s*["']""")
_STARTS_ARRAY = re.compile(r"""\s*\[[\s\[]*(["'{]|[\d\s,]*,[\d\s,]*\]|\]\s*$)""")
_PREAMBLE = re.compile(r"\s*(```|//|#)")  # a Markdown fence or a comment does not say what the format is
_DOCUMENTS = {  # by its suffixes, and by how its first line begins
    "YAML": ((".yaml", ".yml"), r"---\s*$|%YAML|(prompts|messages):\s*$|- (prompt|messages|role|id):"),
    "XML or HTML": ((".xml", ".html", ".htm"), r"<\?xml |<!doctype [^>]*(>\s*(<|$)|$)|<(html|prompts)\b[^<]*$"),
    "RTF": ((".rtf",), r"\{\\rtf"),
    "PDF": ((".pdf",), r"%PDF-"),
    "TOML": ((".toml",), r"\[\[\w+\]\]\s*$|prompts\s*=\s*\["),
}
_PROMPT_COLUMN = re.compile(r"\s*(prompt|text|question|query|input|instruction|message|content)s?\s*", re.IGNORECASE)
_ANY_COLUMN = re.compile(r"([^\W\d][\w.-]*( [\w.-]+)?)?")


class Entry(NamedTuple):
    label: dict[str, Any]  # what its result starts with
    params: SamplingParams
    prompt: Any = None
    messages: Any = None
    chat: Mapping[str, Any] = {}  # keywords of `encode_chat`
    error: Exception | None = None


def read(name: str, params: SamplingParams) -> list[Entry]:
    """`params` hold where a line does not say otherwise."""
    content = sys.stdin.buffer.read() if name == "-" else Path(name).expanduser().read_bytes()
    suffix, name = Path(name).suffix.lower(), "the standard input" if name == "-" else name
    if b"\0" in content:
        raise ValueError(f"{name} holds NUL bytes, as UTF-16 and binary files do; save it as UTF-8")
    try:
        texts = [line.decode("utf-8-sig") for line in content.splitlines()]
    except UnicodeDecodeError as error:
        raise ValueError(f"{name} is not UTF-8 text (near {error.object[:40]!r}); save it as UTF-8") from None
    lines = {number: text for number, text in enumerate(texts, 1) if text.strip()}
    if not lines:
        raise ValueError(f"{name} holds no prompts")

    texts = list(itertools.dropwhile(_PREAMBLE.match, lines.values())) or list(lines.values())
    is_json = suffix in (".json", ".jsonl", ".ndjson") or bool(_STARTS_OBJECT.match(texts[0]))
    if found := _json_document(texts, suffix) or (not is_json and (_document(texts, suffix) or _table(texts, suffix))):
        raise ValueError(
            f"{name} is not JSON Lines or a prompt a line: {found}. "
            'Write each prompt as a line like {"prompt": "Hello"}'
        )
    if is_json:
        return [_entry(number, text, params) for number, text in lines.items()]
    return [Entry({"line": number, "prompt": text}, params, text) for number, text in lines.items()]


def _json_document(lines: list[str], suffix: str) -> str | None:
    """Why the lines are one piece of JSON, if they are."""
    first, whole = _parsed(lines[0]), "\n".join(lines)
    if suffix in (".jsonl", ".ndjson") and isinstance(first, list) and all(type(item) is int for item in first):
        return None  # token ids
    if _STARTS_ARRAY.match(whole):
        return "it holds a JSON array"
    if lines[0].strip() == "{" or (len(lines) > 1 and isinstance(_parsed(whole), dict)):
        return "it has a JSON object over several lines"
    return "its first line is no JSON object" if suffix == ".json" and not isinstance(first, dict) else None


def _document(lines: list[str], suffix: str) -> str | None:
    for kind, (suffixes, start) in _DOCUMENTS.items():
        if suffix in suffixes or re.match(start, lines[0], re.IGNORECASE):
            return f"it looks like {kind}"
    keys = [line.partition(":")[0] for line in lines if re.match(r"\w+:(\s|$)", line)]
    return "it looks like YAML" if len(lines) > 1 and {"prompt", "messages"} & set(keys) else None


def _table(lines: list[str], suffix: str) -> str | None:
    """Why the lines are a table, if they are."""
    if suffix in (".csv", ".tsv"):
        return f"it is named as a {suffix[1:].upper()} table"
    if len(lines) > 1 and all(re.fullmatch(r'\s*".*",?\s*', line) for line in lines):
        return "each line is in quotes, as in CSV or JSON"
    for delimiter in ",;\t|":
        rows: list[list[str]] = []
        with contextlib.suppress(csv.Error):  # prose need not be valid CSV
            rows.extend(csv.reader((f"{line}\n" for line in lines), delimiter=delimiter, strict=True))
        if any("\n" in cell for row in rows for cell in row):
            return "it has a quoted CSV cell over several lines"
        for index, header in enumerate(rows[:5]):  # a title may stand above it
            has_prompts, is_names = any(map(_PROMPT_COLUMN.fullmatch, header)), all(map(_ANY_COLUMN.fullmatch, header))
            is_even = {len(row) for row in rows[index + 1 :]} == {len(header)}
            if (
                (has_prompts + is_names + is_even >= 2)
                if len(header) > 1
                else (has_prompts and index == 0 and rows[1:])
            ):
                return f"{delimiter.join(header)!r:.80} looks like the header of a CSV table"
        # Prose has a space after a comma, and the commas of a number have digits on both sides.
        if len(rows) > 1 and len(rows[0]) > 1 and all(len(row) == len(rows[0]) for row in rows):
            for ends in ([(row[0], row[1][:1]) for row in rows], [(row[-1], row[-2][-1:]) for row in rows]):
                if all(end.isdecimal() and re.match(r"[^\s\d]", beside) for end, beside in ends):
                    return "it has a column of numbers, as a CSV table with no header has"
    return None


def _parsed(text: str) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)


def _entry(number: int, text: str, params: SamplingParams) -> Entry:
    label: dict[str, Any] = {"line": number}
    try:
        given = _load(text)
        given = given if isinstance(given, dict) else {"prompt": given}
        given = {key: value for key, value in given.items() if value is not None}
        label |= {key: given[key] for key in ("id", "prompt") if key in given}
        if unknown := given.keys() - _KEYS:
            raise ValueError(f"the key {min(unknown)!r} is unknown; a line may have {', '.join(_KEYS)}")
        if ("prompt" in given) == ("messages" in given):
            raise ValueError('a line must have either "prompt" or "messages"')
        if given.get("prompt") == "":
            raise ValueError("the prompt is empty")
        overruled: dict[str, Any] = dict.fromkeys(CONSTRAINTS) if given.keys() & CONSTRAINTS else {}
        params = replace(params, **overruled | {name: given[name] for name in _SETTINGS if name in given})
    except (ValueError, TypeError) as error:
        return Entry(label, params, error=error)
    chat = {key: given[key] for key in _CHAT if key in given}
    return Entry(label, params, given.get("prompt"), given.get("messages"), chat)


def _load(text: str) -> Any:
    """Only what can be written as valid JSON again."""
    too_deep = ValueError(f"the JSON is nested more than {DEEPEST} deep")
    try:
        value = json.loads(text, parse_float=_number, parse_constant=_constant)
    except ValueError as error:
        raise ValueError(f"not valid JSON: {str(error).replace('line 1 ', '')}") from None
    except RecursionError:
        raise too_deep from None
    level = [value]
    for _ in range(DEEPEST):
        lists = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list))
        if not (level := [inner for items in lists for inner in items]):
            return value
    raise too_deep


def _number(text: str) -> float:
    """Tables saved as JSON write 3 as 3.0. A whole number stays exact, even past the range of a float."""
    number = float(text)
    if not (number.is_integer() or math.isinf(number)):
        return number
    if number and (len(text.lower().partition("e")[2]) > 9 or Decimal(text).adjusted() >= MOST_DIGITS):
        raise ValueError(f"the number {text:.20} has more than {MOST_DIGITS:,} digits")
    return int(Decimal(text)) if abs(number) >= 2**53 else int(number)


def _constant(name: str) -> None:
    """Tables write a missing value as NaN."""
    if name != "NaN":
        raise ValueError(f"{name} is not a number that JSON has")
