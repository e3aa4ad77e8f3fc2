"""Benchmarks. Each checks its result, then returns figures as plain data."""
