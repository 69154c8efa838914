"""The pipeline, its passes, and the choice of forms."""

# In running order. Kept apart from the passes so that names can be checked on any JAX version.
PASS_NAMES = ("reroll", "select", "batched_slice", "kernel", "small_ops", "array_ops")
