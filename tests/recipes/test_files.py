"""A recipe's file is checked field by field, and written whole or not at all."""

import json
import resource
from pathlib import Path

import pytest

import ensemble_diag as ed

GOLDEN = Path(__file__).parents[1] / "golden" / "recipe-2" / "recipe.json"
READING = {"kind": "probs", "columns": "all", "rescaled": False, "log_floor": -30, "row_total": None}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"temperature": "0.8"}, "temperature must be .*a number.*'0.8'"),
        ({"temperature": 1e-320}, "temperature must be"),
        ({"temperature": True}, "temperature must be"),
        ({"tau": None}, "tau must be .* null"),
        ({"tau": float("nan")}, "tau must be"),
        ({"tau": 10**400}, "tau must be"),
        ({"weights": [1, "2", 3]}, r"weights\[1\] must be"),
        ({"weights": [1, [2], 3]}, r"weights\[1\] must be"),
        ({"weights": [1e308] * 3}, r"weights\[0\] must be"),
        ({"members": "abc"}, "members must be a list"),
        ({"classes": [0, 1]}, r"classes\[0\] must be text"),
        ({"log_prior_ratio": [0, None]}, r"log_prior_ratio\[1\] must be"),
        ({"fit": None}, "fit must be text"),
        ({"version": "2"}, "its version is '2'"),
        ({"version": 0}, "its version is 0"),
        ({"labels": ["1"]}, "labels must be null, or a text for each class"),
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
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], GOLDEN.read_bytes())
