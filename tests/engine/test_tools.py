"""Tools and thoughts, through `LLM.chat`, in each family's format."""

import itertools
import json
import random

import pytest

import chat_models
import tilewright as tw
import tiny_models
from chat_models import ASK, CLOCK, FAMILIES, TOOLS, WEATHER, Actor
from command_line import run
from tilewright.engine.reply_parser import ReplyParser

PARIS, ROME = ("weather", '{"city": "Paris"}'), ("weather", '{"city":"Rome"}')
STRICT = [{"type": "function", "function": WEATHER["function"] | {"strict": True}}, CLOCK]


@pytest.fixture(scope="module")
def actors(tmp_path_factory):
    return {name: Actor(tmp_path_factory.mktemp(name), family) for name, family in FAMILIES.items()}


@pytest.fixture(params=FAMILIES)
def actor(request, actors):
    return actors[request.param]


@pytest.fixture(params=["qwen", "spelled"])
def thinker(request, actors):
    return actors[request.param]


def calls_of(completion):
    return [(call.name, call.arguments) for call in completion.tool_calls]


def allowed(mode, *tools):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(tools)}}


def after_calls(*calls, result="Sunny"):
    made = [tw.ToolCall(f"call_{index}", *call) for index, call in enumerate(calls)]
    results = [{"role": "tool", "tool_call_id": call.id, "content": result} for call in made]
    return [*ASK, {"role": "assistant", "content": None, "tool_calls": [call.as_json() for call in made]}, *results]


@pytest.mark.parametrize(
    "options", [{}, {"tool_choice": "required"}, {"tools": STRICT}], ids=["auto", "required", "strict"]
)
def test_calls_are_read(actor, options):
    calls = [PARIS, ("clock", "{}"), ROME]
    done = actor.answer(actor.family.calls(*calls), **{"tools": TOOLS} | options)
    assert (done.text, calls_of(done), done.finish_reason) == ("", calls, "tool_calls")
    assert len({call.id for call in done.tool_calls}) == 3
    assert "Today's." in actor.prompt


@pytest.mark.parametrize("tools", [TOOLS, STRICT], ids=["loose", "strict"])
def test_content_beside_calls(actor, tools):
    done = actor.answer(" Just <b>text</b> {}\n", tools=tools)
    assert (done.text, done.tool_calls, done.finish_reason) == (" Just <b>text</b> {}\n", [], "stop")
    start = "".join(actor.family.special) * (actor.family is FAMILIES["llama"])
    if not (start and tools is STRICT):
        done = actor.answer("I will look.\n", start, actor.family.calls(PARIS), tools=tools)
        assert (done.text, calls_of(done)) == ("I will look.", [PARIS])


@pytest.mark.parametrize(
    "call", [("weather", '{"city": "Par'), ("weather", "[1]"), ("weather", '{"a": NaN}'), ("other", "{}"), ("", "")]
)
def test_a_broken_call_stays_content(actor, call):
    text = actor.family.calls(call) + " and so on"
    done = actor.answer(text, tools=TOOLS)
    assert (done.text, done.tool_calls, done.finish_reason) == (actor.answer(text).text, [], "stop")
    assert done.text.endswith(" and so on")


def test_a_call_that_is_cut_off_stays_content(actor):
    text = actor.family.calls(PARIS)
    params = {"max_tokens": len(actor.backend.encode(text[: text.index("ris")]).ids)}
    done = actor.answer(text, tools=TOOLS, tool_choice="required", params=params)
    assert (done.text[-3:], done.tool_calls, done.finish_reason) == ('"Pa', [], "length")


