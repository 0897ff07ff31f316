"""A recipe's file is checked field by field, and written whole or not at all."""

import json
import resource
from pathlib import Path

import numpy as np
import pytest

import ensemble_diag as ed

GOLDEN = Path(__file__).parents[1] / "golden" / "recipe-3" / "recipe.json"
READING = {"kind": "probs", "columns": "all", "rescaled": False, "log_floor": -30, "row_total": None}
READING |= {"normalized": None, "masks": False}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"temperature": "0.8"}, "temperature must be .*a number.*'0.8'"),
        ({"temperature": 1e-320}, "temperature must be"),
        ({"temperature": True}, "temperature must be"),
        ({"offsets": [0, 0, float("nan")]}, r"offsets\[2\] must be"),
        ({"offsets": [0, 0, 10**400]}, r"offsets\[2\] must be"),
        ({"offsets": [0, 0]}, "offsets must be one number for each"),
        ({"class_mix": [0.5, 0.4, 0]}, "class_mix must be .*summing to 1"),
        ({"class_mix": None, "class_mix_examples": 10}, "class_mix_examples must be null"),
        ({"class_mix_examples": 0}, "class_mix_examples must be"),
        ({"version": 2}, "has no 'tau'"),
        ({"version": 2, "tau": float("nan"), "log_prior_ratio": [0, 0, 0]}, "tau must be"),
        ({"weights": [1, "2", 3]}, r"weights\[1\] must be"),
        ({"weights": [1, [2], 3]}, r"weights\[1\] must be"),
        ({"weights": [1e308] * 3}, r"weights\[0\] must be"),
        ({"members": "abc"}, "members must be a list"),
        ({"classes": [0, 1]}, r"classes\[0\] must be text"),
        ({"version": 2, "tau": 1, "log_prior_ratio": [0, None]}, r"log_prior_ratio\[1\] must be"),
        ({"fit": None}, "fit must be text"),
        ({"version": "2"}, "its version is '2'"),
        ({"version": 0}, "its version is 0"),
        ({"label_type": "bool"}, "label_type must be null"),
        ({"labels": ["1"]}, "labels must be"),
        ({"scores": {"recipe": {"nll": "0.4"}}}, r"scores\['recipe'\]\['nll'\] must be"),
        ({"scores": {"recipe": {"nll": 10**400}}}, r"scores\['recipe'\]\['nll'\] must be"),
        ({"readings": {"forrest": READING}}, "readings must be those of its members.*'forrest'"),
        ({"readings": {"forest": READING | {"kind": "auto"}}}, r"readings\['forest'\].kind must be one of"),
        ({"readings": {"forest": READING | {"log_floor": 1e-12}}}, r"\.log_floor must be a negative number"),
        ({"readings": {"forest": {"kind": "probs"}}}, "has no 'columns'"),
    ],
)
def test_a_faulty_field_is_named(tmp_path, change, message):
    (tmp_path / "r.json").write_text(json.dumps(json.loads(GOLDEN.read_bytes()) | change))
    with pytest.raises(ValueError, match=rf"r\.json cannot be read as a recipe: .*{message}"):
        ed.Recipe.load(tmp_path / "r.json")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
        pytest.param('{"tau": 1, "tau": 2}', "'tau' twice", id="repeated"),
    ],
)
def test_faulty_json_is_refused(tmp_path, text, message):
    (tmp_path / "r.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        ed.Recipe.load(tmp_path / "r.json")


def test_the_golden_recipe_of_format_3_predicts_what_it_always_did():
    recipe, expected = ed.Recipe.load(GOLDEN), json.loads(GOLDEN.with_name("expected.json").read_bytes())
    np.testing.assert_allclose(recipe.apply(expected["scores"]), expected["probabilities"], rtol=1e-5)
    assert recipe.predict_set(expected["scores"]).tolist() == expected["sets"]
    assert recipe.answers(expected["scores"]).tolist() == expected["answers"]


def test_a_save_that_fails_leaves_the_earlier_file(tmp_path):
    path, recipe, limits = (
        tmp_path / "r.json",
        ed.Recipe.load(GOLDEN),
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    recipe.save(path)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(OSError, match=str(path)):
            recipe.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], recipe.to_json().encode())


@pytest.mark.parametrize(("note", "is_void"), [("", False), ("Its classes are moved to the target's.", True)])
def test_an_old_guarantee_is_kept_unless_a_prior_was_ignored(note, is_void):
    content = json.loads((Path(__file__).parents[1] / "golden/recipe-2/stack.json").read_text())
    sets = {"alpha": 0.1, "by_class": False, "thresholds": [0.2] * len(content["classes"]), "void": None}
    sets |= {"fit": "held", "n_examples": 100, "one_per_group": False}
    recipe = ed.Recipe.from_json(json.dumps(content | {"sets": sets, "note": note, "tau": 0}))
    assert bool(recipe.sets["void"]) == is_void
