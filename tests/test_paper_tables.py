"""Marks, arrows and notes, and what becomes of them when a table is rearranged."""

import pickle
import re
import shutil
import subprocess
from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import TextToPath

import ensemble_diag as ed

DIMS = ("split", "group")


@pytest.fixture
def board():
    scores = np.array([[0.52, 0.31, 0.33, np.nan], [0.21, 0.62, 0.43, 0.24]])
    values = {
        "ci_low": scores - 0.01,
        "ci_high": scores + 0.01,
        "rank": [[3, 1, 2, np.nan], [1, 4, 3, 2]],
        "difference": scores - np.nanmin(scores, 1, keepdims=True),
        "p_value": [[1e-9, 1, 0.4, np.nan], [1, 0.001, 0.01, 0.3]],
        "tied": [[False, True, True, False], [True, False, False, True]],
        "seed_noise": np.zeros((2, 4), bool),
    }
    variables = {"score": (DIMS, scores)} | {name: (DIMS, each) for name, each in values.items()}
    coords = {"split": ["val", "test"], "group": ["a_1", "**b**", r"\c{", "d&%"]}
    return ed.summary(xr.Dataset(variables, coords, {"metric": "nll", "pooling": "logit"}))


@pytest.fixture
def scores():
    values = [[0.301, 0.304, 0.5], [0.9, 0.8, 0.7]]
    variables = dict.fromkeys(("nll", "accuracy", "gap"), (("split", "ensemble"), values))
    return xr.Dataset(variables, {"split": ["val", "test"], "ensemble": list("abc")})


def marked(table, **options):
    latex, markdown = table.to_latex(digits=2, **options), table.to_markdown(digits=2, **options)
    found = [re.findall(rf"\\{mark}{{(.*?)}}", latex) for mark in ("textbf", "underline")]
    assert found == [re.findall(mark, markdown) for mark in (r"\*\*(\d.*?)\*\*", "<ins>(.*?)</ins>")]
    return [sorted(each) for each in found]


def test_a_leaderboard_is_sorted_and_marked(board):
    assert board.loc["val"].index.tolist() == ["**b**", r"\c{", "a_1", "d&%"]
    assert marked(board) == [["0.21", "0.31"], ["0.24", "0.33"]]
    assert marked(board, marks=False) == [[], []]
    latex = board.to_latex(digits=2)
    assert r"val & a\_1 & 3 & 0.52 & 0.51 to 0.53 & 0.21 & \textless{}0.001 \\" in latex
    for words in (r"NLL $\downarrow$", r"\toprule", "Holm", "Underlined: tied", "not retraining"):
        assert words in latex


@pytest.mark.parametrize(
    "change",
    [
        lambda table: table.loc["test"],
        lambda table: table.iloc[4:],
        lambda table: table[4:].sort_values("score", ascending=False),
        lambda table: table.sort_values("score").query("split == 'test'").head(2),
        lambda table: table.xs("test").round(2),
        lambda table: table[["score"]].loc["test"],
        lambda table: table.loc["test", ["score"]].round(2),
        lambda table: table.rename(columns=str.upper, index=str.upper).tail(4),
        lambda table: table[["score"]].rename(index=str.upper).tail(4),
        lambda table: table.reset_index()[["group", "score"]].tail(4),
        lambda table: pickle.loads(pickle.dumps(table.loc["test"])),
    ],
)
def test_marks_stay_on_their_rows(board, change):
    assert marked(change(board)) == [["0.21"], ["0.24"]]
    assert change(board).note == board.note


def test_a_rounded_table_claims_no_more_digits(board):
    row = board.round(2).as_text().loc["test", "**b**"]
    assert (row["score"], row["p_value"]) == ("0.62", "<0.01")
    assert board.round({"score": 1}).as_text().loc[("test", "**b**"), ["score", "ci_low"]].tolist() == [
        "0.6",
        "0.6100",
    ]


def test_a_leaderboard_without_its_leader_crowns_no_other(board):
    least = 1  # noqa: F841
    assert marked(board.query("rank > @least")) == [[], ["0.24", "0.33"]]


def test_the_best_of_each_split_is_marked_with_its_equals(scores):
    table = ed.summary(scores, by="ensemble")
    for same in (table, table.reset_index(), table.sort_values("nll"), table.rename(columns=str.upper)):
        assert marked(same) == [["0.30", "0.30", "0.50", "0.70", "0.90"], []]
    assert table.to_latex(digits=3).count("textbf") == 4
    assert "for each split, and any equal to it as printed" in table.to_markdown(digits=3)
    assert table.to_latex().startswith(r"\begin{tabular}")
    assert r"\caption{Bold: the best" in table.to_latex(caption=True)
    assert marked(table.loc["test", ["nll"]].head(2)) == [["0.80"], []]


