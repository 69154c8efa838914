"""Testing and timing GPU kernels on a real device, in stages of a few minutes. See docs/gpu.md."""
