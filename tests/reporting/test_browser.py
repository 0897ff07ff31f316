"""The page in a real browser."""

import io
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.image import imread

import ensemble_diag as ed
from tests.reader_folder import DUPLICATE, LEAKED, ORIGINAL, reader_store, write_reader_folder
from tests.reporting.consistency import check_consistent
from tests.reporting.pages import Page
from tests.reporting.stores import noisy, store_of

pytestmark = pytest.mark.slow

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
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    return Page.of(ed.demo_store(), folder, recipe=folder / "ship.json")


@pytest.fixture(scope="module")
def long_names(tmp_path_factory):
    names = [letter * 90 for letter in "abcd"]
    splits = {name: noisy(4, examples=100) for name in names[:2]}
    store = store_of(
        splits, models=names, meta={"net": names[:2] * 2}, classes=names, train_counts=[9, 5, 2, 1]
    )
    return Page.of(store, tmp_path_factory.mktemp("long"))


@pytest.mark.parametrize("width", [360, 1200])
@pytest.mark.parametrize("which", ["demo", "awkward", "long_names"])
def test_the_page_is_drawn_offline_and_fits(browser, request, which, width):
    report = request.getfixturevalue(which)
    complaints, requests = [], []
    with browser.new_page(viewport={"width": width, "height": 900}) as page:
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda what: complaints.append(what))
        page.on("request", lambda asked: requests.append(asked.url))
        page.goto(report.path.as_uri())
        page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
        ink, overflow = page.evaluate(INK), page.evaluate(OVERFLOW)
        described = page.locator("img[alt]:not([alt=''])").count()
        targets = page.eval_on_selector_all(
            "a:not([download])", "links => links.map(a => !!document.querySelector(a.hash))"
        )
    assert complaints == []
    assert [url for url in requests if not url.startswith("data:")] == [report.path.as_uri()]
    assert len(ink) == described >= 6
    assert min(ink) > 0.01
    assert set(overflow) == {0}
    assert all(targets)


def test_the_download_is_the_saved_recipe(browser, demo):
    with browser.new_page() as page:
        page.goto(demo.path.as_uri())
        with page.expect_download() as download:
            page.get_by_text("Download the recipe").click()
        assert download.value.suggested_filename == "ship.json"
        assert download.value.path().read_bytes() == demo.path.with_name("ship.json").read_bytes()


@pytest.mark.parametrize(("scheme", "is_dark"), [("light", False), ("dark", True)])
def test_the_page_and_its_figures_follow_the_theme(browser, demo, scheme, is_dark):
    with browser.new_page(color_scheme=scheme) as page:
        page.goto(demo.path.as_uri())
        page.locator("#models summary").click()
        assert (np.median(imread(io.BytesIO(page.screenshot()))[..., :3]) < 0.5) == is_dark
        assert (imread(io.BytesIO(page.locator("#models img").screenshot()))[2, 2, 0] < 0.5) == is_dark


def test_detail_is_folded_on_screen_and_open_in_print(browser, demo):
    with browser.new_page() as page:
        page.goto(demo.path.as_uri())
        assert page.locator("#recipe table").is_visible()
        assert page.locator("img:visible").count() == 1
        height = page.evaluate("document.body.scrollHeight")
        page.emulate_media(media="print")
        assert page.evaluate("document.body.scrollHeight") > 2 * height


def test_the_demo_page_is_small_and_answers_every_question(demo):
    assert demo.path.stat().st_size < 2e6
    assert 'class="unanswered"' not in demo.markup
    assert demo.warnings()[0].startswith("On “noisy” the recipe is worse than the plain average")
    check_consistent(demo)
    shown = {"recipe", "its cascade", "best single model", "plain average", "single models"}
    assert shown <= set(demo.figures()["Quality against cost"])


@pytest.mark.filterwarnings("ignore:Zero probabilities")
def test_a_reader_downloads_the_recipe_and_runs_the_code_on_new_files(browser, data, tmp_path, monkeypatch):
    truth = write_reader_folder(data, tmp_path)
    with pytest.warns(UserWarning, match="may have a leak"):
        report = Page.of(reader_store(tmp_path), tmp_path)
    check_consistent(report)
    assert (
        f"“{ORIGINAL}” is a copy of “{DUPLICATE}”" in report.text or f"“{DUPLICATE}” is a copy" in report.text
    )

    (empty := tmp_path / "empty").mkdir()
    with browser.new_page() as page:
        page.goto(report.path.as_uri())
        assert page.inner_text("main").startswith(f"“{LEAKED}” may have a leak")
        with page.expect_download() as download:
            page.get_by_text("Download the recipe").click()
        download.value.save_as(saved := empty / download.value.suggested_filename)
        python, shell = page.locator("pre").all_inner_texts()
    (tmp_path / "new").rename(empty / "new")
    downloaded, names = saved.read_bytes(), {}

    monkeypatch.chdir(empty)
    exec(python, names)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    subprocess.run(shell, shell=True, check=True, env=os.environ | {"PATH": path})
    probabilities, written = names["probabilities"], pd.read_csv("predictions.csv", index_col=0)
    assert probabilities.index.tolist() == written.index.tolist() == truth.index.tolist()
    np.testing.assert_allclose(written.iloc[:, -2:], probabilities, atol=1e-5)
    nll = -np.log(probabilities.to_numpy()[np.arange(len(truth)), truth]).mean()
    assert nll == pytest.approx(names["recipe"].scores.loc["recipe", "nll"], rel=0.15)
    assert saved.read_bytes() == downloaded