def test_a_breakdown_has_a_best_for_each_value(scores):
    table = ed.summary(scores[["nll"]].rename(split="site"), by="ensemble")
    assert marked(table) == [["0.30", "0.30", "0.70"], []]
    assert "for each site" in table.to_markdown()


def test_a_renamed_mean_keeps_its_spread(scores):
    table = ed.summary(scores, by=[]).rename(columns={"nll": "NLL"})
    assert table.as_text(digits=1)["NLL"].tolist() == ["0.4 ± 0.1", "0.8 ± 0.1"]
    assert "NLL ↓" in table.to_markdown()


def test_it_is_a_dataframe_still(scores):
    table = ed.summary(scores, by="ensemble")
    plain = pd.DataFrame(table).loc["test"]
    assert type(1 - table) is type(table.T) is type(table.groupby("split").mean()) is pd.DataFrame
    assert table.loc["test"].to_latex(float_format="%.1f") == plain.to_latex(float_format="%.1f")
    table.loc[("val", "a"), "nll"] = 9
    assert table["nll"].max() == 9


def test_the_note_says_what_was_used(scores):
    used = {"sample_weight": "val", "groups": "test (12)", "folds": "the split's own", "correction": "holm"}
    table = ed.summary(scores.assign_attrs(used))
    for text in (table.note, table.head(1).to_markdown(), table.to_latex(), table.to_latex(caption="Mine")):
        for words in ("weights (val)", "test (12)", "Folds: the split's own", "Holm"):
            assert words in text


@pytest.fixture(scope="module")
def demo_tables():
    whole, store = ed.demo_store(), ed.LogitStore()
    for split in whole.splits:  # A tenth of the examples gives tables of the same shape.
        data = whole.to_xarray(split).isel(example=slice(None, None, 10))
        for name, meta in whole.models.to_dict("index").items():
            scores, labels = data["logits"].sel(model=name).values, data["labels"].values
            store.add(name, scores, labels=labels, split=split, meta=meta, classes=whole.classes)
    test, erm = store.sel(split="test"), store.sel(loss="erm")
    fours = ed.ensembles.subsets(store, 4, by="loss")
    results = {
        "scores": ed.evaluate(test, fours),
        "every split": ed.evaluate(store),
        "every metric": ed.evaluate(erm, metrics="all"),
        "verdicts": ed.compare(test, fours, by="loss", metrics=["accuracy", "nll"], correction="holm"),
        "baseline": ed.compare(store, baseline="single", metrics="nll"),
        "methods": ed.leaderboard(test, by="loss"),
        "models": ed.leaderboard(store),
        "terms": ed.decompose(store, fours),
        "diversity": ed.diversity(test, fours),
        "pairs": ed.pairwise(test.sel(seed=0)),
        "contributions": ed.contributions(test, shapley=False),
        "confusion": ed.confusion(test, fours[:5], poolings="prob"),
        "examples": ed.inspect(erm, split="test").isel(example=slice(20)),
        "temperatures": ed.calibrate(erm),
        "mcnemar": ed.mcnemar(test),
        "detection": ed.detect(store),
        "shift": ed.shift(store),
        "sets": ed.conformal(erm),
        "abstention": ed.abstain(erm, max_error=0.3),
        "frontier": ed.frontier(erm, method="greedy"),
    }
    return {name: ed.summary(result) for name, result in results.items()}


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex, with booktabs")
def test_latex_compiles_and_fits_the_page(demo_tables, board, scores, tmp_path):
    names = ["timm/vit_base_patch16_clip_224.laion2b_ft_in12k_in1k+ema [a*b] -- 5% ± ~1", "W" * 70, "mlp"]
    long_names = ed.summary(scores.assign_coords(ensemble=names), by="ensemble")
    tables = [*demo_tables.values(), board, ed.summary(scores, by="ensemble"), long_names]
    texts = [table.to_latex(**options) for table in tables for options in ({}, {"caption": None})]
    body = "".join(f"\\noindent\n{text}\\clearpage\n" for text in texts)
    page = rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{body}\end{{document}}"
    (tmp_path / "paper.tex").write_text(page)
    subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], cwd=tmp_path, check=True, capture_output=True)
    assert re.findall(r"Overfull.*|Float too large.*", (tmp_path / "paper.log").read_text("latin-1")) == []


