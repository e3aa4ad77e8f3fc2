import json
import logging
import subprocess
import sys

import pytest
import torch

import tilewright as tw
import tiny_models
from command_line import run


def test_help_and_plans_load_nothing_slow():
    program = """
import runpy, sys
for command in ("generate --help", "plan launch --threads 64", "plan deformable"):
    sys.argv[1:] = command.split()
    try:
        runpy.run_module("tilewright", run_name="__main__")
    except SystemExit as end:
        assert end.code == 0
assert not {"torch", "transformers", "triton", "numpy", "cuda"} & set(sys.modules)
"""
    out = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert all(text in out for text in ("--max-tokens", "Occupancy", "remedy"))


def test_escape_codes_and_markup_are_shown_as_text(tmp_path, monkeypatch, capsys):
    name, shown = "[bold]\x1b]0;title\x07\r\x9b2J", r"[bold]\x1b]0;title\x07\x0d\x9b2J"
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path / name))
    assert shown in run("info").out
    for command in (["plan", "ptxas", tmp_path / name], ["generate", "Hi", "--model", tmp_path / name]):
        assert run(*command).err.replace("\n", "").isprintable()
    logging.lastResort.handle(logging.makeLogRecord({"msg": f"Ignoring {name}"}))
    assert capsys.readouterr().err == f"Ignoring {shown}\n"


def test_every_public_name_resolves():
    assert all(getattr(tw, name).__name__ == name for name in tw.__all__)


@pytest.mark.parametrize("raw", [False, True])
def test_generate_prints_the_answer_and_nothing_else(tmp_path, raw):
    tiny_models.save(tmp_path)
    result = run("generate", "[b]Hi", "--model", tmp_path, "--max-tokens", 12, *["--raw"] * raw)
    params = tw.SamplingParams(max_tokens=12, temperature=0)
    (expected,) = tw.LLM(tmp_path).generate("[b]Hi" if raw else "[user][b]Hi>", params)
    assert (result.code, result.out) == (0, expected.text + "\n")
    assert "tokens/s" in result.err


def test_a_model_with_no_chat_template_continues_the_prompt(tmp_path):
    tiny_models.save(tmp_path)
    (tmp_path / "chat_template.jinja").unlink()
    command = ("generate", "Hi", "--model", tmp_path, "--max-tokens", 5)
    assert run(*command).out == run(*command, "--raw").out
    assert "has no chat template" in run(*command).err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["Hi", "--model", "./absent"], "./absent does not exist"),
        (["x" * 400], "the prompt is too long"),
        (["Hi", "--temperature", "-1"], "temperature is -1.0"),
        ([""], "the prompt is empty"),
        (["Hi", "--logit-bias", '{"yes": 5}'], "logit_bias's key is 'yes'"),
    ],
)
def test_a_mistake_gets_one_line(tmp_path, arguments, message):
    tiny_models.save(tmp_path)
    result = run("generate", "--model", tmp_path, *arguments)
    assert (result.code, result.out) == (1, "")
    assert message in result.err.splitlines()[-1]


def test_info():
    found = json.loads(run("info", "--json").out)
    assert found["versions"]["tilewright"] == tw.__version__
    assert len(found["gpus"]) == torch.cuda.device_count()
    assert found["cache_dir"] in run("info").out
