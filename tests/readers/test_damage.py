"""Tables that are wide, cut short, damaged, or from another task."""

import re

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax

from ensemble_diag import LogitStore
from tests.readers.helpers import (
    CLASSES,
    IDS,
    P,
    Y,
    Z,
    assert_clean,
    frame,
    ids,
    labels,
    log_probs,
    read,
    saved,
)

RNG = np.random.default_rng(1)
MANY = softmax(RNG.normal(size=(60, 4)) * 2, axis=1)
RARE = np.c_[P, np.full(12, 1e-9)]


@pytest.mark.parametrize(("delimiter", "headed"), [(",", False), (" ", False), ("\t", True)])
def test_thousands_of_classes(delimiter, headed):
    wide = np.random.default_rng(0).normal(size=(5, 8142))
    header = delimiter.join(f"species_{number}" for number in range(8142)) * headed
    np.savetxt("w.csv", wide, delimiter=delimiter, header=header)
    store = read("w.csv", score_columns="0-8141" if headed else None)
    np.testing.assert_array_equal(store.to_xarray("test")["logits"][0], wide.astype(np.float32))


@pytest.mark.parametrize("separator", [",", ";", "\t", " "])
@pytest.mark.parametrize("column", ["id", "note"])
def test_two_stray_quotes_do_not_merge_rows(separator, column):
    table = frame().assign(note="fine")
    table.loc[[3, 6], column] = ["<a", "b>"]
    text = table.to_csv(index=False, sep=separator).replace("<", '"').replace(">", '"')
    with pytest.raises(ValueError, match=r"quote in row 3 .* Remove the stray quotes"):
        read(saved(text), score_columns=CLASSES)
    assert_clean(read(saved(text.replace('"', "")), score_columns=CLASSES))


def test_honest_text_may_span_lines():
    frame().assign(review=["Good,\nbut long.", "One, two, three, four, five,\nsix"] * 6).to_csv("m.csv")
    assert_clean(read("m.csv", score_columns=CLASSES))


@pytest.mark.parametrize("blank", ["", ",,,,,,,,"])
def test_a_blank_row_under_the_header_shifts_nothing(blank):
    assert_clean(read(saved(frame().to_csv(index=False).replace("\n", f"\n{blank}\n", 1))))


@pytest.mark.parametrize("scores", [Z, Z[:, :1]])
def test_a_row_of_totals_is_no_example(scores):
    np.savetxt("m.csv", np.r_[scores, scores.sum(axis=0, keepdims=True)], delimiter=",")
    with pytest.raises(ValueError, match="totals of the rows above"):
        read("m.csv")


def test_scores_cut_short_draw_one_warning():
    table = pd.DataFrame(MANY, pd.Index(range(100, 160), name="id"))
    truth = pd.Series(MANY.argmax(axis=1), table.index, name="label")
    truth.to_csv("truth.csv")
    for name in "ab":
        table[:29].to_csv(f"{name}.csv")
    for build in (
        lambda: read(["a.csv", "b.csv"], labels="truth.csv"),
        lambda: read(["a.csv", "b.csv"], labels=truth),
        lambda: LogitStore.from_arrays([table[:29]] * 2, truth),
        lambda: LogitStore.from_arrays([MANY[:29]] * 2, truth, example_ids=table.index[:29]),
    ):
        with pytest.warns(UserWarning, match="31 labelled examples have no scores") as caught:
            assert ids(build()) == list(range(100, 129))
        assert len(caught) == 1


@pytest.mark.parametrize("bad", ["n/a", "NaN", "oops", "not sure", ""])
@pytest.mark.parametrize("row", [0, 7])
@pytest.mark.parametrize("form", ["bare", "headed", "by id", "among the scores"])
@pytest.mark.parametrize("classes", [None, CLASSES])
def test_one_bad_label_is_named_with_its_row(bad, row, form, classes):
    cells = [bad if at == row else str(label) for at, label in enumerate(Y)]
    pd.DataFrame(Z, IDS, classes).to_csv("m.csv", index_label="id")
    if form == "among the scores":
        pd.DataFrame(Z, IDS, classes).assign(label=cells).to_csv("m.csv", index_label="id")
    elif form == "by id":
        pd.DataFrame({"id": IDS, "label": cells}).to_csv("y.csv", index=False)
    else:
        saved("\n".join(["label"] * (form == "headed") + cells), "y.csv")
    with pytest.raises(ValueError, match=rf"row {row}\b") as caught:
        read("m.csv", labels=None if form == "among the scores" else "y.csv")
    is_title = (bad, row, form) == ("not sure", 0, "bare")
    assert re.search("title" if is_title else bad or "blank|empty", str(caught.value), re.IGNORECASE)


@pytest.mark.parametrize("heading", ["label", "Category", "true label", "digit"])
def test_a_word_over_the_labels_is_still_a_header(heading):
    np.save("m.npy", Z)
    assert_clean(read("m.npy", labels=saved("\n".join([heading, *map(str, Y)]), "y.csv")))


