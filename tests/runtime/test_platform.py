"""A machine that lacks something is told what to do about it."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from cuda.bindings import driver as bindings
from cuda.bindings import nvrtc

import command_line
import tilewright as tw
from op_calls import NAMES, calls
from tilewright.hardware import driver
from tilewright.hardware.gpus import GPUS
from tilewright.hardware.packages import gpu_packages
from tilewright.runtime import compiler, device

GPU = torch.device("cuda", 0)
EMPTY = 'extern "C" __global__ void nothing() {}'
PLAN = ("plan", "attention", "--gpu", "rtx5090", "--compile")


@pytest.fixture(autouse=True)
def _nothing_remembered():
    def forget():
        for function in (device.gpu_of, device.start_triton, driver._device, compiler.nvrtc_version):
            function.cache_clear()

    forget()
    yield
    forget()


@pytest.fixture
def old_card(monkeypatch):
    monkeypatch.setattr(driver, "installed_gpu", lambda index: GPUS["t4"])
    return "Tesla T4 has compute capability 7.5.*use the CPU"


@pytest.fixture
def rocm(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    return "for ROCm.*use the CPU"


@pytest.fixture
def no_driver(monkeypatch):
    monkeypatch.setattr(bindings, "cuInit", fails_to_load)
    monkeypatch.setattr(driver, "installed_gpu", driver.installed_gpu.__wrapped__)
    return "NVIDIA driver .* was not found; install it"


@pytest.fixture(params=["old_card", "rocm", "no_driver"])
def refusal(request):
    return request.getfixturevalue(request.param)


def fails_to_load(*_):
    raise RuntimeError("Failed to dlopen")


def assert_says(result, text):
    assert result.code == 1
    assert len(result.err.splitlines()) == 1
    assert text in result.err


@pytest.mark.interpreter
@pytest.mark.parametrize("name", [*NAMES, "tma"])
def test_every_op_refuses_a_gpu_that_it_cannot_use(name, refusal, monkeypatch):
    monkeypatch.setattr("tilewright.runtime.registration.Operator.takes_kernel", lambda *_: True)
    function, tensors = (tw.tma.copy, [torch.zeros(64)]) if name == "tma" else calls("cpu", length=7)[name]
    of_the_gpu = device.gpu_of.__wrapped__
    monkeypatch.setattr(device, "GPUS", type("AsIfOnIt", (), {"__getitem__": lambda *_: of_the_gpu(GPU)})())
    with pytest.raises((ValueError, driver.CudaError), match=refusal):
        function(*tensors)


def test_the_command_line_refuses_an_old_card(old_card, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert_says(command_line.run("generate", "Hi", "--model", tmp_path, "--device", "cuda:0"), "use the CPU")


def test_a_cubin_that_the_driver_cannot_load(monkeypatch):
    monkeypatch.setattr(bindings, "cuGetErrorString", lambda status: (0, b"device kernel image is invalid"))
    with pytest.raises(driver.CudaError, match=r"while loading: CUDA_ERROR_INVALID_IMAGE.*update the NVIDIA driver"):
        driver.check((bindings.CUresult.CUDA_ERROR_INVALID_IMAGE, None), "loading")


def test_a_missing_nvrtc(monkeypatch):
    monkeypatch.setattr(nvrtc, "nvrtcVersion", fails_to_load)
    with pytest.raises(compiler.CompileError, match="pip install nvidia-cuda-nvrtc"):
        tw.Kernel(EMPTY, "nothing").resources("h100")
    assert_says(command_line.run(*PLAN), "pip install nvidia-cuda-nvrtc")


def test_an_nvrtc_that_does_not_know_the_card(monkeypatch):
    monkeypatch.setattr(nvrtc, "nvrtcGetSupportedArchs", lambda: (0, [75, 80, 86, 89, 90]))
    assert tw.Kernel(EMPTY, "nothing").resources("h100").target == "sm_90a"
    with pytest.raises(compiler.CompileError, match="sm_70; install PyTorch's build for an older CUDA"):
        tw.Kernel(EMPTY, "nothing").resources("v100")
    assert_says(command_line.run(*PLAN), "cannot compile for sm_120a; install PyTorch's build for a newer CUDA")


@pytest.mark.parametrize("module", ["tilewright.hardware.driver", "tilewright.runtime.compiler"])
def test_missing_cuda_bindings(module, monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    monkeypatch.delitem(sys.modules, module)
    with pytest.raises(RuntimeError, match="pip install cuda-bindings"):
        __import__(module)


def test_missing_triton_is_named_by_every_op():
    program = """
import sys
sys.modules["triton"] = None
from op_calls import calls
from tilewright.runtime.registration import Operator
Operator.takes_kernel = lambda *_: True
for name, (function, tensors) in calls("cpu").items():
    if name == "gated_delta_step":  # CUDA C++ alone
        continue
    try:
        function(*tensors)
    except RuntimeError as error:
        print(error)
"""
    tests = Path(__file__).parents[1]
    said = subprocess.run([sys.executable, "-c", program], cwd=tests, stdout=subprocess.PIPE, text=True, check=True)
    assert said.stdout.count("pip install triton") == len(NAMES) - 1


def test_other_missing_modules_keep_their_error():
    with pytest.raises(ModuleNotFoundError, match="No module named"), gpu_packages():
        __import__("tilewright.absent")


@pytest.mark.parametrize(
    ("failure", "advice"),
    [
        (RuntimeError("Failed to find C compiler."), "apt install gcc python3-dev"),
        (subprocess.CalledProcessError(1, "gcc"), "apt install gcc python3-dev"),  # no Python.h
        (FileNotFoundError("cc"), "name the compiler in CC"),
        (AssertionError("libcuda.so cannot found!"), "TRITON_LIBCUDA_PATH"),
    ],
)
def test_triton_cannot_build_its_launcher(failure, advice, monkeypatch):
    import triton

    def fail(_):
        raise failure

    monkeypatch.setattr(type(triton.runtime.driver), "active", property(fail))
    with pytest.raises(RuntimeError, match=advice):
        device.start_triton(GPU)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr("tilewright.runtime.triton_kernel.start_triton", lambda _: device.start_triton(GPU))
    with pytest.raises(RuntimeError, match=advice):
        tw.swiglu(torch.ones(4), torch.ones(4))
