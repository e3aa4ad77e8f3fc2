import json
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path

import pytest
import torch

import tilewright as tw
import tiny_models
from command_line import run
from tilewright import bench
from tilewright.bench import decode, machine, tables, training, vllm, vllm_kernels, workloads
from tilewright.bench.table import Row, Table
from tilewright.ops.linear.rounding import round_to_nearest

DOCS = Path(__file__).parent.parent / "docs"
RESULTS = DOCS / "figures" / "results.json"


def saved(benchmark):
    return next(found for found in json.loads(RESULTS.read_bytes()) if found["benchmark"] == benchmark)


def test_the_page_of_figures_shows_the_saved_run():
    page = (DOCS / "performance.md").read_text(encoding="utf-8")
    printed = run("bench", "report", RESULTS, "--markdown").out.strip().split("\n\n")[1::2]
    assert len(printed) == len(tables(json.loads(RESULTS.read_bytes()))) > 0
    assert [table for table in printed if table not in page] == []


@pytest.mark.parametrize(("unit", "ratio", "share"), [("µs", "0.50", "25%"), ("TB/s", "1.33", "400%")])
def test_the_ratio_is_to_the_fastest_peer_in_either_kind_of_unit(unit, ratio, share):
    row = Row("case", {"a": 2, "tilewright": 4, "variant": 0.1, "b": 3}, limit=1)
    heading, cells = Table("name", "Title", unit, [row], ("tilewright", "variant")).cells()
    assert heading == [unit, "tilewright", "variant", "a", "b", "Ratio", "Roofline", "Share"]
    assert (cells[-3], cells[-1]) == (ratio, share)


def test_a_card_of_unknown_tensor_rate_keeps_its_memory_rooflines():
    runs = [saved("backward"), saved("cached")]
    for each in runs:
        each["gpu"] |= {"tensor_flops": None, "bytes_per_second": 2**24 * 1e6}
    backward, cached = tables(runs)
    assert (backward.rows[0].limit, cached.rows[0].limit) == (None, pytest.approx(1))


