from itertools import combinations

import numpy as np
import pytest
import xarray as xr
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from matplotlib.figure import Figure
from scipy.special import softmax

import ensemble_diag as ed
from ensemble_diag.analysis.summaries import summary
from ensemble_diag.ensembles import subsets
from tests.reference_values import FOLDER

FAMILY = {"loss": "nll", "estimator": "plugin", "family": "models equal in weight_decay"}


@pytest.fixture
def result():
    rng = np.random.default_rng(0)
    return xr.Dataset(
        {
            "nll": (("split", "ensemble", "pooling"), rng.random((2, 5, 2))),
            "diversity": (("split", "ensemble"), rng.random((2, 5))),
        },
        coords={
            "split": ["val", "test"],
            "ensemble": list("vwxyz"),
            "pooling": ["single", "logit"],
            "size": ("ensemble", [2, 2, 2, 3, 2]),
            "loss": ("ensemble", ["erm", "balanced", "erm", "erm", "balanced"]),
        },
    )


def test_an_empty_by_averages_all_ensembles(result):
    table = summary(result, by=[])
    assert table.index.tolist() == [
        ("val", "single"),
        ("val", "logit"),
        ("test", "single"),
        ("test", "logit"),
    ]
    assert table.columns.tolist() == ["nll", "nll_std", "diversity", "diversity_std", "ensembles"]
    np.testing.assert_allclose(table["nll"], result["nll"].values.mean(axis=1).ravel())
    np.testing.assert_allclose(table["nll_std"], result["nll"].values.std(axis=1, ddof=1).ravel())
    np.testing.assert_allclose(table["diversity"], result["diversity"].values.mean(axis=1).repeat(2))
    assert table["ensembles"].tolist() == [5] * 4


def test_by_keeps_groups_apart_in_the_results_order(result):
    table = summary(result, by=["loss", "size"]).loc["test"]
    assert table.index.tolist()[1::2] == [("erm", 2, "logit"), ("erm", 3, "logit"), ("balanced", 2, "logit")]
    values = result["nll"].values[1, [1, 4], 1]
    row = table.loc["balanced", 2, "logit"]
    np.testing.assert_allclose(row[["nll", "nll_std", "ensembles"]], [values.mean(), values.std(ddof=1), 2])
    assert table.loc["erm", 3]["nll_std"].isna().all()


def test_by_ensemble_averages_nothing(result):
    np.testing.assert_array_equal(summary(result, by="ensemble")["nll"], result["nll"].values.ravel())


def test_a_nan_is_never_skipped(result):
    result["nll"][0, 0, 0] = np.nan
    table = summary(result, by=[])
    assert table["nll"].isna().tolist() == [True, False, False, False]
    assert table.as_text()["nll"].iloc[0] == "NaN"


def test_further_dimensions_become_rows(result):
    per_class = xr.concat([result["nll"], 2 * result["nll"]], "class").assign_coords(
        {"class": ["owl", "bee"]}
    )
    table = summary(per_class, by=[])
    assert table.index.names == ["split", "pooling", "class"]
    assert table.loc[("test", "logit", "bee"), "nll"] == pytest.approx(
        2 * result["nll"].values[1, :, 1].mean()
    )


def test_selections_lose_their_rows(result):
    assert summary(result.sel(split="test"), by=[]).index.tolist() == ["single", "logit"]
    assert summary(result.sel(split="test", pooling="logit"), by=[]).shape[0] == 1


def test_variables_that_are_text_or_have_no_ensembles(result):
    result["status"] = ("ensemble", ["converged", "flat", "at_bound", "converged", "flat"])
    result["in_sample"] = ("split", [True, False])
    result["model_temperature"] = ("model", [1.0, 2.0])
    table = summary(result, by="loss").xs("logit", level="pooling")
    assert table["status"].tolist() == ["mixed", "flat"] * 2
    assert table["in_sample"].tolist() == [True, True, False, False]
    assert "model_temperature" not in table


@pytest.fixture(scope="module")
def zoo():
    """Two families of three seeds."""
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=200)
    logits = rng.normal(size=(6, 200, 3)) + np.repeat([1, 3], 3)[:, None, None] * np.eye(3)[labels]
    meta = {"loss": ["erm"] * 3 + ["focal"] * 3, "seed": [0, 1, 2] * 2}
    return ed.LogitStore.from_arrays(logits, labels, models=list("abcdef"), meta=meta)


def nll_of(store, ensembles):
    return ed.evaluate(store, ensembles, metrics="nll").sel(split="test", pooling="prob")


def test_each_family_has_a_row_and_no_spread(zoo):
    result = nll_of(zoo, None)
    table = summary(result)
    assert table.index.tolist() == ["erm", "focal", "all"]
    assert table.columns.tolist() == ["nll", "ensembles"]
    np.testing.assert_array_equal(table["nll"], result["nll"])
    assert "count_std" not in summary(ed.confusion(zoo))


