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
