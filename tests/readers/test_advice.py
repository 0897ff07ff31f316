"""Each refusal's advice, followed, gives the clean numbers."""

import pickle
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ensemble_diag as ed
from ensemble_diag.cli import main
from tests.readers.helpers import CLASSES, IDS, P, Y, Z, assert_clean, frame, log_probs, read, saved

TABLE = frame()
SCORES = TABLE.drop(columns="label")
TRUTH = TABLE[["id", "label"]]
OTHER_IDS = [f"x{number}" for number in range(12)]
BARE = pd.DataFrame(P).to_csv(index=False, header=False)
NUMBERED = pd.DataFrame(P, columns=["0.5", "1.5", "2.5"]).assign(label=Y)
ONE_A_LINE = "\n".join(map(str, Y))
PAIR = {"logits": Z, "labels": Y}


def case(name, files, options, advice, *, then=None, mended=None):
    return pytest.param(files, options, advice, then or {}, mended or {}, id=name)


def with_labels(name, truth, advice, scores=SCORES, **follow):
    return case(name, {"m.csv": scores, "y.csv": truth}, {"labels": "y.csv"}, advice, **follow)


def scores_alone(name, table, advice, **then):
    return case(name, {"m.csv": table}, {}, advice, then=then, mended=None if then else {"m.csv": TABLE})


CASES = [
    scores_alone("two labels", TABLE.assign(target=0), "label_column=", label_column="label"),
    scores_alone("two ids", TABLE.assign(image_id=OTHER_IDS), "id_column=", id_column="id"),
    scores_alone("text", TABLE.assign(note="x"), "score_columns=", score_columns="1-3"),
    scores_alone("whole", TABLE.assign(age=np.arange(12)), "score_columns='1-3'", score_columns="1-3"),
    scores_alone("summary", TABLE.assign(loss=0.5), "score_columns='1-3'", score_columns="1-3"),
    scores_alone("fractions for names", NUMBERED, "header=True", header=True),
    scores_alone(
        "unknown ids", TABLE.assign(id=np.arange(12)).rename(columns={"id": "n"}), "id_column=", id_column="n"
    ),
    scores_alone(
        "unknown labels", TABLE.rename(columns={"label": "pet"}), "label_column=", label_column="pet"
    ),
    scores_alone("empty", "", "a row for each example"),
    scores_alone("short row", TABLE.to_csv(index=False).replace(",cat\n", "\n", 1), "Fix that row"),
    scores_alone("open quote", TABLE.to_csv(index=False) + '"', "no quote is left open"),
    scores_alone("blank label", TABLE.assign(label=[None, *Y[1:]]), "Fill it in"),
    scores_alone("top class", TABLE[["id", "cat"]].assign(pred=Y), "a score for every class"),
    case("misspelt", {"m.csv": TABLE}, {"label_column": "lable"}, "'label'?", then={"label_column": "label"}),
    case(
        "two roles",
        {"m.csv": TABLE},
        {"label_column": "label", "score_columns": "1-4"},
        "one role",
        then={"score_columns": "1-3"},
    ),
    case(
        "other ids",
        {"m.csv": TABLE, "ids.csv": "\n".join(OTHER_IDS)},
        {"example_ids": "ids.csv"},
        "id_column=''",
        then={"id_column": ""},
    ),
    case(
        "other ids in an index",
        {"m.pkl": TABLE.set_index("id"), "ids.csv": "\n".join(OTHER_IDS)},
        {"example_ids": "ids.csv", "allow_pickle": True},
        "id_column=''",
        then={"id_column": ""},
    ),
    case(
        "other classes",
        {"m.csv": TABLE, "c.txt": "cat\nNA\nwolf"},
        {"classes": "c.txt"},
        "the same names",
        mended={"c.txt": "cat\nNA\ndog"},
    ),
    case(
        "a table of classes",
        {"m.csv": TABLE, "c.csv": "0,cat\n1,NA\n2,dog"},
        {"classes": "c.csv"},
        "one row or column",
        mended={"c.csv": "cat,NA,dog"},
    ),
    with_labels(
        "own labels", TRUTH, "label_column=''", TABLE.assign(label=Y[::-1]), then={"label_column": ""}
    ),
    with_labels(
        "no ids to match", TRUTH.assign(label=Y), "example_ids=", BARE, then={"example_ids": "y.csv"}
    ),
    with_labels("Missing: id", TRUTH[1:], "belong together", mended={"y.csv": TRUTH}),
    with_labels("repeated ids", pd.concat([TRUTH] * 2), "repeat id", mended={"y.csv": TRUTH}),
    with_labels("two label columns", TRUTH.assign(y=0), "label_column=", then={"label_column": "label"}),
    with_labels("two id columns", TRUTH.assign(image_id=IDS), "Keep one", mended={"y.csv": TRUTH}),
    with_labels("no header", TRUTH.assign(n=1).to_csv(header=False), "a header", mended={"y.csv": TRUTH}),
    with_labels("headed 0", f"0\n{ONE_A_LINE}", "to 'label'", BARE, mended={"y.csv": f"label\n{ONE_A_LINE}"}),
    case("pickle", {"m.pkl": PAIR}, {}, "allow_pickle=True", then={"allow_pickle": True}),
    case("two matrices", {"m.npz": {"a": Z[::-1], "b": Z, "y": Y}}, {}, "key='b'", then={"key": "b"}),
    case("no such key", {"m.npz": PAIR}, {"key": "logit"}, "'logits'?", then={"key": "logits"}),
    case("two arrays", {"m.npz": PAIR | {"y": Y}}, {}, "label_column=", then={"label_column": "y"}),
    case(
        "unnamed labels",
        {"m.csv": BARE, "y.npz": {"a": Y, "b": Y}},
        {"labels": "y.npz"},
        "under the name 'labels'",
        mended={"y.npz": {"labels": Y, "b": Y}},
    ),
]


