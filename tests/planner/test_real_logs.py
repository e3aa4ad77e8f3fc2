"""The planner on what the compiler really prints."""

import functools
import json
import re
from pathlib import Path

import pytest
import triton

import tilewright as tw
from command_line import run
from tilewright import planner
from tilewright.planner import advice
from tilewright.planner.ptxas import Loss, demangle, parse_bounds, parse_losses
from tilewright.runtime.compiler import Source, compile_kernel

WGMMA = r"""
#define D "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
#define FENCE asm volatile("wgmma.fence.sync.aligned;" : D);
#define MMA asm volatile( \
  "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, %4, %4, 1, 1, 1, 0, 0;" : D : "l"(a));
#define WAIT asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" : D);
#define DEAL asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
"""
KERNELS = """
namespace ns { template <int N> __global__ void __launch_bounds__(N) scale(float* x) { *x *= N; } }
template __global__ void ns::scale<96>(float*);
extern "C" __global__ void f(float* x) { *x = 1; }
"""
SCALE = "void ns::scale<96>(float*)"


def wgmma(body, bounds="", name="k"):
    return f"""extern "C" __global__ void {bounds} {name}(float* x, long long a) {{
      float d[4] = {{x[0], x[1], x[2], x[3]}}; {body}; *x = d[0] + d[1] + d[2] + d[3]; }}"""


# Words of the fix; a kernel with the fault; the same with the fix applied.
FAULTS = {
    "Read the accumulators": (wgmma("FENCE MMA x[9] = d[0]; MMA WAIT"), wgmma("FENCE MMA WAIT x[9] = d[0]")),
    "Do not write": (wgmma("FENCE MMA d[0] = x[9]; MMA WAIT"), wgmma("d[0] = x[9]; FENCE MMA MMA WAIT")),
    "Remove printf": (wgmma('FENCE MMA MMA WAIT printf("a")'), wgmma("FENCE MMA MMA WAIT")),
    "in one branch": (
        wgmma("FENCE if (threadIdx.x < a) { MMA } WAIT"),
        wgmma("if (threadIdx.x < a) { FENCE MMA WAIT }"),
    ),
    "(THREADS, 1)": (wgmma("DEAL"), wgmma("DEAL", "__launch_bounds__(384, 1)")),
    "no more threads": (wgmma("", "__launch_bounds__(1024, 4)"), wgmma("", "__launch_bounds__(1024, 2)")),
}


@functools.cache
def compiled(text, target="sm_90a"):
    return compile_kernel(Source("k", text, "k.cu"), target, {})


@pytest.fixture
def explain(tmp_path):
    def both_forms(log, *options, ptx=None):
        (tmp_path / "log").write_text(log)
        if ptx:
            (tmp_path / "ptx").write_text(ptx)
            options += ("--ptx", tmp_path / "ptx")
        text, found = (run("plan", "ptxas", tmp_path / "log", *options, *form) for form in ([], ["--json"]))
        assert text.code == found.code == 0, text.err
        report = json.loads(found.out)
        return text.out, {kernel["signature"]: kernel for kernel in report["kernels"]}, report["losses"]

    return both_forms


def test_names_are_demangled(explain):
    text, kernels, _ = explain(compiled(KERNELS).log)
    assert {key: kernel["name"] for key, kernel in kernels.items()} == {SCALE: "_ZN2ns5scaleILi96EEEvPf", "f": "f"}
    assert f"{SCALE} for sm_90a" in text
    assert demangle("_Zero") == "_Zero"


@pytest.mark.parametrize("fix", FAULTS)
def test_a_loss_comes_with_a_fix_that_removes_it(explain, fix):
    faulty, mended = (compiled(WGMMA + text).log for text in FAULTS[fix])
    text, _, (loss,) = explain(faulty)
    assert fix in loss["fix"]
    assert f"{loss['what']}. {loss['fix']}" in text
    assert parse_losses(mended) == []


def test_every_loss_that_ptxas_can_print_is_read_whole_and_has_a_fix():
    program = (Path(triton.__file__).parent / "backends/nvidia/bin/ptxas").read_bytes()
    notes = [note.decode() for note in re.findall(rb"Potential Performance Loss: [^\0]+", program)]
    assert len(notes) >= 10
    for note in notes:
        (loss,) = parse_losses(f"12:00 ptxas info : {note}\n12:01 ptxas info : 0 bytes gmem")
        assert loss.function == ("%s" if "%s" in note else None)
        assert re.fullmatch(rf".*Loss: {re.escape(loss.what)}(\.| \w+ the function '%s'.*)", " ".join(note.split()))
        assert advice.fix_for(loss) != advice.NO_KNOWN_FIX


