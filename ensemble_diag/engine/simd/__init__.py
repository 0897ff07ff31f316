"""The vector type that kernels are written in, and how they are compiled."""
