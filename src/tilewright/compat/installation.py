"""Makes `import flash_attn` give the drop-ins, in this process only."""

import importlib
import importlib.metadata
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# Each top-level module, with the name and version of the distribution that programs look for behind it.
_DISTRIBUTIONS = {"flash_attn": ("flash_attn", "2.8.3"), "flash_attn_interface": ("flash_attn_3", "3.0.0")}


def install() -> None:
    """Call it before the program imports flash-attn. It takes the place of a flash-attn that is installed, too."""
    for name in _DISTRIBUTIONS:
        importlib.import_module(f"tilewright.compat.{name}")
    for name, module in list(sys.modules.items()):
        if name.startswith("tilewright.compat.flash_attn"):
            sys.modules[name.removeprefix("tilewright.compat.")] = module
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
    if (checks := sys.modules.get("transformers.utils.import_utils")) is not None:
        _look_again(vars(checks))


def _look_again(checks: dict[str, Any]) -> None:
    """transformers remembers which packages it has found."""
    found = checks.get("PACKAGE_DISTRIBUTION_MAPPING", {})
    found.update({module: [name] for module, (name, _) in _DISTRIBUTIONS.items()})
    for name, check in checks.items():
        if ("flash_attn" in name or "distribution" in name) and hasattr(check, "cache_clear"):
            check.cache_clear()


class _Distribution(importlib.metadata.Distribution):
    def __init__(self, module: str, name: str, version: str) -> None:
        self._files = {
            "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
            "top_level.txt": module,
        }

    def read_text(self, filename: str) -> str | None:
        return self._files.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path


class _Finder(importlib.metadata.DistributionFinder):
    def find_spec(self, *_: Any, **__: Any) -> None:
        """The modules are in `sys.modules` already."""

    def find_distributions(self, context: Any = None) -> Iterator[_Distribution]:
        wanted = getattr(context, "name", None)
        for module, (name, version) in _DISTRIBUTIONS.items():
            if wanted is None or re.sub(r"[-_.]+", "_", wanted).lower() == name:
                yield _Distribution(module, name, version)
