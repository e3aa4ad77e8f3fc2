import io
import json
import random

import pytest
import torch

from command_line import run
from tilewright.planner.ptxas import parse_report
from tilewright.runtime.compiler import CompileError, Source, compile_kernel

LOG = """\
ptxas info    : 0 bytes gmem
ptxas info    : Function properties for _Z6helperPf
    512 bytes stack frame, 99 bytes spill stores, 99 bytes spill loads
ptxas info    : Compiling entry function '_Z4gemmPf' for 'sm_86'
ptxas info    : Function properties for _Z4gemmPf
    24 bytes stack frame, 20 bytes spill stores, 36 bytes spill loads
ptxas info    : Used 128 registers, used 1 barriers, 24 bytes cumulative stack size, 16384 bytes smem, 364 bytes cmem[0]
ptxas info    : Compiling entry function 'copy' for 'sm_90a'
ptxas info    : Function properties for _Z6helperPf
    512 bytes stack frame, 99 bytes spill stores, 99 bytes spill loads
ptxas info    : Function properties for copy
    0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads
ptxas info    : Used 14 registers
"""
CI = "build (ubuntu, 13.0)\tRun make -j 8, with tests\tTue Dec 29 03:04:05 2026 #12 41.3 [ 45%] "
SAVED_AS = {
    "plain": lambda text: text.encode(),
    "Windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "MSBuild": lambda text: "".join(f"12>  {line}\n" for line in text.splitlines()).encode(),
    "timestamps": lambda text: "".join(f"2026-01-02T03:04:05.678Z {line}\n" for line in text.splitlines()).encode(),
    "CI": lambda text: "".join(f"{CI}{line}\n" for line in text.splitlines()).encode(),
    "coloured": lambda text: text.replace("Used", "\x1b[?25l\x1b[38:5:2mUsed\x1b(B\x1b[m\x1b[K").encode(),
    "wrapped": lambda text: text.replace(" bytes", "\nbytes").encode(),
    "among Latin-1": lambda text: f"Répertoire\n{text}".encode("latin-1"),
}


def plan(*arguments):
    result = run("plan", *arguments, "--json")
    assert run("plan", *arguments).code == result.code == 0
    return json.loads(result.out)


@pytest.mark.parametrize(
    ("stages", "warps", "queries", "shared_bytes", "fits_static"),
    [
        (1, 16, 8, 32896, True),
        (2, 16, 8, 65792, False),
        (2, 8, 8, 32896, True),
        (2, 16, 4, 33024, True),
        (2, 8, 4, 16512, True),
        (3, 16, 8, 98688, False),
        (4, 16, 8, 131584, False),
    ],
)
def test_the_deformable_budget(stages, warps, queries, shared_bytes, fits_static):
    found = plan("deformable", "--gpu", "h100", "--stages", stages, "--warps", warps, "--queries-per-warp", queries)
    assert (found["shared_bytes"], found["threads"]) == (shared_bytes, 32 * warps)
    assert (found["fits_static"], found["fits"], not found["remedies"]) == (fits_static, True, fits_static)


def test_remedies_are_ranked_with_their_costs():
    remedies = plan("deformable")["remedies"]
    assert [(r["change"], r["shared_bytes"], r["threads"], r["occupancy"], r["needs_opt_in"]) for r in remedies] == [
        ("queries_per_warp = 4", 33024, 512, 1.0, False),
        ("stages = 1", 32896, 512, 1.0, False),
        ("dynamic shared memory", 65792, 512, 0.75, True),
        ("warps = 8", 32896, 256, 0.75, False),
    ]
    assert "16,640 (33.9%) over" in run("plan", "deformable").out


def test_dynamic_memory_is_no_remedy_past_the_cards_limit():
    found = plan("deformable", "--gpu", "rtx4090", "--stages", 4)
    assert not found["fits"]
    assert {r["change"] for r in found["remedies"]} == {"warps = 4", "queries_per_warp = 2", "stages = 1"}


def test_a_launch_with_a_tail():
    found = plan("launch", "--threads", 256, "--registers", 72, "--blocks", 396, "--reserved-sms", 8, "--flops", 1e9)
    assert (found["occupancy"]["blocks_per_sm"], found["waves"]["count"], found["waves"]["last_wave"]) == (3, 2, 24)
    assert found["roofline"]["limited_by"] == "compute"
    assert "At most 64 registers would fit 4 blocks" in found["advice"][0]
    assert "reserved SMs add" in found["advice"][-1]


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["--threads", 512, "--registers", 255], "at most 256 threads, or 128 registers"),
        (["--threads", 2048], "at most 1,024 threads"),
        (["--threads", 32, "--registers", 300], "at most 255 registers"),
        (["--threads", 32, "--shared-bytes", 240000], "7,552 over the dynamic one"),
    ],
)
def test_a_launch_that_cannot_be_says_why(arguments, reason):
    found = plan("launch", *arguments, "--blocks", 1)
    assert found["occupancy"]["blocks_per_sm"] == 0
    assert reason in found["advice"][0]


