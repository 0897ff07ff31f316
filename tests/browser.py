"""Chromium, for the pages that people open."""

import os
import shutil

import pytest


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if (chromium := shutil.which("chromium")) is None:
        required = os.environ.get("ENSEMBLE_DIAG_FULL_TESTS") or os.environ.get("ENSEMBLE_DIAG_BROWSER_TESTS")
        (pytest.fail if required else pytest.skip)("chromium is not installed")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        yield browser
