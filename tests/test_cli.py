import json
import subprocess
import sys

import pytest
import torch

import tilewright as tw
import tiny_models
from command_line import run


def test_help_loads_nothing_slow():
    program = """
import sys, tilewright.cli
tilewright.cli.app(["generate", "--help"], standalone_mode=False)
assert not {"torch", "transformers", "triton", "numpy", "cuda"} & set(sys.modules)
"""
    assert "--max-tokens" in subprocess.check_output([sys.executable, "-c", program], text=True)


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
    ],
)
def test_a_mistake_gets_one_line(tmp_path, arguments, message):
    tiny_models.save(tmp_path)
    result = run("generate", "--model", tmp_path, *arguments)
    assert (result.code, result.out) == (1, "")
    assert message in result.err.splitlines()[-1]


def test_info():
    found = json.loads(subprocess.check_output([sys.executable, "-m", "tilewright", "info", "--json"]))
    assert found["versions"]["tilewright"] == tw.__version__
    assert len(found["gpus"]) == torch.cuda.device_count()
    assert found["cache_dir"] in run("info").out
