"""From a conversation and its tools to a prompt, and the form of its reply.

What a checkpoint can do is found by trying its template on a made-up conversation.
"""

import inspect
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import tokenizers

from tilewright.engine.chat_template import ChatTemplate, Encode, Messages
from tilewright.engine.reply import Dialect, ReplyForm
from tilewright.engine.reply_formats import (
    CHANNEL,
    HARMONY_THOUGHT,
    HARMONY_TOOLS,
    MESSAGE,
    SPELLINGS,
    THOUGHT_FORMATS,
    TOOL_FORMATS,
    ThoughtFormat,
    ToolFormat,
)
from tilewright.engine.tools import CallStyle, ChatError, Json, history, offer_of, with_tools_shown

_OPEN_KEYWORDS = {"add_generation_prompt", "continue_final_message", "documents"}  # of apply_chat_template
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "a"}}, "required": ["a"]}
_TOOLS = [{"type": "function", "function": {"name": "tried_tool", "description": "a", "parameters": _PARAMETERS}}]
_CALL = {"id": "123456789", "type": "function", "function": {"name": "tried_call", "arguments": {"a": "a"}}}
_STYLES: tuple[CallStyle, ...] = "dict", "text"
_HERMES = next(iter(TOOL_FORMATS.values()))
_TURNS: Messages = [
    {"role": "user", "content": "a"},
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "tried_result", "tool_call_id": "123456789", "name": "tried_tool"},
]


class ChatPrompt(list[int]):
    """Token ids that a reply follows, where a completion would continue their text."""

    reply: ReplyForm


class Chat:
    def __init__(self, name: str, template: ChatTemplate, renderer: Any) -> None:
        self._name, self._template, self.markers = name, template, template.markers
        keywords = inspect.signature(renderer.apply_chat_template).parameters
        self._reserved = {*keywords, *renderer.special_tokens_map, "self", "messages"} - _OPEN_KEYWORDS

        self._shows_tools = "tried_tool" in template.try_out(_TURNS[:1], tools=_TOOLS)
        self._needs_descriptions = not template.try_out(_TURNS[:1], tools=[_TOOLS[0] | {"function": {"name": "a"}}])
        tries = {style: template.try_out(history(_TURNS, _HERMES, style), tools=_TOOLS) for style in _STYLES}
        self._style = next((style for style, text in tries.items() if "tried_call" in text), None)
        used = tries[self._style or _STYLES[0]]
        self._drops_results = bool(used) and "tried_result" not in used
        hints = (template.source, "\0".join(self.markers.values()))
        is_harmony = all(marker in hint for marker in (CHANNEL, MESSAGE) for hint in hints)
        tools = HARMONY_TOOLS if is_harmony else _tool_format(used, hints)
        self._reads_calls, self._tools = tools is not None, tools or _HERMES
        self._thought = HARMONY_THOUGHT if is_harmony else _thought_format(hints)
        self._dialect = Dialect(self._tools, self._thought, self.markers)

    def encode(
        self,
        messages: Messages,
        tools: Sequence[Json] | None,
        tool_choice: str | Json,
        parallel_tool_calls: bool,
        template_kwargs: Json | None,
        encode: Encode,
    ) -> ChatPrompt:
        offer, variables = offer_of(tools, tool_choice, parallel_tool_calls), self._variables(template_kwargs or {})
        messages = history(messages, self._tools, self._style)
        if self._drops_results and any(message["role"] == "tool" for message in messages):
            raise ValueError(f"the chat template of {self._name} would leave the tools' results out")
        if offer and tools and self._needs_descriptions:
            tools = [{**tool, "function": {"description": "", "parameters": {}, **tool["function"]}} for tool in tools]
        if offer and tools and not self._shows_tools and self._tools.shown_in:
            messages = with_tools_shown(messages, tools, self._tools.shown_in)
        elif offer and not offer.is_required and not (self._shows_tools and self._reads_calls):
            fault = "writes calls in a format that is not supported" if self._shows_tools else "leaves the tools out"
            advice = "require a call with tool_choice, or load the model with another chat template"
            raise ChatError("tools", f"the chat template of {self._name} {fault}; {advice}")
        ids, text = self._template.encode(messages, variables | ({"tools": tools} if offer else {}), encode)
        prompt, continues = ChatPrompt(ids), bool(variables.get("continue_final_message"))
        prompt.reply = ReplyForm(self._dialect, self._thought_after(text, continues), offer, continues)
        return prompt

    def _variables(self, given: Json) -> dict[str, Any]:
        if not isinstance(given, Mapping):
            raise ChatError("template_kwargs", f"the template's arguments are {given!r:.60}; they must be a dict")
        for name in self._reserved.intersection(given):
            raise ChatError("template_kwargs", f"{name} cannot be set among the template's arguments")
        variables = {"add_generation_prompt": not given.get("continue_final_message")}
        if "reasoning_effort" in given:  # most templates know only of a switch
            variables["enable_thinking"] = given["reasoning_effort"] != "none"
        return variables | dict(given)

    def _thought_after(self, prompt: str, continues: bool) -> Literal["open", "possible", "over"]:
        if self._thought is HARMONY_THOUGHT:
            return "over" if continues else "possible"
        if self._thought is None or continues or prompt.rstrip().endswith(self._thought.end):
            return "over"
        return "open" if prompt.rstrip().endswith(self._thought.start) else "possible"


