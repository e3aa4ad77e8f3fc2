import subprocess
import sys

import pytest

from tilewright.runtime import cache
from tilewright.runtime.compiler import CompileError, Source, compile_kernel

TEXT = """extern "C" __global__ void reverse(float* data) {
  __shared__ float staged[SIZE];
  staged[threadIdx.x] = data[threadIdx.x];
  __syncthreads();
  data[threadIdx.x] = staged[SIZE - 1 - threadIdx.x];
}"""
PROGRAM = f"""
from tilewright.runtime.compiler import Source, compile_kernel
print(hash(tuple(compile_kernel(Source("reverse", {TEXT!r}, "reverse.cu"), "sm_80", {{"SIZE": 64}}).cubin)))
"""


@pytest.fixture(autouse=True)
def cache_dir(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def build(size=64, target="sm_80"):
    return compile_kernel(Source("reverse", TEXT, "reverse.cu"), target, {"SIZE": size})


def test_the_report_survives_the_cache_and_only_the_first_compile_is_announced(caplog):
    first, second = build(), build()
    assert first == second
    assert (second.resources.shared_bytes, second.resources.target) == (256, "sm_80")
    assert second.resources.registers > 0
    assert caplog.text.count("Compiling reverse") == 1


def test_defines_targets_and_headers_are_in_the_key(tmp_path):
    assert len({build().cubin, build(size=128).cubin, build(target="sm_90a").cubin}) == 3
    for size in (32, 96):
        (tmp_path / "size.cuh").write_text(f"#define SIZE {size}\n")
        source = Source("reverse", f'#include "size.cuh"\n{TEXT}', "reverse.cu", (tmp_path,))
        assert compile_kernel(source, "sm_80", {}).resources.shared_bytes == 4 * size


def test_an_error_shows_its_line():
    with pytest.raises(CompileError, match=r'reverse\.cu\(2\): error: identifier "SIZE"'):
        compile_kernel(Source("reverse", TEXT, "reverse.cu"), "sm_80", {})


@pytest.mark.parametrize("name", ["cubin", "log", "seal"])
@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_bytes(b"\xff" * 9)])
def test_a_damaged_entry_is_rebuilt(cache_dir, name, damage):
    good = build()
    damage(next(cache_dir.rglob(name)))
    assert (build().cubin, build().resources) == (good.cubin, good.resources)


def test_a_process_killed_in_mid_write_leaves_nothing_that_counts():
    program = """
import os
from tilewright.runtime import cache
with cache.entry("kernel", 1) as folder:
    (folder / "cubin").write_bytes(b"half")
    os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == -9
    with cache.entry("kernel", 1) as folder:
        assert not any(folder.iterdir())


def test_concurrent_processes_compile_once():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([sys.executable, "-c", PROGRAM], **pipes) for _ in range(8)]
    results, logs = zip(*(process.communicate() for process in processes), strict=True)
    assert set(results) == {f"{hash(tuple(build().cubin))}\n"}
    assert "".join(logs).count("Compiling reverse") == 1


def test_a_cache_that_cannot_be_written_only_costs_time(cache_dir, caplog):
    cache_dir.write_text("a file where the folder should be")
    assert build().resources.shared_bytes == 256
    assert "set TILEWRIGHT_CACHE_DIR" in caplog.text
