"""The formats of the later families. Each template here is a small one that writes calls as the family's does."""

import json
import random

import pytest

import chat_models
import tilewright as tw
from chat_models import ASK, CLOCK, TOOLS, WEATHER, Actor, Family
from tilewright.engine.reply_parser import ReplyParser


def template(calls="", head="{{ tools | tojson if tools }}"):
    turn = "<turn>{{ m.role }} {{ m.content }}{{ m.tools }}{% if m.tool_calls %}" + calls + "{% endif %}<end>"
    return head + "{% for m in messages %}" + turn + "{% endfor %}<turn>assistant "


def each_call(start, pair, end):
    pairs = "{% for key, value in c.function.arguments.items() %}" + pair + "{% endfor %}" if pair else ""
    return "{% for c in m.tool_calls %}" + start.replace("NAME", "{{ c.function.name }}") + pairs + end + "{% endfor %}"


def family(source, *markers):
    return Family(source, markers, (), "", "")


BEGIN, CALL, SEP, CALL_END, END = DEEPSEEK = tuple(
    f"<\uff5ctool\u2581{name}\uff5c>".replace(" ", "\u2581")
    for name in ("calls begin", "call begin", "sep", "call end", "calls end")
)
Q, TEXT = '<|"|>', "{{ c.function.arguments + '' }}"
FAMILIES = {
    "granite": family(template(head="{{ tools | tojson }} <|tool_call|>"), "<|tool_call|>"),
    "phi4": family(template(head="{{ '<|/tool|>' if false }}"), "<|tool_call|>", "<|/tool_call|>"),
    "qwen3.5": family(
        template(
            each_call(
                "<tool_call><function=NAME>", "<parameter={{ key }}>{{ value }}</parameter>", "</function></tool_call>"
            )
        ),
        *("<tool_call>", "</tool_call>"),
    ),
    "glm4": family(
        template(
            each_call(
                "<tool_call>NAME", "<arg_key>{{ key }}</arg_key><arg_value>{{ value }}</arg_value>", "</tool_call>"
            )
        ),
        *("<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    ),
    "gemma4": family(
        template(each_call("<|tool_call>call:NAME{{ '{' }}", "{{ key }}:" + Q + "{{ value }}" + Q, "}<tool_call|>")),
        *("<|tool_call>", "<tool_call|>", Q, "<|channel>", "<channel|>"),
    ),
    "olmo3": family(
        template(each_call("<function_calls>NAME(", "{{ key }}={{ value | tojson }}", ")</function_calls>")),
        *("<function_calls>", "</function_calls>"),
    ),
    "deepseek-v3": family(
        template(BEGIN + each_call(f"{CALL}function{SEP}NAME ```json {TEXT}```", "", CALL_END) + END, ""), *DEEPSEEK
    ),
    "deepseek-v3.1": family(template(BEGIN + each_call(f"{CALL}NAME{SEP}{TEXT}", "", CALL_END) + END, ""), *DEEPSEEK),
}
STOP = {"type": "object", "properties": {"at": {"type": "array", "items": {"type": ["string", "number"]}}}}
PLAN = {
    "type": "object",
    "properties": {
        "code": {"type": "string"},
        "days": {"type": "integer"},
        "fast": {"type": "boolean"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "stop": {"$ref": "#/$defs/stop"},
        "unused": {"type": "string"},
    },
    "required": ["days"],
    "$defs": {"stop": STOP},
}
TRIP = [{"type": "function", "function": {"name": "trip", "parameters": PLAN}}, CLOCK]
ARGUMENTS = {"code": "075", "days": 3, "fast": False, "note": ' "é"\n<b>', "stop": {"at": [1.5, "a, b"]}}
JSON, NOTE, AT = json.dumps(ARGUMENTS, ensure_ascii=False), ARGUMENTS["note"], json.dumps(ARGUMENTS["stop"])
LISTED = f'<|tool_call|>[{{"name": "trip", "arguments": {JSON}}}, {{"name": "clock", "arguments": {{}}}}]'
BARE = {"code": "075", "days": "3", "fast": "False", "note": NOTE, "stop": AT}.items()
REPLIES = {
    "granite": LISTED,
    "phi4": f"{LISTED}<|/tool_call|>",
    "qwen3.5": "<tool_call>\n<function=trip>\n"
    + "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in BARE)
    + "</function>\n</tool_call>\n<tool_call>\n<function=clock>\n</function>\n</tool_call>",
    "glm4": "<tool_call>trip"
    + "".join(f"<arg_key>{key}</arg_key><arg_value>{value}</arg_value>" for key, value in BARE)
    + "</tool_call><tool_call>clock</tool_call>",
    "gemma4": f"<|tool_call>call:trip{{code:{Q}075{Q},days:3,fast:false,note:{Q}{NOTE}{Q},stop:{{at:[1.5,{Q}a, b{Q}]}}"
    "}<tool_call|><|tool_call>call:clock{}<tool_call|>",
    "olmo3": f'<function_calls>trip(code="075", days=3, fast=False, note={json.dumps(NOTE, ensure_ascii=False)}, '
    f"stop={AT})\nclock()</function_calls>",
    "deepseek-v3": f"{BEGIN}{CALL}function{SEP}trip\n```json\n{JSON}\n```{CALL_END}\n"
    f"{CALL}function{SEP}clock\n```json\n{{}}\n```{CALL_END}{END}",
    "deepseek-v3.1": f"{BEGIN}{CALL}trip{SEP}{JSON}{CALL_END}{CALL}clock{SEP}{{}}{CALL_END}{END}",
}
every_format = pytest.mark.parametrize("name", FAMILIES)
with_pairs = pytest.mark.parametrize("name", ["qwen3.5", "glm4", "gemma4", "olmo3"])


@pytest.fixture(scope="module")
def actors(tmp_path_factory):
    families = FAMILIES | {"harmony": chat_models.HARMONY}
    return {name: Actor(tmp_path_factory.mktemp("chat"), each) for name, each in families.items()}


def calls_of(reply):
    return [(call.name, json.loads(call.arguments)) for call in reply.tool_calls]


@every_format
@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_calls_are_read_with_the_types_that_the_schema_gives(actors, name, tool_choice):
    reply = actors[name].answer(REPLIES[name], tools=TRIP, tool_choice=tool_choice)
    assert (reply.text, calls_of(reply)) == ("", [("trip", ARGUMENTS), ("clock", {})])
    assert '"days"' in actors[name].prompt


@every_format
def test_calls_go_back_with_the_formats_tokens_and_arguments_forge_none(actors, name):
    actor, markers = actors[name], "".join(FAMILIES[name].special)

    def marker_ids(text):
        call = tw.ToolCall("1", "weather", json.dumps({"city": text})).as_json()
        ids = actor.llm.encode_chat([*ASK, {"role": "assistant", "content": text, "tool_calls": [call]}], tools=TOOLS)
        return [id_ for id_ in ids[len(actor.llm.encode_chat(ASK, tools=TOOLS)) :] if id_ > 257]

    assert marker_ids(markers) == marker_ids("Rome")
    assert marker_ids("Rome")[0] == actor.backend.token_to_id(FAMILIES[name].special[0])


@every_format
@pytest.mark.parametrize(("right", "wrong"), [("3", "3.5"), ("days", "weeks"), ("1.5", "null"), ("trip", "clock")])
def test_the_grammar_holds_arguments_to_the_schema(actors, name, right, wrong):
    with pytest.raises(ValueError, match="the grammar forbids"):
        actors[name].answer(REPLIES[name].replace(right, wrong), tools=TRIP, tool_choice="required")


@every_format
def test_a_call_that_is_cut_off_or_names_no_tool_stays_content(actors, name):
    actor, whole = actors[name], REPLIES[name]
    for text, tools in ((whole[: whole.index("a, b")], TRIP), (whole, [WEATHER])):
        reply = actor.answer(text, tools=tools)
        assert (reply.text, reply.tool_calls) == (actor.answer(text).text, [])


@with_pairs
def test_a_required_call_is_valid_with_random_weights(tmp_path, name):
    listed = {"a": {"type": "string", "pattern": "^[a-c]{2}$"}, "b": {"enum": ["x", "y"]}, "c": {"type": "boolean"}}
    listed["d"] = {"type": "string", "minLength": 1, "maxLength": 3}
    function = {"name": "f", "strict": True, "parameters": {"properties": listed, "required": ["a", "d"]}}
    tool = {"type": "function", "function": function}
    with tw.LLM(chat_models.save(tmp_path, FAMILIES[name]), device="cpu") as llm:
        params = tw.SamplingParams(
            max_tokens=300, seed=0, n=6, temperature=3, logit_bias=dict.fromkeys(range(256, 288), 15)
        )
        for reply in llm.chat(ASK, params, [tool], tool):
            ((_, arguments),) = calls_of(reply)
            assert (len(arguments["a"]), set(arguments["a"]) - set("abc"), arguments.get("b", "x") in "xy") == (
                2,
                set(),
                True,
            )
            assert isinstance(arguments.get("c", True), bool)
            assert 1 <= len(arguments["d"]) <= 3


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"type": "string", "format": "date"}, "has format"),
        ({"type": "string", "maxLength": "3"}, "no valid JSON Schema"),
    ],
)
def test_what_a_strict_tool_cannot_be_held_to_is_named(actors, schema, words):
    function = {"name": "f", "strict": True, "parameters": {"properties": {"a": schema}}}
    with pytest.raises(ValueError, match=words):
        actors["glm4"].llm.chat(ASK, tools=[{"function": function}])


