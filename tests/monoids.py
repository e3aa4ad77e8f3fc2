"""Monoids that do not commute, each with the same combine in plain PyTorch."""

import functools

import torch
import triton
import triton.language as tl

import tilewright as tw


def compose(scale_a, shift_a, scale_b, shift_b):
    return scale_a * scale_b, shift_a * scale_b + shift_b


def multiply(a, b, c, d, e, f, g, h):
    return a * e + b * g, a * f + b * h, c * e + d * g, c * f + d * h


def last_nonzero(earlier, later):
    if later != 0:  # scalars, as tl.associative_scan gives them
        earlier = later
    return earlier


def add_within_segments(total_a, starts_a, total_b, starts_b):
    return tl.where(starts_b, total_b, total_a + total_b), starts_a | starts_b


@functools.cache
def monoid(combine, identity):
    """Made when a test asks, since `triton.jit` looks then at whether to interpret."""
    return tw.Monoid(triton.jit(combine), identity)


def prefixes(combine, parts):
    """By doubling, along the last axis."""
    parts, step = [part.clone() for part in parts], 1
    while step < parts[0].shape[-1]:
        combined = combine(*(part[..., :-step] for part in parts), *(part[..., step:] for part in parts))
        parts = [torch.cat([part[..., :step], new], -1) for part, new in zip(parts, combined, strict=True)]
        step *= 2
    return parts
