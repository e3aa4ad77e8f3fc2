"""Turns prompts into text: requests, their scheduling over the paged cache, graph capture and detokenizing."""
