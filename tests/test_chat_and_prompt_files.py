import codecs
import io
import json

import pytest

import tilewright as tw
import tiny_models
from command_line import run
from tilewright.engine.detokenizer import Detokenizer

GREEDY = tw.SamplingParams(max_tokens=6, temperature=0)
PROMPTS = ["one", "dé\N{LINE SEPARATOR}ux [b]", '"three", {x}']


@pytest.fixture
def llm(tmp_path):
    tiny_models.save(tmp_path)
    return tw.LLM(tmp_path, cache_tokens=512)


def answer(llm, *turns, params=GREEDY):
    roles = ["user", "assistant"] * len(turns)
    return llm.chat([{"role": role, "content": text} for role, text in zip(roles, turns, strict=False)], params).text


def answer_file(folder, name, content):
    (folder / name).write_bytes(content)
    result = run("generate", "--prompts", folder / name, "--model", folder, "--max-tokens", 6)
    return result, sorted(map(json.loads, result.out.split("\n")[:-1]), key=lambda record: record["line"])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.txt", "\n".join(PROMPTS).encode()),
        ("p.txt", codecs.BOM_UTF8 + "\r\n\r\n".join([*PROMPTS, " "]).encode()),
        ("p.txt", "\r".join(PROMPTS).encode()),
        ("p.jsonl", "\n".join(json.dumps(prompt, ensure_ascii=False) for prompt in PROMPTS).encode()),
        ("p", codecs.BOM_UTF8 + "\r\n".join(json.dumps({"prompt": prompt}) for prompt in PROMPTS).encode()),
    ],
    ids=["plain", "windows", "old mac", "strings", "objects"],
)
def test_a_file_of_prompts_as_people_save_it(llm, tmp_path, name, content):
    result, records = answer_file(tmp_path, name, content)
    assert result.code == 0
    assert [(record["prompt"], record["text"]) for record in records] == [(p, answer(llm, p)) for p in PROMPTS]


def test_each_line_has_its_own_settings_and_fails_alone(llm, tmp_path):
    lines = [
        {"id": "a", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 9.0, "seed": float("nan")},
        {"prompt": "x" * 400},
        {"prompt": "Hi", "max_token": 3},
        {"prompt": "Hi", "top_p": 2},
        {"prompt": 7},
        {"prompt": [1, 2], "max_tokens": 2, "logprobs": True},
    ]
    result, records = answer_file(tmp_path, "p.jsonl", "\n".join([*map(json.dumps, lines), '{"prompt": "cut']).encode())
    assert (records[0]["id"], records[0]["new_tokens"]) == ("a", 9)
    assert len(records[5]["logprobs"]) == 2
    causes = {1: "too long", 2: "'max_token' is unknown", 3: "top_p is 2", 4: "not 7", 6: "not valid JSON"}
    assert all(cause in records[i]["error"] for i, cause in causes.items())
    assert result.code == 1
    assert "5 failed" in result.err


def test_a_broken_first_line_does_not_turn_json_into_prompts(llm, tmp_path):
    result, records = answer_file(tmp_path, "p.txt", '{"prompt": "a",}\n{"prompt": "é"}'.encode())
    assert "not valid JSON" in records[0]["error"]
    assert records[1]["text"] == answer(llm, "é")
    assert '"é"' in result.out


def test_results_come_as_they_finish(llm, tmp_path):
    lines = "\n".join(json.dumps({"prompt": "a", "max_tokens": n, "ignore_eos": True}) for n in (9, 1, 5))
    result, _ = answer_file(tmp_path, "p.jsonl", lines.encode())
    assert [json.loads(line)["line"] for line in result.out.split("\n")[:-1]] == [2, 3, 1]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("p.txt", "hello".encode("utf-16"), "UTF-16"),
        ("p.txt", "café".encode("cp1252"), "is not UTF-8"),
        ("p.txt", b"\n \n", "holds no prompts"),
        ("p.json", b'[\n{"prompt": "a"}\n]', "is not JSON Lines"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_before_the_model_is(tmp_path, name, content, cause):
    result, _ = answer_file(tmp_path, name, content)
    assert (result.code, result.out) == (1, "")
    assert cause in result.err


def test_chat_remembers_until_it_is_cleared(llm, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO(f"a\n\n{'x' * 400}\n/help\nb\n/clear\nb\n/exit\nc\n"))
    result = run("chat", "--model", tmp_path, "--max-tokens", 6)
    first = answer(llm, "a")
    assert (result.code, result.out) == (0, f"{first}\n{answer(llm, 'a', first, 'b')}\n{answer(llm, 'b')}\n")
    assert "too long" in result.err


def test_ctrl_c_stops_an_answer_and_not_the_chat(llm, tmp_path, monkeypatch):
    expected, add = answer(llm, "a", "", "b"), Detokenizer.add

    def interrupted_once(*_):
        monkeypatch.setattr(Detokenizer, "add", add)
        raise KeyboardInterrupt

    monkeypatch.setattr(Detokenizer, "add", interrupted_once)
    monkeypatch.setattr("sys.stdin", io.StringIO("a\nb\n"))
    assert run("chat", "--model", tmp_path, "--max-tokens", 6).out == f"\n{expected}\n"