def test_a_new_kind_of_loss_is_relayed_even_with_no_report(explain):
    _, _, losses = explain("ptxas info : Potential Performance Loss: a.b is slow\nptxas info : 0 bytes gmem\n" * 2)
    assert losses == [{**Loss("a.b is slow", None)._asdict(), "fix": advice.NO_KNOWN_FIX}]


def test_a_kernel_relays_its_own_losses_once_even_from_the_cache(caplog):
    source = WGMMA + FAULTS["Read the accumulators"][0] + wgmma("FENCE MMA WAIT", name="sound")
    for name, count in [("k", 1), ("sound", 0), ("k", 1)]:
        caplog.clear()
        kernel = tw.Kernel(source, name)
        assert [kernel.resources("h100").serialized_wgmma for _ in range(2)] == [bool(count)] * 2
        assert caplog.text.count("Read the accumulators only after") == count
    tw.Kernel(WGMMA + wgmma("DEAL"), "k").resources("h100")
    assert "'setmaxnreg' ignored" in caplog.text


@pytest.mark.parametrize(
    ("target", "asked", "judged", "runs"),
    [
        ("sm_80", "h100", "A100", False),
        ("sm_80", "rtx4090", "4090", True),
        ("sm_89", "rtx3090", "L4", False),
        ("sm_87", "a100", "capability 8.7", False),
        ("sm_90a", "h200", "H200", True),
        ("sm_90a", "b200", "H100", False),
    ],
)
def test_a_build_is_judged_only_on_a_card_that_runs_it(explain, target, asked, judged, runs):
    text, kernels, _ = explain(compiled(KERNELS, target).log, "--gpu", asked)
    assert judged in kernels["f"]["gpu"]
    assert (f"does not run on {planner.GPUS[asked].name}" in text) != runs


def test_a_target_older_than_the_table_has_figures_and_no_occupancy(explain):
    text, kernels, _ = explain(compiled(KERNELS).log.replace("sm_90a", "sm_52"), "--gpu", "h100")
    assert kernels["f"]["occupancy"] is None
    assert f"f for sm_52: {kernels['f']['registers']} registers" in text
    assert "-arch=sm_90a" in text


def test_launch_bounds_come_from_the_ptx(explain):
    binary = compiled(KERNELS)
    _, kernels, _ = explain(binary.log, ptx=binary.ptx)
    assert (kernels[SCALE]["threads"], kernels["f"]["threads"]) == (96, 1024)
    text, kernels, _ = explain(binary.log, "--threads", 128, ptx=binary.ptx)
    assert [kernels[name]["occupancy"]["blocks_per_sm"] for name in (SCALE, "f")] == [0, 16]
    assert "at most 96 threads" in text
    _, kernels, _ = explain(binary.log, "--threads", 32, ptx=binary.ptx)
    assert [kernels[name]["advice"][-1].split()[2] for name in (SCALE, "f")] == ["64", "1024"]
    assert "if its __launch_bounds__ allow" in explain(binary.log, "--threads", 32)[0]


def test_the_ptx_of_other_kernels_is_refused(explain):
    with pytest.raises(AssertionError, match="none of the log's kernels"):
        explain(compiled(KERNELS).log, ptx=compiled(WGMMA + wgmma("DEAL")).ptx)


def test_each_target_has_its_own_bounds_which_may_be_exact():
    ptx = ".target sm_90a\n.entry k()\n.reqntid 16, 3\n{}\n.target sm_80\n.entry k()\n.maxntid 64, 2, 1\n{}"
    older, newer = (parse_bounds(ptx, target)["k"] for target in ("sm_86", "sm_90a"))
    assert (older, newer) == (planner.LaunchBounds(128), planner.LaunchBounds(48, is_exact=True))
    assert [planner.best_block_size("h100", registers=32, bounds=bounds) for bounds in (older, newer)] == [128, 48]
    assert planner.occupancy("h100", threads=32, registers=32, shared_bytes=0, bounds=newer).blocks_per_sm == 0
