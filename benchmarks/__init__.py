"""Stock JAX, cliffless and a hand-written peer, side by side. `make bench` runs them all."""
