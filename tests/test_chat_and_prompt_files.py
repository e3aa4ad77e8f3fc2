import codecs
import contextlib
import io
import json
import shutil

import pytest
import torch

import tilewright as tw
import tiny_models
from command_line import run
from tilewright.cli import main

GREEDY = tw.SamplingParams(max_tokens=6, temperature=0)
PROMPTS = ["one", "dé\N{LINE SEPARATOR}ux [b]", '"three", {x}']


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    torch.manual_seed(0)
    tiny_models.save(folder)
    return folder


@pytest.fixture(scope="module")
def llm(folder):
    return tw.LLM(folder, cache_tokens=512)


def answer(llm, *turns, params=GREEDY):
    roles = ["user", "assistant"] * len(turns)
    return llm.chat([{"role": role, "content": text} for role, text in zip(roles, turns, strict=False)], params).text


def answer_file(folder, name, content):
    (folder / name).write_bytes(content)
    result = run("generate", "--prompts", folder / name, "--model", folder, "--max-tokens", 6)
    records = [json.loads(line, parse_constant=pytest.fail) for line in result.out.splitlines()]
    return result, sorted(records, key=lambda record: record["line"])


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
def test_a_file_of_prompts_as_people_save_it(llm, folder, name, content):
    result, records = answer_file(folder, name, content)
    assert result.code == 0
    assert [(record["prompt"], record["text"]) for record in records] == [(p, answer(llm, p)) for p in PROMPTS]


def test_each_line_has_its_own_settings_and_fails_alone(llm, folder):
    lines = [
        {"id": "a", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 9.0, "seed": float("nan")},
        {"prompt": "x" * 400},
        {"prompt": "Hi", "max_token": 3},
        {"prompt": "Hi", "top_p": 2},
        {"prompt": 7},
        {"prompt": [1, 2], "max_tokens": 2, "logprobs": True},
    ]
    result, records = answer_file(folder, "p.jsonl", "\n".join([*map(json.dumps, lines), '{"prompt": "cut']).encode())
    assert (records[0]["id"], records[0]["new_tokens"]) == ("a", 9)
    assert len(records[5]["logprobs"]) == 2
    causes = {1: "too long", 2: "'max_token' is unknown", 3: "top_p is 2", 4: "not 7", 6: "not valid JSON"}
    assert all(cause in records[i]["error"] for i, cause in causes.items())
    assert result.code == 1
    assert "5 failed" in result.err


def test_a_broken_first_line_does_not_turn_json_into_prompts(llm, folder):
    result, records = answer_file(folder, "p.txt", '{"prompt": "a",}\n{"prompt": "é"}'.encode())
    assert "not valid JSON" in records[0]["error"]
    assert records[1]["text"] == answer(llm, "é")
    assert '"é"' in result.out


def test_results_come_as_they_finish(llm, folder):
    lines = "\n".join(json.dumps({"prompt": "a", "max_tokens": n, "ignore_eos": True}) for n in (9, 1, 5))
    result, _ = answer_file(folder, "p.jsonl", lines.encode())
    assert [json.loads(line)["line"] for line in result.out.split("\n")[:-1]] == [2, 3, 1]