def write(files):
    for name, contents in files.items():
        if name.endswith(".npz"):
            np.savez(name, **contents)
        elif name.endswith(".pkl"):
            Path(name).write_bytes(pickle.dumps(contents))
        else:
            saved(contents if isinstance(contents, str) else contents.to_csv(index=False), name)
    return next(iter(files), None)


@pytest.mark.parametrize(("files", "options", "advice", "then", "mended"), CASES)
def test_in_python(files, options, advice, then, mended):
    path = write(files)
    with pytest.raises(ValueError, match=re.escape(advice)):
        read(path, **options)
    write(mended)
    assert_clean(read(path, **options | then))


def run(path, options):
    flags = [f"--{name.replace('_', '-')}" + ("" if it is True else f"={it}") for name, it in options.items()]
    with pytest.raises(SystemExit) as stop:
        main(["import", "zoo", path, *flags])
    return stop.value.code


@pytest.mark.parametrize(("files", "options", "advice", "then", "mended"), CASES)
def test_on_the_command_line(files, options, advice, then, mended, capsys):
    path = write(files)
    assert run(path, options) == 1
    message = capsys.readouterr().err
    assert all(f"--{name.replace('_', '-')}" in message for name in then if name not in options)
    write(mended)
    assert run(path, options | then) == 0
    assert_clean(ed.open_store("zoo"))


@pytest.mark.parametrize(
    "extra", [{"target": 0}, {"image_id": IDS}, {"note": "x"}, {"age": 7}, {"loss": 0.5}]
)
def test_in_memory(extra):
    table = TABLE.assign(**extra)
    with pytest.raises(ValueError, match=r"_columns?="):
        ed.LogitStore.from_arrays([table])
    assert_clean(ed.LogitStore.from_arrays([table.drop(columns=list(extra))]))


def test_counts_of_votes():
    votes = pd.DataFrame([[5, 1, 1], [2, 2, 1], [1, 1, 8]], columns=CLASSES)
    votes.to_csv("m.csv", index=False)
    with pytest.raises(ValueError, match=r"score_columns='0-2'.*kind=.probs"):
        read("m.csv")
    with pytest.raises(ValueError, match="score_columns='0-2'"):
        ed.LogitStore.from_arrays([votes])
    for build in (
        lambda: read("m.csv", score_columns="0-2", kind="probs"),
        lambda: ed.LogitStore.from_arrays([votes], score_columns="0-2", kind="probs"),
    ):
        with pytest.warns(UserWarning, match="divided by its sum"):
            np.testing.assert_allclose(np.exp(log_probs(build())[0, 2]), [0.1, 0.1, 0.8], rtol=1e-6)
