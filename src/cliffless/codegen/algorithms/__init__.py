"""Kernels that are written by hand, and not lowered from equations."""
