"""Primitives in terms of simpler ones, for passes and kernels alike."""
