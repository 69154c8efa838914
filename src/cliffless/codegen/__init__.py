"""Code generation: a region of a jaxpr in, a call of a kernel out."""
