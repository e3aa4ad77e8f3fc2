"""Bad requests, and those past a limit."""

import json

import pytest

from serve.harness import serving, status_and_json
from tilewright.serve.requests import GenerationRequest

TEXT, CHAT, RESPONSES = "/v1/completions", "/v1/chat/completions", "/v1/responses"
GOOD = {"max_tokens": 3, "temperature": 0}
SOURCES = {TEXT: {"prompt": "Hi"}, CHAT: {"messages": [{"role": "user", "content": "Hi"}]}, RESPONSES: {"input": "Hi"}}
TOOL = {"type": "function", "function": {"name": "a", "parameters": {"required": 1}}}


def schema(**keywords):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": keywords}}}


def called(arguments):
    return message(role="assistant", tool_calls=[{"function": {"name": "a", "arguments": arguments}}])


def message(**fields):
    return {"messages": [{"role": "user", "content": "Hi"} | fields]}


@pytest.mark.parametrize(
    ("path", "change", "param", "words"),
    [
        (TEXT, {"prompt": None}, "prompt", "is missing"),
        (TEXT, {"prompt": ""}, "prompt", "is empty"),
        (TEXT, {"prompt": []}, "prompt", "is empty"),
        (TEXT, {"prompt": [1, "a"]}, "prompt", "a list of token ids"),
        (TEXT, {"prompt": [True]}, "prompt", "a list of token ids"),
        (TEXT, {"prompt": [257]}, "prompt", "token id 257"),
        (TEXT, {"prompt": "\ud800"}, "prompt", "surrogate"),
        (TEXT, {"prompt": "x" * 100}, "prompt", "too long: 100 tokens"),
        (TEXT, {"prompt": [1] * 100}, "prompt", "too long: 100 tokens"),
        (TEXT, {"prompt": "x" * 10**6}, "prompt", "too long: over"),
        (TEXT, {"prompt": ["a"] * 2000}, "prompt", "at most 1,280"),
        (TEXT, {"max_tokens": 0}, "max_tokens", "at least 1"),
        (TEXT, {"max_tokens": True}, "max_tokens", "an integer"),
        (TEXT, {"temperature": "\ud800"}, "temperature", "a number"),
        (TEXT, {"temperature": float("nan")}, "temperature", "at least 0"),
        (TEXT, {"temperature": float("inf")}, "temperature", "at least 0"),
        (TEXT, {"temperature": 10**400}, "temperature", "a number"),
        (TEXT, {"\ud800": 1}, "\ud800", "not supported"),
        (TEXT, {"top_p": 2}, "top_p", "from 0 to 1"),
        (TEXT, {"seed": 2**64}, "seed", "from"),
        (TEXT, {"n": 129}, "n", "from 1 to 128"),
        (TEXT, {"logprobs": 21}, "logprobs", "from 0 to 20"),
        (TEXT, {"stop": ["a"] * 17}, "stop", "up to 16"),
        (TEXT, {"stop": [1]}, "stop", "strings"),
        (TEXT, {"stream": "false"}, "stream", "true or false"),
        (TEXT, {"stream_options": {"other": 1}}, "stream_options.other", "not supported"),
        (CHAT, {"echo": True}, "echo", "not supported, except as false"),
        (TEXT, {"presence_penalty": 2.5}, "presence_penalty", "from -2 to 2"),
        (TEXT, {"logit_bias": {"a": 1}}, "logit_bias", "an integer"),
        (TEXT, {"logit_bias": {"257": 1}}, "logit_bias", "token id 257"),
        (TEXT, {"stop_token_ids": [257]}, "stop_token_ids", "token id 257"),
        (TEXT, {"min_tokens": 4}, "min_tokens", "at most max_tokens"),
        (TEXT, {"guided_regex": "("}, "guided_regex", "cannot be used"),
        (TEXT, {"guided_json": "{"}, "guided_json", "cannot be read"),
        (TEXT, {"guided_choice": []}, "guided_choice", "at least one"),
        (TEXT, {"guided_grammar": "root ::= ("}, "guided_grammar", "cannot be"),
        (TEXT, {"guided_regex": "a"} | schema(), "response_format", "a second constraint"),
        (TEXT, {"temprature": 1}, "temprature", "not supported"),
        (CHAT, {"tools": [{"type": "function"}]}, "tools", "must be like"),
        (CHAT, {"tools": [TOOL]}, "tools", "leaves the tools out"),
        (CHAT, {"tools": [TOOL], "tool_choice": "required"}, "tools", "cannot be used"),
        (CHAT, {"tool_choice": TOOL}, "tool_choice", "not among the tools"),
        (CHAT, {"chat_template_kwargs": {"tokenize": True}}, "chat_template_kwargs", "cannot be set"),
        (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template", "not supported"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "response_format.json_schema", "needs it"),
        (CHAT, schema(type="strin"), "response_format", "cannot be used"),
        (CHAT, schema(enum=["a" * 10**6]), "response_format", "the limit is"),
        (CHAT, called("[]," * 10**5), "messages", "over 65,536"),
        (RESPONSES, {"previous_response_id": "a"}, "previous_response_id", "nothing is stored"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "tools[0].type", "web_search"),
        (RESPONSES, {"input": [{"type": "function_call_output"}]}, "input[0].call_id", "is missing"),
        (RESPONSES, {"text": {"format": {"type": "json_schema", "schema": {"type": 1}}}}, "text.format", "be used"),
        (CHAT, {"max_completion_tokens": 4}, "max_tokens", "differs"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
        (CHAT, {"messages": []}, "messages", "non-empty"),
        (CHAT, {"messages": ["Hi"]}, "messages[0]", "a JSON object"),
        (CHAT, message(role="robot"), "messages[0].role", "one of"),
        (CHAT, message(content="\ud800"), "messages", "surrogate"),
        (CHAT, message(content=1), "messages[0].content", "a string or a list"),
        (CHAT, message(content=None), "messages[0].content", "is missing"),
        (CHAT, message(tool_calls=[{}]), "messages[0].tool_calls[0].function", "is missing"),
        (CHAT, message(content=[{"type": "image_url"}]), "messages[0].content[0].type", "image_url"),
        (CHAT, message(content="x" * 10**6), "messages", "too long: over"),
    ],
)
def test_a_bad_parameter_is_named(served, path, change, param, words):
    status, body = served.ask(GOOD | SOURCES[path] | change, path)
    assert (status, body["error"]["type"], body["error"]["param"]) == (400, "invalid_request_error", param)
    assert words in body["error"]["message"]
    assert (body["error"]["code"] == "context_length_exceeded") == ("too long" in words)


@pytest.mark.parametrize("path", [TEXT, CHAT])
def test_neutral_values_change_nothing(served, path):
    plain = GOOD | SOURCES[path]
    neutral = {name: values[0] for name, values in GenerationRequest.NEUTRAL.items()}
    neutral |= dict.fromkeys(GenerationRequest.IGNORED, True)
    neutral |= {"n": 1, "stop": None, "audio": None, "top_k": -1, "max_tokens": 3.0, "frequency_penalty": 0.0}
    from_notepad = json.dumps(plain | neutral, indent=2).replace("\n", "\r\n").encode("utf-8-sig")
    assert served.ask(from_notepad, path)[1]["choices"] == served.ask(plain, path)[1]["choices"]


@pytest.mark.parametrize(
    ("body", "path", "status", "words"),
    [
        (b"", TEXT, 400, "not valid JSON"),
        (b"{'prompt': 'a'}", TEXT, 400, "not valid JSON"),
        (b'{"prompt": "\xe9"}', TEXT, 400, "not valid JSON"),
        pytest.param(b"[" * 60_000, TEXT, 400, "not valid JSON", id="nested"),
        pytest.param(b"[],[]," * 40_000, TEXT, 400, "over 65,536 arrays", id="many arrays"),
        pytest.param({"user": "\\", "prompt": '"[{' * 40_000}, TEXT, 400, "too long", id="brackets in a string"),
        (b"[]", TEXT, 400, "must be a JSON object"),
        (b"{}", "/v1/embeddings", 404, "/v1/embeddings"),
        (None, TEXT, 405, "Method Not Allowed"),
    ],
)
def test_a_bad_body_or_route(served, body, path, status, words):
    got, answer = served.ask(body, path)
    assert (got, set(answer["error"])) == (status, {"message", "type", "param", "code"})
    assert words in answer["error"]["message"]


def test_a_large_body_is_refused_before_its_end(parrot):
    with serving(parrot, max_body_bytes=1000) as served:
        for header, value, start in (
            ("Content-Length", 1001, b""),
            ("Transfer-Encoding", "chunked", b"3e9\r\n" + b" " * 1001 + b"\r\n"),
        ):
            with served.connect() as connection:
                connection.putrequest("POST", TEXT)
                connection.putheader(header, value)
                connection.endheaders(start)
                status, body = status_and_json(connection)
            assert (status, body["error"]["message"]) == (413, "the body is over the limit of 1,000 bytes")
        assert served.ask(b" " * 10**7)[0] == 413
        assert served.ask(b'{"prompt": "a"}'.ljust(1000))[0] == 200


def test_no_depth_of_nesting_is_a_servers_error(served):
    for depth in range(900, 1001, 4):
        for field in (b"temperature", b"tools", b"stream"):
            assert served.ask(b'{"prompt": "a", "%s": %s}' % (field, b"[" * depth + b"]" * depth))[0] == 400


@pytest.mark.parametrize(
    "change",
    [{"temperature": 1e308}, {"temperature": 1e-320}, {"top_k": 10**400}, {"max_tokens": 10**400}, {"user": "\ud800"}],
    ids=lambda change: next(iter(change)),
)
def test_an_extreme_value_that_has_a_meaning_is_served(served, change):
    assert served.ask({"prompt": "a" * 98} | change)[0] == 200


def test_endless_headers_are_refused(served):
    with served.connect() as connection:
        connection.connect()
        connection.sock.sendall(b"GET /health HTTP/1.1\r\nPadding: " + b"a" * 2**16)
        assert connection.sock.recv(100).startswith(b"HTTP/1.1 400")
    assert served.ask(path="/health", Padding="a" * 60_000)[0] == 200
