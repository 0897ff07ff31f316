import importlib
import os

import pytest


def needs(package):
    """An optional package. In the full run a missing one fails the test; otherwise it skips it."""
    if os.environ.get("ENSEMBLE_DIAG_FULL_TESTS"):
        return importlib.import_module(package)
    return pytest.importorskip(package)
