"""The official client against a real server, which must answer as `LLM` does."""

import openai
import pytest

import tilewright as tw
from serve.harness import NAME, events_of, serving

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as the client calls /v1/completions
MESSAGES = [{"role": "system", "content": "Be\nbrief"}, {"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def client(served):
    with served.client() as client:
        yield client


def test_models(client):
    assert [model.id for model in client.models.list()] == [NAME]
    assert client.models.retrieve(NAME).max_model_len == 100
    with pytest.raises(openai.NotFoundError, match="tiny/other"):
        client.models.retrieve("tiny/other")
    with pytest.raises(openai.NotFoundError, match="gpt"):
        client.chat.completions.create(model="gpt", messages=MESSAGES)


@pytest.mark.parametrize("extra", [{"top_k": 3}, {"min_p": 0.5}, {"top_p": 0.3}, {"temperature": 0}])
def test_a_completion(client, llm, extra):
    (expected,) = llm.generate("Hello", tw.SamplingParams(max_tokens=16, seed=5, ignore_eos=True, **extra))
    request = {"model": NAME, "prompt": "Hello", "seed": 5, "extra_body": extra | {"ignore_eos": True}}
    whole = client.completions.create(**request)
    assert (whole.object, whole.model) == ("text_completion", NAME)
    assert (whole.choices[0].text, whole.choices[0].finish_reason) == (expected.text, "length")
    counts = {"prompt_tokens": 5, "completion_tokens": 16, "total_tokens": 21}
    assert whole.usage.to_dict() == counts | {"prompt_tokens_details": {"cached_tokens": 0}}

    *chunks, last = client.completions.create(**request, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected.text
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert (last.choices, last.usage) == ([], whole.usage)


def test_a_chat(client, llm):
    expected = llm.chat(MESSAGES, tw.SamplingParams(max_tokens=20, seed=1))
    parts = [{"type": "text", "text": "Be"}, {"type": "text", "text": "brief"}]
    for messages, limit in (
        (MESSAGES, "max_tokens"),
        ([{"role": "developer", "content": parts}, MESSAGES[1]], "max_completion_tokens"),
    ):
        request = {"model": NAME, "messages": messages, "seed": 1, "user": "me", limit: 20}
        (choice,) = client.chat.completions.create(**request).choices
        with client.chat.completions.stream(**request) as stream:
            stream.until_done()
            (streamed,) = stream.current_completion_snapshot.choices
        for got in (choice, streamed):
            assert (got.message.role, got.message.content) == ("assistant", expected.text)
            assert got.finish_reason == expected.finish_reason
    sent_back = [*MESSAGES, choice.message.model_dump(), MESSAGES[1]]
    assert client.chat.completions.create(model=NAME, messages=sent_back, max_tokens=1).usage.completion_tokens == 1


def test_a_chat_goes_on_to_the_end_of_the_context(client):
    whole = client.chat.completions.create(model=NAME, messages=MESSAGES, extra_body={"ignore_eos": True})
    assert (whole.usage.total_tokens, whole.choices[0].finish_reason) == (100, "length")


@pytest.mark.parametrize("prompts", [["a", "bc"], [[1], [2, 3]]])
def test_several_choices_of_several_prompts(client, llm, prompts):
    params = [tw.SamplingParams(max_tokens=8, seed=seed) for seed in (7, 8)]
    expected = [done.text for prompt in prompts for done in llm.generate([prompt] * 2, params)]
    request = {"model": NAME, "prompt": prompts, "n": 2, "seed": 7, "max_tokens": 8}
    whole = client.completions.create(**request)
    assert [(choice.index, choice.text) for choice in whole.choices] == list(enumerate(expected))
    assert whole.usage.prompt_tokens == 3
    texts = [""] * 4
    for chunk in client.completions.create(**request, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == expected


def test_the_log_probabilities_of_a_completion(client, llm):
    (expected,) = llm.generate("Hi", tw.SamplingParams(max_tokens=9, temperature=0, top_logprobs=3))
    request = {"model": NAME, "prompt": "Hi", "max_tokens": 9, "temperature": 0}
    got = client.completions.create(**request, logprobs=3).choices[0].logprobs
    assert got.token_logprobs == expected.logprobs
    assert [list(top.values()) for top in got.top_logprobs] == [list(top.values()) for top in expected.top_logprobs]
    assert [next(iter(top)) for top in got.top_logprobs] == got.tokens
    chunks = [chunk.choices[0].logprobs for chunk in client.completions.create(**request, logprobs=0, stream=True)]
    only_chosen = [top for chunk in chunks if chunk for top in chunk.top_logprobs]
    assert only_chosen == [{token: logprob} for token, logprob in zip(got.tokens, got.token_logprobs, strict=True)]


def test_the_log_probabilities_of_a_chat(client, llm):
    expected = llm.chat(MESSAGES, tw.SamplingParams(max_tokens=9, seed=2, top_logprobs=2))
    request = {"model": NAME, "messages": MESSAGES, "max_tokens": 9, "seed": 2, "logprobs": True, "top_logprobs": 2}
    got = client.chat.completions.create(**request).choices[0].logprobs.content
    assert [entry.logprob for entry in got] == expected.logprobs
    likeliest = [[top.logprob for top in entry.top_logprobs] for entry in got]
    assert likeliest == [list(top.values()) for top in expected.top_logprobs]
    chunks = [chunk.choices[0].logprobs for chunk in client.chat.completions.create(**request, stream=True)]
    assert [entry for chunk in chunks if chunk for entry in chunk.content] == got


def test_tokens_that_are_parts_of_characters(echo):
    with echo.client() as client:
        request = {"model": NAME, "messages": [{"role": "user", "content": "é😀\u2028"}], "max_tokens": 15}
        (choice,) = client.chat.completions.create(**request, logprobs=True).choices
        joined = b"".join(bytes(entry.bytes) for entry in choice.logprobs.content)
        assert joined.decode() == choice.message.content == "[user]é😀\u2028"
        chunks = client.chat.completions.create(**request, stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == choice.message.content
        got = client.completions.create(model=NAME, prompt="aéb", max_tokens=4, logprobs=0).choices[0].logprobs
        assert (got.tokens, got.text_offset) == (["a", r"bytes:\xc3", r"bytes:\xa9", "b"], [0, 1, 1, 2])


def test_of_two_tokens_with_one_name_the_likelier_is_listed(parrot):
    parrot.tokenizer.token_bytes = lambda token: b"."
    with serving(parrot) as served, served.client() as client:
        got = client.completions.create(model=NAME, prompt="a", max_tokens=1, logprobs=20).choices[0].logprobs
    assert got.top_logprobs == [{".": -1.0}]


@pytest.mark.parametrize(
    ("prompt", "stop", "text", "tokens"),
    [("one two three", "o t", "one tw", 9), ("one two three", ["ee", "tx"], "one two thr", 13), ("a<end>", [], "a", 2)],
)
def test_stopping(echo, prompt, stop, text, tokens):
    with echo.client() as client:
        request = {"model": NAME, "prompt": prompt, "stop": stop, "max_tokens": 10**6}
        whole = client.completions.create(**request)
        assert (whole.choices[0].text, whole.choices[0].finish_reason) == (text, "stop")
        assert whole.usage.completion_tokens == tokens
        assert "".join(chunk.choices[0].text for chunk in client.completions.create(**request, stream=True)) == text
        echo.wait_for_idle()


def test_a_stream_as_it_is_on_the_wire(served):
    with served.sending({"prompt": "a", "stream": True, "max_tokens": 2}) as connection:
        response = connection.getresponse()
        assert response.getheader("content-type").startswith("text/event-stream")
        *chunks, last = events_of(response)
    assert last == "[DONE]"
    assert not any("usage" in chunk for chunk in chunks)


def test_an_api_key(parrot):
    with serving(parrot, api_keys=("secret\n",)) as served:
        with served.client("secret") as client:
            assert client.completions.create(model=NAME, prompt="ab", max_tokens=3).choices[0].text == "aba"
        with served.client("secre") as client, pytest.raises(openai.AuthenticationError):
            client.completions.create(model=NAME, prompt="ab")
        for path in ("/v1/models", f"/v1/models/{NAME}", "/metrics"):
            assert served.ask(path=path)[0] == served.ask(path=path, Authorization="Bearer sécret")[0] == 401
        assert served.ask({"messages": MESSAGES}, "/v1/chat/completions")[0] == 401
        assert served.ask(path="/health") == (200, {"status": "ok"})