def test_pythons_literals_are_read(actors):
    text = r"<function_calls>trip(days=1e999, note='it\'s', stop={'at': [None, True]})</function_calls>"
    (call,) = actors["olmo3"].answer(text, tools=TRIP).tool_calls
    assert call.arguments == """{"days": 1e999, "note": "it's", "stop": {"at": [null, true]}}"""


def test_granite_may_spell_another_marker_than_its_template_asks_for(actors):
    strict = [{"function": TRIP[0]["function"] | {"strict": True}}, CLOCK]
    text = "So. " + REPLIES["granite"].replace("<|tool_call|>", "<tool_call>")
    for tools in (TRIP, strict):
        assert calls_of(actors["granite"].answer(text, tools=tools)) == [("trip", ARGUMENTS), ("clock", {})]
    with pytest.raises(ValueError, match="the grammar forbids"):
        actors["granite"].answer(text.replace("days", "weeks"), tools=strict)


def test_gemmas_thought(actors):
    reply = actors["gemma4"].answer("<|channel>thought\nHm.\n<channel|>Yes")
    assert (reply.reasoning, reply.text) == ("Hm.", "Yes")


@pytest.mark.parametrize(
    ("written", "text"),
    [("<think>Hm</think>\n<response> Yes\n</response>", "Yes"), ("<think>Hm</think>No </response>", "No </response>")],
)
def test_granites_answer_loses_its_tags(tmp_path, written, text):
    actor = Actor(tmp_path, family(template(head="Use <think></think>, then <response></response>.")))
    reply = actor.answer(written)
    assert (reply.reasoning, reply.text, "".join(actor.llm.stream(actor.llm.encode_chat(ASK)))) == ("Hm", text, text)


