"""Tools, `tool_choice` and messages in OpenAI's forms: checked, and put as chat templates expect them."""

import hashlib
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from tilewright.engine.chat_template import Spliced
from tilewright.engine.reply_formats import HARMONY_TOOLS, ToolFormat
from tilewright.engine.reply_pairs import written

Json = Mapping[str, Any]
CallStyle = Literal["dict", "text"]  # what a template takes as a call's arguments
NAME = r'[^\s"\\\ud800-\udfff]{1,256}'
_OPEN_TO_MORE = {"$ref", "allOf", "anyOf", "oneOf", "patternProperties", "minProperties"}


class ChatError(ValueError):
    """`field` is the argument at fault."""

    def __init__(self, field: str, complaint: str) -> None:
        super().__init__(complaint)
        self.field = field


class Offer(NamedTuple):
    """The tools that a reply may call."""

    functions: dict[str, Json]  # by name
    is_required: bool
    is_parallel: bool
    is_narrowed: bool  # the model is shown more tools than these


def offer_of(tools: Sequence[Json] | None, choice: str | Json, is_parallel: bool) -> Offer | None:
    if tools is not None and not isinstance(tools, list | tuple):
        raise ChatError("tools", f"tools is {tools!r:.60}; it must be a list")
    functions: dict[str, Json] = {}
    for index, tool in enumerate(tools or ()):
        name = _name_of(tool, f"tools[{index}]", "tools")
        parameters = tool["function"].get("parameters") or {}
        if name in functions:
            raise ChatError("tools", f"two tools have the name {name!r:.60}")
        if not isinstance(parameters, Mapping) or parameters.get("type", "object") != "object":
            raise ChatError("tools", f"tools[{index}].function.parameters must be the JSON Schema of an object")
        functions[name] = tool["function"]

    mode: Any = choice
    named: Any = None
    if isinstance(choice, Mapping) and isinstance(allowed := choice.get("allowed_tools"), Mapping):
        mode, named = allowed.get("mode"), allowed.get("tools")
        if not isinstance(named, list | tuple):
            raise ChatError("tool_choice", "tool_choice.allowed_tools.tools must be a list")
    elif isinstance(choice, Mapping):
        mode, named, is_parallel = "required", [choice], False
    if mode not in ("none", "auto", "required"):
        raise ChatError("tool_choice", f"tool_choice is {mode!r:.60}; it must be none, auto, required or an object")
    names = list(functions) if named is None else [_name_of(tool, "tool_choice", "tool_choice") for tool in named]
    for name in names:
        if name not in functions:
            raise ChatError("tool_choice", f"tool_choice names {name!r:.60}, which is not among the tools")
    if mode == "required" and not names:
        raise ChatError("tool_choice", "tool_choice requires a call, but there is no tool to call")
    if mode == "none" or not names:
        return None
    chosen = {name: functions[name] for name in names}
    return Offer(chosen, mode == "required", is_parallel, is_narrowed=len(chosen) < len(functions))


def schema_of(function: Json) -> dict[str, Any]:
    """A function takes only the arguments that it lists, unless it says otherwise. A weak model would make more up."""
    schema = {**(function.get("parameters") or {"properties": {}}), "type": "object"}
    listed, required = schema.get("properties"), schema.get("required", [])
    lists_all = (
        isinstance(listed, Mapping) and isinstance(required, list) and all(str(name) in listed for name in required)
    )
    return {"additionalProperties": False} | schema if lists_all and _OPEN_TO_MORE.isdisjoint(schema) else schema


def _name_of(tool: Any, path: str, field: str) -> str:
    function = tool.get("function") if isinstance(tool, Mapping) else None
    if not isinstance(function, Mapping) or tool.get("type", "function") != "function":
        raise ChatError(field, f'{path} must be like {{"type": "function", "function": {{"name": ...}}}}')
    name = function.get("name")
    if not (isinstance(name, str) and re.fullmatch(NAME, name) and name.isprintable()):
        allowed = "1 to 256 characters, with no space, quote or backslash"
        raise ChatError(field, f"{path}.function.name is {name!r:.60}; it must be {allowed}")
    return name


