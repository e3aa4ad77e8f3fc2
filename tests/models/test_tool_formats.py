"""Families whose templates ask for calls in a format, and never write one."""

import pytest

from chat_models import ASK, TOOLS, Actor, Family

TEMPLATE = """{% if tools %}{{ tools | tojson }} Answer with MARKER and a list.{% endif %}
{% for m in messages %}<turn>{{ m.role }} {{ m.content }}<end>{% endfor %}<turn>assistant """
CALL, CALLS = '{"name": "NAME", "arguments": ARGUMENTS}', [("weather", '{"city": "Paris"}'), ("clock", "{}")]
GRANITE = Family(TEMPLATE.replace("MARKER", "<|tool_call|>"), ("<|tool_call|>",), (), CALL, ", ", "<|tool_call|>[", "]")


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_granites_calls_are_read_and_written_back(tmp_path, tool_choice):
    actor = Actor(tmp_path, GRANITE)
    reply = actor.answer(GRANITE.calls(*CALLS), tools=TOOLS, tool_choice=tool_choice)
    assert (reply.text, [(call.name, call.arguments) for call in reply.tool_calls]) == ("", CALLS)
    actor.answer("Sunny.", messages=[*ASK, reply.message], tools=TOOLS)
    assert f"assistant {GRANITE.calls(*CALLS)}<end>" in actor.prompt


def test_a_format_that_is_not_read_is_not_taken_for_hermes(tmp_path):
    actor = Actor(tmp_path, GRANITE, TEMPLATE.replace("MARKER", "<function_calls>"))
    with pytest.raises(ValueError, match="format that is not supported"):
        actor.llm.chat(ASK, tools=TOOLS)
