"""The opening, the saved recipe and the code say the same."""

from pathlib import Path

import numpy as np
import pytest

import ensemble_diag as ed
from tests.blending.test_stack import missed_or_false, skewed, unlike
from tests.cli.conftest import files, run, zoo  # noqa: F401
from tests.reporting.pages import Page
from tests.reporting.stores import noisy, store_of


def one_good(examples, seed):
    logits, labels = noisy(3, 8, examples=examples, seed=seed)
    logits[1] = noisy(1, 0, examples=examples, seed=seed)[0][0]
    return logits, labels


@pytest.fixture(autouse=True)
def in_its_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("make", "opening"),
    [
        (unlike, "Use a stack of all 4 models."),
        (
            lambda examples, seed: noisy(5, examples=examples, seed=seed),
            "Use the plain average of the logits of all 5",
        ),
        (one_good, "Use “model1” alone"),
    ],
    ids=["stack", "average", "single"],
)
@pytest.mark.filterwarnings("ignore:There is a likely leak in 'model1'")
def test_the_opening_the_file_and_the_code_agree(read, make, opening):
    store_of(val=make(1200, 1), test=make(1000, 2)).save("it's a zoo")
    page = read("it's a zoo", recipe="ship.json")
    assert page.headline("recipe").startswith(opening)
    saved = Path("ship.json").read_text(encoding="utf-8")
    assert ("likely leak" in saved) == (make is one_good)
    assert page.downloads()["ship.json"] == saved == ed.select("it's a zoo", method="stack").to_json()
    nll = -np.log(page.run()["probabilities"].values[np.arange(1000), make(1000, 2)[1]]).mean()
    assert f"{nll:.3f}" in page.text.split()[:250]

    read("it's a zoo", memory="20MB", n_jobs=1).run()
    assert Path("recipe.json").read_text(encoding="utf-8") == saved


def test_the_code_of_a_view_and_of_a_store_in_memory(read):
    (store := store_of(test=unlike(300, 1))).save("zoo")
    page = read(ed.open_store("zoo").sel(model=["model0", "model2"]))
    assert page.run()["recipe"].to_json() == page.downloads()["recipe.json"]
    assert "refitted on all of “test”" in page.says("recipe")

    page = read(store.sel(example=np.arange(300) < 200))
    Path("recipe.json").write_text(page.downloads()["recipe.json"], encoding="utf-8")
    scores = dict(zip(store.models.index, unlike(5, 3)[0], strict=True))
    np.testing.assert_array_equal(page.run()["predict"](scores), page.recipe().apply(scores))


@pytest.mark.usefixtures("files", "read")
def test_the_command_prints_code_for_its_own_files(run):  # noqa: F811
    run("report *-seed*.npy --labels labels.npy --pattern {loss}-seed{seed} --where loss=erm --no-ids")
    page = Page(Path("report.html"))
    assert page.run()["recipe"].to_json() == page.downloads()["recipe.json"]
    assert "names no example" in page.text
    outcome = run("report erm-seed*.npy --labels labels.npy --metric f1 --recipe mine.json")
    assert outcome.words == "Wrote report.html and mine.json"
    assert "f1" in Page(Path("report.html")).run()["recipe"].scores


def test_a_users_metric_and_costs(read):
    own = ed.Metric(missed_or_false, higher_is_better=False, name="price")
    store = store_of(val=skewed(1500, 1), test=skewed(1500, 2), meta={"ms": [1, 1, 50]})
    page = read(store, metric=own, cost="ms", recipe="ship.json")
    probs = page.run()["recipe"].predict_proba(store, split="test").values
    assert page.numbers("recipe", "gets price", 1) == pytest.approx(
        [missed_or_false(skewed(1500, 2)[1], probs)], abs=6e-4
    )
    assert "not meant to be" in page.headline("calibration")
    assert "at a cost of" in page.says("recipe")


def test_a_recipe_that_cannot_be_made_or_saved_is_refused_at_once(read):
    with pytest.raises(ValueError, match=r"No recipe can be made\. This needs labels"):
        read(store_of(test=(noisy(2)[0], None)), recipe="ship.json")
    with pytest.raises(ValueError, match=r"recipe's path .* must end in \.json"):
        read(store_of(test=noisy(2)), recipe="ship.html")
    assert not list(Path().iterdir())


def test_weak_copied_and_suspicious_models_are_pointed_out(read):
    def split(seed):
        logits, labels = noisy(7, 2, seed=seed, examples=1500)
        logits[1], logits[2] = logits[0] + 3, np.roll(logits[2], 1, axis=0)
        logits[3] += (seed == 1) * 30 * np.eye(4)[labels]
        return logits, labels

    with pytest.warns(UserWarning, match="chance"):
        store = store_of(
            val=split(1), test=split(2), models=["a", "twin", "shuffled", "leaky", "e", "f", "g"]
        )
    page = read(store)
    for words in (
        "“twin” is a copy of “a”",
        "“shuffled” is no more accurate than guessing",
        "“leaky” is suspiciously good on “val”",
    ):
        assert words in page.says("models")
    assert page.part("models-evidence").count('scope="row"') == 7
    assert "No model looks weak" in read(store_of(test=noisy(4))).says("models")


def test_ids_are_left_out_on_request_and_the_page_says_when_they_are_in(read):
    logits, labels = noisy(3, 3, examples=400)
    store = ed.LogitStore.from_arrays(logits, labels, example_ids=[f"scan-{row}" for row in range(400)])
    patients = [f"Mrs {row % 20}" for row in range(400)]
    store.annotate(
        "test", groups=patients, patient=patients, site=np.where(np.arange(400) % 2, "north", "south")
    )
    named, bare = read(store), read(store, example_ids=False)
    assert all(
        words in named.text for words in ("scan-", "By “patient”", "Mrs ", "holds the ids of some examples")
    )
    assert "By “groups”" not in named.text
    assert not any(words in bare.markup for words in ("scan-", "Mrs ", "holds the ids"))
    assert "By “site”" in bare.text
    assert "measurements, not guarantees" in bare.says("trust")


def test_what_can_be_answered(read):
    page = read(
        store_of(val=noisy(3, 2, seed=1, strength=1.5), test=noisy(3, 2, examples=6000, strength=1.5))
    )
    answered, limit = page.numbers("trust", "can answer", 2)
    assert 10 < answered < 100
    assert (
        page.numbers("trust", "answers, it errs on", 1)[0]
        < limit
        < page.numbers("trust", "example, it errs on", 1)[0]
    )
    aim, size, held = page.numbers("trust", "hold the true class")
    assert (size > 1, held) == (True, pytest.approx(aim, abs=2))
