"""The one autotuner. An op describes its choices as a `Tunable`; nothing here knows an op by name."""
