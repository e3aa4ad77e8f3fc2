"""Arithmetic on what a kernel needs and what a card has."""
