"""Checkpoints, the families of models, and the one decoder that runs them."""
