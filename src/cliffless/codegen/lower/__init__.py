"""Lowering a region to the kernel IR."""
