"""The file, and the command."""

import os

import matplotlib
import numpy as np
import pytest

import ensemble_diag as ed
from ensemble_diag.reporting import page as page_module
from tests.cli.conftest import files, run, zoo  # noqa: F401
from tests.reporting.pages import Page
from tests.reporting.stores import noisy, store_of


@pytest.fixture
def unlabelled():
    return store_of(test=(noisy(2, examples=50)[0], None))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("labels.npy", "must end in .html"),
        ("folder.html", "is a folder"),
        ("missing/report.html", "does not exist"),
        ("zoo/report.html", "is a store, or inside one"),
    ],
)
def test_a_bad_path_is_refused_before_any_work(tmp_path, monkeypatch, unlabelled, name, message):
    (tmp_path / "folder.html").mkdir()
    unlabelled.save(tmp_path / "zoo")
    monkeypatch.setattr(page_module, "sections", lambda *_, **__: pytest.fail("The work began."))
    with pytest.raises(ValueError, match=message):
        ed.report(unlabelled, tmp_path / name)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reference": "tset"}, "Did you mean 'test'"),
        ({"fit": "test"}, "no labels to fit on"),
        ({"family": "loss"}, "no meta column 'loss'"),
    ],
)
def test_a_failure_leaves_the_older_page(tmp_path, unlabelled, options, message):
    (tmp_path / "report.html").write_text("older")
    with pytest.raises(ValueError, match=message):
        ed.report(unlabelled, tmp_path / "report.html", **options)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["older"]


def test_a_link_to_an_input_is_not_written_through(tmp_path, unlabelled):
    (tmp_path / "labels.txt").write_text("0")
    os.link(tmp_path / "labels.txt", tmp_path / "report.html")
    ed.report(unlabelled, tmp_path / "report.html")
    assert (tmp_path / "labels.txt").read_text() == "0"


def test_the_page_depends_on_the_data_alone(tmp_path, unlabelled):
    path = ed.report(unlabelled, str(tmp_path / "first.html"))
    unlabelled.save(tmp_path / "zoo")
    with matplotlib.rc_context({"font.size": 30, "axes.facecolor": "black"}):
        before = dict(matplotlib.rcParams)
        again = ed.report(tmp_path / "zoo", tmp_path / "again.html", n_jobs=1, memory="20MB")
        assert dict(matplotlib.rcParams) == before
    assert path == tmp_path / "first.html"
    assert again.read_bytes() == path.read_bytes()


@pytest.mark.usefixtures("files", "no_figures")
def test_the_command_on_loose_files(run, tmp_path):  # noqa: F811
    outcome = run("report *-seed*.npy --labels labels.npy --pattern {loss}-seed{seed} -o a.html --title Mine")
    assert (outcome.words, outcome.err) == ("Wrote a.html", "")
    assert Page(tmp_path / "a.html").text.startswith("Mine 6 models in 2 families, on 60 examples")


@pytest.mark.usefixtures("zoo", "no_figures")
def test_the_command_on_a_store(run, tmp_path):  # noqa: F811
    ed.open_store("zoo", "a").add("erm-seed0", np.zeros((5, 3)), split="fog", kind="logits")
    run("report zoo --split test --family", "")
    page = Page(tmp_path / "report.html")
    assert "6 models, on 60 examples" in page.text
    assert page.headline("shift") == "This needs another split."
    assert "must end in" in run("report zoo -o labels.npy", status=1).err
    assert "into an input" in run("report zoo -o zoo/page.html", status=1).err
    assert "no split 'dev'" in run("report zoo --fit dev", status=1).err
