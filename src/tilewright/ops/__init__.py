"""A folder for each family of ops: api.py checks and registers, reference.py is plain PyTorch, the rest is kernels."""
