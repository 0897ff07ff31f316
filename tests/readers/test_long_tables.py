"""Tables whose key columns tell models and splits apart, and the roles of the other columns."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax

import ensemble_diag as ed
from ensemble_diag.cli import main

Store = ed.LogitStore
CLASSES = ["cat", "dog", "fox"]


def zoo(n_models=3, n=60, n_classes=3, seed=0):
    rng = np.random.default_rng(seed)
    labels = rng.integers(n_classes, size=n)
    return labels, softmax(rng.normal(size=(n_models, n, n_classes)) + 2 * np.eye(n_classes)[labels], axis=2)


def table(probs, labels=None, **columns):
    frame = pd.DataFrame(probs).add_prefix("prob_")
    return frame.assign(**({} if labels is None else {"label": labels}), **columns)


def stored(store, split="test"):
    return softmax(store.to_xarray(split).logits.to_numpy().astype(float), axis=2)


def labels_of(store, split="test"):
    return store.to_xarray(split)["labels"].to_numpy()


@pytest.fixture(params=["file", "memory"])
def read(request, tmp_path):
    """Read a DataFrame called "net" through a CSV file, or as it is."""

    def read(frame, index=False, **options):
        if request.param == "memory":
            return Store.from_arrays({"net": frame}, **options)
        frame.to_csv(tmp_path / "net.csv", index=index)
        return Store.from_files(tmp_path / "net.csv", **options)

    return read


@settings(max_examples=6)
@given(st.integers(2, 4), st.integers(2, 3), st.integers(0, 2**16))
def test_wide_files_a_long_table_and_records_give_the_same_store(tmp_path_factory, n_models, n_classes, seed):
    folder, rng = tmp_path_factory.mktemp("zoo"), np.random.default_rng(seed)
    labels, probs = zoo(n_models, 40, n_classes, seed)
    classes, names, ids = CLASSES[:n_classes], list("abcd")[:n_models], [f"x{row}" for row in range(40)]
    wide = [
        pd.DataFrame(own, columns=classes).assign(id=ids, label=np.take(classes, labels)) for own in probs
    ]

    def shuffled(frame):
        return frame.iloc[rng.permutation(len(frame)), rng.permutation(frame.shape[1])]

    for name, frame in zip(names, wide, strict=True):
        shuffled(frame).to_csv(folder / f"{name}.tsv", sep="\t", index=False)
    long = pd.concat([frame.assign(model=name) for name, frame in zip(names, wide, strict=True)])
    shuffled(long).to_csv(folder / "long.csv", index=False)
    records = shuffled(long).to_dict("records")
    (folder / "long.jsonl").write_text("\n".join(map(json.dumps, records)))
    stores = [Store.from_files(folder / name) for name in ("*.tsv", "long.csv", "long.jsonl")]
    for store in (*stores, Store.from_arrays(shuffled(long)), Store.from_arrays(records)):
        assert sorted(store.models.index) == names
        assert not len(store.models.columns)
        logits = store.to_xarray("test").logits.sel({"model": names, "example": ids, "class": classes})
        np.testing.assert_allclose(softmax(logits.to_numpy(), axis=2), probs, atol=1e-6)
        assert store.examples("test")["label"][ids].tolist() == wide[0]["label"].tolist()


@pytest.mark.parametrize("heading", ["seed", "Seed", "run", "epoch"])
@pytest.mark.parametrize("ignore_index", [False, True])
def test_runs_end_to_end_are_models_of_the_same_examples(read, heading, ignore_index):
    labels, probs = zoo()
    runs = [table(own, labels, **{heading: at}) for at, own in enumerate(probs)]
    store = read(pd.concat(runs, ignore_index=ignore_index), index=True)
    assert store.models.index.tolist() == [f"net-{heading}{at}" for at in range(3)]
    assert store.models[heading.lower()].tolist() == [0, 1, 2]
    np.testing.assert_allclose(stored(store), probs, atol=1e-6)


def test_a_model_and_a_seed_make_names_and_families(tmp_path):
    labels, probs = zoo(4)
    keys = [(model, seed) for model in ("vgg", "vit") for seed in (0, 1)]
    runs = [
        table(own, labels, model=m, seed=s, run_id=f"{m}{s}f", epoch=7 + s)
        for own, (m, s) in zip(probs, keys, strict=True)
    ]
    pd.concat(runs).to_csv(tmp_path / "runs.csv", index=False)
    for store in (Store.from_files(tmp_path / "runs.csv"), Store.from_arrays(pd.concat(runs))):
        assert store.models.to_dict("index") == {f"{m}-seed{s}": {"method": m, "seed": s} for m, s in keys}
    renamed = Store.from_files(
        tmp_path / "runs.csv", models=list("abcd"), meta={"size_mb": [1, 2, 3, 4]}, kind={"a": "probs"}
    )
    assert renamed.models.loc["c"].tolist() == ["vit", 0, 3]
    np.testing.assert_allclose(stored(renamed), probs, atol=1e-6)


def test_keys_in_the_index_count_too():
    labels, probs = zoo()
    runs = {name: table(own, labels) for name, own in zip("abc", probs, strict=True)}
    np.testing.assert_allclose(stored(Store.from_arrays(pd.concat(runs, names=["model"]))), probs, atol=1e-6)
    with pytest.raises(ValueError, match="model_column"):
        Store.from_arrays([pd.concat(runs)])


def two_splits(heading="split", names=("train", "test")):
    (first_labels, first), (second_labels, second) = zoo(1, 80, seed=1), zoo(1, 40, seed=2)
    frame = pd.concat([table(first[0], first_labels), table(second[0], second_labels)], ignore_index=True)
    return frame.assign(**{heading: np.repeat(names, [80, 40])}), first, second


@pytest.mark.parametrize("heading", ["split", "Partition"])
def test_a_split_column_fills_each_split(read, heading):
    frame, train, test = two_splits(heading, ("Train", "Test"))
    frame.loc[0, heading] = "TRAIN"
    store = read(frame)
    assert store.splits == ["train", "test"]
    np.testing.assert_allclose(stored(store, "train"), train, atol=1e-6)
    np.testing.assert_allclose(stored(store), test, atol=1e-6)
    assert len(stored(read(frame, split_column="", score_columns="prob_*"))[0]) == 120


def test_a_flag_names_splits_and_so_does_a_single_value(read):
    frame, _, test = two_splits("is_test", (False, True))
    assert read(frame).splits == ["not_test", "test"]
    np.testing.assert_allclose(stored(read(frame, split="test")), test, atol=1e-6)
    frame, _, _ = two_splits(names=("val", "val"))
    assert (read(frame).splits, read(frame, split="oof").splits) == (["val"], ["oof"])


def test_a_setting_beside_logits_is_no_class(read):
    _, probs = zoo(2)
    long = pd.concat(
        [
            pd.DataFrame(np.log(own) + 1, columns=CLASSES).assign(lr=rate)
            for own, rate in zip(probs, (0.1, 0.01), strict=True)
        ],
        ignore_index=True,
    )
    with pytest.raises(ValueError, match=r"'lr'.*model_column"):
        read(long)
    np.testing.assert_allclose(stored(read(long, model_column="lr")), probs, atol=1e-6)


def test_only_the_split_that_is_asked_for_is_read(read):
    frame, _, test = two_splits()
    frame.loc[:10, "prob_0"] = np.nan
    store = read(frame, split="test")
    assert store.splits == ["test"]
    np.testing.assert_allclose(stored(store), test, atol=1e-6)
    with pytest.raises(ValueError, match=r"'train', 'test'.*split_column"):
        read(frame, split="val")


def test_a_split_may_lack_labels_but_a_row_may_not(read):
    frame, _, _ = two_splits(names=("val", "test"))
    labels = frame["label"].to_numpy()
    store = read(frame.assign(label=frame["label"].where(frame["split"] == "val")))
    np.testing.assert_array_equal(labels_of(store, "val"), labels[:80])
    assert "labels" not in store.to_xarray("test")
    with pytest.raises(ValueError, match="row 100"):
        read(frame.assign(label=frame["label"].where(frame.index != 100)))


def test_a_validation_split_is_fitted_on_under_any_usual_name():
    frame, _, _ = two_splits(names=("validation", "test"))
    assert ed.select(Store.from_arrays([frame]), method="greedy").fit == "validation"


@pytest.mark.parametrize("form", [np.asarray, list, pd.Series])
def test_labels_may_be_given_for_a_whole_table_or_for_one_model(read, form):
    labels, probs = zoo()
    long = pd.concat([table(own, seed=at) for at, own in enumerate(probs)], ignore_index=True)
    for each in (labels, np.tile(labels, 3)):
        np.testing.assert_array_equal(labels_of(read(long, labels=form(each))), labels)


@pytest.mark.parametrize("as_file", [False, True])
@pytest.mark.parametrize("has_ids", [False, True])
def test_the_split_column_may_stand_beside_the_labels(tmp_path, as_file, has_ids):
    frame, _, test = two_splits()
    scores, labels = frame.filter(like="prob"), frame[["label", "split"]]
    if has_ids:
        scores, labels = scores.assign(id=range(120)), labels.assign(id=range(120))[::-1]
    if as_file:
        scores.to_csv(tmp_path / "net.csv", index=False)
        labels.to_csv(tmp_path / "labels.csv", index=False)
        store = Store.from_files(tmp_path / "net.csv", labels=tmp_path / "labels.csv")
    else:
        store = Store.from_arrays([scores], labels)
    np.testing.assert_allclose(stored(store), test, atol=1e-6)
    np.testing.assert_array_equal(labels_of(store), frame["label"][80:])


def test_labels_with_a_split_column_name_the_split_and_count_its_missing_scores():
    frame, _, _ = two_splits(names=("val", "test"))
    frame["id"] = np.arange(120)
    scores, labels = frame.drop(columns=["label", "split"]), frame[["id", "split", "label"]]
    assert Store.from_arrays([scores[:80]], labels).splits == ["val"]
    with pytest.warns(UserWarning, match="^10 labelled"):
        Store.from_arrays([scores[:70]], labels)


def test_labels_by_id_may_cover_only_one_split(read):
    frame, _, _ = two_splits(names=("val", "test"))
    frame["id"] = np.arange(120) + 1000
    store = read(frame.drop(columns="label"), labels=frame.loc[79::-1, ["id", "label"]])
    np.testing.assert_array_equal(labels_of(store, "val"), frame["label"][:80])
    assert "labels" not in store.to_xarray("test")


def test_named_arrays_have_keys_too(tmp_path):
    frame, _, test = two_splits()
    np.savez(
        tmp_path / "net.npz",
        probs=frame.filter(like="prob"),
        labels=frame["label"],
        split=frame["split"].to_numpy(str),
    )
    np.testing.assert_allclose(stored(Store.from_files(tmp_path / "net.npz")), test, atol=1e-6)


def test_other_columns_are_keys_when_named_and_refused_when_they_hide_copies(read):
    labels, probs = zoo()
    long = pd.concat([table(own, labels, fold=at) for at, own in enumerate(probs)], ignore_index=True)
    with pytest.raises(ValueError, match=r"'fold'.*model_column"):
        read(long)
    np.testing.assert_allclose(stored(read(long, model_column="fold")), probs, atol=1e-6)
    assert stored(read(long, model_column="")).shape == (1, 180, 3)


def test_a_column_that_only_describes_each_fold_is_no_key(read):
    labels, probs = zoo(1)
    folds = np.arange(60) % 3
    np.testing.assert_allclose(
        stored(read(table(probs[0], labels, fold=folds, epoch=folds + 10, seed=5))), probs, atol=1e-6
    )


def test_keys_whose_rows_differ_are_refused_and_nothing_is_added():
    labels, probs = zoo(1)
    frame, store = table(probs[0], labels, seed=np.arange(60) // 30), Store()
    with pytest.raises(ValueError, match=r"'seed'.*model_column"):
        store.add("net", frame)
    assert not store.splits
    store.add("net", frame, model_column="")
    np.testing.assert_allclose(stored(store), probs, atol=1e-6)


def test_a_bad_later_split_leaves_no_earlier_one(tmp_path):
    frame, _, _ = two_splits()
    frame.loc[100, "label"] = 7
    store = ed.open_store(tmp_path / "store", mode="a")
    with pytest.raises(ValueError, match="7"):
        store.add("net", frame)
    assert not ed.open_store(tmp_path / "store").splits


def test_long_files_of_folds_are_joined(tmp_path):
    labels, probs = zoo(2)
    long = pd.concat(
        [table(own, labels, model=name, id=range(60)) for name, own in zip("ab", probs, strict=True)]
    )
    long[long["id"] < 30].to_csv(tmp_path / "oof_fold0.csv", index=False)
    long[long["id"] >= 30].sort_values(["model", "id"], ascending=[False, True]).to_csv(
        tmp_path / "oof_fold1.csv", index=False
    )
    np.testing.assert_allclose(stored(Store.from_files(tmp_path / "oof*", join="fold")), probs, atol=1e-6)


def run(line):
    with pytest.raises(SystemExit) as stop:
        main(line.split())
    assert stop.value.code == 0


def test_commands_print_the_roles_and_serve_a_long_table(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    labels, probs = zoo(3, 200)
    splits = np.repeat(["val", "test"], 100)
    pd.concat(
        [
            table(own, labels, model=name, split=splits, id=range(200), pred=own.argmax(1))
            for name, own in zip("abc", probs, strict=True)
        ]
    ).to_csv("all.csv", index=False)
    run("import store all.csv")
    printed = capsys.readouterr().out
    assert "keys: columns 'model', 'split'" in printed
    assert "ignored: column 'pred'" in printed
    store = ed.open_store("store")
    recipe = ed.select(store, method="greedy")
    recipe.save("recipe.json")
    run("predict all.csv --recipe recipe.json --out out.csv")
    np.testing.assert_allclose(pd.read_csv("out.csv", index_col="id"), recipe.predict_proba(store), atol=1e-5)


# The roles of the other columns


def accuracy(store):
    return (stored(store)[0].argmax(1) == labels_of(store)).mean()


def test_a_saved_index_is_matched_to_a_series_of_labels(read):
    labels, probs = zoo(1)
    order = np.random.default_rng(0).permutation(60)
    store = read(table(probs[0]).iloc[order], index=True, labels=pd.Series(labels))
    np.testing.assert_array_equal(labels_of(store), labels[order])
    by_id = table(probs[0], id=range(60)).iloc[order].reset_index(drop=True)
    store = read(by_id, labels=pd.DataFrame({"id": range(60), "label": labels}))
    np.testing.assert_array_equal(labels_of(store), labels[order])


def test_labels_in_the_order_of_the_ids_of_shuffled_rows_are_refused(tmp_path):
    labels, probs = zoo(1)
    table(probs[0], id=range(60))[::-1].to_csv(tmp_path / "net.csv", index=False)
    for form in (np.asarray, pd.Series):
        with pytest.raises(ValueError, match="order of their ids"):
            Store.from_files(tmp_path / "net.csv", labels=form(labels))
        in_order = Store.from_files(tmp_path / "net.csv", labels=form(labels[::-1]))
        np.testing.assert_array_equal(labels_of(in_order), labels[::-1])
    store = Store.from_files(tmp_path / "net.csv", labels=pd.Series(labels).rename_axis("id"))
    np.testing.assert_array_equal(labels_of(store), labels[::-1])


YES_NO = np.array(["yes", "no"])
LAYOUTS = {
    "scikit-learn": lambda y, p: {"y_true": y, "y_pred": p.argmax(1), "y_prob": p[:, 1]},
    "tidymodels": lambda y, p: {
        "id": np.repeat(["Fold1", "Fold2"], 100),
        ".pred_class": YES_NO[p.argmax(1)],
        ".pred_yes": p[:, 0],
        ".pred_no": p[:, 1],
        ".row": np.arange(200) + 1,
        "truth": YES_NO[y],
        ".config": "Preprocessor1_Model1",
    },
    "mlr3": lambda y, p: {
        "row_ids": np.arange(200) + 1,
        "truth": YES_NO[y],
        "response": YES_NO[p.argmax(1)],
        "prob.yes": p[:, 0],
        "prob.no": p[:, 1],
    },
    "caret": lambda y, p: {
        "pred": YES_NO[p.argmax(1)],
        "obs": YES_NO[y],
        "yes": p[:, 0],
        "no": p[:, 1],
        "rowIndex": np.arange(200) + 1,
        "Resample": "Fold1",
    },
    "H2O": lambda y, p: {"predict": p.argmax(1) + 3, "p3": p[:, 0], "p4": p[:, 1], "label": y + 3},
    "lists": lambda y, p: {"id": [f"x{row}" for row in range(200)], "logits": np.log(p).tolist(), "label": y},
    "arrays": lambda y, p: {"probs": list(p), "label": y},
}


@pytest.mark.parametrize("tool", LAYOUTS)
def test_the_tables_of_common_tools_need_no_options(read, tool):
    labels, (probs,) = zoo(1, 200, 2)
    assert accuracy(read(pd.DataFrame(LAYOUTS[tool](labels, probs)))) == (probs.argmax(1) == labels).mean()


@pytest.mark.parametrize("options", [{}, {"score_columns": "prediction_score"}])
def test_the_confidence_of_the_predicted_class_is_refused(read, options):
    labels, (probs,) = zoo(1, 200, 2)
    frame = pd.DataFrame(
        {"target": labels, "prediction_label": probs.argmax(1), "prediction_score": probs.max(1)}
    )
    with pytest.raises(ValueError, match="confidence"):
        read(frame, **options)


def test_columns_without_headings_are_not_taken_for_ids(tmp_path):
    rows = ["1,1:a,1:a,,*0.8,0.1,0.1", "2,2:b,3:c,+,0.2,0.3,*0.5"]
    (tmp_path / "weka.csv").write_text("\n".join(["inst#,actual,predicted,error,distribution,,", *rows]))
    with pytest.raises(ValueError, match="score_columns"):
        Store.from_files(tmp_path / "weka.csv")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_named_by_the_refusal_and_read_with_the_option(tmp_path, encoding):
    labels, (probs,) = zoo(1, 60, 2)
    classes = ["café", "thé"]
    pd.DataFrame(probs, columns=classes).to_csv(tmp_path / "net.csv.zip", index=False, encoding=encoding)
    pd.DataFrame({"label": np.take(classes, labels)}).to_csv(
        tmp_path / "y.csv", index=False, encoding=encoding
    )
    with pytest.raises(ValueError, match="encoding="):
        Store.from_files(tmp_path / "net.csv.zip")
    store = Store.from_files(tmp_path / "net.csv.zip", labels=tmp_path / "y.csv", encoding=encoding)
    assert (store.classes, store.models.index.tolist()) == (classes, ["net"])
    np.testing.assert_array_equal(labels_of(store), labels)
