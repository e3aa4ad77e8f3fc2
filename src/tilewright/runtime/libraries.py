"""The headers in NVIDIA's Python packages, which users' kernels may include. NVRTC has none of its own."""

import math
import sys
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

EXTRA = "The standard library's headers, CuTe and cooperative groups come with `pip install 'tilewright[headers]'`."
# Before CUDA 13 each package had a folder of its own.
_FOLDERS_OF_CUDA_12 = ("nvidia/cuda_runtime/include", "nvidia/cuda_nvcc/include", "nvidia/cuda_cccl/include")
_CUTLASS = "cutlass_library/source/include"
_C_HEADERS = ("assert", "float", "limits", "math", "stddef", "stdint", "stdio", "stdlib", "string")
_MATH_CONSTANTS = {"PI": math.pi, "PI_2": math.pi / 2, "PI_4": math.pi / 4, "1_PI": 1 / math.pi, "2_PI": 2 / math.pi}
_MATH_CONSTANTS |= {"E": math.e, "LN2": math.log(2), "LN10": math.log(10), "LOG2E": math.log2(math.e)}
_MATH_CONSTANTS |= {"LOG10E": math.log10(math.e), "SQRT2": 2**0.5, "SQRT1_2": 0.5**0.5, "2_SQRTPI": 2 / math.pi**0.5}
_MATH_FUNCTIONS = """acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh erf erfc exp exp2 expm1 fabs
fdim floor fma fmax fmin fmod frexp hypot ilogb ldexp lgamma llrint llround log log10 log1p log2 logb lrint lround modf
nearbyint nextafter pow remainder remquo rint round scalbn sin sinh sqrt tan tanh tgamma trunc"""
_LIMITS = "::cuda::std::numeric_limits<float>"
_INTO_STD = "namespace cuda::std {}\nnamespace std { using namespace ::cuda::std; }\n"


@dataclass(frozen=True)
class Libraries:
    folders: tuple[Path, ...] = ()
    releases: tuple[str, ...] = ()  # which stand for the folders' thousands of files in the cache's key
    standard_headers: dict[str, str] = field(default_factory=dict, hash=False)  # their text, by name


def installed(cuda: int) -> Libraries:
    """Those for this major version of CUDA."""
    names = _FOLDERS_OF_CUDA_12 if cuda == 12 else (f"nvidia/cu{cuda}/include", f"nvidia/cu{cuda}/include/cccl")
    found = [
        (root, root / name) for name in (*names, _CUTLASS) for root in map(Path, sys.path) if (root / name).is_dir()
    ]
    releases = {path.name for root, _ in found for path in root.glob("nvidia_cu*.dist-info")}
    standard = next((folder / "cuda/std" for _, folder in found if (folder / "cuda/std").is_dir()), None)
    return Libraries(
        tuple(folder for _, folder in found), tuple(sorted(releases)), _standard_headers(standard) if standard else {}
    )


def _standard_headers(folder: Path) -> dict[str, str]:
    """libcu++ has them as <cuda/std/NAME>, in the namespace cuda::std. These give them their usual names."""
    headers = {
        path.name.strip("_"): f"#include <cuda/std/{path.name}>\n{_INTO_STD}"  # <algorithm> was once __algorithm_
        for path in sorted(folder.iterdir())
        if path.is_file() and not path.suffix and path.name != "version"  # which would include itself
    }
    headers["cstdio"] = "namespace std { using ::printf; }\n"  # which is built in
    headers["cfloat"] = "".join(  # libcu++ leaves these to the host's compiler
        f"#define {prefix}_{name} {float(getattr(np.finfo(dtype), field)).hex()}{suffix}\n"
        for prefix, dtype, suffix in (("FLT", "float32", "f"), ("DBL", "float64", ""))
        for name, field in (("MAX", "max"), ("MIN", "tiny"), ("EPSILON", "eps"))
    )
    headers["cmath"] = _cmath()
    return headers | {f"{name}.h": headers[f"c{name}"] for name in _C_HEADERS if f"c{name}" in headers}


def _cmath() -> str:
    """From the built-in functions. libcu++'s are others, which `using namespace std` would make ambiguous."""
    functions = [*_MATH_FUNCTIONS.split(), "isfinite", "isinf", "isnan", "signbit"]
    names = ["abs", *functions, *(f"{name}f" for name in _MATH_FUNCTIONS.split())]
    of_other_types = (
        "template <class... T> auto {0}(T... x) -> decltype(::{0}(double(x)...)) {{ return ::{0}(double(x)...); }}"
    )
    macros = {f"M_{name}": str(value) for name, value in _MATH_CONSTANTS.items()}
    macros |= {"INFINITY": f"{_LIMITS}::infinity()", "NAN": f"{_LIMITS}::quiet_NaN()"}
    macros |= {"HUGE_VALF": "INFINITY", "HUGE_VAL": "double(INFINITY)"}
    lines = ["#ifndef TW_HAS_CMATH", "#define TW_HAS_CMATH", "#include <cuda/std/limits>", "namespace std {"]
    lines += [f"using ::{name};" for name in names]
    lines += [*map(of_other_types.format, functions), "}"]
    lines += [f"#ifndef {name}\n#define {name} {value}\n#endif" for name, value in macros.items()]
    return "\n".join([*lines, "#endif\n"])
