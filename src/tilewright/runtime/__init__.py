"""Compiling, caching, launching and timing kernels. Nothing here knows an op by name."""