def test_all_goes_on_past_a_failure_and_writes_results_and_plots(tmp_path, monkeypatch):
    for module in ("matplotlib", "starlette"):
        pytest.importorskip(module)
    monkeypatch.setattr(machine, "require_gpu", lambda _: None)
    for name in bench.BENCHMARKS:
        monkeypatch.setattr(bench.load(name), "SUITE", {})
    for name, measure in {
        "cached": lambda: 1 / 0,
        "tma": lambda: saved("tma"),
        "ops": lambda: 1 / 0,
        "decode": lambda: saved("decode"),
    }.items():
        monkeypatch.setattr(bench.load(name), "SUITE", {name: {}})
        monkeypatch.setattr(bench.load(name), "measure", measure)
    code, out, err = run("bench", "all", "--out", tmp_path / "new", "--skip", "ops")
    assert (code, err.splitlines()[-1]) == (1, "error: these could not be measured: cached")
    assert "tma.transpose" in out
    assert json.loads((tmp_path / "new" / "results.json").read_bytes()) == [saved("tma"), saved("decode")]
    assert {path.stem for path in (tmp_path / "new").glob("*.png")} == {"tma", "decode", "step", "headline"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_results_as_windows_saves_them(tmp_path, encoding):
    (tmp_path / "results.json").write_text(RESULTS.read_text(), encoding=encoding, newline="\r\n")
    assert run("bench", "report", tmp_path / "results.json", "--markdown") == run(
        "bench", "report", RESULTS, "--markdown"
    )


@pytest.mark.parametrize("content", ["", "[]", '{"benchmark": "tma"}', '{"benchmark": "plots", "device": ""}', "[3]"])
def test_a_file_of_something_else_gets_one_line(tmp_path, content):
    (tmp_path / "results.json").write_text(content)
    code, _, err = run("bench", "report", tmp_path / "results.json")
    assert (code, err.count("\n")) == (1, 1)
    assert "does not hold a benchmark's results" in err


@pytest.mark.parametrize("flags", [[], ["--markdown"]])
def test_a_saved_name_cannot_command_the_terminal(tmp_path, flags):
    (tmp_path / "results.json").write_text(json.dumps(saved("serve") | {"model": "a\x1b[2J"}))
    assert r"a\x1b[2J" in run("bench", "report", tmp_path / "results.json", *flags).out


def test_the_table_with_the_most_contenders_is_drawn(tmp_path):
    (tmp_path / "results.json").write_text(json.dumps(saved("cached")))
    assert run("bench", "report", tmp_path / "results.json", "--plots", tmp_path).code == 0
    assert (tmp_path / "cached.png").stat().st_size


def test_runs_from_two_devices_are_not_mixed():
    with pytest.raises(ValueError, match="several devices"):
        tables([saved("tma"), saved("tma") | {"device": "another"}])


def test_bench_decode(tmp_path, fast_device):
    tiny_models.save(tmp_path)
    command = ("bench", "decode", "--model", tmp_path, "--tokens", 4, "--peer", "--prefill", 9, "--device", fast_device)
    printed = run(*command, "--json").out
    (result,) = json.loads(printed)["models"]
    assert list(result["tokens_per_second"]) == ["greedy", "sampled", "transformers", "prefill"]
    (tmp_path / "run.json").write_text(printed)
    assert "transformers, eager" in run("bench", "report", tmp_path / "run.json").out


@pytest.mark.parametrize("model", ["qwen3-30b-a3b", "gpt-oss-20b"])
def test_bench_decode_counts_only_the_experts_that_a_step_reads(monkeypatch, model):
    small = {"hidden_size": 64, "intermediate_size": 32, "moe_intermediate_size": 32, "vocab_size": 100}
    monkeypatch.setitem(decode.SHAPES, model, decode.SHAPES[model] | small | {"num_hidden_layers": 1})
    measured = decode.measure([model], tokens=2, prompt=3, batch=[1, 4], rounds=1, device="cpu")
    one, four = measured["models"]
    assert one["bytes_per_step"] < four["bytes_per_step"]
    assert one["flops_per_token"] == four["flops_per_token"]
    assert [table.name for table in tables([measured])] == ["experts", "step"]


FAKE_VLLM = """
from types import SimpleNamespace as Fields
import torch

SamplingParams = Fields

class LLM:
    model_config, llm_engine = Fields(dtype=torch.bfloat16), Fields(engine_core=Fields(shutdown=lambda: None))

    def __init__(self, model, *, load_format, **settings):
        print("a line of its log")

    def generate(self, prompts, params, use_tqdm):
        return [Fields(outputs=[Fields(token_ids=[0] * each.max_tokens)]) for each in params]
"""


def test_vllm_runs_apart_and_its_figures_join_ours(tmp_path, monkeypatch, capfd):
    (tmp_path / "vllm.py").write_text(FAKE_VLLM)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(vllm_kernels, "INSTALLED", True)
    monkeypatch.setattr(machine, "require_gpu", lambda _: torch.device("cpu"))
    options = {"model": ["135m"], "tokens": 2, "prompt": 3, "batch": [1, 2], "prefill": 5, "mixed": 3, "rounds": 1}
    theirs = vllm.measure(**options)
    assert "vllm" not in sys.modules
    assert capfd.readouterr().out == ""
    monkeypatch.setitem(decode.SHAPES, "135m", decode.shape(64, 32, 1, 2, 1, 100))
    monkeypatch.setattr(workloads, "MIXED_LENGTHS", (4, 9))
    joined = tables([decode.measure(**options, device="cpu"), theirs])
    assert {table.name: len(table.rows) for table in joined} == {"prefill": 1, "mixed": 1, "decode": 2, "step": 2}
    assert all("vLLM" in row.values and table.ratio(row) for table in joined for row in table.rows)
    assert tables([theirs])[1].cells()[0] == ["output tokens/s", "vLLM"]


def test_an_engine_that_stops_early_is_not_timed():
    with pytest.raises(AssertionError, match="made 5 tokens of 6"):
        workloads.Workload.alike(2, 1, 3, 0).seconds(lambda *_: 5, vocabulary=9)


def test_the_peers_int4_words_hold_the_same_values():
    weight = round_to_nearest(torch.randn(4, 256), "int4", 128, symmetric=True)
    codes = vllm_kernels._as_gptq(weight).T[..., None] >> torch.arange(0, 32, 4) & 15
    assert torch.equal(((codes.view(4, 2, 128) - 8) * weight.scales[..., None].float()).flatten(1), weight.dequantize())


def test_bench_sampling(monkeypatch, tmp_path, fast_device):
    monkeypatch.setitem(decode.SHAPES, "small", decode.shape(128, 96, 1, 2, 1, 5000))
    printed = run(
        "bench", "sampling", "--model", "small", "--batch", 2, "--tokens", 9, "--device", fast_device, "--json"
    ).out
    assert list(json.loads(printed)["tokens_per_second"]) == ["plain", "schema", "penalties"]
    (tmp_path / "run.json").write_text(printed)
    assert "small, batch 2, schema" in run("bench", "report", tmp_path / "run.json").out


@pytest.mark.gpu
def test_bench_attention():
    lines = run("bench", "attention", "--dim", 64, "--length", 256, "--no-sustained").out.splitlines()
    assert [line.split("  ")[0] for line in lines[3:5]] == ["dim 64, full, 256", "dim 64, causal, 256"]


RUN_ON_A_CPU = {"decode", "sampling", "serve", "speculate", "start"}


@pytest.mark.parametrize("name", sorted(bench.BENCHMARKS.keys() - RUN_ON_A_CPU))
def test_a_kernel_benchmark_needs_a_gpu(name, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert run("bench", name) == (1, "", f"error: the {name} benchmark needs a CUDA GPU, and PyTorch sees none\n")


@pytest.mark.parametrize("name", bench.BENCHMARKS)
def test_all_gives_a_benchmark_only_options_that_its_command_has(name):
    listed, suite = run("bench", name, "--help").out, bench.load(name).SUITE
    assert suite or (name == "vllm" and not vllm_kernels.INSTALLED)
    assert [option for options in suite.values() for option in [*options, "json"] if f"--{option}" not in listed] == []


def test_listing_the_benchmarks_loads_nothing_slow():
    program = """
import sys, tilewright.cli
tilewright.cli.app(["bench", "--help"], standalone_mode=False)
assert "torch" not in sys.modules
"""
    assert "training" in subprocess.check_output([sys.executable, "-c", program], text=True)


def test_training_takes_the_fastest_backend_of_each_model_into_the_mean():
    def case(name, forward, both):
        seconds = {"forward": dict.fromkeys(training.MODES, forward), "both": dict.fromkeys(training.MODES, both)}
        return {"model": asdict(training.MODELS[name]), "seconds": seconds}

    cases = [
        case("vit", {"tilewright": 1, "cudnn": 2, "flash": 3}, {"tilewright": 3, "deterministic": 5, "efficient": 3}),
        case("dit", {"tilewright": 1, "cudnn": 9, "flash": 8}, {"tilewright": 2, "deterministic": 9, "flash": 8}),
    ]
    host = {"tilewright": 100, "cudnn": 300, "flash": 200}
    found = tables([saved("tma") | {"benchmark": "training", "cases": cases, "host_microseconds": host}])
    forward, _, both, _, host = ({name: cells for name, *cells in zip(*table.cells(), strict=True)} for table in found)
    assert (forward["Ratio"], forward["Backend"]) == (["2.00", "8.00", "4.00"], ["cuDNN", "flash", ""])
    assert both["Ratio"] == ["1.00", "4.00", "2.00"]
    assert both["Deterministic backward's speed"] == ["0.50", "0.12", "0.25"]
    assert host["Ratio"] == ["2.00"]


@pytest.mark.parametrize("changes", [{"kv_heads": 1, "causal": True}, {"dropout": 0.1}, {"dim": 192}], ids=str)
def test_training_times_only_right_results(changes, monkeypatch):
    model = replace(training.TINY, **changes)
    inputs = model.inputs("cpu")
    expected = training._expected(model, inputs)
    monkeypatch.setattr(training, "FALLBACK", "math")  # a CPU has no efficient backend
    assert training._contenders(model, inputs, "both", expected)[:2] == ["tilewright", "deterministic"]
    attention = tw.attention
    monkeypatch.setattr(tw, "attention", lambda q, k, v, **options: attention(q.detach() + 0 * q, k, v, **options))
    with pytest.raises(AssertionError, match="tilewright's dq on tiny is wrong"):
        training._contenders(model, inputs, "both", expected)


def test_training_names_the_models_that_there_are():
    assert "no model is called gpt3; there are vit, gpt2" in run("bench", "training", "--only", "gpt3").err


@pytest.mark.gpu
def test_bench_training():
    result = run("bench", "training", "--only", "vit")
    assert (result.code, result.out.count("ViT-B"), result.out.count("Geometric mean")) == (0, 4, 4), result.err