@pytest.mark.parametrize(
    ("arguments", "verdict", "rule"),
    [
        ([], "kept", None),
        (["--b-r", 64, "--n-warps", 8], "illegal", "rows-per-warp"),
        (["--d-head", 7], "illegal", "head-size"),
        (["--b-r", 128, "--q-tiles", 0], "pruned", "q-in-parts"),
        (["--b-r", 64], "kept", None),
        (["--k-tiles", 4, "--no-async-copy"], "kept", None),
        (["--gpu", "rtx5090", "--compile"], "kept", None),
        (["--d-head", 256, "--b-r", 128, "--n-warps", 4], "pruned", "registers"),
        (["--d-head", 256, "--b-c", 128, "--gpu", "l4"], "does not fit", "shared-memory"),
        (["--gpu", "t4"], "does not fit", "capability"),
    ],
)
def test_the_verdict_on_an_attention_config(arguments, verdict, rule):
    found = plan("attention", *arguments)
    assert (found["verdict"], found["rule"]) == (verdict, rule)


def test_an_attention_configs_fragments_and_compiled_registers():
    found = plan("attention", "--b-r", 64, "--b-c", 64, "--q-tiles", 0, "--k-tiles", 2, "--v-tiles", 0, "--compile")
    registers = {name: part["registers"] for name, part in found["fragments"].items()}
    assert registers == {"Q": 32, "K": 16, "S": 32, "P": 16, "V": 128, "O": 64}
    assert (found["shared_bytes"], found["spill_bytes"], found["occupancy"]["blocks_per_sm"]) == (49152, 0, 2)


def test_the_grid_gives_the_rule_that_dropped_each_config():
    configs = json.loads(run("plan", "attention", "--grid", "--json").out)["configs"]
    assert (len(configs), sum(config["rule"] is None for config in configs)) == (512, 112)
    assert (
        len(plan("attention", "--grid", "--dtype", "float16", "--b-r", 64, "--b-c", 32, "--n-warps", 4)["configs"])
        == 32
    )


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_ptxas_log_as_people_save_it(tmp_path, form):
    (tmp_path / "log").write_bytes(SAVED_AS[form](LOG))
    kernels = plan("ptxas", tmp_path / "log", "--threads", 256)["kernels"]
    keys = ("name", "registers", "shared_bytes", "stack_bytes", "spill_bytes")
    assert [[kernel[key] for key in keys] for kernel in kernels] == [
        ["_Z4gemmPf", 128, 16384, 24, 20],
        ["copy", 14, 0, 0, 0],
    ]
    assert [kernel["gpu"].split()[-1] for kernel in kernels] == ["3090", "HBM3"]
    assert "spills 20 bytes" in kernels[0]["advice"][0]


def read_log(tmp_path, lines):
    (tmp_path / "log").write_text("\n".join(lines))
    result = run("plan", "ptxas", tmp_path / "log", "--json")
    found = json.loads(result.out)
    assert result.code == bool(found["unclear"]) == ("make --output-sync" in result.err)
    return found


def lines_of(number, name, target="sm_80"):
    return [
        f"ptxas info    : Compiling entry function '{name}' for '{target}'",
        f"ptxas info    : Function properties for {name}",
        f"    {8 * number} bytes stack frame, {4 * number} bytes spill stores, 4 bytes spill loads",
        f"ptxas info    : Used {number} registers, used 1 barriers, {16 * number} bytes smem, 364 bytes cmem[0]",
    ]


def test_in_a_parallel_build_each_kernel_gets_its_own_figures_or_is_named_as_unclear():
    registers = {("a", "sm_80"): 20, ("a", "sm_90"): 30, ("b", "sm_80"): 40, ("c", "sm_80"): 50}
    draw, answered = random.Random(0), 0
    for _ in range(2000):
        jobs, lines = [lines_of(number, *kernel) for kernel, number in registers.items()], []
        while jobs := [job for job in jobs if job]:
            job, count = draw.choice(jobs), draw.randint(1, 6)
            lines += job[:count]
            del job[:count]
        kernels, unclear = parse_report("\n".join(lines))
        assert len(kernels) + len(unclear) == len(registers)
        for kernel in kernels:
            number = registers[kernel.name, kernel.target]
            assert (kernel.registers, kernel.shared_bytes) == (number, 16 * number)
            assert (kernel.stack_bytes, kernel.spill_bytes) in ((8 * number, 4 * number), (None, None))
        answered += len(kernels)
    assert answered > 4000


