"""Lists of records, lists of batches, and rows of different lengths."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy.special import log_softmax, softmax

import ensemble_diag as ed
from ensemble_diag import LogitStore
from tests.optional import needs
from tests.readers.helpers import CLASSES, IDS, P, Y, Z, assert_clean, frame, ids, labels, log_probs, read


def in_memory(scores, **options):
    return LogitStore.from_arrays({"net": scores}, **options)


def in_a_pickle(scores, **options):
    Path("net.pkl").write_bytes(pickle.dumps(scores))
    return read("net.pkl", allow_pickle=True, **options)


anywhere = pytest.mark.parametrize("load", [in_memory, in_a_pickle])


def cut(values, size=5):
    return [values[start : start + size] for start in range(0, len(values), size)]


@anywhere
@pytest.mark.parametrize(
    "record",
    [
        lambda n: {"pred_score": P[n], "gt_label": Y[n : n + 1], "sample_idx": n},
        lambda n: {"logits": Z[n], "label": Y[n], "text": "a sentence"},
        lambda n: {"logits": Z[n : n + 1], "label": Y[n : n + 1]},
        lambda n: {"probs": tuple(P[n]), "label": np.eye(3, dtype=int)[Y[n]]},
        lambda n: frame().iloc[n].to_dict(),
    ],
)
def test_a_record_for_each_example(load, record):
    assert_clean(load([record(n) for n in range(12)]))


def test_batches_of_records_are_not_read_as_one_column():
    batches = cut([{"logits": z, "label": y} for z, y in zip(Z, Y, strict=True)])
    assert_clean(in_memory(batches))
    with pytest.raises(ValueError, match="one list"):  # in a file, they may be models or splits
        in_a_pickle(batches)


def test_the_order_of_keys_in_records_does_not_matter():
    rows = [dict(sorted(zip("abc", p, strict=True), key=lambda pair: -pair[1])) for p in P]
    for start in range(3):
        store = in_memory(rows[start:])
        assert store.classes == ["a", "b", "c"]
        np.testing.assert_allclose(np.exp(log_probs(store))[0], P[start:], atol=1e-6)
    alike = [dict(zip("cab", p, strict=True)) for p in P]
    assert in_memory([alike[0] | {"pred": 1}, *alike[1:]]).classes == ["c", "a", "b"]
    with pytest.raises(ValueError, match="record for each class"):
        in_memory([[{"label": name, "score": p} for name, p in row.items()] for row in rows])


def test_records_are_matched_by_id():
    records = frame().to_dict("records")
    store = LogitStore.from_arrays([records, records[::-1]])
    assert_clean(store, n_models=2)
    assert (store.classes, ids(store)) == (CLASSES, IDS)
    assert_clean(LogitStore.from_arrays(records))


@anywhere
@pytest.mark.parametrize(
    ("batches", "options"),
    [
        (cut(Z), {"labels": Y}),
        (cut(Z, 4), {"labels": Y}),
        (cut(Z, 1), {"labels": Y}),
        (cut(Z), {"labels": Y, "axes": "batch,example,class"}),
        (cut(Z.tolist()), {"labels": Y}),
        (list(zip(cut(Z, 3), cut(Y, 3), strict=True)), {}),
        (list(zip(cut(Z), cut(Y), strict=True)), {"axes": "batch,example,class"}),
        ([{"logits": z, "labels": y, "loss": 0.5} for z, y in zip(cut(Z, 3), cut(Y, 3), strict=True)], {}),
        ([{"out": z} for z in cut(Z, 3)], {"labels": Y}),
    ],
)
def test_batches_are_joined(load, batches, options):
    assert_clean(load(batches, **options))


def test_batches_of_labels_tables_and_a_later_model():
    store = in_memory(cut(Z), labels=cut(Y))
    store.add("tables", cut(pd.DataFrame(Z)), split="test")
    store.add("even", cut(Z, 4), split="test")
    assert_clean(store, n_models=3)
    assert_clean(LogitStore.from_arrays(cut(Z), Y, axes="batch,example,class"))


def test_batches_and_records_of_tensors():
    torch = needs("torch")
    logits, truth = torch.tensor(Z, requires_grad=True), torch.tensor(Y)
    assert_clean(in_memory(cut(logits), labels=cut(truth)))
    assert_clean(in_memory([{"logits": z, "label": y} for z, y in zip(logits, truth, strict=True)]))


@anywhere
@pytest.mark.parametrize("n", [11, 12])
def test_batches_of_binary_scores_are_not_rows(load, n):
    truth, score, size = Y[:n] % 2, P[:n, 1], 3
    dicts = [{"probs": p, "labels": y} for p, y in zip(cut(score, size), cut(truth, size), strict=True)]
    for store in (load(cut(score, size), labels=truth), load(dicts)):
        np.testing.assert_allclose(np.exp(log_probs(store))[0, :, 1], score, atol=1e-6)
        assert labels(store) == truth.tolist()


@anywhere
def test_equal_arrays_without_labels_need_axes(load):
    with pytest.raises(ValueError, match="axes="):
        load(cut(Z, 4))
    assert_clean(load(cut(Z, 4), axes="batch,example,class"), labelled=False)
    assert_clean(load(list(Z), axes="example,class"), labelled=False)
    assert_clean(load(list(Z), labels=Y))


def questions(seed, n=200):
    """Return the logits of 2 to 5 options for each question, and the right answers."""
    rng = np.random.default_rng(seed)
    sizes = np.arange(n) % 4 + 2
    truth = np.arange(n) // 4 % sizes
    return [rng.normal(size=k) + 1.5 * (np.arange(k) == y) for k, y in zip(sizes, truth, strict=True)], truth


def padded_probs(rows):
    return np.array([np.pad(softmax(row), (0, 5 - len(row))) for row in rows])


ROWS, ANSWERS = questions(0)
KINDS = {
    "logits": lambda z: z,
    "positive logits": lambda z: z + 5,
    "log-likelihoods": lambda z: z - 30,
    "log-probabilities": log_softmax,
    "probabilities": softmax,
    "percentages": lambda z: 100 * softmax(z),
}


def in_json_lines(rows, **options):
    Path("net.jsonl").write_text("".join(json.dumps({"scores": list(row)}) + "\n" for row in rows))
    return read("net.jsonl", **options)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "load",
    [
        in_memory,
        in_a_pickle,
        in_json_lines,
        lambda rows, **options: in_memory(np.array(rows, object), **options),
        lambda rows, **options: in_memory([row.tolist() for row in rows], **options),
        lambda rows, **options: in_a_pickle({"scores": [row.tolist() for row in rows]}, **options),
        lambda rows, **options: in_memory(pd.DataFrame({"scores": rows}), **options),
        lambda rows, **options: in_memory(pl.Series([row.tolist() for row in rows]), **options),
    ],
)
def test_rows_of_different_lengths_are_padded(load, kind):
    rows = list(map(KINDS[kind], ROWS))
    for options in ({"labels": ANSWERS}, {}):
        np.testing.assert_allclose(np.exp(log_probs(load(rows, **options))[0]), padded_probs(ROWS), atol=1e-5)


def test_declared_logits_are_not_padded_with_zeros():
    store = in_memory([[0.25, 0.75], [0.5, 0.25, 0.25]], kind="logits")
    np.testing.assert_allclose(np.exp(log_probs(store))[0, 0], [*softmax([0.25, 0.75]), 0], atol=1e-6)


def test_a_split_with_fewer_options_is_padded_to_the_stores_classes():
    store = in_memory(ROWS, labels=ANSWERS, split="val")
    store.add("net", ROWS[:3], split="test")
    np.testing.assert_allclose(np.exp(log_probs(store))[0], padded_probs(ROWS[:3]), atol=1e-5)


@pytest.mark.parametrize("bad", [[], ["a", "b"], [0.5, None], [0.5, np.nan]])
def test_a_bad_row_is_named(bad):
    with pytest.raises(ValueError, match="row 2"):
        in_memory([[1.5, -2.0], [1.5, -2.0, 0.5], bad])


@pytest.mark.parametrize("form", [*KINDS.values(), lambda z: softmax(z / 4).round(2)])
def test_padding_stays_impossible_in_a_recipe(form):
    rows = list(map(form, ROWS))
    recipe = ed.select(in_memory(rows, labels=ANSWERS, split="val", kind="auto"), method="stack")
    served = recipe.apply({"net": rows[:3]})
    assert ((served == 0) == (padded_probs(ROWS[:3]) == 0)).all()
    np.testing.assert_allclose(served, recipe.apply({"net": pd.DataFrame({"scores": rows[:3]})}), atol=1e-6)


def test_a_recipe_pads_a_batch_whose_questions_all_have_few_options(tmp_path):
    recipe = ed.select(in_memory(ROWS, labels=ANSWERS))
    short = [row for row in ROWS if len(row) == 3][:5]
    (name,) = recipe.members
    expected = recipe.apply({name: [*short, max(ROWS, key=len)]})[:5]
    assert not expected[:, 3:].any()
    np.testing.assert_allclose(recipe.apply({name: short}), expected)
    np.testing.assert_allclose(recipe.apply({name: short[0]}), expected[:1])
    np.testing.assert_allclose(
        recipe.predict_proba({name: pd.DataFrame({"logits": short})}), expected, atol=1e-6
    )
