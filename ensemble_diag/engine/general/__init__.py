"""The general path: plain NumPy in float64. It serves any metric and pooling, and compiles nothing."""
