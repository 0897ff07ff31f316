import pytest


@pytest.fixture(scope="package", autouse=True)
def without_compiling():
    """Recipes use no kernels, so the analyses that these tests call need not compile any."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ENSEMBLE_DIAG_PATH", "auto")
        yield
