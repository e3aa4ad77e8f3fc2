"""What agents and evaluations do, through the official client."""

import json
import threading

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

import tilewright as tw
from chat_models import ASK, CITY, FAMILIES, TOOLS, WEATHER, Actor
from serve.harness import NAME, events_of, serving, wait_until
from tilewright.serve import app

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as the client calls /v1/completions
CHAT = "/v1/chat/completions"
CALLS = [("weather", '{"city": "Paris"}'), ("weather", '{"city": "Zürich"}')]
THOUGHT = "<think>\nHm, é\n</think>\n\n"
BOTH_WAYS = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


class Place(pydantic.BaseModel):
    city: str


@pytest.fixture(scope="module")
def actor(tmp_path_factory):
    return Actor(tmp_path_factory.mktemp("actor"), FAMILIES["qwen"])


@pytest.fixture(scope="module")
def stage(actor):
    with serving(actor.engine, allowed_origins=("http://localhost:3000/",)) as served:
        yield served


@pytest.fixture(scope="module")
def client(stage):
    with stage.client() as client:
        yield client


@pytest.fixture(scope="module")
def real(served):
    with served.client() as client:
        yield client


def chat(client, stream, **request):
    """The client parses what it can: strict tools' arguments, and a pydantic class."""
    if not stream:
        parses = isinstance(request.get("response_format"), type) or "strict" in str(request.get("tools"))
        return (client.chat.completions.parse if parses else client.chat.completions.create)(model=NAME, **request)
    with client.chat.completions.stream(model=NAME, stream_options={"include_usage": True}, **request) as events:
        return events.get_final_completion()


def respond(client, stream, **request):
    if not stream:
        return client.responses.parse(model=NAME, **request)
    with client.responses.stream(model=NAME, **request) as events:
        return events.get_final_response()


@BOTH_WAYS
@pytest.mark.parametrize(
    "tools", [TOOLS, [openai.pydantic_function_tool(Place, name="weather")]], ids=["loose", "strict"]
)
def test_an_agent_loop(actor, client, stream, tools):
    actor.will_write(THOUGHT, "Looking.\n", actor.family.calls(*CALLS))
    whole = chat(client, stream, messages=ASK, tools=tools)
    (choice,), message = whole.choices, whole.choices[0].message
    assert (message.reasoning_content, message.content, choice.finish_reason) == ("Hm, é", "Looking.", "tool_calls")
    assert [(call.function.name, call.function.arguments) for call in message.tool_calls] == CALLS
    assert whole.usage.completion_tokens_details.reasoning_tokens == len(actor.backend.encode(THOUGHT).ids) - 2

    results = [{"role": "tool", "tool_call_id": call.id, "content": "Sunny"} for call in message.tool_calls]
    actor.will_write("Both are sunny.")
    for sent_back in (message, message.model_dump()):
        (choice,) = chat(client, stream, messages=[*ASK, sent_back, *results], tools=tools).choices
        assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == (
            "Both are sunny.",
            None,
            "stop",
        )
        assert all(part in actor.prompt for part in ("<think>Hm, é</think>", CALLS[1][1], "<tool_response>Sunny"))


@BOTH_WAYS
def test_calls_of_several_choices_with_log_probabilities(actor, client, stream):
    actor.will_write(actor.family.calls(CALLS[0]))
    whole = chat(client, stream, messages=ASK, tools=TOOLS, tool_choice=WEATHER, n=2, logprobs=True)
    for choice in whole.choices:
        assert choice.message.content == ("" if stream else None)
        assert [call.function.arguments for call in choice.message.tool_calls] == [CALLS[0][1]]
        assert len(choice.logprobs.content) == len(actor.script)


@BOTH_WAYS
def test_parsing_an_answer(actor, client, stream):
    actor.will_write(THOUGHT, CALLS[1][1])
    assert chat(client, stream, messages=ASK, response_format=Place).choices[0].message.parsed == Place(city="Zürich")
    response = respond(client, stream, input="Hi", text_format=Place)
    assert (response.output_parsed, response.text.format.name) == (Place(city="Zürich"), "Place")
    actor.will_write("{}")
    with pytest.raises(openai.APIError, match="the grammar forbids"):
        chat(client, stream, messages=ASK, response_format=Place)


def test_a_response_that_fails_says_so_in_its_last_event(actor, client):
    actor.will_write("{}")
    text = {"format": {"type": "json_schema", "name": "a", "schema": CITY}}
    *_, last = client.responses.create(model=NAME, input="Hi", text=text, stream=True)
    assert (last.type, "the grammar forbids" in last.response.error.message) == ("response.failed", True)


