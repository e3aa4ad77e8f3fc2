"""Properties of the parser of replies, in every format of calls. The writers here share no code with it."""

import json
import re

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tilewright.engine.reply import Dialect, ReplyForm
from tilewright.engine.reply_formats import TOOL_FORMATS
from tilewright.engine.reply_parser import ReplyParser
from tilewright.engine.tools import Offer

EXAMPLES = settings(max_examples=25)
QUOTE = '<|"|>'
MARKER = r"<(?!/function>|/parameter>)[^\s<>=]*>|\[[A-Z_]+\]"  # Qwen has no tokens for those two
TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}

KEYS = st.text("abZ_9é-", min_size=1, max_size=4)
TEXTS = st.lists(
    st.sampled_from([*" \n\t\"'\\{}[](),:=<>;`a5é😀\0", "null", "True", "```", "\\n", r"\ud900"]), max_size=6
).map("".join)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXTS
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3), max_leaves=5
)
ARGUMENTS = st.dictionaries(KEYS, TEXTS | VALUES, max_size=3)
every_format = pytest.mark.parametrize("name", TOOL_FORMATS)


def as_json(value):
    return json.dumps(value, ensure_ascii=False)


def as_gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{as_gemma(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(as_gemma, value))}]"
    return QUOTE + value + QUOTE if isinstance(value, str) else as_json(value)


def bare(value):
    return value if isinstance(value, str) else as_json(value)


def written(name, *calls):
    form = TOOL_FORMATS[name]
    value = {"gemma4": as_gemma, "olmo3": repr}.get(name, bare)

    def one(arguments):
        if form.pairs is None:
            return as_json(arguments)
        before, between, after = re.split("KEY|VALUE", form.pairs.pair)
        return form.pairs.between.join(before + key + between + value(each) + after for key, each in arguments.items())

    texts = [form.calls[0].replace("NAME", function).replace("ARGUMENTS", one(each)) for function, each in calls]
    return form.start + (form.between or form.end + form.start).join(texts) + form.end


def parsed(name, functions, text, *, piece):
    """With its markers as tokens, and in pieces of so many characters."""
    markers = dict(enumerate(sorted(set(re.findall(MARKER, "\0".join(TOOL_FORMATS[name].texts))))))
    dialect = Dialect(TOOL_FORMATS[name], None, markers)
    parser = ReplyParser(ReplyForm(dialect, offer=Offer(functions, False, True, False)), markers)
    for id_, mark in dialect.marks.items():
        text = text.replace(markers[id_], mark)
    content = "".join(parser.feed(text[at : at + piece]) for at in range(0, len(text), piece)) + parser.feed("", True)
    return content, [(call.name, call.arguments) for call in parser.calls]


@every_format
@EXAMPLES
@given(st.lists(ARGUMENTS, min_size=1, max_size=2), st.sampled_from([1, 7, 10**6]))
@example([{"a": "\n 5 \n", "b": "null", "c": "", "d": [{"e": ","}]}, {}], 1)
def test_any_arguments_are_read_as_they_were_written(name, arguments, piece):
    calls = dict(zip(["get_it", "f"], arguments, strict=False))
    types = {f: {key: {"type": TYPES.get(type(x), "null")} for key, x in each.items()} for f, each in calls.items()}
    functions = {f: {"name": f, "parameters": {"properties": each}} for f, each in types.items()}
    content, found = parsed(name, functions, written(name, *calls.items()), piece=piece)
    assert (content, [(f, as_json(json.loads(each))) for f, each in found]) == (
        "",
        [(f, as_json(each)) for f, each in calls.items()],
    )


@every_format
@EXAMPLES
@given(ARGUMENTS, st.lists(st.tuples(st.floats(0, 1), st.integers(0, 4), TEXTS), min_size=1, max_size=3))
def test_a_damaged_call_is_a_json_object_or_stays_content(name, arguments, edits):
    text, functions = written(name, ("f", arguments)), {"f": {"name": "f"}}
    for share, removed, added in edits:
        at = int(share * len(text))
        text = text[:at] + added + text[at + removed :]
    content, calls = parsed(name, functions, text, piece=10**6)
    assert parsed(name, functions, text, piece=1) == (content, calls)
    assert calls or content == text
    for function, each in calls:
        assert function == "f"
        assert isinstance(json.loads(each.encode(), parse_constant=pytest.fail), dict)


def test_an_escaped_surrogate_in_a_python_string_stays_escaped():
    text = r"<function_calls>f(a='\ud83d\ude00 \ud800 é')</function_calls>"
    assert parsed("olmo3", {"f": {"name": "f"}}, text, piece=1) == ("", [("f", r'{"a": "\ud83d\ude00 \ud800 é"}')])
