"""The packages that only the kernels need, and that pip installs only on Linux."""

from collections.abc import Iterator
from contextlib import contextmanager

_PACKAGE_OF_MODULE = {"triton": "triton", "cuda": "cuda-bindings"}


class MissingPackageError(ModuleNotFoundError, RuntimeError):
    """Also a RuntimeError, as every other failure to use the GPU is."""


@contextmanager
def gpu_packages() -> Iterator[None]:
    """Goes around an import that needs one of them, however indirectly."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = _PACKAGE_OF_MODULE.get((error.name or "").partition(".")[0])
        if package is None:
            raise
        raise MissingPackageError(
            f"tilewright's kernels need {package}, which is not installed; on Linux, `pip install {package}`, "
            "and elsewhere use the CPU"
        ) from error
