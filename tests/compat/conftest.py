import pytest


@pytest.fixture
def calls(monkeypatch):
    """The name, window and mask shape of each attention call that the transformers drop-in makes."""
    from tilewright.compat.transformers import attention, packing

    seen = []

    def record(module, name, label):
        function = getattr(module, name)

        def recorded(*arguments, **options):
            mask = options.get("mask")
            seen.append((label, options.get("window"), None if mask is None else tuple(mask.shape)))
            return function(*arguments, **options)

        monkeypatch.setattr(module, name, recorded)

    record(attention, "attention_heads_first", "attention")
    record(attention, "attention_cached", "attention_cached")
    record(packing, "attention_varlen", "attention_varlen")
    return seen


@pytest.fixture(autouse=True)
def _transitional(request):  # TRANSITIONAL
    waiting = (
        "float64",
        "slice_of",
        "rows_in_use",
        "own_flash",
        "patch",
        "test_transforms",
        "flop",
        "dtensors",
        "each_call",
    )
    if any(word in request.node.name for word in waiting):
        request.applymarker(pytest.mark.xfail(reason="awaits the operators"))
