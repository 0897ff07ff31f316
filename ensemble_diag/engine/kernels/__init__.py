"""The tuned path of the engine: numba kernels that work in float32, and redo a row in float64 if needed."""
