import gc
import os
import sys
from collections import Counter
from importlib.util import find_spec

import pytest
import torch
from hypothesis import HealthCheck, settings

import triton_interpreter
from random_cases.guards import EMPTY

HAS_GPU = torch.cuda.is_available()
SERVER_NEEDS = ("httptools", "openai", "prometheus_client", "pydantic", "starlette", "uvicorn")
SERVER_LACKS = [module for module in SERVER_NEEDS if find_spec(module) is None]
collect_ignore = ["serve"] if SERVER_LACKS else []

sys.modules["fla"] = None  # transformers, our oracle, would give its GPU kernels even tensors on the CPU
if not HAS_GPU:
    triton_interpreter.load_kernels()
    triton_interpreter.drop_wasted_work()
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # or each worker starts a process for every core

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=20, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

GPU = pytest.param("gpu", marks=pytest.mark.gpu)
INTERPRETER = pytest.param("interpreter", marks=pytest.mark.interpreter)


def pytest_addoption(parser):
    parser.addoption("--random-cases", type=int, metavar="N", help="run at least N random cases on each implementation")
    parser.addoption("--cases-per-variant", type=int, default=12, metavar="N", help="more take fewer compiles in all")


def pytest_configure(config):
    config.addinivalue_line("markers", "targets: a sweep of compiles, which runs only under `-m targets`")


def pytest_collection_finish():
    """Or each full collection walks through all that torch and transformers have defined."""
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_terminal_summary(terminalreporter):
    if SERVER_LACKS:
        terminalreporter.line(f"SKIPPED tests/serve: needs {', '.join(SERVER_LACKS)}")
    # The counts of random cases travel in the reports, since the tests may run in other processes.
    ran = {"passed": Counter(), "failed": Counter()}
    for outcome, counts in ran.items():
        for report in terminalreporter.stats.get(outcome, ()):
            counts.update(dict(getattr(report, "user_properties", ())).get("random cases", {}))
    if total := ran["passed"] + ran["failed"]:
        terminalreporter.section(f"{total.total():,} random cases, {ran['failed'].total():,} in variants that failed")
        for name, count in sorted(total.items()):
            terminalreporter.line(f"{count:6,}  {name}")


def pytest_runtest_setup(item):
    if item.get_closest_marker("targets") and "targets" not in item.config.getoption("markexpr"):
        pytest.skip("a sweep of compiles, which `make targets` runs")
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA GPU")
    if item.get_closest_marker("hopper") and not (HAS_GPU and torch.cuda.get_device_capability() == (9, 0)):
        pytest.skip("needs a Hopper GPU")
    if item.get_closest_marker("interpreter") and HAS_GPU:
        pytest.skip("Triton compiles in this process; hide the GPU with CUDA_VISIBLE_DEVICES= to interpret")


@pytest.fixture(autouse=True)
def _seeded_with_poisoned_outputs(monkeypatch):
    """Filling what the ops allocate with NaN shows any element that a kernel fails to write."""
    torch.manual_seed(0)

    def poisoned(allocate):
        def allocate_poisoned(*args, **kwargs):
            tensor = allocate(*args, **kwargs)
            if type(tensor) is not torch.Tensor:  # a tracer's
                return tensor
            return tensor.fill_(torch.nan if tensor.is_floating_point() else 111)

        return allocate_poisoned

    for owner, name in EMPTY:
        monkeypatch.setattr(owner, name, poisoned(getattr(owner, name)))


@pytest.fixture(autouse=True)
def _memory_left_for_other_workers():
    yield
    if HAS_GPU and torch.cuda.memory_reserved() > 2**30:
        torch.cuda.empty_cache()


def _device(mode, monkeypatch):
    if mode == "interpreter":
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    return "cuda" if mode == "gpu" else "cpu"


@pytest.fixture(params=["reference", INTERPRETER, GPU])
def device(request, monkeypatch):
    """Runs a test on each implementation."""
    return _device(request.param, monkeypatch)


@pytest.fixture(params=[INTERPRETER, GPU])
def kernel_device(request, monkeypatch):
    return _device(request.param, monkeypatch)


@pytest.fixture(params=["reference", GPU])
def fast_device(request, monkeypatch):
    """For tests too large for the interpreter."""
    return _device(request.param, monkeypatch)


@pytest.fixture(
    params=[
        "reference",
        INTERPRETER,
        *(pytest.param(kernel, marks=pytest.mark.gpu) for kernel in ("general", "mma")),
        pytest.param("hopper", marks=[pytest.mark.gpu, pytest.mark.hopper]),
    ]
)
def attention_device(request, monkeypatch):
    """Runs a test on each attention kernel, wherever that kernel is able, whether or not it would be chosen."""
    if request.param in ("reference", "interpreter"):
        yield _device(request.param, monkeypatch)
        return
    from attention_kernels import forced

    with forced(request.param):
        yield "cuda"


@pytest.fixture
def small_masks_listed(monkeypatch):
    from tilewright.ops.attention import call, dispatch

    monkeypatch.setattr(call, "FEWEST_IN_A_HEAD_TO_LIST", 0)
    monkeypatch.setattr(call, "FEWEST_IN_A_CALL_TO_LIST", 0)
    dispatch.attention.forget()
    yield
    dispatch.attention.forget()


@pytest.fixture(params=[torch.float16, torch.bfloat16, torch.float32], ids=str)
def dtype(request):
    if request.param == torch.bfloat16 and "interpreter" in request.node.callspec.params.values():
        pytest.skip("the interpreter truncates to bfloat16 instead of rounding")
    return request.param
