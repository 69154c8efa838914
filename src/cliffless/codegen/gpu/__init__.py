"""The GPU target: a nest of stages as threads, blocks and barriers, and then as PTX."""
