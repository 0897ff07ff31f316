"""The README and the manual: their examples run, and print what they show."""

import doctest
import importlib
import re
import shlex
import shutil
from glob import glob
from pathlib import Path
from typing import NamedTuple

import h5py
import matplotlib.pyplot as plt
import numpy as np
import pytest

import ensemble_diag as ed
from ensemble_diag.cli import main
from tests.optional import needs

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]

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
    for line in re.findall(r"^ensemble-diag .*", script.replace("\\\n", ""), re.MULTILINE):
        words = shlex.split(line, comments=True)[1:]
        arguments = [name for word in words for name in sorted(glob(word)) or [word]]  # noqa: PTH207
        with pytest.raises(SystemExit) as stop:
            main(arguments if runs(line) else [*arguments, "--help"])
        assert stop.value.code == 0, line


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """A folder with the files that the examples name, all from the demo zoo."""
    folder, store = tmp_path_factory.mktemp("files"), ed.demo_store()
    store.save(folder / "zoo")
    store.save(folder / "zoo.h5")
    for split in ("val", "test"):
        data = store.to_xarray(split)
        logits, labels = data["logits"].values, data["labels"].values
        (folder / split).mkdir()
        np.save(folder / split / "labels.npy", labels)
        for name, values in zip(store.models.index, logits, strict=True):
            np.save(folder / split / f"{name}.npy", values)
    np.savetxt(folder / "votes.csv", np.column_stack([labels, logits[0]]), fmt="%g", delimiter=",")
    with h5py.File(folder / "snapshots.h5", "w") as file:
        file["logits"] = logits[:3]
    return folder


@pytest.mark.filterwarnings("ignore::ResourceWarning:distributed")
@pytest.mark.parametrize("page", [page for page in PAGES if any(examples(page))], ids=lambda page: page.name)
def test_the_examples_run_and_print_what_is_shown(page, files, tmp_path, monkeypatch, capsys, request):
    stands_alone = page.parent.name == "guides" or page.name == "tutorial.md"
    monkeypatch.chdir(tmp_path if stands_alone else shutil.copytree(files, tmp_path / "folder"))
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    for text, name in re.findall(
        r"```\w+\n(# (\S+\.(?:toml|py))\n.*?)```", page.read_text("utf-8"), re.DOTALL
    ):
        Path(name).write_text(text, encoding="utf-8")

    namespace = {"__name__": "__main__"}
    request.addfinalizer(lambda: plt.close("all"))
    for language, code, shown in examples(page):
        if language == "python":
            run_python(code, page, namespace)
        else:
            run_commands(code)
        printed = capsys.readouterr().out
        if shown and runs(code):
            leeway = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
            assert doctest.OutputChecker().check_output(shown, printed, leeway), f"{code}\nprints\n{printed}"


@pytest.mark.parametrize("page", sorted(ROOT.glob("docs/guides/*.md")), ids=lambda page: page.name)
def test_a_guide_shows_output_and_the_figure_that_it_draws(page):
    assert any(example.output for example in examples(page))
    text = page.read_text("utf-8")
    assert re.findall(r'savefig\("(.*?)"', text) == re.findall(r"\(\.\./figures/(.*?)\)", text) != []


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
