"""Finds the kernels in the source, so that a check which should reach them all can name those it left out."""

import re

ENTRY_POINTS = {
    "*.py": r"(?ms)^@triton_kernel\b.*?^def (\w+)",
    "*.cu": r"(?s)__global__ void\s+(?:__launch_bounds__\(.*?\)\s+(?://[^\n]*\s+)?)?(?!__)(\w+)",
}


def kernels_in(folder):
    return {
        name
        for files, pattern in ENTRY_POINTS.items()
        for path in folder.rglob(files)
        for name in re.findall(pattern, path.read_text(encoding="utf-8"))
    }
