"""The README and the manual: their examples run, and print what they show.

With ENSEMBLE_DIAG_UPDATE_FIGURES=1, the figures that the examples save replace those in docs/figures.
"""

import doctest
import importlib
import os
import re
import shlex
import shutil
import subprocess
from glob import glob
from pathlib import Path
from typing import NamedTuple

import matplotlib.pyplot as plt
import pytest
from PIL import Image

from ensemble_diag.cli import main
from tests.guide_files import write_competition_files, write_demo_files, write_question_files
from tests.optional import needs
from tests.reader_folder import LEAKED

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
FIGURES = ROOT / "docs" / "figures"
TRAINING_GUIDE = ROOT / "docs" / "guides" / "training-loop.md"  # test_training_guide.py runs it.

# The folder in which a guide starts. Other guides and the tutorial start in an empty one, and all other pages
# start among the demo zoo's files.
FOLDERS = {
    **dict.fromkeys(["submit.md", "groups.md", "guarantee.md", "own-metric.md"], "competition_files"),
    **dict.fromkeys(["paper.md", "long-tail.md", "large-zoo.md"], "demo_files"),
    "multiple-choice.md": "question_files",
}
QUICK = {"README.md", "CONTRIBUTING.md", "submit.md"}  # The other pages are marked slow.
# A phone shows a figure 328 pixels wide, so at this width one point of its text is about one pixel.
FIGURE_INCHES = 4.4
FIGURE_STYLE = {"figure.figsize": (FIGURE_INCHES, 3.4), "savefig.dpi": 160}

# Of the examples that hold these words, only the syntax and the flags are checked.
NOT_RUN = {
    "ensemble-diag collect": "downloads weights and data sets",
    "ensemble-diag train": "trains for hours",
    'train("': "trains for hours",
}
OPTIONAL_PACKAGES = {r"\btorch\b|ensemble_diag\.(zoo|train)": "torch", r"\bdistributed\b": "distributed"}

BLOCK = re.compile(r"^```(\w*)\n(.*?)^```\n(?:\n*```text\n(.*?)^```\n)?", re.DOTALL | re.MULTILINE)


class Example(NamedTuple):
    language: str
    code: str
    output: str  # empty if the page shows none


def examples(page):
    for language, code, output in BLOCK.findall(page.read_text(encoding="utf-8")):
        if language in ("python", "sh"):
            yield Example(language, code, output)


def runs(code):
    return not any(words in code for words in NOT_RUN)


def run_python(code, page, namespace):
    program = compile(code, f"an example in {page.name}", "exec")
    if runs(code):
        for pattern, package in OPTIONAL_PACKAGES.items():
            if re.search(pattern, code):
                needs(package)
        exec(program, namespace)


def run_commands(script):
    for line in re.findall(r"^(?:ensemble-diag|mv) .*", script.replace("\\\n", ""), re.MULTILINE):
        words = shlex.split(line, comments=True)[1:]
        if line.startswith("mv"):
            shutil.move(*words)
            continue
        arguments = [name for word in words for name in sorted(glob(word)) or [word]]  # noqa: PTH207
        with pytest.raises(SystemExit) as stop:
            main(arguments if runs(line) else [*arguments, "--help"])
        assert stop.value.code == 0, line


@pytest.fixture(scope="session")
def demo_files(tmp_path_factory):
    write_demo_files(folder := tmp_path_factory.mktemp("demo"))
    return folder


@pytest.fixture(scope="session")
def competition_files(tmp_path_factory):
    data = os.environ.get("ENSEMBLE_DIAG_DATA")
    write_competition_files(folder := tmp_path_factory.mktemp("competition"), Path(data) if data else None)
    return folder


@pytest.fixture(scope="session")
def question_files(tmp_path_factory):
    write_question_files(folder := tmp_path_factory.mktemp("questions"))
    return folder


