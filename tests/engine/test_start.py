"""What makes a start quick changes no result."""

import json
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

import command_line
import tilewright as tw
import tiny_models
from family_models import HYBRID
from tilewright.bench import decode, start
from tilewright.models import defaults, upload
from tilewright.models.checkpoint import MULTIMODAL, Checkpoint
from tilewright.models.families import FAMILIES, read_architecture

GREEDY = tw.SamplingParams(max_tokens=9, temperature=0, ignore_eos=True)
MODELS = {
    "llama": {},
    "experts": {"family": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2},
    "recurrent": {"family": "qwen3_5_text", "pad_token_id": None, **HYBRID},
}


@pytest.mark.parametrize(
    ("model", "place"),
    [*((name, "ahead") for name in MODELS), pytest.param("recurrent", "cuda", marks=pytest.mark.gpu)],
)
def test_compiling_ahead_meets_every_call_in_a_thread_and_spares_open_requests(tmp_path, model, place, caplog):
    tiny_models.save(tmp_path, **MODELS[model])
    llm, calls = tiny_models.llm_on(place, tmp_path), {True: set(), False: set()}
    expected, runner = (
        llm.generate("abcdef", GREEDY)[0],
        llm._engine._runner if place == "cuda" else llm._loop.model.launch.__self__,
    )
    rank = runner.decoder.layers[0].rank
    attention = rank.attention

    def noted(q, *fields):
        calls[threading.current_thread() is threading.main_thread()].add(q.shape)
        return attention(q, *fields)

    rank.attention, runner._compiled = noted, set()
    runner.forget_graphs() if place == "cuda" else None
    caplog.set_level("DEBUG", "tilewright")
    stream = llm.stream("abcdef", GREEDY)
    next(stream)
    runner._compiled.clear()
    llm.generate(["x" * 20, "y"], GREEDY)
    list(stream)
    assert stream.completion == expected
    assert calls[False] >= calls[True] != set()
    assert "failed" not in caplog.text


def test_a_start_imports_neither_torchs_compiler_nor_transformers_models(tmp_path, monkeypatch):
    tiny_models.save(tmp_path)
    expected = tw.LLM(tmp_path, device="cpu").generate("a", GREEDY)[0].token_ids
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path / "cache"))
    program = """
import pathlib, sys, tilewright as tw
sys.path.append(pathlib.Path())
print(tw.LLM(sys.argv[1], device="cpu").generate("a", tw.SamplingParams(max_tokens=9, temperature=0))[0].token_ids)
assert not {"sympy", "torch._dynamo", "transformers.models.llama"} & sys.modules.keys()
"""
    assert json.loads(subprocess.check_output([sys.executable, "-c", program, tmp_path])) == expected


def test_every_familys_config_reads_the_same_without_torch():
    kinds = [*FAMILIES, *MULTIMODAL]
    questions = [json.dumps([{"model_type": kind, "dtype": "bfloat16"}, kind in MULTIMODAL]) for kind in kinds]
    program = """
import sys
sys.modules["torch"] = None
from tilewright.models.defaults import _answer
print(*[_answer(question).decode() for question in sys.argv[1:]], sep="\\n")
"""
    apart = subprocess.check_output([sys.executable, "-c", program, *questions]).splitlines()
    assert list(map(json.loads, apart)) == [json.loads(defaults._answer(question)) for question in questions]


def test_the_remembered_config_follows_edits_and_survives_damage(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path / "cache"))
    tiny_models.save(tmp_path)
    first = read_architecture(checkpoint := Checkpoint(tmp_path))
    next(tmp_path.rglob("config")).write_bytes(b"damaged")
    assert read_architecture(checkpoint) == first
    tiny_models.edit_json(tmp_path / "config.json", rms_norm_eps=0.5)
    assert read_architecture(checkpoint).eps == 0.5
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path / "config.json"))  # where nothing can be written
    assert read_architecture(checkpoint).eps == 0.5


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int32])
def test_weights_reach_the_gpu_whole_however_they_lie(dtype):
    whole = torch.randint(99, (3001, 1500)).to(dtype)
    views = whole, whole[5:, 7:900], whole.T, whole[1::2], whole.flatten(), whole.view(1, -1)
    sources = [*views, whole[0, 0], whole[:0], whole[:, :0]] * 3  # more chunks than are read ahead
    bringing = upload.Upload((each for source in sources for each in [source] * 3), torch.device("cuda", 0))
    for source in sources:
        assert torch.equal(bringing.next().cpu(), source)
        for wanted in (torch.float16, dtype):
            target = torch.full(source.shape, 111, dtype=wanted, device="cuda")
            assert torch.equal(bringing.next(target).cpu(), source.to(wanted))


def test_the_benchmark_times_two_starts_and_a_load(monkeypatch):
    monkeypatch.setitem(decode.SHAPES, "small", decode.shape(64, 64, 1, 2, 1, 500))
    stages, found = start._stages, []

    def noted(arguments, caches):
        found.append(any(Path(caches).rglob("seal")))
        return stages(arguments, caches)

    monkeypatch.setattr(start, "_stages", noted)
    printed = command_line.run("bench", "start", "--model", "small", "--saved", "small", "--device", "cpu").out
    assert all(f"small, {case}" in printed for case in ("empty caches", "full caches", "from the disk"))
    assert found == [False, True]
