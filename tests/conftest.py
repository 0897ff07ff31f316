import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.browser import browser  # noqa: F401
from tests.real_rows import real_rows

# Most tests are small enough for the general path, but it is the kernels that they should hold to account.
os.environ.setdefault("ENSEMBLE_DIAG_PATH", "tuned")

settings.register_profile(
    "quick",
    max_examples=40,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("thorough", settings.get_profile("quick"), max_examples=1500, derandomize=False)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


@pytest.fixture(scope="session")
def data():
    """The folder of real predictions. Once it is named, a missing file is a failure, not a skip."""
    folder = os.environ.get("ENSEMBLE_DIAG_DATA")
    if not folder:
        pytest.skip("ENSEMBLE_DIAG_DATA is not set")
    return Path(folder)


@pytest.fixture
def real(data):
    return real_rows(data)
