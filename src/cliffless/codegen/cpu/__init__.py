"""The CPU target: vectors and thread-pool chunks behind an XLA FFI handler."""