@pytest.mark.parametrize(
    ("build", "counts"),
    [
        (lambda zoo: subsets(zoo, 2), {0: 15}),
        (lambda zoo: subsets(zoo, [2, 5]), {2: 15, 5: 6}),
        (lambda zoo: subsets(zoo, 2, by="loss"), {"erm": 3, "focal": 3}),
        (
            lambda zoo: ed.ensembles.sample(zoo, [2, 3], 2, by="loss"),
            {("erm", 2): 2, ("erm", 3): 1, ("focal", 2): 2, ("focal", 3): 1},
        ),
        (lambda zoo: ed.ensembles.binned(zoo, 2, bins=2, n=9, split="test"), {"bin0": 3, "bin1": 3}),
        (
            lambda zoo: ed.ensembles.families(zoo) + ed.ensembles.heterogeneous(zoo, shuffles=1),
            {"erm": 1, "focal": 1, "all": 1, "shuffle/size3/*": 2},
        ),
        (
            lambda zoo: subsets(zoo.sel(model=["a", "b"]), 2) + subsets(zoo.sel(loss="focal"), 2),
            {"erm": 1, "focal": 3},
        ),
        (lambda zoo: {"old": ["a", "b"], "new": ["a", "c"]}, {"old": 1, "new": 1}),
        (lambda zoo: [["a", "b"], ["a", "c"], ["d", "e"], ["a", "d"]], {"erm": 2, "focal": 1, "mixed": 1}),
        (lambda zoo: [["a", "b"], ["a", "c"], {"a": 9, "b": 1}], {"size2/*": 2, "ensemble2": 1}),
        (
            lambda zoo: {"ship": ed.select(zoo), **dict(subsets(zoo, 2).items())},
            {"ship": 1, "size2/*": 15},
        ),
    ],
)
def test_only_repeats_are_averaged(zoo, build, counts):
    assert summary(nll_of(zoo, build(zoo)))["ensembles"].to_dict() == counts


def test_repeats_are_found_in_a_saved_selection(zoo, tmp_path):
    nll_of(zoo, subsets(zoo, 2, by="loss")).to_netcdf(tmp_path / "result.nc", engine="h5netcdf")
    result = xr.load_dataset(tmp_path / "result.nc", engine="h5netcdf").isel(ensemble=[0, 3, 1])
    table, values = summary(result), result["nll"].values
    assert table.index.name == "loss"
    np.testing.assert_allclose(table["nll"], [values[[0, 2]].mean(), values[1]])
    np.testing.assert_allclose(table["nll_std"], [values[[0, 2]].std(ddof=1), np.nan])


def test_plots_average_only_repeats(zoo):
    def lines(plot, result):
        ax = plot(result, ax=Figure().subplots())
        return [line.get_ydata() for line in ax.lines if len(line.get_ydata())]

    by_class = ed.diversity(zoo, per="class")
    np.testing.assert_allclose(lines(ed.plot.class_disagreement, by_class), by_class["disagreement"][0])
    sizes = nll_of(zoo, subsets(zoo, [1, 2, 3], by="loss"))
    means = summary(sizes, by=["loss", "size"])["nll"].to_numpy()
    np.testing.assert_allclose(lines(ed.plot.size_curve, sizes), means.reshape(2, 3))
    growing = nll_of(zoo, {"one": ["a"], "two": ["a", "d"], "three": ["a", "d", "e"]})
    np.testing.assert_allclose(lines(ed.plot.size_curve, growing), [growing["nll"]])


def test_tables_name_a_target_prior(zoo):
    assert "prior" not in summary(ed.calibrate(zoo)).note
    for prior, words in (("uniform", "(uniform)"), ([2, 1, 1], "0: 0.5, 1: 0.25, 2: 0.25")):
        table = summary(ed.calibrate(zoo, target_prior=prior))
        assert words in table.note
        assert words in table.to_latex()
    assert (
        "weighted to the target prior" in summary(ed.frontier(zoo, budgets=[1], target_prior="uniform")).note
    )


@pytest.fixture
def small():
    coords = {"ensemble": list("abc"), "net": ("ensemble", ["a_b|<c>&50%", "a_b|<c>&50%", "007"])}
    return xr.Dataset({"cal_pr_auc": ("ensemble", [0.25, 0.75, -1e-9])}, coords, FAMILY)


def test_markdown_has_paper_cells_and_keeps_names_as_text(small, tmp_path):
    table = summary(small, by="net")
    header, _, first, second, _, note = table.to_markdown(digits=2).splitlines()
    cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in (header, first, second)]
    assert cells == [
        ["net", "cal_pr_auc ↑", "ensembles"],
        [r"a_b&#124;\<c>\&50%", "**0.50 ± 0.35**", "2"],
        ["007", "0.00", "1"],
    ]
    assert "A family is models equal in weight_decay" in note
    table.to_markdown(tmp_path / "table.md")
    assert (tmp_path / "table.md").read_text(encoding="utf-8") == table.to_markdown()