@BOTH_WAYS
def test_an_agent_loop_over_responses(actor, client, stream):
    request = {"instructions": "Be brief", "tools": [{"type": "function", **WEATHER["function"], "strict": True}]}
    actor.will_write(THOUGHT, "Looking.\n", actor.family.calls(*CALLS))
    first = respond(client, stream, input=ASK, **request)
    thought, _, *calls = first.output
    assert (thought.content[0].text, first.output_text, first.status) == ("Hm, é", "Looking.", "completed")
    assert [(call.name, call.arguments) for call in calls] == CALLS
    assert first.usage.output_tokens == len(actor.script)

    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "Sunny"} for call in calls]
    actor.will_write("Both are sunny.")
    assert respond(client, stream, input=[*ASK, *first.output, *results], **request).output_text == "Both are sunny."
    assert actor.prompt.count("<turn>assistant") == 2
    assert all(part in actor.prompt for part in ("system Be brief", "Hm, é</think>Looking.<tool_call>", ">Sunny<"))


@pytest.mark.parametrize(("limit", "status"), [(None, "completed"), (4, "incomplete")])
def test_the_events_of_a_response_are_those_that_the_client_declares(actor, stage, limit, status):
    actor.will_write(THOUGHT, actor.family.calls(CALLS[0]))
    tools = [{"type": "function", "strict": False, **WEATHER["function"]}]
    request = {"input": "Hi", "tools": tools, "tool_choice": {"type": "function", "name": "weather"}}
    request["max_output_tokens"] = limit
    with stage.sending(request | {"stream": True}, "/v1/responses") as connection:
        lines = [event.split("\ndata: ") for event in events_of(connection.getresponse())]
    events = list(map(pydantic.TypeAdapter(ResponseStreamEvent).validate_json, (data for _, data in lines)))
    assert [name for name, _ in lines] == [f"event: {event.type}" for event in events]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    whole = Response.model_validate(stage.ask(request, "/v1/responses")[1])
    assert (events[-1].type, whole.status) == (f"response.{status}", status)
    assert [item.type for item in events[-1].response.output] == [item.type for item in whole.output]


def test_switches_of_the_template(actor, client):
    actor.will_write("a")
    for request, ending in (
        ({"reasoning_effort": "none"}, "</think>\n"),
        ({"extra_body": {"chat_template_kwargs": {"mood": "glad"}}}, "assistant glad"),
        ({"extra_body": {"continue_final_message": True, "add_generation_prompt": False}}, "user Hi"),
    ):
        assert chat(client, False, messages=ASK, **request).choices[0].message.content == "a"
        assert actor.prompt.endswith(ending)