def _tool_format(used: str, hints: Sequence[str]) -> ToolFormat | None:
    """That in which the template has written a call, or else that whose marker the checkpoint knows."""
    starts = range(max(used.find("tried_call") - 100, 0), used.find("tried_call"))
    for form in TOOL_FORMATS.values():
        # With no marker, only the family's own wording tells its calls from those inside another's markers.
        dialect = Dialect(form._replace(calls=form.calls[:1]) if form.is_bare else form, None, {})
        if any(dialect.calls_at(used, at, {"tried_call": {}})[0] for at in starts):
            return form
    if "tried_call" in used and '"tried_call"' not in used:  # it is not even JSON
        return None
    hinted = (form for hint in hints for form in TOOL_FORMATS.values() if (form.hint or form.trigger) in hint)
    return next(hinted, _HERMES)


def _thought_format(hints: Sequence[str]) -> ThoughtFormat | None:
    return next(
        (form for hint in hints for form in THOUGHT_FORMATS if form.end in hint and form.answer_end in hint), None
    )


def load_chats(
    name: str, renderer: Any, backend: tokenizers.Tokenizer, chosen: str | os.PathLike[str] | None
) -> dict[str, Chat]:
    """The "default" one, and that for "tool_use" if the checkpoint has one apart. `chosen` replaces both."""
    sources = renderer.chat_template or {}
    sources = sources if isinstance(sources, dict) else {"default": sources}
    others = SPELLINGS + "".join(sources.values())
    if chosen is not None:
        sources = {"default": sources[chosen] if chosen in sources else _source_of(chosen)}
    templates = {use: sources[use] for use in ("default", "tool_use") if use in sources}
    if any(source.startswith("version https://git-lfs") for source in templates.values()):
        raise ValueError(f"the chat template of {name} is a Git LFS pointer; run `git lfs pull`")
    made = {use: ChatTemplate(name, source, renderer, backend, others) for use, source in templates.items()}
    if chosen is not None and not made["default"].encode(_TURNS[:1], {}, lambda *_: [])[1]:  # or it raises
        raise ValueError("chat_template writes nothing")
    return {use: Chat(name, template, renderer) for use, template in made.items()}


def _source_of(chosen: str | os.PathLike[str]) -> str:
    is_text = isinstance(chosen, str) and ("{{" in chosen or "{%" in chosen)
    try:
        return str(chosen) if is_text else Path(chosen).read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError) as error:
        raise ValueError(f"chat_template must be a Jinja template, or a file of one in UTF-8: {error}") from None
