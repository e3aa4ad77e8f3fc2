"""Drop-ins for other libraries. Each module loads on first use, since it may import that library."""

from importlib import import_module
from types import ModuleType

from tilewright.compat.installation import install

__all__ = ["install"]


def __getattr__(name: str) -> ModuleType:
    if name not in ("flash_attn", "flash_attn_interface", "flex_attention", "mmcv", "sdpa", "transformers"):
        raise AttributeError(f"module 'tilewright.compat' has no attribute {name!r}")
    return import_module(f"tilewright.compat.{name}")
