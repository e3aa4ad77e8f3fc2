"""Holds a function's gradients to the oracle's, by the same bound as its results."""

import torch

import oracle


def gradients(function, inputs, upstream):
    """Of each input, given that of each result."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    return torch.autograd.grad(function(*leaves), leaves, upstream)


def assert_accurate_gradients(function, naive, *inputs, upstream=None):
    if upstream is None:
        results = naive(*(x.detach().requires_grad_() for x in inputs))
        upstream = [torch.randn_like(result) for result in (results if isinstance(results, tuple) else [results])]
    truths = gradients(naive, oracle.widened(inputs), oracle.widened(upstream))
    for three in zip(gradients(function, inputs, upstream), truths, gradients(naive, inputs, upstream), strict=True):
        oracle.assert_within_twice(*three)
