"""The scripts of the papers' studies, on made-up stores shaped as `train` fills them."""

import re

import numpy as np
import pytest
from scipy import stats
from scipy.special import softmax

import ensemble_diag as ed
from tests.test_examples import EXAMPLES, run  # noqa: F401

COUNTS = np.array([400, 100, 20, 5])
LABELS = np.arange(400) % 4


@pytest.fixture
def study(run, monkeypatch, tmp_path):  # noqa: F811
    """Runs a script on models given as (meta, skill, shift of the logits), and gives the store and tables."""
    monkeypatch.syspath_prepend(EXAMPLES)

    def study(script, models, splits=("val", "test", "a/b")):
        rng, store = np.random.default_rng(0), ed.LogitStore()
        for split in splits:
            shared = rng.normal(size=(400, 4))
            for number, (meta, skill, shift) in enumerate(models):
                logits = skill * np.eye(4)[LABELS] + shared + rng.normal(size=(400, 4)) + shift
                store.add(f"m{number}", logits, labels=LABELS, split=split, meta=meta)
        store.train_counts = COUNTS
        store.save(tmp_path / "zoo.h5")
        printed = run(script, "zoo.h5", "out")
        tables = (tmp_path / "out" / "tables.md").read_text(encoding="utf-8")
        assert tables in printed
        figures = sorted(path.stem for path in (tmp_path / "out").glob("*.png"))
        return store, re.sub(" +", " ", tables), figures

    return study


def accuracy(store, models, pool=lambda logits: softmax(logits, axis=2)):
    return np.mean(pool(store.to_xarray("test")["logits"].values[models]).mean(0).argmax(1) == LABELS)


@pytest.mark.slow
def test_the_long_tailed_study(study):
    shifts = {"erm": np.log(COUNTS), "balanced-softmax": 0}
    models = [
        ({"architecture": "net", "loss": loss, "seed": seed}, 2, shift)
        for loss, shift in shifts.items()
        for seed in range(5)
    ]
    store, tables, figures = study("buchanan_long_tail.py", models)
    fours = [accuracy(store, np.delete(np.arange(5, 10), seed), pool=np.asarray) for seed in range(5)]
    assert (
        f"| test | balanced-softmax | logit | {np.mean(fours):.4f} ± {np.std(fours, ddof=1):.4f} |" in tables
    )
    assert re.findall(r"## Tables? (\d)", tables) == ["2", "2", "3", "4"]
    plain, selected = map(float, re.search(r"\| erm \| ([\d.]+) \| ([\d.]+) \| [lps]", tables).groups())
    assert plain == pytest.approx(accuracy(store, np.arange(5)))
    assert selected > plain + 0.1
    assert figures == ["fig1-net", "fig2-net", "fig3-net"]


@pytest.mark.slow
def test_a_loss_with_one_seed_does_not_shrink_the_other_ensembles(study):
    models = [({"architecture": "net", "loss": "erm", "seed": seed}, 2, 0) for seed in range(4)]
    models.append(({"architecture": "net", "loss": "mine", "seed": 0}, 2, 0))
    store, tables, _ = study("buchanan_long_tail.py", models, splits=("test",))
    assert f"| test | erm | prob | {accuracy(store, np.arange(4)):.4f} |" in tables
    assert "mine" not in tables


@pytest.mark.slow
def test_the_balanced_study_leaves_out_joint_models(study):
    models = [({"seed": seed}, 2, 0) for seed in range(4)] + [({"seed": 9, "gamma": 0.0}, 1, 0)]
    store, tables, figures = study("buchanan_balanced.py", models, splits=("test", "a/b"))
    assert f"| test | prob | {accuracy(store, np.arange(4)):.4f} |" in tables
    assert figures == ["figs4-13-a%2Fb", "figs4-13-test"]


@pytest.mark.slow
def test_the_diversity_study(study):
    erm = {"architecture": "small", "loss": "erm"}
    joint = [
        ({**erm, "seed": 2 * number + member, "gamma": gamma, "run": number}, 1 + gamma, 0)
        for gamma in (0.0, 1.0)
        for number in range(3)
        for member in range(2)
    ]
    alone = [
        ({**erm, "architecture": network, "seed": seed}, skill, 0)
        for network, skill in {"small": 2, "large": 3}.items()
        for seed in range(3)
    ]
    store, tables, figures = study("abe_diversity.py", joint + alone, splits=("test",))
    at_0, at_1 = np.reshape([accuracy(store, pair) for pair in np.arange(12).reshape(6, 2)], (2, 3))
    found = re.search(r"\| accuracy \| test \| 0(?:\.0)? \| (\S+) \| (\S+) \| (\S+) \|", tables).groups()
    expected = [np.mean(at_0 - at_1), *stats.ttest_rel(at_0, at_1).confidence_interval()]
    np.testing.assert_allclose(list(map(float, found)), expected, atol=1e-4)
    assert figures == ["fig2-small-erm", "fig3-small-erm", "fig4", "fig5-small-erm", "fig6"]


def test_a_store_that_does_not_suit_a_study_is_refused(study, capsys, tmp_path):
    with pytest.raises(SystemExit):
        study("buchanan_long_tail.py", [({"seed": 0}, 2, 0)])
    assert "needs the meta columns ['architecture', 'loss']" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