@pytest.mark.filterwarnings("ignore::ResourceWarning:distributed", "ignore:Zero probabilities")
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[] if page.name in QUICK else [pytest.mark.slow])
        for page in PAGES
        if any(examples(page)) and page != TRAINING_GUIDE
    ],
)
def test_the_examples_run_and_print_what_is_shown(page, tmp_path, monkeypatch, capsys, request):
    stands_alone = page.parent.name == "guides" or page.name == "tutorial.md"
    if files := FOLDERS.get(page.name, None if stands_alone else "demo_files"):
        shutil.copytree(request.getfixturevalue(files), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    if files == "competition_files" and page.name != "submit.md":
        Path("oof", f"{LEAKED}.csv").unlink()
    is_simulated = Path("simulated").exists()  # The page shows the output for the real predictions.
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    for text, name in re.findall(
        r"```\w+\n(# (\S+\.(?:toml|py))\n.*?)```", page.read_text("utf-8"), re.DOTALL
    ):
        Path(name).write_text(text, encoding="utf-8")

    namespace = {"__name__": "__main__"}
    request.addfinalizer(lambda: plt.close("all"))
    for language, code, shown in examples(page):
        with plt.rc_context(FIGURE_STYLE):
            if language == "python":
                run_python(code, page, namespace)
            else:
                run_commands(code)
        printed = capsys.readouterr().out
        if shown and runs(code) and not is_simulated:
            leeway = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
            assert doctest.OutputChecker().check_output(shown, printed, leeway), f"{code}\nprints\n{printed}"

    for document in re.findall(r"```latex\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        check_latex(document)
    if os.environ.get("ENSEMBLE_DIAG_UPDATE_FIGURES") and not is_simulated:
        for name in re.findall(r'savefig\("(.*?)"', page.read_text("utf-8")):
            shutil.copy(name, FIGURES)


def check_latex(document):
    """Check that each table of a page's document is in one piece, and fits the page if TeX is installed."""
    for name in re.findall(r"\\input{(.*?)}", document):
        assert Path(f"{name}.tex").read_text().count(r"\toprule") == 1, name
    if shutil.which("pdflatex"):
        Path("paper.tex").write_text(document)
        subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], check=True, capture_output=True)
        assert re.findall(r"Overfull.*|Float too large.*", Path("paper.log").read_text("latin-1")) == []


@pytest.mark.parametrize("page", sorted(ROOT.glob("docs/guides/*.md")), ids=lambda page: page.name)
def test_a_guide_shows_the_figures_that_it_draws(page):
    text = page.read_text("utf-8")
    assert re.findall(r'savefig\("(.*?)"', text) == re.findall(r"\(\.\./figures/(.*?)\)", text)


def test_every_plot_is_narrow_enough_to_read_on_a_phone():
    inches = {}
    for path in FIGURES.glob("*.png"):
        with Image.open(path) as image:
            if "dpi" in image.info:  # A screenshot has no physical size.
                inches[path.name] = image.width / image.info["dpi"][0]
    assert len(inches) > 10
    assert {name: width for name, width in inches.items() if width > 1.05 * FIGURE_INCHES} == {}


@pytest.mark.parametrize("words", NOT_RUN)
def test_each_exemption_is_in_use(words):
    assert any(words in example.code for page in PAGES for example in examples(page))


@pytest.mark.parametrize("part", ["", ".ensembles", ".plot", ".zoo", ".train"])
def test_the_api_page_has_every_public_name(part):
    if part in (".zoo", ".train"):
        needs("torch")
    module = importlib.import_module(f"ensemble_diag{part}")
    listed = re.findall(r"^::: (\S+)", (ROOT / "docs" / "api.md").read_text(encoding="utf-8"), re.MULTILINE)
    for name in set(module.__all__) - {"ensembles", "plot"}:
        # A module's entry shows all its public names.
        entries = {module.__name__, f"{module.__name__}.{name}", f"ensemble_diag.{name}"}
        assert entries & set(listed), name
        assert getattr(module, name).__doc__, name
