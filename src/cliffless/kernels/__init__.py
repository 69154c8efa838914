"""Code generation: the loop and buffer IR, scalar emitters, and a schedule per target."""
