"""A recipe's file is checked field by field, and written whole or not at all."""

import json
import re
import resource
from pathlib import Path

import numpy as np
import pytest
from scipy.special import softmax

import ensemble_diag as ed
from ensemble_diag.recipes import files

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


def by_the_format_page(content, scores):
    """Serve a cascade of stacks from its file, one example at a time, as docs/recipe-format.md describes."""

    def q_of(parts, members, row):
        p, mixture = softmax([scores[name][row] for name in members], axis=1), 0
        for part in parts:
            weights, floor = np.array(part["weights"]), part["floor"]
            pool = np.log(np.maximum(weights @ p, floor))
            if part["pooling"] == "logit":
                pool = weights @ np.log(np.maximum(p, floor))
            z = part["power"] * pool + part["bias"] + part["roots"] @ np.sqrt(p)
            z += part["logs"] @ np.log(0.999 * p + 0.001 / p.shape[1])
            if part["crossed"]:
                z += part["crossed"] @ np.sqrt(p).ravel()
            mixture += part["share"] * softmax(z)
        return softmax(np.log(mixture) / content["temperature"] + content["offsets"])

    regrets = content["cascade"]["regrets"]
    for row in range(len(scores[content["members"][0]])):
        so_far = []
        for stage in content["cascade"]["stages"][:-1]:
            so_far += stage["members"]
            q = q_of([stage["part"]], so_far, row)
            b, a = np.maximum(np.sort(q @ regrets)[:2] if regrets else np.sort(q)[-2:], 1e-30)
            if np.log(a / b) >= stage["margin"]:
                break
        else:
            q = q_of(content["parts"], content["members"], row)
        yield q


@pytest.mark.parametrize("name", ["threshold", "costs"])
def test_the_golden_cascades_decide_as_they_always_did_and_as_the_page_says(name):
    path = GOLDEN.with_name(f"{name}.json")
    recipe, expected = (
        ed.Recipe.load(path),
        json.loads(GOLDEN.with_name(f"{name}-expected.json").read_bytes()),
    )
    scores = {member: np.array(rows) for member, rows in expected.pop("scores").items()}
    models = {member: rows.__getitem__ for member, rows in scores.items()}
    expected = {"prediction_set" if key == "set" else key: values for key, values in expected.items()}
    found = recipe.run(models, np.arange(len(expected["label"])), outputs=list(expected))
    probabilities = expected.pop("probabilities")
    np.testing.assert_allclose(found.pop("probabilities"), probabilities, atol=1e-6)
    assert {output: values.tolist() for output, values in found.items()} == expected
    assert len(set(expected["stage"])) > 1
    by_hand = list(by_the_format_page(json.loads(path.read_bytes()), scores))
    np.testing.assert_allclose(by_hand, probabilities, atol=1e-6)


def test_the_format_page_names_every_key_that_is_written():
    def keys(value):
        if isinstance(value, list):
            return {key for each in value for key in keys(each)}
        if not isinstance(value, dict):
            return set()
        inner = [each for key, each in value.items() if key not in ("scores", "readings")]
        return {*value, *keys([*inner, *value.get("readings", {}).values()])}

    saved = [ed.Recipe.load(GOLDEN.with_name(f"{name}.json")).to_json() for name in ("threshold", "costs")]
    page = (Path(__file__).parents[2] / "docs" / "recipe-format.md").read_text(encoding="utf-8")
    quoted = set(re.findall(r"\w+", " ".join(re.findall(r"`+([^`]+)`+", page))))
    assert {*files.OPTIONAL, *keys([*map(json.loads, saved)])} - quoted == set()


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