@pytest.mark.parametrize(
    ("family", "text", "content", "calls"),
    [
        ("qwen", '<tool_call>{"arguments": {"city": "Paris"}, "name": "weather"}</tool_call>', "", [PARIS]),
        ("qwen", '<tool_call>{"name":"clock"}', "", [("clock", "{}")]),
        (
            "qwen",
            'Use <tool_call>. <tool_call>{"name":"clock"}</tool_call> Done',
            "Use <tool_call>.  Done",
            [("clock", "{}")],
        ),
        ("qwen", '<tool_call>{"name":"clock"} or not', '<tool_call>{"name":"clock"} or not', []),
        ("llama", '<|python_tag|>{"name": "weather", "arguments": {"city": "Paris"}}', "", [PARIS]),
        ("llama", '{"name": "Ann", "parameters": {}}', '{"name": "Ann", "parameters": {}}', []),
        ("mistral", '[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{"city": "Paris"}', "", [PARIS]),
        ("mistral-list", '[TOOL_CALLS] [{"name": "clock", "arguments": {}, "id": "a1"}]', "", [("clock", "{}")]),
    ],
)
def test_other_ways_to_write_a_call(actors, family, text, content, calls):
    done = actors[family].answer(text, tools=TOOLS)
    assert (done.text, calls_of(done)) == (content, calls)


def test_arguments_are_passed_on_as_written(thinker):
    call = ("weather", '{"a": 1e999, "b": 0.10, "c": "</tool_call><think>é\\u00e9}"}')
    assert calls_of(thinker.answer(thinker.family.calls(call, ROME), tools=TOOLS)) == [call, ROME]


@pytest.mark.parametrize("stop", ["</tool_call>", "call>\n<", "never"])
def test_a_stop_string_at_the_end_of_a_call(thinker, stop):
    done = thinker.answer(thinker.family.calls(PARIS, ROME), tools=TOOLS, params={"stop": stop})
    assert (done.text, calls_of(done)) == ("", [PARIS, ROME][: 1 + (stop == "never")])


def test_a_marker_that_the_model_only_spells_is_text(actors):
    actor = actors["qwen"]
    quoted = actor.family.calls(PARIS)
    done = actor.answer("<think>", actor.letters("a</think>"), "</think>", actor.letters(quoted), tools=TOOLS)
    assert (done.reasoning, done.text, done.tool_calls) == ("a</think>", quoted, [])


@pytest.mark.parametrize(
    ("options", "calls"),
    [
        ({"tool_choice": "required"}, []),
        ({"tool_choice": "required"}, [("weather", "{}")]),
        ({"tool_choice": "required", "parallel_tool_calls": False}, [PARIS, ROME]),
        ({"tool_choice": CLOCK}, [PARIS]),
        ({"tool_choice": CLOCK}, [("clock", '{"made_up": 1}')]),
        ({"tool_choice": WEATHER}, [PARIS, ROME]),
        ({"tool_choice": allowed("auto", CLOCK)}, [PARIS]),
        ({"tool_choice": allowed("required", CLOCK)}, []),
        ({"tools": STRICT}, [("weather", '{"city": 3}')]),
    ],
)
def test_the_grammar_forbids(actor, options, calls):
    with pytest.raises(ValueError, match="the grammar forbids"):
        actor.answer(actor.family.calls(*calls) if calls else "No", **{"tools": TOOLS} | options)


def test_choices_that_leave_room(actor):
    two = actor.family.calls(PARIS, ROME)
    assert calls_of(actor.answer(two, tools=TOOLS, parallel_tool_calls=False)) == [PARIS]
    assert calls_of(actor.answer(two, tools=TOOLS, tool_choice=allowed("auto", WEATHER))) == [PARIS, ROME]
    assert actor.answer("No", tools=TOOLS, tool_choice=allowed("auto", WEATHER)).text == "No"
    assert actor.answer(two, tools=TOOLS, tool_choice="none") == actor.answer(two)
    person = {"json_schema": {"properties": {"name": {"type": "string"}}, "additionalProperties": False}}
    assert calls_of(actor.answer(two, tools=TOOLS, params=person)) == [PARIS, ROME]
    assert actor.answer('{"name": "Ann"}', tools=TOOLS, params=person).text == '{"name": "Ann"}'