def test_every_tabular_is_narrower_than_an_article():
    """Measure the cells in matplotlib's copy of Computer Modern, so that no TeX is needed."""
    font = FontProperties(fname=Path(matplotlib.get_data_path(), "fonts", "ttf", "cmr10.ttf"), size=10)

    def width(cell):
        return TextToPath().get_text_width_height_descent(cell, font, ismath=False)[0]

    names = ["WideResNet-28-10 with MixUp", "mlp", "ill"]
    variables = {f"{'m' * number} score": ("ensemble", [0.5, 12.25, 1e4]) for number in range(1, 12)}
    text = ed.summary(xr.Dataset(variables, {"ensemble": names})).to_latex(marks=False)
    widths = []
    for body in re.findall(r"\\toprule\n(.*?)\\bottomrule", text, re.DOTALL):
        rows = [line.removesuffix(r" \\").split(" & ") for line in body.splitlines() if " & " in line]
        widths.append(sum(max(map(width, column)) + 7 for column in zip(*rows, strict=True)) - 7)
    assert len(widths) > 1
    assert 250 < max(widths) <= 345


def test_a_table_in_parts_loses_no_cell_and_repeats_its_labels():
    values = np.random.default_rng(0).random((12, 50))
    variables = {f"value_{number}": ("ensemble", row) for number, row in enumerate(values)}
    table = ed.summary(xr.Dataset(variables, {"ensemble": [f"m{number}" for number in range(50)]}))
    text = table.to_latex(caption="Mine", label="tab:mine")
    assert sorted(re.findall(r"\d\.\d{4}", text)) == sorted(f"{value:.4f}" for value in values.ravel())
    assert text.count("\nm0 & ") == text.count("\nm49 & ") > 1
    assert text.count(r"\caption") == text.count(r"\label") == 1 < text.count(r"\begin{table}")
    assert table.to_latex(column_format="l" * 13).count(r"\begin{tabular}") == 1


def test_a_long_name_is_wrapped_and_loses_no_character(scores):
    name = "timm/vit_base_patch16_clip_224.laion2b_ft_in12k_in1k, fine-tuned for 300 epochs with MixUp"
    text = ed.summary(scores.assign_coords(ensemble=[name, "b", "c"]), by="ensemble").to_latex()
    lines = re.search(r"\[t\]{@{}l@{}}(.*?)\\end{tabular}", text)[1].split(r"\tabularnewline{}\quad{}")
    assert len(lines) > 1
    assert "".join(lines) == name.replace("_", r"\_")


def test_a_caption_says_what_the_spread_is_and_replaces_constant_columns(scores):
    table = ed.summary(scores.sel(split=["test"]), by=[])
    caption = re.search(r"\\caption{(.*)}", table.to_latex())[1]
    for words in (r"$\pm$", "standard deviation", "3 ensembles", "split test"):
        assert words in caption
    assert r"NLL $\downarrow$ & Accuracy $\uparrow$ & Gap \\" in table.to_latex().splitlines()
    assert table.to_latex(caption=None).startswith(r"\begin{tabular}")
    assert r"Split & NLL $\downarrow$ & Accuracy $\uparrow$ & Gap & Ensembles" in table.to_latex(
        caption="Mine"
    )


def test_a_comparison_has_its_interval_in_one_cell():
    values = {"difference": -0.02, "ci_low": -0.03, "ci_high": -0.01, "p_value": 1e-9, "verdict": "logit"}
    variables = {name: ("metric", [value]) for name, value in (values | {"seed_noise": True}).items()}
    text = ed.summary(
        xr.Dataset(variables, {"metric": ["nll"]}, {"comparison": "logit minus prob"})
    ).to_latex(digits=2)
    assert r"Metric & Difference & 95\% interval & $p$ & Verdict \\" in text
    assert r"NLL & $-$0.02 & $-$0.03 to $-$0.01 & \textless{}0.001 & logit \\" in text
    assert "and retraining" in text


@pytest.mark.parametrize(
    "compute",
    [
        lambda table: 1 - table[["accuracy"]],
        lambda table: -table,
        lambda table: table.rank(),
        lambda table: table.cumsum(),
        lambda table: table.clip(0.4),
        lambda table: table.map(np.sqrt),
        lambda table: table.assign(nll=100 * table["nll"]),
        lambda table: table.describe(),
        lambda table: table.unstack(),
    ],
)
def test_a_computed_table_is_plain(scores, compute):
    assert type(compute(ed.summary(scores, by="ensemble"))) is pd.DataFrame


@pytest.mark.parametrize(
    "change",
    [
        lambda table: table.rename_axis(["Split", "Method"]),
        lambda table: table.add_prefix("mean "),
        lambda table: table.set_axis(list("abcd"), axis=1),
        lambda table: table.reset_index().sort_values("nll", ignore_index=True),
        lambda table: table.reset_index().set_index(["ensemble", "split"]).swaplevel(),
        lambda table: table.copy().dropna().drop(columns="gap").sample(frac=1, random_state=0),
        lambda table: table.reindex(table.index[::-1]).filter(["nll", "accuracy"]).nlargest(6, "nll"),
    ],
)
def test_a_rearranged_table_keeps_its_marks(scores, change):
    table = change(ed.summary(scores, by="ensemble"))
    assert marked(table) == [["0.30", "0.30", "0.50", "0.70", "0.90"], []]