def message(channel, text, header=""):
    return f"{header}<|channel|>{channel}<|message|>{text}"


NEXT = "<|end|><|start|>assistant"
THOUGHT, PARIS = message("analysis", "Hm.") + NEXT, [("weather", {"city": "Paris"})]
WEATHER_CALL = message("commentary to=functions.weather <|constrain|>json", '{"city": "Paris"}')
HARMONY_REPLIES = [
    (THOUGHT + message("final", " Yes\n"), "Hm.", " Yes\n", []),
    (THOUGHT + THOUGHT + message("final <|constrain|>json", "{}"), "Hm.\n\nHm.", "{}", []),
    (THOUGHT + WEATHER_CALL, "Hm.", "", PARIS),
    (message("commentary json", '{"city":"Paris"}', " to=functions.weather"), None, "", PARIS),
    (THOUGHT + message("commentary", "I will look.") + NEXT + WEATHER_CALL, "Hm.", "I will look.", PARIS),
    (WEATHER_CALL[:-2], None, '{"city": "Paris', []),
    (WEATHER_CALL.replace("weather", "other"), None, '{"city": "Paris"}', []),
    (THOUGHT + "<|channel|>fin", "Hm.", "", []),
    ("No header", None, "No header", []),
]


@pytest.mark.parametrize(("written", "reasoning", "text", "calls"), HARMONY_REPLIES)
def test_harmonys_channels(actors, written, reasoning, text, calls):
    reply = actors["harmony"].answer(written, tools=TOOLS)
    assert (reply.reasoning, reply.text, calls_of(reply)) == (reasoning, text, calls)