def history(messages: Any, form: ToolFormat, style: CallStyle | None) -> list[dict[str, Any]]:
    """Content is a string. If the template takes calls in no `style`, they join the content."""
    if not isinstance(messages, Sequence) or not messages:
        raise _not_messages()
    fitted: list[dict[str, Any]] = []
    for index, given in enumerate(messages):
        message = _message(given)
        calls = [_call(call, f"messages[{index}].tool_calls", form) for call in message.pop("tool_calls", ())]
        if "tool_call_id" in message:
            message["tool_call_id"] = _fitted(message["tool_call_id"], form)
        if not calls:
            fitted.append(message)
        elif style is None:
            fitted.append(message | {"content": _as_text(message["content"], calls, form)})
        else:
            for function in (call["function"] for call in calls if style == "text"):
                function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
            groups = [[call] for call in calls] if form.one_a_message else [calls]
            fitted += [message | {"tool_calls": group} for group in groups]
    return _for_harmony(fitted) if form is HARMONY_TOOLS else fitted


def _for_harmony(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Its template takes one call in a message, and one text before that; and a result is for the call just before."""
    fitted: list[dict[str, Any]] = []
    calls: list[dict[str, Any]] = []  # a message for each of the last calls
    for is_result, run in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            places = {str(each["tool_calls"][0]["id"]): place for place, each in enumerate(calls)}
            results = sorted(run, key=lambda result: places.get(str(result.get("tool_call_id")), 0))
            fitted += filter(None, itertools.chain(*itertools.zip_longest(calls, results)))
            calls = []
            continue
        for message in run:
            fitted += calls
            thought = message.get("reasoning_content") or message.get("thinking")
            calls = [
                {"role": "assistant", "content": "", "tool_calls": [each]} for each in message.get("tool_calls", ())
            ]
            if calls:
                calls[0]["thinking"] = "\n\n".join(str(text) for text in (thought, message["content"]) if text)
            else:
                fitted.append(message | {"thinking": thought} if thought else message)
    return fitted + calls


def with_tools_shown(messages: list[dict[str, Any]], tools: Sequence[Json], field: str) -> list[dict[str, Any]]:
    """In that field of the system message, for a family that is trained on tools but whose template takes none."""
    has_system = messages[0]["role"] == "system"
    system = messages[0] if has_system else {"role": "system", "content": ""}
    text = json.dumps([tool["function"] for tool in tools], ensure_ascii=False)
    if field == "content":
        text = f"{system['content']}\n\nYou can call these functions, whose parameters are in JSON Schema:\n{text}"
    return [system | {field: text.lstrip()}, *messages[has_system:]]


def _not_messages() -> ValueError:
    return ValueError('messages must be a non-empty list like [{"role": "user", "content": "Hello"}]')


def _message(given: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise _not_messages()
    message = {key: value for key, value in given.items() if value is not None}
    content = message.get("content", "" if message.get("role") == "assistant" and message.get("tool_calls") else None)
    if isinstance(content, list) and all(isinstance(part, Mapping) for part in content):
        for kind in (part["type"] for part in content if "type" in part and "text" not in part):
            raise ValueError(f"a message has a part of type {kind!r:.60}; tilewright reads only text")
        texts = [part.get("text") for part in content]
        content = "\n".join(texts) if all(isinstance(text, str) for text in texts) else None
    if not (isinstance(message.get("role"), str) and isinstance(content, str)):
        raise _not_messages()
    return message | {"content": content}


def _call(call: Any, path: str, form: ToolFormat) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise ValueError(f'{path} must be like [{{"id": ..., "function": {{"name": ..., "arguments": ...}}}}]')
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except ValueError as error:
        raise ValueError(f"{path} has arguments that are not valid JSON: {error}") from None
    if not isinstance(arguments, Mapping):
        raise ValueError(f"{path} has arguments that are not a JSON object")
    function = {"name": function["name"], "arguments": arguments}
    return {"id": _fitted(call.get("id", ""), form), "type": "function", "function": function}


def _fitted(id_: Any, form: ToolFormat) -> Any:
    if form.id_length is None or re.fullmatch(f"[a-zA-Z0-9]{{{form.id_length}}}", str(id_)):
        return id_
    return hashlib.sha256(ascii(id_).encode()).hexdigest()[: form.id_length]


def _as_text(content: str, calls: list[dict[str, Any]], form: ToolFormat) -> Spliced:
    start = "" if form.is_bare else form.start.replace(" ", "")
    between = form.between if form.between and start else f"{form.end}\n{start}"
    before, middle, after = re.split("NAME|ARGUMENTS", form.calls[0])
    pieces = ["", f"{content}\n".lstrip(), start]
    for index, call in enumerate(calls):
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        pieces[-1] += between * (index > 0) + before
        text = written(form.pairs, arguments) if form.pairs else json.dumps(arguments, ensure_ascii=False)
        pieces += [name, middle, text, after]
    return Spliced.of(*pieces[:-1], pieces[-1] + form.end)
