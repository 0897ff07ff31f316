"""The tuned path: numba kernels in float32, with float64 for the rare row that needs it."""
