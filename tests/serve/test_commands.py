"""`tilewright serve` and `tilewright bench serve`."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

import tiny_models
from command_line import run
from serve.harness import PATIENCE, Served, events_of, serving, wait_until
from tilewright.bench import decode
from tilewright.engine.core import Engine
from tilewright.engine.settings import Settings
from tilewright.serve import stepper
from tilewright.serve.options import Options, listen


def test_a_real_process_runs_none_of_the_checkpoints_code_and_drains_on_sigterm(tmp_path):
    folder, marker = tmp_path / "model", tmp_path / "marker"
    tiny_models.save(folder, max_position_embeddings=2**17)
    (folder / "custom.py").write_text(f"open({str(marker)!r}, 'w').close()\nclass Custom: ...\n")
    classes = dict.fromkeys(("AutoConfig", "AutoModelForCausalLM"), "custom.Custom")
    tiny_models.edit_json(folder / "config.json", auto_map=classes)
    tiny_models.edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["custom.Custom"] * 2})
    command = [sys.executable, "-m", "tilewright", "serve", "--model", folder, "--port", "0", "--device", "cpu"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    with subprocess.Popen([*command, "--served-name", "mine"], env=environment, **pipes) as process:
        try:
            port = re.fullmatch(r"Serving mine at http://127\.0\.0\.1:(\d+)/v1\n", process.stdout.readline())[1]
            served = Served(None, None, int(port))
            body = {"prompt": "a", "ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
            # The endless one keeps the drain open for as long as the test needs.
            with served.sending(body | {"max_tokens": 10**6}), served.sending(body | {"max_tokens": 20}) as finite:
                response = finite.getresponse()
                process.send_signal(signal.SIGTERM)
                wait_until(lambda: served.ask(path="/health")[0] == 503)
                assert served.ask({"prompt": "a"})[1]["error"]["code"] == "shutting_down"
                *_, usage, done = events_of(response)
                assert (json.loads(usage)["usage"]["completion_tokens"], done) == (20, "[DONE]")
            assert process.wait(PATIENCE) == 0
            assert "Traceback" not in process.stderr.read()
        finally:
            process.kill()
    assert not marker.exists()


def test_two_ranks_serve_and_a_stuck_one_does_not_hold_up_a_shutdown(checkpoint, monkeypatch):
    monkeypatch.setattr(stepper, "LAST_STEP_SECONDS", 0.1)
    with contextlib.closing(Engine(Settings(checkpoint, device="cpu", max_length=100, tensor_parallel=2))) as engine:
        with serving(engine) as served:
            assert served.ask({"prompt": "a", "ignore_eos": True})[1]["usage"]["completion_tokens"] == 16
            served.wait_for_idle()
            engine._leader.team.processes[1].send_signal(signal.SIGSTOP)
            with served.sending({"prompt": "a"}):
                served.wait_for(running=1)
        assert "may be stuck" in str(engine.failure)


def test_health_tells_of_an_idle_ranks_death(parrot):
    parrot._leader = SimpleNamespace(team=SimpleNamespace(failure=None))
    with serving(parrot) as served:
        assert served.ask(path="/health")[0] == 200
        parrot._leader.team.failure = RuntimeError("rank 1 has died")
        assert served.ask(path="/health")[0] == 503
        assert "rank 1 has died" in served.ask({"prompt": "a"})[1]["error"]["message"]


def test_a_port_in_use_is_found_before_the_model_is_looked_for():
    with listen("127.0.0.1", 0) as taken:
        port = taken.getsockname()[1]
        result = run("serve", "--model", "./absent", "--port", port)
    assert result == (1, "", f"error: cannot listen on port {port} of '127.0.0.1': Address already in use\n")


@pytest.mark.parametrize("command", [["serve"], ["bench", "serve"]])
def test_without_the_extra(monkeypatch, command):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert run(*command) == (1, "", "error: this needs tilewright[serve]; run: pip install uvicorn\n")


@pytest.mark.parametrize(
    ("flags", "variable"), [(["--api-key", "a,b", "--api-key", "c"], "d"), ([], "a,b\r\n\r\nc\r\n")]
)
def test_several_keys(monkeypatch, flags, variable):
    made = []
    monkeypatch.setattr("tilewright.cli.serve.Options", lambda *given: made.append(Options(*given)))
    monkeypatch.setenv("TILEWRIGHT_API_KEY", variable)
    run("serve", "--model", "./absent", "--port", 0, *flags)
    assert made[0].api_keys == ("a,b", "c")


def test_an_empty_key_is_a_mistake(monkeypatch):
    command = ("serve", "--model", "./absent", "--port", 0)
    assert "the API key is empty" in run(*command, "--api-key", " ").err
    monkeypatch.setenv("TILEWRIGHT_API_KEY", "")
    assert "the API key is empty" in run(*command).err


@pytest.mark.parametrize(
    ("flags", "is_noted"),
    [([], False), (["--host", "0.0.0.0"], True), (["--host", "0.0.0.0", "--api-key", "k"], False)],
)
def test_an_open_server_is_noted(flags, is_noted):
    *notes, error = run("serve", "--model", "./absent", "--port", 0, *flags).err.splitlines()
    assert "./absent does not exist" in error
    assert ["Anyone who can reach" in note for note in notes] == [True] * is_noted


def test_bench_serve(monkeypatch, fast_device, tmp_path):
    monkeypatch.setitem(decode.SHAPES, "small", decode.shape(128, 96, 1, 2, 1, 5000))
    command = ("bench", "serve", "--model", "small", "--clients", 3, "--tokens", 6, "--requests", 2)
    result = json.loads(run(*command, "--device", fast_device, "--json").out)
    rates = result["tokens_per_second"]
    assert (result["requests"], result["share_of_offline"]) == (6, rates["served"] / rates["offline"])
    assert all(0 < seconds["median"] <= seconds["p99"] for seconds in result["seconds"].values())
    (tmp_path / "result.json").write_text(json.dumps(result))
    assert "to first token" in run("bench", "report", tmp_path / "result.json").out
