"""The lowering hook, every private JAX import and every version difference."""
