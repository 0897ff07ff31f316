"""The page in a real browser."""

import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

import ensemble_diag as ed
from tests.reporting.pages import Page
from tests.reporting.stores import noisy, store_of

# The share of each figure's pixels that are not white.
INK = """() => [...document.images].map(image => {
    const canvas = new OffscreenCanvas(image.width, image.height).getContext("2d");
    canvas.fillStyle = "white";
    canvas.fillRect(0, 0, image.width, image.height);
    canvas.drawImage(image, 0, 0, image.width, image.height);
    const values = canvas.getImageData(0, 0, image.width, image.height).data;
    return values.filter(value => value < 200).length / values.length;
})"""
OVERFLOW = """() => [document.documentElement, ...document.querySelectorAll(".table, pre")]
    .map(element => element.scrollWidth - element.clientWidth)"""


@pytest.fixture(scope="module")
def browser():
    if (chromium := shutil.which("chromium")) is None:
        required = os.environ.get("ENSEMBLE_DIAG_FULL_TESTS") or os.environ.get("ENSEMBLE_DIAG_BROWSER_TESTS")
        (pytest.fail if required else pytest.skip)("chromium is not installed")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        yield browser


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    return Page.of(ed.demo_store(), tmp_path_factory.mktemp("demo"))


@pytest.fixture(scope="module")
def long_names(tmp_path_factory):
    names = [letter * 90 for letter in "abcd"]
    splits = {name: noisy(4, examples=100) for name in names[:2]}
    store = store_of(
        splits, models=names, meta={"net": names[:2] * 2}, classes=names, train_counts=[9, 5, 2, 1]
    )
    return Page.of(store, tmp_path_factory.mktemp("long"))


@pytest.mark.parametrize("width", [400, 1400])
@pytest.mark.parametrize("which", ["demo", "awkward", "long_names"])
def test_the_page_is_drawn_offline_and_fits(browser, request, which, width):
    report = request.getfixturevalue(which)
    complaints, requests = [], []
    with browser.new_page(viewport={"width": width, "height": 900}) as page:
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda what: complaints.append(what))
        page.on("request", lambda asked: requests.append(asked.url))
        page.goto(report.path.as_uri())
        ink, overflow = page.evaluate(INK), page.evaluate(OVERFLOW)
        described = page.locator("img[alt]:not([alt=''])").count()
        targets = page.eval_on_selector_all("a", "links => links.map(a => !!document.querySelector(a.hash))")
    assert complaints == []
    assert [url for url in requests if not url.startswith("data:")] == [report.path.as_uri()]
    assert len(ink) == described >= 6
    assert min(ink) > 0.01
    assert set(overflow) == {0}
    assert set(targets) == {True}


def test_the_demo_page_is_small_and_answers_every_question(demo):
    assert demo.path.stat().st_size < 5e6
    assert 'class="unanswered"' not in demo.markup
