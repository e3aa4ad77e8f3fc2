import pytest

from tilewright.runtime.compiler import CompileError, Source, compile_kernel

TEXT = """extern "C" __global__ void reverse(float* data) {
  __shared__ float staged[SIZE];
  staged[threadIdx.x] = data[threadIdx.x];
  __syncthreads();
  data[threadIdx.x] = staged[SIZE - 1 - threadIdx.x];
}"""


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


def test_a_cache_that_cannot_be_written_only_costs_time(cache_dir, caplog):
    cache_dir.write_text("a file where the folder should be")
    assert build().resources.shared_bytes == 256
    assert "set TILEWRIGHT_CACHE_DIR" in caplog.text