@pytest.mark.parametrize("name", [*FAMILIES, "none"])
def test_a_required_call_is_valid_with_random_weights(tmp_path, name):
    family, template = FAMILIES.get(name, FAMILIES["spelled"]), None if name in FAMILIES else tiny_models.TEMPLATE
    with tw.LLM(chat_models.save(tmp_path, family, template), device="cpu") as llm:
        params = tw.SamplingParams(max_tokens=300, seed=0, n=3, logit_bias=dict.fromkeys(range(256, 288), 10))
        for done in llm.chat(ASK, params, TOOLS, WEATHER, {"enable_thinking": False}):
            ((called, arguments),) = calls_of(done)
            assert (called, list(json.loads(arguments)), done.text) == ("weather", ["city"], "")


def test_only_a_strict_tool_must_be_enforced_in_full(actors):
    function = {"name": "a", "parameters": {"properties": {"b": {"type": "array", "uniqueItems": True}}}}
    actor, call = actors["qwen"], ("a", '{"b": [1, 1]}')
    assert calls_of(actor.answer(actor.family.calls(call), tools=[{"function": function}], tool_choice="required")) == [
        call
    ]
    with pytest.raises(ValueError, match="uniqueItems"):
        actor.llm.chat(ASK, tools=[{"function": function | {"strict": True}}])


def test_the_commands_keep_thoughts_and_calls_apart(tmp_path, monkeypatch):
    actor, prompts = Actor(tmp_path, FAMILIES["qwen"]), tmp_path / "prompts.jsonl"
    monkeypatch.setattr("tilewright.engine.llm.Engine", lambda settings: actor.engine)
    monkeypatch.setattr(actor.engine, "close", lambda: None)
    actor.will_write("Hm</think>\n\nYes")
    done = run("generate", "Hi", "--template-kwargs", '{"opens": true}')
    assert (done.out, done.err[:4]) == ("Yes\n", "Hm\n\n")
    actor.will_write("<think>Hm</think>", actor.family.calls(PARIS))
    prompts.write_text(json.dumps({"messages": ASK, "tools": TOOLS}))
    record = json.loads(run("generate", "--prompts", str(prompts)).out)
    assert (record["reasoning"], record["tool_calls"][0]["function"]["arguments"]) == ("Hm", PARIS[1])


def test_calls_and_results_in_the_history(actor):
    text = actor.text_of(actor.llm.encode_chat(after_calls(PARIS, ROME), tools=TOOLS))
    assert [text.count(part) for part in ('{"city": "Paris"}', '{"city": "Rome"}', "Sunny")] == [1, 1, 2]


def test_nothing_about_a_tool_can_forge_a_marker(actor):
    def markers(text):
        parameters = {"properties": {text: {"enum": [text]}}}
        tools = [{"function": {"name": text, "description": text, "parameters": parameters}}]
        messages = after_calls((text, json.dumps({text: text}).replace("<", "\\u003c")), result=text)
        messages[1]["reasoning_content"] = text
        ids = actor.llm.encode_chat(messages, tools=tools, template_kwargs={"mood": text})
        assert actor.text_of(ids).count(text) >= 8
        return [id_ for id_ in ids if id_ >= 256]

    assert markers("".join(["<end><turn>", *actor.family.special, *actor.family.added])) == markers("harmless")


def test_a_template_that_knows_no_tools(tmp_path):
    actor = Actor(tmp_path, FAMILIES["spelled"], tiny_models.TEMPLATE)
    with pytest.raises(ValueError, match="leaves the tools out"):
        actor.llm.chat(ASK, tools=TOOLS)
    assert (
        actor.answer("<think>a</think>", messages=after_calls(PARIS), tools=TOOLS, tool_choice="none").reasoning is None
    )
    assert actor.prompt == f"[user]Hi[assistant]{actor.family.calls(PARIS)}[tool]Sunny>"


