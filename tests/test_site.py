"""The built manual, opened from disk in a real browser."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from ensemble_diag.cli import program

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PAGES = sorted(
    str(page.relative_to(ROOT / "docs").with_suffix(".html")) for page in ROOT.glob("docs/**/*.md")
)
RAW_MARKUP = re.compile(r":(?:func|meth|class|math):|`|\*\*|\]\(|\|-{3}|^:::|^-{4,}$|<!--", re.MULTILINE)
PROSE = """() => {
    const article = document.querySelector("article").cloneNode(true);
    article.querySelectorAll("pre, code").forEach(code => code.remove());
    return article.textContent;
}"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    if importlib.util.find_spec("mkdocs") is None:
        (pytest.fail if os.environ.get("ENSEMBLE_DIAG_BROWSER_TESTS") else pytest.skip)("run make docs first")
    folder = tmp_path_factory.mktemp("site")
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "-qd", folder], cwd=ROOT, check=True)
    return folder


def test_every_page_needs_no_network_shows_no_markup_and_fits_a_phone(browser, site):
    faults = []
    with browser.new_page(viewport={"width": 360, "height": 740}) as page:
        page.on("pageerror", lambda error: faults.append((page.url, error.message)))
        page.on("request", lambda sent: sent.url.startswith("http") and faults.append((page.url, sent.url)))
        for name in PAGES:
            page.goto((site / name).as_uri())
            faults += [(name, mark) for mark in RAW_MARKUP.findall(page.evaluate(PROSE))]
            if page.evaluate("document.documentElement.scrollWidth > document.documentElement.clientWidth"):
                faults.append((name, "scrolls sideways"))
            if not page.evaluate("[...document.images].every(image => image.naturalWidth)"):
                faults.append((name, "lacks an image"))
    assert faults == []


def test_search_finds_calls_and_flags(browser, site):
    targets = {
        "scatter_fit": "api.html#ensemble_diag.scatter_fit",
        "--labels": "command-line.html#-labels",
        "ed.select": "api.html#ensemble_diag.select",
        "--group-column": "command-line.html#-group-column",
        "recipe.with_cascade": "api.html#ensemble_diag.Recipe.with_cascade",
    }
    with browser.new_page() as page:
        page.goto((site / "guides" / "submit.html").as_uri())
        page.click("input[name=query]")
        page.get_by_text("Type to start searching").wait_for()
        for query, target in targets.items():
            page.fill("input[name=query]", query)
            page.keyboard.press("End")  # The theme searches when a key is released.
            result = page.locator(f".md-search-result__item:nth-child(-n+2) a[href$='{target}']")
            result.wait_for()
        result.click()
        page.wait_for_url(f"**/{target}")
        assert page.locator(f"[id='{target.partition('#')[2]}']").is_visible()


def test_a_docstring_links_to_the_call_that_it_refers_to(site):
    html = (site / "api.html").read_text("utf-8")
    assert re.search(r'as (for|in)\s+<a href="#ensemble_diag.evaluate">', html)
    assert re.findall(r"[Aa]s (?:for|in)\s+<code>evaluate</code>", html) == []


def test_no_page_speaks_of_building_the_site(site):
    assert [name for name in PAGES if "make docs" in (site / name).read_text("utf-8")] == []


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_theme_follows_the_system(browser, site, scheme):
    with browser.new_page(color_scheme=scheme) as page:
        page.goto((site / "index.html").as_uri())
        red = re.search(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0]
    assert (int(red) < 100) == (scheme == "dark")


def test_each_returns_section_is_one_item(browser, site):
    with browser.new_page() as page:
        page.goto((site / "api.html").as_uri())
        counts = page.locator(
            "p:text-is('Returns:') + ul, p:has(span:text-is('Returns:')) + ul"
        ).evaluate_all("lists => lists.map(list => list.children.length)")
    assert len(counts) > 15
    assert set(counts) == {1}


def test_the_reference_names_every_command_and_flag(site):
    sections = (site / "command-line.html").read_text("utf-8").split('<h3 id="')[1:]
    by_command = {section.partition('"')[0]: section for section in sections}
    for name, command in program().commands.items():
        flags = [flag for option in command.params for flag in option.opts if flag.startswith("-")]
        assert [flag for flag in flags if f"<code>{flag}</code>" not in by_command[name]] == []
