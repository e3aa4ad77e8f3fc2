import pytest

from tilewright.runtime import cache, registration


@pytest.fixture
def forget_winners():
    """Has every op look in the store again: before the test, after it, and when called."""

    def forget():
        for operator in registration._operators.values():
            getattr(vars(operator).get("_kernel"), "forget", list)()

    forget()
    yield forget
    forget()


@pytest.fixture
def empty_store(tmp_path, monkeypatch, forget_winners):
    """Where the tuning store will be. The kernels stay cached as they were."""
    kernels = cache.cache_dir() / "kernels"
    kernels.mkdir(parents=True, exist_ok=True)
    (tmp_path / "kernels").symlink_to(kernels)
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    return tmp_path / "tuning"