@pytest.mark.parametrize(
    ("columns", "task"),
    [
        ({"id": IDS, "pred": Z[:, 0], "target": Z[:, 1]}, "regression"),
        ({"y_true": P[:, 0], "y_pred": P[:, 1]}, "regression"),
        ({"a": P[:, 0], "b": P[:, 1], "is_a": Y // 2, "is_b": np.sign(Y)}, "multi-label"),
    ],
)
def test_tables_of_other_tasks_are_refused(columns, task):
    table = pd.DataFrame(columns)
    for build in (lambda: read(saved(table.to_csv(index=False))), lambda: LogitStore.from_arrays([table])):
        with pytest.raises(ValueError, match=f"{task}.* not supported"):
            build()


def test_a_fractional_target_beside_other_names_draws_a_warning():
    with pytest.warns(UserWarning, match="'target' beside them.* regression is not supported"):
        LogitStore.from_arrays([pd.DataFrame(Z[:, :2], columns=["lgbm", "target"])])
    speakers = ["nontarget", "target"]
    assert LogitStore.from_arrays([pd.DataFrame(Z[:, :2], columns=speakers)]).classes == speakers


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("truth", [Z[:, :1], Z[:, :2], (Z > 0).astype(int), (Z[:, :2] > 0).astype(int)])
def test_labels_of_other_tasks_are_refused(truth, header):
    np.save("m.npy", Z)
    pd.DataFrame(truth).add_prefix("t").to_csv("y.csv", index=False, header=header)
    with pytest.raises(ValueError, match=r"[Rr]egression (is|are) not supported"):
        read("m.npy", labels="y.csv")


def nudged(probs, row, column, value):
    probs = probs.copy()
    probs[row] = np.eye(probs.shape[1])[0]
    probs[row, column] = value
    return probs


@pytest.mark.filterwarnings("ignore:Zero probabilities")
@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize(
    "damaged",
    [
        MANY * 100,
        (MANY * 100).round(1),
        MANY.round(2),
        nudged(RARE, 0, 0, 1.00001),
        nudged(RARE, 0, 3, -1e-5),
    ],
)
def test_damaged_probabilities_are_read_as_such(damaged, header):
    pd.DataFrame(damaged, columns=list("abcd")).to_csv("m.csv", index=False, header=header)
    np.testing.assert_allclose(
        np.exp(log_probs(read("m.csv"))[0]), damaged / damaged.sum(1)[:, None], atol=1e-4
    )


@pytest.mark.filterwarnings("ignore:Zero probabilities")
def test_whole_percentages_under_a_header():
    table = pd.DataFrame((MANY * 100).round().astype(int), columns=list("abcd"))
    np.testing.assert_allclose(np.exp(log_probs(read(saved(table.to_csv())))[0]), MANY, atol=0.015)


@pytest.mark.parametrize("mask", [np.finfo(np.float32).min, -np.inf])
@pytest.mark.parametrize("rows", [slice(5), slice(None)])
def test_a_masked_class(mask, rows):
    logits = np.c_[Z, Z[:, 0]]
    logits[rows, 3] = mask
    with pytest.warns(UserWarning, match="floor"):
        store = read(saved(pd.DataFrame(logits, columns=list("abcd")).to_csv()))
    np.testing.assert_allclose(np.exp(log_probs(store)[0]), softmax(logits.astype(float), axis=1), atol=1e-6)


@pytest.mark.parametrize("extra", [RNG.random(60), RNG.random(60) * 80, 0.5, np.arange(60) % 2])
@pytest.mark.parametrize("decimals", [1, 6])
def test_a_column_beside_percentages_is_no_class(extra, decimals):
    pd.DataFrame((MANY * 100).round(decimals) + 1e-4, columns=list("abcd")).assign(age=extra).to_csv("m.csv")
    with pytest.raises(ValueError, match=r"column 'age'.*score_columns='1-4'"):
        read("m.csv")
    assert read("m.csv", score_columns="1-4").classes == list("abcd")


CHUNK = 2**17  # pandas parses a table of four columns this many rows at a time.


def test_a_surplus_cell_is_refused_where_a_chunk_starts():
    with pytest.raises(ValueError, match="same number of cells"):
        read(saved("label,a,b,c\n" + "0,.5,.3,.2\n" * CHUNK + "0,.5,.3,0,2\n"))


def test_a_key_keeps_its_spelling_when_only_a_later_chunk_shows_that_it_is_text():
    rows = "0,007,.7,.3\n1,007,.2,.8\n" * (CHUNK // 2)
    store = read(saved("label,run,a,b\n" + rows + rows.replace("007", "x")))
    assert store.models.index.tolist() == ["007", "x"]


@pytest.mark.parametrize("late", ["01", "12345678", "123456789", "é", "a\nb"])
def test_a_label_keeps_its_spelling_after_many_plain_numbers(late):
    text = "c0,c1,label\n" + ".7,.3,1\n" * 120 + f'.2,.8,"{late}"\n'
    store = read(saved(text), classes=["1", late], axes="example,class")
    assert labels(store) == [0] * 120 + [1]
