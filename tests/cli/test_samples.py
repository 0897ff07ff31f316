"""`predict --like`: which columns of a sample are filled, with what kind of value, and for which class."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ensemble_diag as ed

IDS = ["-0BIy", "=a1", "+7", "007", "1e3", "NA", "a,b", "1.50"]
P = np.array([0.9, 0.2, 0.7, 0.1, 0.35, 0.6, 0.05, 0.8])
LIKE = "predict net.csv --like sample.csv -o out.csv"


def write(scores, sample):
    pd.DataFrame({"id": IDS, **scores}).to_csv("net.csv", index=False)
    pd.DataFrame({"id": IDS, **sample}).to_csv("sample.csv", index=False)


def written():
    return pd.read_csv("out.csv", dtype=str, keep_default_na=False)


def assert_written(heading, expected):
    np.testing.assert_allclose(written()[heading].astype(float), expected, atol=1e-6)


def test_ids_and_other_columns_are_copied_exactly(run):
    others = {"Usage": ["Public", "Private"] * 4, "site": ["007", "12"] * 4}
    write({"prob": P}, {"target": 0.5, **others})
    assert not run(LIKE).err
    assert written().drop(columns="target").to_dict("list") == {"id": IDS, **others}
    assert_written("target", P)


def test_the_ids_are_found_in_any_column(run):
    write({"prob": P}, {})
    pd.DataFrame({"target": 0.5, "key": IDS[::-1]}).to_csv("sample.csv", index=False)
    run(LIKE)
    assert written().columns.tolist() == ["target", "key"]
    assert_written("target", P[::-1])


@pytest.mark.parametrize(
    ("scores", "heading", "options"),
    [
        ({"True": P, "False": 1 - P}, "target", ""),
        ({"False": 1 - P, "True": P}, "target", ""),
        ({"yes": P, "no": 1 - P}, "prob_1", ""),
        ({"no": P, "yes": 1 - P}, "prob_0", ""),
        ({"spam": P, "not_spam": 1 - P}, "target", ""),
        ({"prob_0": 1 - P}, "target", ""),
        ({"prob_cat": P}, "target", "--classes cat,dog"),
        ({"cat": P, "dog": 1 - P}, "is_cat", ""),
        ({"cat": P, "dog": 1 - P}, "target", "--positive-class cat"),
        ({"prob": P}, "target", "--classes cat,dog --positive-class cat"),
    ],
)
def test_one_probability_is_for_the_right_class(run, scores, heading, options):
    write(scores, {heading: 0.5})
    assert not run(f"{LIKE} {options}").err
    assert_written(heading, P)


@pytest.mark.parametrize(
    ("scores", "shown", "words"),
    [
        ({"prob": P}, [0, 1] * 4, ["0", "1"]),
        ({"prob": P}, "FALSE", ["FALSE", "TRUE"]),
        ({"prob": P}, -1, ["-1", "1"]),
        ({"True": P, "False": 1 - P}, [0, 1] * 4, ["0", "1"]),
        ({"True": P, "False": 1 - P}, "No", ["No", "Yes"]),
        ({"cat": P, "dog": 1 - P}, "dog", ["dog", "cat"]),
        ({"+": P, "-": 1 - P}, "+", ["-", "+"]),
        ({"@x": P, "dog": 1 - P}, "dog", ["dog", "'@x"]),
    ],
)
def test_classes_are_written_as_the_sample_spells_them(run, scores, shown, words):
    write(scores, {"answer": shown})
    run(LIKE)
    assert written()["answer"].tolist() == [words[int(p > 0.5)] for p in P]


@pytest.mark.parametrize(
    ("scores", "sample", "option", "value", "expected"),
    [
        ({"prob": P}, {"target": 0}, "--probability", "target", {"target": P}),
        ({"prob": P}, {"target": 0}, "--top-class", "target", {"target": P > 0.5}),
        ({"prob": P}, {"target": None}, "--probability", "target", {"target": P}),
        ({"prob": P}, {"target": 50}, "--probability", "target", {"target": P}),
        ({"prob": P}, {"target": 0.5, "weight": 1.0}, "--keep", "weight", {"target": P, "weight": 1}),
        ({"prob": P}, {"target": 9, "weight": 0.5}, "--probability", "target", {"target": P, "weight": 0.5}),
        ({"prob": P}, {"fold1": 0.5, "fold2": 0.5}, "--probability", "fold1", {"fold1": P, "fold2": 0.5}),
        ({"prob": P}, {"dog": 0.5, "cat": 0.5}, "--probability", "cat,dog", {"cat": 1 - P, "dog": P}),
        ({"cat": P, "dog": 1 - P}, {"target": 0.5}, "--positive-class", "cat", {"target": P}),
        ({"cat": P, "dog": 1 - P}, {"target": [0, 1] * 4}, "--positive-class", "cat", {"target": P > 0.5}),
    ],
)
def test_an_unclear_sample_asks_for_an_option_that_settles_it(run, scores, sample, option, value, expected):
    write(scores, sample)
    assert option in run(LIKE, status=1).err
    assert not Path("out.csv").exists()
    run(LIKE, option, value)
    for heading, values in expected.items():
        assert_written(heading, values)


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ({"prob": P}, {"Class_2": P, "Class_1": 1 - P}),
        ({"prob": P}, {"0": 1 - P, "1": P}),
        ({"True": P, "False": 1 - P}, {"prob_0": 1 - P, "prob_1": P}),
        ({"prob_0": P / 2, "prob_1": P / 2, "prob_2": 1 - P}, {"c2": 1 - P, "c0": P / 2, "c1": P / 2}),
    ],
)
def test_numbered_columns_count_the_classes(run, scores, expected):
    write(scores, {**dict.fromkeys(expected, 0), "Usage": "Public"})
    run(LIKE)
    assert set(written()["Usage"]) == {"Public"}
    for heading, values in expected.items():
        assert_written(heading, values)


def test_a_store_takes_the_positive_class_from_the_option(run):
    write({"cat": P, "dog": 1 - P}, {"target": 0.5})
    run("import store net.csv")
    run("predict store --like sample.csv --positive-class cat -o out.csv")
    assert_written("target", P)


def save_recipe(classes, **fields):
    plain = {"weights": [1], "pooling": "prob", "temperature": 1, "offsets": [0, 0], "scores": {}}
    ed.Recipe(members=["net"], classes=classes, fit="val", **plain, **fields).save("r.json")


def test_a_recipe_remembers_the_positive_class(run):
    write({"dog": 1 - P, "cat": P}, {"target": 0.5})
    save_recipe(["cat", "dog"], positive_class="cat", positive_source="option")
    run(f"{LIKE} --recipe r.json")
    assert_written("target", P)


def test_an_older_recipe_keeps_the_second_class_unless_its_names_contradict_that(run):
    write({"cat": 1 - P, "dog": P}, {"target": 0.5})
    save_recipe(["cat", "dog"])
    assert "positive_class" not in json.loads(Path("r.json").read_bytes())
    assert "--positive-class" in run(f"{LIKE} --recipe r.json").err
    assert_written("target", P)
    write({"True": P, "False": 1 - P}, {"target": 0.5})
    save_recipe(["True", "False"])
    assert "--positive-class" in run(f"{LIKE} --recipe r.json", status=1).err


@pytest.mark.parametrize(
    "options", ["--probability nope", "--probability id", "--top-class target --keep target"]
)
def test_options_must_name_distinct_columns_beside_the_ids(run, options):
    write({"prob": P}, {"target": 0.5})
    run(f"{LIKE} {options}", status=1)
    assert not Path("out.csv").exists()