def test_what_is_printed_is_valid_json_whatever_a_line_holds(folder):
    ids = ["1e400", "[NaN]", "9007199254740993.0", '"\\ud800\\u009b"', "-Infinity", "1e99999", "[" * 900 + "]" * 900]
    lines = [f'{{"prompt": "a", "id": {text}}}' for text in [*ids, "[" * 9000]]
    result, records = answer_file(folder, "p.jsonl", "\n".join(lines).encode())
    assert [record["id"] for record in records[:4]] == [10**400, [None], 2**53 + 1, "\ud800\x9b"]
    causes = ["-Infinity is not", "more than 4,000 digits", "nested more than 64", "nested more than 64"]
    assert all(cause in record["error"] for cause, record in zip(causes, records[4:], strict=True))
    assert "\\ud800\\u009b" in result.out


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("p.txt", "hello".encode("utf-16"), "UTF-16"),
        ("p.txt", "café".encode("cp1252"), "is not UTF-8"),
        ("p.txt", b"\n \n", "holds no prompts"),
        ("p.json", b'[\n{"prompt": "a"}\n]', "a JSON array"),
        ("p.jsonl", b'[{"prompt": "a"}, {"prompt": "b"}]', "a JSON array"),
        ("-", b'[\n  "a",\n  "b",\n]', "a JSON array"),
        ("-", b"['a', 'b']", "a JSON array"),
        ("-", b"[[1, 2], [3]]", "a JSON array"),
        ("-", b'```json\n["a"]\n```', "a JSON array"),
        ("-", b"id,prompt", "header of a CSV"),
        ("-", b"[]", "a JSON array"),
        ("-", b'{\n  "prompt": "a"\n}\n{\n  "prompt": "b"\n}', "object over several lines"),
        ("p.csv", b"a\nb", "a CSV table"),
        ("-", b"Prompt\r\nHello\r\n", "header of a CSV"),
        ("-", b"My prompts\n\nid;ask\n1;Hello, you\n2;Bye", "'id;ask' looks like the header"),
        ("p.txt", b"id, question\n1, Hello", "header of a CSV"),
        ("-", b'1,"one\n\ntwo"\n2,three', "CSV cell over several lines"),
        ("-", b'"a"\n"b"', "each line is in quotes"),
        ("-", b"1,Hello\n2,Why not?", "a CSV table with no header"),
        ("-", b'0,"Hello, you"\n1,What is 2+2', "a CSV table with no header"),
        ("-", b"Hello\t20\nWhy not?\t5", "a CSV table with no header"),
        ("p.yml", b"- a\n- b", "YAML"),
        ("-", b"# Mine\nprompts:\n  - a", "YAML"),
        ("-", b"prompt: Hello\nmax_tokens: 5", "YAML"),
        ("p.txt", b"model: m\nprompt: |\n  Hello", "YAML"),
        ("-", b'<?xml version="1.0"?>\n<p>a</p>', "XML"),
        ("p.txt", b"{\\rtf1\\ansi\nHello\\\n}", "RTF"),
    ],
)
def test_a_file_in_another_format_is_refused_before_the_model_is_read(tmp_path, monkeypatch, name, content, cause):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content)))
    (tmp_path / name).write_bytes(content)
    result = run("generate", "--prompts", name, "--model", tmp_path)
    assert (result.code, result.out) == (1, "")
    assert cause in result.err


@pytest.mark.parametrize(
    "prompts",
    [
        ["[INST] Hi [/INST]", "[1] is a footnote"],
        ["[1] is a footnote", "Text"],
        ["Hello, you", "Well, then"],
        ["What is 1,000 + 1?", "What is 2,000 + 1?"],
        ['"Never mind, he said', "Go on"],
        ["Round 1,000", "Round 2,000"],
        ["1, 2, and then", "4, 5, and then"],
        ["- Name a colour", "<html> is what tag?"],
        ["{name} is a field", "a;b"],
    ],
    ids=lambda prompts: prompts[0],
)
def test_prose_is_not_taken_for_another_format(folder, prompts):
    _, records = answer_file(folder, "p.txt", "\n".join(prompts).encode())
    assert [record["prompt"] for record in records] == prompts


@pytest.mark.parametrize("command", [("generate", "a"), ("chat",)])
def test_a_terminal_is_shown_control_characters_and_a_pipe_gets_them(folder, monkeypatch, command):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    def pieces(*_):
        yield from ("\x1b]0;", "title\x07\x9b\n")
        return tw.Completion("", [1], "stop", None)

    monkeypatch.setattr(tw.LLM, "_pieces", pieces)
    for out, expected in ((Terminal(), "\\x1b]0;title\\x07\\x9b\n\n"), (io.StringIO(), "\x1b]0;title\x07\x9b\n\n")):
        monkeypatch.setattr("sys.stdin", io.StringIO("a\n"))
        with contextlib.redirect_stdout(out), pytest.raises(SystemExit):
            main([*command, "--model", str(folder)])
        assert out.getvalue() == expected


def test_a_files_name_is_shown_as_text(tmp_path):
    result, _ = answer_file(tmp_path, "\x1b[2J.txt", b"")
    assert "\\x1b[2J.txt holds no prompts" in result.err