def test_latex_has_paper_cells_and_keeps_names_as_text(small):
    latex = summary(small, by="net").to_latex(digits=2)
    assert r"Net & Calibration PR AUC $\uparrow$ & Ensembles \\" in latex
    assert r"a\_b\textbar{}\textless{}c\textgreater{}\&50\% & \textbf{0.50 $\pm$ 0.35} & 2 \\" in latex
    assert r"A family is models equal in weight\_decay." in latex


def test_tables_say_that_f1_is_the_macro_one():
    result = xr.Dataset({"f1": ("ensemble", [0.25, 0.75])}, {"ensemble": ["a", "b"]})
    by_metric = xr.Dataset({"difference": ("metric", [0.1, 0.2])}, {"metric": ["nll", "f1"]})
    for table in (summary(result), summary(by_metric)):
        for text in (table.note, repr(table), table.to_markdown(), table._repr_html_()):
            assert "f1 is the macro F1" in text
        assert "Macro F1 " in table.to_latex(marks=False)
        assert table.to_latex().startswith(r"\begin{tabular}")
    assert list(summary(result).as_text()) == ["f1", "ensembles"]
    assert "Ensemble" not in summary(result).to_latex(columns=["f1"])
    by_class = result.expand_dims({"class": ["cat", "dog"]})
    for other in (by_class, by_class.sel({"class": "cat"}), result.rename(f1="binary_f1")):
        assert "macro" not in (summary(other).note + summary(other).to_latex()).lower()


def _named(name):
    return summary(xr.Dataset({"nll": ("ensemble", [1.0])}, {"ensemble": [name]}), by="ensemble")


@given(st.text("ab1_*~$^`\\|<>&#;[]()!{}", min_size=1))
@example("__a__")
@example("~~a~~")
def test_any_name_is_rendered_from_markdown_as_it_is(name):
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(_named(name).to_markdown())
    cell = [token for token in tokens if token.type == "inline"][3]
    assert [(part.type, part.content) for part in cell.children] == [("text", name)]


def test_mathematics_and_ligatures_are_kept_out_of_names():
    assert r"\$x\^2\$ \~a\~ \@b" in _named("$x^2$ ~a~ @b").to_markdown()
    assert r"a-{}-b ?\textasciigrave{} \string" + '"u c &' in _named('a--b ?` "u\n\nc').to_latex()


def test_printing_states_the_family_rule(small):
    assert FAMILY["family"] in repr(summary(small))
    assert FAMILY["family"] in summary(small)._repr_html_()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda result: summary(result, by="los"), "Did you mean 'loss'"),
        (lambda result: summary(result.mean("ensemble")), "no ensembles"),
        (lambda result: summary(result.isel(ensemble=[])), "no ensembles"),
        (lambda result: summary(result.sel(ensemble="v")), "Select with a list"),
        (lambda result: summary(result.to_dataframe()), "not a DataFrame"),
    ],
)
def test_summary_refuses(result, call, message):
    with pytest.raises(ValueError, match=message):
        call(result)


def test_four_of_five_real_models_agree_with_numpy(data):
    folder = data / FOLDER / "test"
    paths, labels = sorted(folder.glob("resnet18-*.npy")), np.load(folder / "labels.npy")
    store = ed.LogitStore.from_files(paths, labels=folder / "labels.npy")
    table = ed.summary(ed.evaluate(store, ed.ensembles.subsets(store, 4)))

    def scores(probs):
        truth = np.eye(10)[labels]
        nll, brier = -np.log((probs * truth).sum(-1)), ((probs - truth) ** 2).sum(-1)
        return [(probs.argmax(-1) == labels).mean(), nll.mean(), brier.mean()]

    fours = [np.array(four) for four in combinations([np.load(path).astype(float) for path in paths], 4)]
    by_hand = {
        "single": [scores(softmax(four, -1)) for four in fours],
        "logit": [scores(softmax(four.mean(0), -1)) for four in fours],
        "prob": [scores(softmax(four, -1).mean(0)) for four in fours],
    }
    assert table["ensembles"].tolist() == [5, 5, 5]
    for pooling, values in by_hand.items():
        row = table.loc["test", pooling]
        np.testing.assert_allclose(row[["accuracy", "nll", "brier"]], np.mean(values, 0), atol=1e-6)
        spreads = row[["accuracy_std", "nll_std", "brier_std"]]
        np.testing.assert_allclose(spreads, np.std(values, 0, ddof=1), atol=1e-6)