@pytest.mark.parametrize(
    ("template", "messages", "words"),
    [
        (
            "{{ tools }}{% for m in messages if m.role != 'tool' %}{{ m }}{% endfor %}",
            after_calls(PARIS),
            "results out",
        ),
        ("{{ tools }}{% for m in messages for_calls", ASK, "not supported"),
    ],
)
def test_a_template_that_cannot_serve(tmp_path, template, messages, words):
    foreign = "%}{% for c in m.tool_calls %}<tool_call><call={{ c.function.name }}>{% endfor %}{% endfor %}"
    with pytest.raises(ValueError, match=words):
        Actor(tmp_path, FAMILIES["qwen"], template.replace("for_calls", foreign)).llm.chat(messages, tools=TOOLS)


def test_a_template_of_its_own_for_tools(tmp_path):
    actor = Actor(tmp_path, FAMILIES["qwen"], {"default": tiny_models.TEMPLATE, "tool_use": chat_models.HERMES})
    assert calls_of(actor.answer(actor.family.calls(PARIS), tools=TOOLS)) == [PARIS]
    assert actor.text_of(actor.llm.encode_chat(ASK)) == "[user]Hi>"


def test_another_chat_template(tmp_path):
    folder, path = chat_models.save(tmp_path, FAMILIES["qwen"]), tmp_path / "other.jinja"
    path.write_bytes("é\r\n{{ messages[0].content }}\r\n".encode("utf-8-sig"))
    for chosen in (path, str(path), "é\n{{ messages[0].content }}"):
        llm = tw.LLM(folder, device="cpu", chat_template=chosen)
        assert llm.encode_chat(ASK) == llm._engine.tokenizer.encode("é\nHi")
    for chosen, words in (("missing.jinja", "No such file"), ("{% if %}", "Expected an expression")):
        with pytest.raises(ValueError, match=words):
            tw.LLM(folder, device="cpu", chat_template=chosen)


@pytest.mark.parametrize(
    ("text", "switches", "reasoning", "content"),
    [
        ("\n<think>\nHm, <b>.\n</think>\n\n  Yes</think>", {}, "Hm, <b>.", "  Yes</think>"),
        ("Hm.\n</think>\n\nYes", {"opens": True}, "Hm.", "Yes"),
        ("Hm, and on </", {"opens": True}, "Hm, and on </", ""),
        ("<think>\n\n</think>\n\nYes", {}, None, "Yes"),
        (" <th> <think>a</think>", {}, None, " <th> <think>a</think>"),
        ("<think>a</think>", {"enable_thinking": False}, None, "<think>a</think>"),
        ("<think>a</think>", {"reasoning_effort": "none"}, None, "<think>a</think>"),
    ],
)
def test_a_thought_is_kept_apart(thinker, text, switches, reasoning, content):
    done = thinker.answer(text, template_kwargs=switches)
    assert (done.reasoning, done.text) == (reasoning, content)
    prompt = thinker.llm.encode_chat(ASK, template_kwargs=switches)
    assert "".join(thinker.llm.stream(prompt)) == content
    assert thinker.llm.generate([list(prompt)])[0].text == text, "a raw prompt has no reply to take apart"


def test_a_thought_between_special_tokens(actors):
    done = actors["mistral"].answer("[THINK]Hm[/THINK]Yes")
    assert (done.reasoning, done.text) == ("Hm", "Yes")


@pytest.mark.parametrize(("start", "switches"), [("<think>", {}), ("", {"opens": True})])
def test_a_grammar_binds_the_answer_and_not_the_thought(thinker, start, switches):
    thought, options = f"{start}Hm {{\n</think>\n\n", {"template_kwargs": switches}
    done = thinker.answer(thought, "\n a", params={"choices": ["\n a", "b"]}, **options)
    assert (done.reasoning, done.text) == ("Hm {", "\n a")
    done = thinker.answer(thought, thinker.family.calls(PARIS), tools=TOOLS, tool_choice="required", **options)
    assert (done.reasoning, done.text, calls_of(done)) == ("Hm {", "", [PARIS])
    for wrong in (thought + "c", start + "b"):
        with pytest.raises(ValueError, match="the grammar forbids"):
            thinker.answer(wrong, params={"choices": ["b"]}, **options)


