"""Tensor parallelism: rank 0 leads, and the others follow its steps on their shards."""
