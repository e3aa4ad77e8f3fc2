"""gpt-oss's channels, through the official client."""

import pytest

from chat_models import ASK, HARMONY, TOOLS, WEATHER, Actor
from serve.harness import NAME, serving
from serve.test_agents import BOTH_WAYS, chat, respond

THOUGHT, CALL = "<|channel|>analysis<|message|>Hm, é<|end|><|start|>assistant", ("weather", '{"city": "Rome"}')


@pytest.fixture(scope="module")
def actor(tmp_path_factory):
    return Actor(tmp_path_factory.mktemp("actor"), HARMONY)


@pytest.fixture(scope="module")
def client(actor):
    with serving(actor.engine) as served, served.client() as client:
        yield client


@BOTH_WAYS
def test_a_call_and_then_the_answer(actor, client, stream):
    actor.will_write(THOUGHT, HARMONY.calls(CALL))
    (choice,) = chat(client, stream, messages=ASK, tools=TOOLS).choices
    (call,) = choice.message.tool_calls
    assert (choice.message.reasoning_content, choice.finish_reason) == ("Hm, é", "tool_calls")
    assert (call.function.name, call.function.arguments) == CALL

    actor.will_write("<|channel|>final<|message|>Sunny.")
    result = {"role": "tool", "tool_call_id": call.id, "content": "Sun"}
    answer = client.chat.completions.create(model=NAME, messages=[*ASK, choice.message, result], tools=TOOLS)
    assert answer.choices[0].message.content == "Sunny."
    assert THOUGHT in actor.prompt


@BOTH_WAYS
def test_as_a_response(actor, client, stream):
    actor.will_write(THOUGHT, HARMONY.calls(CALL))
    thought, call = respond(client, stream, input="Hi", tools=[{"type": "function", **WEATHER["function"]}]).output
    assert (thought.content[0].text, call.name, call.arguments) == ("Hm, é", *CALL)