@pytest.mark.parametrize(
    ("fields", "params"),
    [
        ({"response_format": {"type": "json_object"}}, {"json_schema": {"type": "object"}}),
        ({"guided_json": json.dumps(CITY)}, {"json_schema": CITY}),
        ({"structured_outputs": {"json": CITY}}, {"json_schema": CITY}),
        ({"structured_outputs": {"choice": ["yes", "no"]}}, {"choices": ["yes", "no"]}),
        ({"guided_regex": "[a-c]{5}"}, {"regex": "[a-c]{5}"}),
        ({"guided_grammar": 'start: "a"+ "b"'}, {"grammar": 'start: "a"+ "b"'}),
        ({"guided_grammar": 'root ::= [a-c]+ "!"'}, {"regex": "[a-c]+!"}),
        ({"logit_bias": {"256": 100}, "min_tokens": 3}, {"logit_bias": {256: 100}, "min_tokens": 3}),
        *(
            (same, same)
            for same in (
                {"repetition_penalty": 0.1},
                {"presence_penalty": -2, "frequency_penalty": -2},
                {"stop_token_ids": list(range(99))},
            )
        ),
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_sampling_is_as_in_the_engine(served, llm, fields, params):
    plain = {"max_tokens": 12, "seed": 3}
    expected = llm.chat(ASK, tw.SamplingParams(**plain, **params))
    (choice,) = served.ask({"messages": ASK} | plain | fields, CHAT)[1]["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == (expected.text, expected.finish_reason)
    assert expected != llm.chat(ASK, tw.SamplingParams(**plain))


def test_what_a_request_leaves_out_is_the_checkpoints(served, monkeypatch):
    def text(**fields):
        return served.ask({"prompt": "a", "seed": 1} | fields)[1]["choices"][0]["text"]

    greedy, sampled = text(temperature=0), text()
    monkeypatch.setitem(served.engine.sampling_defaults, "top_k", 1)
    assert text() == greedy != sampled == text(top_k=-1)


def test_each_prompt_of_a_request_draws_afresh(served):
    choices = served.ask({"prompt": ["a"] * 3, "n": 2, "ignore_eos": True, "logprobs": 0})[1]["choices"]
    assert len({tuple(choice["logprobs"]["tokens"]) for choice in choices}) == 6


def test_a_grammar_that_leads_nowhere_is_the_clients_fault(served):
    status, body = served.ask({"prompt": "a", "guided_grammar": 'start: /[ab]/ endless\nendless: endless "c"'})
    assert (status, "the grammar cannot go on" in body["error"]["message"]) == (400, True)


def test_biases_are_counted_for_each_choice(served):
    request = {"prompt": ["a"] * 9, "max_tokens": 1, "logit_bias": dict.fromkeys(range(256), 1)}
    status, body = served.ask(request | {"n": 128})
    assert (served.ask(request)[0], status, body["error"]["param"]) == (200, 400, "logit_bias")


def test_the_defaults_of_vllms_extra_fields_are_accepted(served):
    fields = {"add_special_tokens": False, "bad_words": [], "length_penalty": 1.0, "return_token_ids": False}
    assert served.ask({"messages": ASK, "max_tokens": 1, "include_reasoning": True} | fields, CHAT)[0] == 200


def test_a_grammar_that_is_slow_to_compile_holds_up_no_one(parrot):
    guide, has_begun, may_end = parrot.grammars.guide, threading.Event(), threading.Event()

    def slowly(params, **options):
        if params.regex:
            has_begun.set()
            may_end.wait()
        return guide(params, **options)

    parrot.grammars.guide = slowly
    with serving(parrot) as served, served.sending({"prompt": "a", "guided_regex": "("}) as slow:
        try:
            wait_until(has_begun.is_set)
            assert [served.ask({"prompt": "a" * length})[0] for length in (1, 5000)] == [200, 200]
        finally:
            may_end.set()
        assert slow.getresponse().status == 400


@pytest.mark.parametrize("new", [0, 2])
def test_an_echo_scores_the_prompt(real, llm, new):
    prompts, options = ["Hé, a prompt of some length", "a"], {"max_tokens": new, "temperature": 0}
    expected = llm.generate(prompts, tw.SamplingParams(prompt_logprobs=True, top_logprobs=1, **options))
    request = {"model": NAME, "prompt": prompts, "echo": True, "logprobs": 1, **options}
    whole, chunks = real.completions.create(**request), list(real.completions.create(**request, stream=True))
    assert whole.usage.completion_tokens == 2 * new
    for prompt, done, choice in zip(prompts, expected, whole.choices, strict=True):
        assert (choice.text, choice.finish_reason) == (prompt + done.text, "length")
        assert choice.logprobs.token_logprobs == pytest.approx(done.prompt_logprobs + done.logprobs, abs=1e-4)
        assert choice.logprobs.top_logprobs[0] is None
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [token for part in parts if part.logprobs for token in part.logprobs.tokens] == choice.logprobs.tokens
    assert whole.choices[0].logprobs.text_offset[:5] == [0, 1, 1, 2, 3]
    ids = llm._engine.tokenizer.encode("Hé<end>")
    assert real.completions.create(model=NAME, prompt=ids, echo=True, max_tokens=0).choices[0].text == "Hé<end>"


def test_the_scores_of_prompts_count_against_the_limit_from_the_start(parrot, monkeypatch):
    monkeypatch.setattr(app, "UNSENT_LOGPROB_BYTES", 30_000)
    with serving(parrot) as served:
        status, body = served.ask({"prompt": "a" * 100, "echo": True, "logprobs": 20})
    assert (status, body["error"]["code"]) == (400, "response_too_large")


def test_tokenizing_and_back(actor, stage):
    answer = stage.ask({"prompt": "é<end>", "model": NAME}, "/tokenize")[1]
    assert (answer["tokens"], answer["count"]) == (actor.backend.encode("é<end>").ids, 3)
    assert stage.ask({"tokens": answer["tokens"]}, "/detokenize") == (200, {"prompt": "é<end>"})
    ids = stage.ask({"messages": ASK, "tools": TOOLS}, "/tokenize")[1]["tokens"]
    assert ids == actor.llm.encode_chat(ASK, tools=TOOLS)
    assert stage.ask({"prompt": "a" * 5000}, "/tokenize")[1]["count"] == 5000, "past the context"
    for path, body in (("/tokenize", {}), ("/tokenize", {"prompt": "a" * 10**6}), ("/detokenize", {"tokens": [-1]})):
        assert stage.ask(body, path)[0] == 400


def test_only_named_origins_may_read_the_answers(stage, served):
    def allowed(server, method, origin):
        with server.connect() as connection:
            connection.request(method, CHAT, None, {"Origin": origin, "Access-Control-Request-Method": "POST"})
            return connection.getresponse().getheader("access-control-allow-origin")

    for method in ("OPTIONS", "POST"):
        assert allowed(stage, method, "http://localhost:3000") == "http://localhost:3000"
        assert (
            allowed(stage, method, "http://localhost:3001") is allowed(served, method, "http://localhost:3000") is None
        )
