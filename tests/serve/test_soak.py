import pytest

import soak


@pytest.mark.parametrize("place", ["ahead", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_short_soak(tmp_path, place):
    counts, metrics, faults = soak.soak(soak.save_model(tmp_path, "llama"), 0, place, fewest=40)
    assert not faults, "\n".join(faults)
    assert counts.keys() >= {"known_answer", "sampled", "schema", "tool", "left"}
    assert metrics["accepted_tokens_total"] > 0
    assert metrics["cache_pages_free"] == metrics["cache_pages"]
