from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest

import tilewright as tw
from tilewright.runtime import cache, libraries, terminal
from tilewright.runtime.compiler import CompileError, Source, compile_kernel

TEXT = """extern "C" __global__ void reverse(float* data) {
  __shared__ float staged[SIZE];
  staged[threadIdx.x] = data[threadIdx.x];
  __syncthreads();
  data[threadIdx.x] = staged[SIZE - 1 - threadIdx.x];
}"""


@pytest.fixture(autouse=True)
def cache_dir(tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO", "tilewright")
    monkeypatch.setattr(cache._progress, "_has_warned", True)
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


def test_a_log_gets_one_warning_and_a_terminal_one_line_that_is_cleared(monkeypatch, caplog, capsys):
    monkeypatch.setattr(cache, "_progress", cache._Progress())
    build(1), build(2)
    assert [record.levelname for record in caplog.records] == ["INFO", "WARNING", "INFO"]
    monkeypatch.setattr(terminal, "is_interactive", lambda: True)
    build(3)
    shown = capsys.readouterr().err
    assert [part.partition("\x1b")[0] for part in shown.split("\x1b[K")[1:]] == [
        "Compiling kernels, 2 of 3 done: reverse",
        "",
    ]
    assert "\n" not in shown
    caplog.set_level("ERROR", "tilewright")
    build(4)
    assert not capsys.readouterr().err


def test_defines_and_targets_are_in_the_key():
    assert len({build().cubin, build(size=128).cubin, build(target="sm_90a").cubin}) == 3


@pytest.mark.parametrize(
    ("start", "is_cached"),
    [
        ('#include "sub/size.h"', True),
        ('#include "HERE/sub/size.h"', True),
        ("#include <HERE/sub/size.h>", True),
        ('#include "sub/outer.inc"', True),
        ('#include "link.h"', True),
        ('  # /* why */ inc\\\nlude "sub/size.h"', True),
        ("#include HEADER", False),
        ("#define TEXT(x) #x\n#include TEXT(sub/size.h)", False),
    ],
)
def test_an_edit_to_the_users_header_reaches_the_next_kernel(start, is_cached, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/outer.inc").write_text('#pragma once\n#include "../sub/outer.inc"\n#include "size.h"\n')
    (tmp_path / "link.h").symlink_to(header := tmp_path / "sub/size.h")
    text = f"{start.replace('HERE', str(tmp_path))}\n{TEXT}"

    def shared_bytes(content):
        header.write_bytes(content)
        return tw.Kernel(text, "reverse", defines={"HEADER": '"sub/size.h"'}).resources("a100").shared_bytes

    assert [shared_bytes(b"#define SIZE %d // \xe9\n" % size) for size in (32, 96, 32)] == [128, 384, 128]
    assert caplog.text.count("Compiling") == 2 * is_cached
    with pytest.raises(CompileError, match="edited"):
        shared_bytes(b"#error edited \xe9\n")


def test_a_header_that_appears_or_differs_by_working_directory_is_noticed(tmp_path, monkeypatch):
    text = f'#if __has_include("size.h")\n#include "size.h"\n#else\n#define SIZE 8\n#endif\n{TEXT}'
    for size in (8, 16, 32):
        (folder := tmp_path / str(size)).mkdir()
        monkeypatch.chdir(folder)
        if size > 8:
            (folder / "size.h").write_text(f"#define SIZE {size}\n")
        assert tw.Kernel(text, "reverse").resources("a100").shared_bytes == 4 * size


def test_our_kernels_are_cached_and_take_no_header_from_the_working_directory(tmp_path, monkeypatch):
    assert all(Source.from_file("any", path).headers() is not None for path in Path(tw.__file__).parent.rglob("*.cu"))
    (tmp_path / "ours").mkdir()
    (tmp_path / "ours/reverse.cu").write_text(f'#include "size.cuh"\n{TEXT}')
    (tmp_path / "ours/size.cuh").write_text("#define SIZE 8\n")
    (tmp_path / "size.cuh").write_text("#error the user's\n")
    monkeypatch.chdir(tmp_path)
    source = Source.from_file("reverse", tmp_path / "ours/reverse.cu")
    assert compile_kernel(source, "sm_80", {}).resources.shared_bytes == 32


def test_a_compile_error_shows_escape_codes_as_text():
    with pytest.raises(CompileError, match=r"\\x1b\[2J") as failure:
        tw.Kernel("wrong; // \x1b[2J", "f").resources("a100")
    assert "\x1b" not in str(failure.value)


@pytest.mark.parametrize("name", ["cubin", "seal"])
def test_an_entry_that_lost_a_file_is_rebuilt(cache_dir, name):
    good = build()
    next(cache_dir.rglob(name)).unlink()
    assert (build().cubin, build().resources) == (good.cubin, good.resources)


def test_a_cache_that_cannot_be_written_only_costs_time(cache_dir, caplog):
    cache_dir.write_text("a file where the folder should be")
    assert build().resources.shared_bytes == 256
    assert "set TILEWRIGHT_CACHE_DIR" in caplog.text


def test_a_byte_order_mark_is_dropped_from_the_source_and_named_in_a_header(tmp_path):
    assert tw.Kernel(f"\ufeff{TEXT}", "reverse", defines={"SIZE": 8}).resources("a100").shared_bytes == 32
    (tmp_path / "size.h").write_text("#define SIZE 8\n", encoding="utf-8-sig")
    with pytest.raises(CompileError, match="byte-order mark"):
        tw.Kernel(f'#include "{tmp_path}/size.h"\n{TEXT}', "reverse").resources("a100")


@pytest.mark.parametrize(
    ("start", "keywords"),
    [
        ("#include <size.h>", {"include_dirs": ["my headers"]}),
        ("#include <size.h>", {"options": ["-Imy headers"]}),
        ("#include <size.h>", {"options": ["--include-path", "my headers"]}),
        ("", {"options": ["-include", "my headers/size.h"]}),
        ("", {"options": ["--pre-include=size.h"], "include_dirs": [Path("my headers")]}),
    ],
)
def test_a_header_that_a_folder_or_an_option_brings_is_in_the_key(start, keywords, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my headers").mkdir()
    for size in (32, 96, 32):
        (tmp_path / "my headers/size.h").write_text(f"#define SIZE {size}\n")
        assert tw.Kernel(f"{start}\n{TEXT}", "reverse", **keywords).resources("a100").shared_bytes == 4 * size
    assert caplog.text.count("Compiling") == 2


def test_options_template_arguments_and_the_libraries_releases_are_in_the_key(monkeypatch, caplog):
    def ptx(name="f<2>", *options):
        source = "template <int N> __global__ void f(float* x) { x[N] = sinf(*x) + __cplusplus; }"
        return tw.Kernel(source, name, options=options).ptx("a100")

    assert len({ptx(), ptx(), ptx("f<3>"), ptx("f<2>", "--use_fast_math"), ptx("f<2>", "-std=c++20")}) == 4
    installed = libraries.installed
    monkeypatch.setattr(libraries, "installed", lambda cuda: replace(installed(cuda), releases=("newer",)))
    ptx()
    assert caplog.text.count("Compiling") == 5


def test_pytorchs_half_bfloat16_and_fp8_headers_compile():
    source = """#include <cuda_bf16.h>
    #include <cuda_fp16.h>
    #include <cuda_fp8.h>
    #include <cuda_runtime.h>
    __global__ void f(half* a, __nv_bfloat16* b, __nv_fp8_e4m3* c) { *c = __nv_fp8_e4m3(float(*a) + float(*b)); }"""
    assert "e4m3x2" in tw.Kernel(source, "f").ptx("h100")


def test_a_header_of_the_extra_names_it(monkeypatch):
    monkeypatch.setattr(libraries, "installed", lambda _: libraries.Libraries())
    for header in ("cstdint", "stdint.h", "cute/layout.hpp"):
        with pytest.raises(CompileError, match=r"tilewright\[headers\]"):
            tw.Kernel(f"#include <{header}>", "f").ptx("h100")


@pytest.mark.skipif(not find_spec("cutlass_library"), reason="needs the `headers` extra")
def test_the_standard_library_and_cute_compile_and_are_cached(tmp_path, caplog):
    (tmp_path / "math.h").write_text("constexpr int MINE = 1000;\n")
    source = """#include <cfloat>
    #include <cstdint>
    #include <limits>
    #include <type_traits>
    #include <cuda.h>
    #include <cute/layout.hpp>
    #include "math.h"
    static_assert(std::is_same_v<std::uint8_t, uint8_t> && std::numeric_limits<float>::max() == FLT_MAX);
    __global__ void f(int* x) { *x = MINE + cute::make_layout(cute::make_shape(4, 8))(3, 2); }"""
    for _ in range(2):
        assert ", 1011;" in tw.Kernel(source, "f", include_dirs=[tmp_path]).ptx("h100")
    assert caplog.text.count("Compiling") == 1


@pytest.mark.skipif(not find_spec("cutlass_library"), reason="needs the `headers` extra")
def test_cmath_may_be_opened_by_using_namespace_std():
    source = """#include <algorithm>
    #include <cmath>
    using namespace std;
    constexpr float LOWEST = -INFINITY;
    __global__ void f(float* x, int n) {
      static_assert(sizeof(std::exp(*x)) == 4 && sizeof(std::sqrt(n)) == 8);
      *x = isnan(*x) ? LOWEST : fmaxf(expf(*x), abs(*x)) * std::sqrt(n) * M_PI_2;
    }"""
    assert "warning" not in tw.Kernel(source, "f").log("h100")
