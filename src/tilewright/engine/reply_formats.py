"""How each family of models writes its thoughts and its calls of tools. A new family is a new entry."""

from typing import NamedTuple


class ThoughtFormat(NamedTuple):
    start: str
    end: str
    gap: str = ""  # before the answer


class ToolFormat(NamedTuple):
    """`start`, a call or several with `between` them, then `end`; and that again for more. White space is optional.

    In `calls`, NAME, ID and ARGUMENTS (a JSON object) are blanks. All are read, and a grammar allows the first.
    """

    start: str
    calls: tuple[str, ...]
    end: str = ""
    between: str = ""
    is_bare: bool = False  # at the head of an answer, `start` may be left out
    one_a_message: bool = False  # its template takes no more
    id_length: int | None = None  # its template takes no other

    @property
    def trigger(self) -> str:
        return self.start.split()[0]


_JSON = (
    '{"name": "NAME", "arguments": ARGUMENTS}',
    '{"arguments": ARGUMENTS, "name": "NAME"}',
    '{"name": "NAME", "arguments": ARGUMENTS, "id": "ID"}',
    '{"name": "NAME"}',
)
_LLAMA = ('{"name": "NAME", "parameters": ARGUMENTS}', '{"type": "function", "name": "NAME", "parameters": ARGUMENTS}')

# The first that fits a checkpoint is its format, and the very first is for those that have none.
TOOL_FORMATS = {
    "hermes": ToolFormat("<tool_call>\n", _JSON, end="\n</tool_call>"),  # Qwen's too
    "mistral-list": ToolFormat("[TOOL_CALLS] [", _JSON, end="]", between=", ", id_length=9),
    "mistral": ToolFormat("[TOOL_CALLS]", ("NAME[ARGS]ARGUMENTS", "NAME[CALL_ID]ID[ARGS]ARGUMENTS"), id_length=9),
    "llama3": ToolFormat("<|python_tag|>", _LLAMA + _JSON, between="; ", is_bare=True, one_a_message=True),
    "granite": ToolFormat("<|tool_call|> [", _JSON, end="]", between=", "),
}
UNREAD_TOOL_MARKERS = ("<function_calls>",)  # a template that has one asks for calls in none of those formats
THOUGHT_FORMATS = (ThoughtFormat("<think>", "</think>", "\n\n"), ThoughtFormat("[THINK]", "[/THINK]"))

SPELLINGS = "\0".join(
    [part for form in TOOL_FORMATS.values() for part in (form.start, *form.calls, form.end)]
    + [part for form in THOUGHT_FORMATS for part in form]
)
