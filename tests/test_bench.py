import json
from pathlib import Path

import pytest
import torch

import tiny_models
from command_line import run
from tilewright.bench import suites
from tilewright.bench.table import Row, Table
from tilewright.bench.tables import tables

DOCS = Path(__file__).parent.parent / "docs"
RESULTS = DOCS / "figures" / "results.json"


def saved(benchmark):
    return next(found for found in json.loads(RESULTS.read_bytes()) if found["benchmark"] == benchmark)


def test_the_page_of_figures_shows_the_saved_run():
    page = (DOCS / "performance.md").read_text(encoding="utf-8")
    printed = run("bench", "report", RESULTS, "--markdown").out.strip().split("\n\n")[1::2]
    assert len(printed) == 19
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
    benchmarks = [("one", lambda: saved("tma")), ("two", lambda: 1 / 0), ("three", lambda: saved("decode"))]
    monkeypatch.setattr(suites, "everything", lambda: benchmarks)
    code, out, err = run("bench", "all", "--out", tmp_path / "new")
    assert (code, err.splitlines()[-1]) == (1, "error: these could not be measured: two")
    assert "tma.transpose" in out
    assert json.loads((tmp_path / "new" / "results.json").read_bytes()) == [saved("tma"), saved("decode")]
    assert {path.stem for path in (tmp_path / "new").glob("*.png")} == {"tma", "decode", "headline"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_results_as_windows_saves_them(tmp_path, encoding):
    (tmp_path / "results.json").write_text(RESULTS.read_text(), encoding=encoding, newline="\r\n")
    assert run("bench", "report", tmp_path / "results.json") == run("bench", "report", RESULTS)


@pytest.mark.parametrize("content", ["", "[]", '{"benchmark": "tma"}', "[3]"])
def test_a_file_of_something_else_gets_one_line(tmp_path, content):
    (tmp_path / "results.json").write_text(content)
    code, _, err = run("bench", "report", tmp_path / "results.json")
    assert (code, err.count("\n")) == (1, 1)
    assert "does not hold a benchmark's results" in err


def test_runs_from_two_devices_are_not_mixed():
    with pytest.raises(ValueError, match="several devices"):
        tables([saved("tma"), saved("tma") | {"device": "another"}])


def test_bench_decode(tmp_path, fast_device):
    tiny_models.save(tmp_path)
    command = ("bench", "decode", "--model", tmp_path, "--tokens", 4, "--peer", "--device", fast_device)
    (result,) = json.loads(run(*command, "--json").out)["models"]
    assert list(result["tokens_per_second"]) == ["greedy", "sampled", "transformers"]
    assert "transformers" in run(*command).out


@pytest.mark.gpu
def test_bench_attention():
    lines = run("bench", "attention", "--dim", 64, "--length", 256, "--no-sustained").out.splitlines()
    assert [line.split("  ")[0] for line in lines[3:5]] == ["dim 64, full, 256", "dim 64, causal, 256"]


def test_bench_attention_needs_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert run("bench", "attention") == (
        1,
        "",
        "error: the attention benchmark needs a CUDA GPU, and PyTorch sees none\n",
    )
