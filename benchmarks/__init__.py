import os

# The benchmarks are of the kernels, whether or not they are cached yet. `first_call` sets this aside.
os.environ.setdefault("ENSEMBLE_DIAG_PATH", "tuned")
