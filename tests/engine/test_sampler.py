import pytest
import torch

import tilewright as tw
from tilewright.engine.sampler import Sampler

PROBABILITIES = torch.tensor([0.15, 0.5, 0.05, 0.3])


def draws(logits, count, **params):
    sample = Sampler(tw.SamplingParams(seed=0, **params))
    return torch.tensor([sample(logits) for _ in range(count)])


@pytest.mark.parametrize(
    ("params", "kept"),
    [
        ({"top_p": 0}, 1),
        ({"top_p": 0.6}, 2),
        ({"top_p": 0.9}, 3),
        ({"top_p": 1}, 4),
        ({"top_k": 3}, 3),
        ({"min_p": 0.5}, 2),
        ({"top_k": 2, "top_p": 0.6}, 1),
        ({"temperature": 0}, 1),
        ({"temperature": 1e-300}, 1),
    ],
)
def test_filters_keep_the_likeliest(fast_device, params, kept):
    assert set(draws(PROBABILITIES.log().to(fast_device), 300, **params).tolist()) == set([1, 3, 0, 2][:kept])


@pytest.mark.parametrize("temperature", [0.5, 1, 2])
def test_the_distribution(temperature):
    expected = 4000 * (PROBABILITIES.log() / temperature).softmax(0)
    counts = draws(PROBABILITIES.log(), 4000, temperature=temperature).bincount()
    assert ((counts - expected) ** 2 / expected).sum() < 16.3  # chi-squared, three degrees of freedom, p = 0.001


def test_degenerate_rows(fast_device):
    row = torch.full((32000,), -torch.inf, device=fast_device)
    assert all(0 <= token < 32000 for token in draws(row * torch.nan, 5, top_p=0.9))
    row[1] = 0
    assert set(draws(row, 20, top_k=2**30).tolist()) == {1}


@pytest.mark.parametrize(
    "params",
    [{"max_tokens": 0}, {"temperature": -1}, {"temperature": torch.nan}, {"top_p": 1.5}, {"top_k": 0.5}, {"stop": ""}],
)
def test_bad_params_are_named(params):
    with pytest.raises((ValueError, TypeError), match=f"{next(iter(params))} is"):
        tw.SamplingParams(**params)