def test_the_kernels_that_are_clear_are_explained_beside_those_that_are_not(tmp_path):
    mixed = [line for pair in zip(lines_of(20, "a"), lines_of(30, "b"), strict=True) for line in pair]
    found = read_log(tmp_path, [*mixed, *lines_of(40, "c")])
    assert (found["unclear"], [kernel["spill_bytes"] for kernel in found["kernels"]]) == (["a", "b"], [160])


@pytest.mark.parametrize(
    "change",
    [
        lambda lines: lines[:3],
        lambda lines: [*lines[:3], lines[3][:-30]],
        lambda lines: [*lines[:3], lines[3].replace(" bytes smem", "\n12:00:01 bytes smem")],
        lambda lines: [*lines[:3], lines_of(99, "lost")[3], lines[3]],
    ],
    ids=["no figures", "cut", "wrapped behind a prefix", "another's end"],
)
def test_a_kernel_whose_lines_are_not_whole_is_named(tmp_path, change):
    assert read_log(tmp_path, change(lines_of(20, "a"))) == {
        "errors": [],
        "kernels": [],
        "losses": [],
        "unclear": ["a"],
    }


def test_spills_that_the_log_does_not_show_are_unknown(tmp_path):
    lines = [line for line in lines_of(20, "a") + lines_of(30, "b") if "ptxas" in line]
    kernels = read_log(tmp_path, lines)["kernels"]
    assert [(kernel["registers"], kernel["spill_bytes"]) for kernel in kernels] == [(20, None), (30, None)]
    assert "Whether it spills is unknown" in kernels[0]["advice"][0]


def test_escape_codes_in_a_kernels_name_are_shown_as_text(tmp_path):
    name = "[red]\x1b]0;title\x07\x9b2J"
    overflow = f"Entry function 'big{name}' uses too much shared data (0x1d4c0 bytes, 0xc000 max)"
    (tmp_path / "log").write_text("\n".join([*lines_of(20, name), overflow, lines_of(20, f"cut{name}")[0]]), "utf-8")
    _, out, err = run("plan", "ptxas", tmp_path / "log")
    assert (out + err).count(r"[red]\x1b]0;title\x07\x9b2J") == 3


def test_the_assemblers_own_overflow_through_a_pipe(monkeypatch):
    text = 'extern "C" __global__ void big(int* p) { __shared__ int s[16448]; s[*p] = 1; *p = s[p[1]]; }'
    with pytest.raises(CompileError) as failure:
        compile_kernel(Source("big", text, "big.cu"), "sm_80", {})
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(str(failure.value).encode())))
    (error,) = json.loads(run("plan", "ptxas", "--json").out)["errors"]
    assert (error["name"], error["shared_bytes"], error["limit"], error["fits_dynamic"]) == ("big", 65792, 49152, True)
    assert "extern __shared__" in error["advice"][1]


def test_an_overflow_with_no_target_says_that_the_card_is_a_guess(tmp_path):
    (tmp_path / "log").write_text(
        "ptxas error : Entry function 'k' uses too much shared data (0x1d4c0 bytes, 0xc000 max)"
    )
    (guessed,), (told,) = (plan("ptxas", tmp_path / "log", *gpu)["errors"] for gpu in ([], ["--gpu", "rtx3090"]))
    assert (guessed["fits_dynamic"], told["fits_dynamic"]) == (True, False)
    assert "--gpu" in guessed["advice"][-1]


@pytest.mark.parametrize("content", [b"", b"make: nothing to be done", LOG.encode("utf-16")])
def test_a_log_with_no_report_says_how_to_get_one(tmp_path, content):
    (tmp_path / "log").write_bytes(content)
    result = run("plan", "ptxas", tmp_path / "log")
    assert result.code == 1
    assert all(cause in result.err for cause in ("-Xptxas -v", "UTF-16"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["launch", "--threads", 32, "--gpu", "gtx1080"], "one of t4, v100"),
        (["deformable", "--channels", 24], "multiple of 16"),
    ],
)
def test_a_mistake_gets_one_line(arguments, message):
    result = run("plan", *arguments)
    assert (result.code, result.out, result.err.count("\n")) == (1, "", 1)
    assert message in result.err


def test_the_current_gpu():
    result = run("plan", "launch", "--threads", 32, "--gpu", "current")
    assert torch.cuda.get_device_name() in result.out if torch.cuda.is_available() else "none was found" in result.err