@pytest.mark.parametrize(
    ("options", "allowed", "forbidden"),
    [
        ({"tools": TOOLS, "tool_choice": "required"}, WEATHER_CALL, message("final", "No")),
        ({"params": {"choices": ["a"]}}, message("final", "a"), message("final", "b")),
        (
            {"tools": [{"function": WEATHER["function"] | {"strict": True}}]},
            message("commentary", "So.") + NEXT + WEATHER_CALL,
            WEATHER_CALL.replace("city", "town"),
        ),
    ],
)
def test_harmony_under_a_grammar(actors, options, allowed, forbidden):
    assert [actors["harmony"].answer(start + allowed, **options).reasoning for start in ("", THOUGHT)] == [None, "Hm."]
    with pytest.raises(ValueError, match="the grammar forbids"):
        actors["harmony"].answer(THOUGHT + forbidden, **options)


def test_harmonys_last_message_can_be_continued(actors):
    options = {"messages": [*ASK, {"role": "assistant", "content": "One"}], "continue_final_message": True}
    assert actors["harmony"].answer(" two", tools=TOOLS, **options).text == " two"
    reply = actors["harmony"].answer(NEXT + WEATHER_CALL, tools=TOOLS, tool_choice="required", **options)
    assert (reply.text, calls_of(reply)) == ("", PARIS)


def test_harmonys_history_has_each_result_after_its_call(actors):
    calls = [tw.ToolCall(name, name, "{}").as_json() for name in ("weather", "clock")]
    results = [{"role": "tool", "tool_call_id": name, "content": f"{name}'s"} for name in ("clock", "weather")]
    said = {"role": "assistant", "content": "So.", "reasoning_content": "Hm.", "tool_calls": calls}
    actors["harmony"].answer("", messages=[*ASK, said, *results], tools=TOOLS)
    words = ["Hm.\n\nSo.", "to=functions.weather", "weather's", "to=functions.clock", "clock's"]
    assert sorted(words, key=actors["harmony"].prompt.index) == words


@pytest.mark.parametrize("name", [*FAMILIES, "harmony"])
def test_any_cut_of_the_stream_gives_the_same_reply(actors, name):
    actor, draw = actors[name], random.Random(0)
    form = actor.llm.encode_chat(ASK, tools=[*TRIP, WEATHER]).reply
    spellings = {id_: actor.text_of([id_]) for id_ in form.dialect.marks}
    whole = [REPLIES[name]] if name in REPLIES else [each[0] + NEXT for each in HARMONY_REPLIES]

    def parsed(pieces):
        parser = ReplyParser(form, spellings)
        content = "".join(map(parser.feed, pieces)) + parser.feed("", is_last=True)
        return "".join(parser.thoughts), content, [(call.name, json.loads(call.arguments)) for call in parser.calls]

    for _ in range(60):
        text = "".join(part[: draw.choice([None, draw.randrange(200)])] for part in draw.choices([*whole, " a\n"], k=3))
        for id_, mark in form.dialect.marks.items():
            text = text.replace(spellings[id_], mark)
        assert parsed(text) == parsed([text]), text