def test_flags_reach_the_engine_and_the_sampler(llm, folder):
    text = answer(llm, "a", params=tw.SamplingParams(max_tokens=20, temperature=0))
    stop = next(character for character in text[1:] if character.isascii() and character.isalnum())
    result = run("generate", "a", "--model", folder, "--stop", "never", "--stop", stop, "--no-prefix-caching")
    assert result.out == text.partition(stop)[0] + "\n"
    assert "max_batch is 0" in run("generate", "a", "--model", folder, "--max-batch", 0).err


def test_chat_remembers_until_it_is_cleared(llm, folder, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO(f"a\n\n{'x' * 400}\n/help\nb\n/clear\nb\n/exit\nc\n"))
    result = run("chat", "--model", folder, "--max-tokens", 6)
    first = answer(llm, "a")
    assert (result.code, result.out) == (0, f"{first}\n{answer(llm, 'a', first, 'b')}\n{answer(llm, 'b')}\n")
    assert "too long" in result.err


def test_chat_reads_a_file_from_windows(llm, folder, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("\ufeffa\r\n"))
    assert run("chat", "--model", folder, "--max-tokens", 6).out == answer(llm, "a") + "\n"


def test_ctrl_c_stops_an_answer_and_not_the_chat(llm, folder, monkeypatch):
    expected, pieces = answer(llm, "a", "", "b"), tw.LLM._pieces

    def interrupted_once(*_):
        monkeypatch.setattr(tw.LLM, "_pieces", pieces)
        raise KeyboardInterrupt
        yield

    monkeypatch.setattr(tw.LLM, "_pieces", interrupted_once)
    monkeypatch.setattr("sys.stdin", io.StringIO("a\nb\n"))
    assert run("chat", "--model", folder, "--max-tokens", 6).out == f"\n{expected}\n"


def test_flags_and_keys_for_grammars_biases_and_scores(llm, folder):
    lines = [{"prompt": "a"}, {"prompt": "a", "regex": "x{3}"}, {"prompt": "a", "json_schema": {"type": "text"}}]
    lines += [{"prompt": [1, 2], "prompt_logprobs": True, "max_tokens": 0, "logprobs": 1}]
    (folder / "kinds.jsonl").write_text("\n".join(map(json.dumps, lines)))
    result = run("generate", "--prompts", folder / "kinds.jsonl", "--model", folder, "--json-schema", '{"const": 7}')
    records = {record["line"]: record for record in map(json.loads, result.out.splitlines())}
    assert [records[1]["text"], records[2]["text"]] == ["7", "xxx"]
    assert "json_schema cannot be used" in records[3]["error"]
    assert [place is None for place in records[4]["prompt_logprobs"] + records[4]["prompt_top_logprobs"]] == [
        True,
        False,
    ] * 2

    asked = "generate", "a", "--model", folder, "--max-tokens", 4
    assert run(*asked, "--logit-bias", '{"64": 100}').out == "aaaa\n"
    assert run(*asked, "--logit-bias", '{"64": 100}', "--stop-token-ids", 64).out == "\n"
    assert run(*asked, "--logit-bias", "{64: 100}").code == 2
    records = list(map(json.loads, run(*asked, "--n", 2, "--choices", "yes", "--choices", "no").out.splitlines()))
    assert [record["index"] for record in records if record["text"] in ("yes", "no")] == [0, 1]


def test_generate_stays_greedy_where_chat_samples_as_the_publisher_says(llm, folder, tmp_path, monkeypatch):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    tiny_models.edit_json(tmp_path / "generation_config.json", temperature=5)
    assert run("generate", "a", "--model", tmp_path, "--max-tokens", 6).out == answer(llm, "a") + "\n"
    monkeypatch.setattr("sys.stdin", io.StringIO("a\n"))
    hot = answer(llm, "a", params=tw.SamplingParams(max_tokens=6, temperature=5, seed=1))
    assert run("chat", "--model", tmp_path, "--max-tokens", 6, "--seed", 1).out == hot + "\n"


def test_serve_takes_its_model_either_way():
    assert "./absent does not exist" in run("serve", "./absent", "--port", 0).err
    assert "given twice" in run("serve", "./absent", "--model", "./other", "--port", 0).err
