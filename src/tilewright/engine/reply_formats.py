"""How each family of models writes its thoughts and its calls of tools. A new family is a new entry."""

from typing import NamedTuple


class ThoughtFormat(NamedTuple):
    start: str
    end: str
    gap: str = ""  # before the answer
    answer_start: str = ""
    answer_end: str = ""


class Pairs(NamedTuple):
    """Arguments that are no JSON object: a `pair`, in which KEY and VALUE are blanks, for each.

    A value is a literal, as JSON or Python has it. If the pair goes on after it, a string is bare text.
    """

    pair: str
    between: str = ""
    quote: str = ""  # is on both sides of a string, which has no escapes. Keys are then bare at any depth, and sorted


class ToolFormat(NamedTuple):
    """`start`, a call or several with `between` them, then `end`; and that again for more. White space is optional.

    In `calls`, NAME, ID and ARGUMENTS are blanks. All are read, and a grammar allows the first.
    """

    start: str
    calls: tuple[str, ...]
    end: str = ""
    between: str = ""
    pairs: Pairs | None = None  # None if the arguments are a JSON object
    is_bare: bool = False  # at the head of an answer, `start` may be left out
    one_a_message: bool = False  # its template takes no more
    id_length: int | None = None  # its template takes no other
    other_trigger: str = ""  # which some of its models write, whatever their template asks for
    hint: str = ""  # tells its template from others, if the start of `start` does not
    shown_in: str = ""  # the field of the system message for the tools, which its template does not take otherwise

    @property
    def trigger(self) -> str:
        return self.start.split()[0]

    @property
    def triggers(self) -> list[str]:
        return [self.trigger, *filter(None, [self.other_trigger])]

    @property
    def texts(self) -> list[str]:
        return [self.start, *self.calls, self.end, self.between, self.other_trigger, *(self.pairs or ())]


_JSON = (
    '{"name": "NAME", "arguments": ARGUMENTS}',
    '{"arguments": ARGUMENTS, "name": "NAME"}',
    '{"name": "NAME", "arguments": ARGUMENTS, "id": "ID"}',
    '{"name": "NAME"}',
)
_LLAMA = ('{"name": "NAME", "parameters": ARGUMENTS}', '{"type": "function", "name": "NAME", "parameters": ARGUMENTS}')
_CALLS, _CALL, _SEPARATOR = "<｜tool▁calls▁{}｜>", "<｜tool▁call▁{}｜>", "<｜tool▁sep｜>"  # noqa: RUF001
_DEEPSEEK = ToolFormat(
    f"{_CALLS.format('begin')} {_CALL.format('begin')}",
    (f"function{_SEPARATOR}NAME\n```json\nARGUMENTS\n```",),
    end=_CALL.format("end") + _CALLS.format("end"),
    between=f"{_CALL.format('end')}\n{_CALL.format('begin')}",
    shown_in="content",
)

# The first that fits a checkpoint is its format, and the very first is for those that have none.
TOOL_FORMATS = {
    "hermes": ToolFormat("<tool_call>\n", _JSON, end="\n</tool_call>"),  # Qwen's too, before 3.5
    "mistral-list": ToolFormat("[TOOL_CALLS] [", _JSON, end="]", between=", ", id_length=9),
    "mistral": ToolFormat("[TOOL_CALLS]", ("NAME[ARGS]ARGUMENTS", "NAME[CALL_ID]ID[ARGS]ARGUMENTS"), id_length=9),
    "llama3": ToolFormat("<|python_tag|>", _LLAMA + _JSON, between="; ", is_bare=True, one_a_message=True),
    "phi4": ToolFormat("<|tool_call|> [", _JSON, "]<|/tool_call|>", ", ", hint="<|/tool|>", shown_in="tools"),
    "granite": ToolFormat("<|tool_call|> [", _JSON, end="]", between=", ", other_trigger="<tool_call>"),
    "qwen3.5": ToolFormat(
        "<tool_call>\n",
        ("<function=NAME>\nARGUMENTS</function>",),
        end="\n</tool_call>",
        pairs=Pairs("<parameter=KEY>\nVALUE\n</parameter>\n"),
    ),
    "glm4": ToolFormat(
        "<tool_call>",
        ("NAME\nARGUMENTS",),
        end="</tool_call>",
        pairs=Pairs("<arg_key>KEY</arg_key>\n<arg_value>VALUE</arg_value>\n"),
    ),
    "gemma4": ToolFormat(
        "<|tool_call>", ("call:NAME{ARGUMENTS}",), end="<tool_call|>", pairs=Pairs("KEY:VALUE", ",", quote='<|"|>')
    ),
    "olmo3": ToolFormat(
        "<function_calls>", ("NAME(ARGUMENTS)",), "</function_calls>", between="\n", pairs=Pairs("KEY=VALUE", ", ")
    ),
    "deepseek-v3": _DEEPSEEK,
    "deepseek-v3.1": _DEEPSEEK._replace(calls=(f"NAME{_SEPARATOR}ARGUMENTS",)),
}
THOUGHT_FORMATS = (
    ThoughtFormat("<think>", "</think>", answer_start="<response>", answer_end="</response>"),  # Granite 3.3
    ThoughtFormat("<think>", "</think>", "\n\n"),
    ThoughtFormat("[THINK]", "[/THINK]"),
    ThoughtFormat("<|channel>thought", "<channel|>"),  # Gemma 4
)

# In gpt-oss's format, harmony, a reply is several messages. The header of each names its channel, and any tool.
CHANNEL, MESSAGE, MESSAGE_END, MESSAGE_START = "<|channel|>", "<|message|>", "<|end|>", "<|start|>"
HARMONY_TOOLS = ToolFormat(CHANNEL, (f"commentary to=functions.NAME <|constrain|>json{MESSAGE}ARGUMENTS",))
HARMONY_THOUGHT = ThoughtFormat(
    f"{CHANNEL}analysis{MESSAGE}", MESSAGE_END, f"{MESSAGE_START}assistant", answer_start=f"{CHANNEL}final{MESSAGE}"
)

SPELLINGS = "\0".join(
    [text for form in (*TOOL_FORMATS.values(), HARMONY_TOOLS) for text in form.texts]
    + [text for form in THOUGHT_FORMATS for text in form]
)
