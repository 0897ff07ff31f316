import json
import re
import runpy
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

from tests.optional import needs

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    def run(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_five_models_runs_as_it_is(run):
    assert "| logit " in run("five_models.py")


def test_five_models_takes_real_files(run, data):
    folder = data / "cifar10-resnet18" / "test"
    assert "0.9300 ± " in run("five_models.py", folder / "*-seed*.npy", folder / "labels.npy")


def scores(text, heading):
    return {name: float(value) for name, value in re.findall(rf"{heading}, (.+): ([\d.]+)", text)}


def test_the_long_tailed_study_reaches_a_verdict_and_a_better_recipe(run):
    text = run("long_tailed_study.py")
    assert re.search(r"erm/size4 .* nll .* (logit|prob|inconclusive) ", text)
    found = scores(text, "Balanced accuracy on test")
    assert found["recipe"] > found["plain average"]


def test_the_competition_blend_writes_a_submission_that_beats_each_model(run):
    found = scores(run("competition_blend.py"), "Leaderboard log loss")
    assert found.pop("blend") < min(found.values())
    submission = pd.read_csv("submission.csv", index_col="leaf_id")
    assert (len(submission), submission.columns.tolist()) == (800, ["birch", "maple", "oak"])
    np.testing.assert_allclose(submission.sum(axis=1), 1)


def test_fold_files_lead_to_a_submission_and_a_served_row(run):
    text = run("out_of_fold.py")
    found = scores(text, "Test log loss")
    assert found.pop("blend") < min(found.values())
    assert re.search(r"Customer 01200: class [01], probabilities \[0\.\d+ +0\.\d+ *\]", text)
    submission, sample = (
        pd.read_csv(name, dtype=str) for name in ("submission.csv", "sample_submission.csv")
    )
    assert submission.columns.tolist() == sample.columns.tolist()
    assert submission["customer_id"].tolist() == sample["customer_id"].tolist()


def test_the_notebook_runs_and_keeps_its_promise(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    cells, namespace = json.loads((EXAMPLES / "tour.ipynb").read_text("utf-8"))["cells"], {}
    for cell in cells:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), namespace)
    plt.close("all")
    assert namespace["gain"]["difference"].item() < 0
    assert float(re.search(r"and ([\d.]+)% of those are wrong", capsys.readouterr().out)[1]) < 5


@pytest.mark.slow
def test_a_cascade_of_real_networks_keeps_their_predictions_and_skips_most_work(run, data):
    needs("torch")
    files = data / "cifar10-checkpoints", data / "cifar10-lt-images" / "test.npz"
    text = run("cifar_cascade.py", *files, "--images", 100, "--max-change", 0.05)
    accuracy, changed = map(float, text.splitlines()[-1].split()[1:3])
    assert accuracy > 0.85
    assert changed <= 0.05
    assert float(re.search(r"'resnet\d+' +([\d.]+)%", text)[1]) > 50