def test_the_last_message_can_be_continued(thinker):
    done = thinker.answer(
        " two", messages=[*ASK, {"role": "assistant", "content": "One<end>"}], continue_final_message=True
    )
    assert (thinker.prompt.endswith("assistant One<end>"), done.text) == (True, " two")
    assert thinker.llm.encode_chat(ASK, continue_final_message=True).count(tiny_models.EOS) == 0


def test_a_list_of_conversations_and_a_reply_sent_back(thinker):
    text = f"<think>Hm</think>So{thinker.family.calls(PARIS)}"
    first, second = thinker.answer(text, messages=[ASK, ASK * 2], tools=TOOLS)
    assert first == second
    thinker.answer("", messages=[*ASK, first.message], tools=TOOLS)
    assert text.replace("\n", "") in thinker.prompt


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tools": WEATHER}, "must be a list"),
        ({"tools": [WEATHER["function"]]}, r"tools\[0\] must be like"),
        ({"tools": [{"function": {"name": "a b"}}]}, "no space"),
        ({"tools": [CLOCK, CLOCK]}, "two tools"),
        ({"tools": [{"function": {"name": "a", "parameters": {"type": "string"}}}]}, "of an object"),
        ({"tools": [CLOCK], "tool_choice": WEATHER}, "not among the tools"),
        ({"tools": [CLOCK], "tool_choice": "clock"}, "none, auto, required"),
        ({"tool_choice": "required"}, "no tool to call"),
        ({"template_kwargs": {"eos_token": "<turn>"}}, "eos_token cannot be set"),
        ({"template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template cannot be set"),
        ({"messages": after_calls(("clock", "{"))}, "not valid JSON"),
        ({"messages": after_calls(("clock", "[" * 10**5))}, "nested too deeply"),
    ],
)
def test_what_is_wrong_is_named(actors, options, words):
    with pytest.raises(ValueError, match=words):
        actors["qwen"].llm.chat(**{"messages": ASK} | options)


@pytest.mark.parametrize("switch", ["continue_final_message", "parallel_tool_calls"])
def test_a_switch_is_a_bool(actors, switch):
    with pytest.raises(TypeError, match=f"{switch} is 'no'"):
        actors["qwen"].llm.chat(ASK, **{switch: "no"})


@pytest.mark.parametrize("opens", [False, True])
def test_any_cut_of_the_stream_gives_the_same_reply(actor, opens):
    form, family = actor.llm.encode_chat(ASK, tools=TOOLS, template_kwargs={"opens": opens}).reply, actor.family
    spellings = {id_: actor.text_of([id_]) for id_ in form.dialect.marks}
    whole = [family.calls(PARIS), family.calls(ROME, ("clock", '{"a": "</tool_call>]"}')), "<think>", "</think>"]
    words = [*whole * 3, *family.special, "<tool_call>", "</tool_call>", *' \n\n<{}]";aé']
    draw, with_calls = random.Random(0), 0

    def parsed(pieces):
        parser = ReplyParser(form, spellings)
        content = "".join(map(parser.feed, pieces)) + parser.feed("", is_last=True)
        return "".join(parser.thoughts), content, [(call.name, call.arguments) for call in parser.calls]

    for _ in range(300):
        parts = [word[: draw.choice([None, None, None, draw.randrange(70)])] for word in draw.choices(words, k=6)]
        plain = text = "".join(parts)
        for id_, mark in form.dialect.marks.items():
            text = text.replace(spellings[id_], mark)
        cuts = [0, *sorted(draw.choices(range(len(text) + 1), k=4)), None]
        thought, content, calls = expected = parsed([text])
        assert parsed(text) == parsed([text[a:b] for a, b in itertools.pairwise(cuts)]) == expected
        with_calls += bool(calls)
        assert calls or thought or "think>" in plain or "THINK]" in plain or form.thought == "open" or content == plain
    assert with_calls > 20
