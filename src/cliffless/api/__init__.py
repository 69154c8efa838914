"""The ways in: `jit`, `explain` and side-by-side measurement."""
