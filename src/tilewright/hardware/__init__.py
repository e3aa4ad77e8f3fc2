"""What the GPUs are: limits and rates, with no need for one to be present."""
