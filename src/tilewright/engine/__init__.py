"""Turns prompts into text: requests, the paged cache, graph capture, sampling and detokenizing."""
