"""The opening, the saved recipe and the page's code agree with one another and with `compare`."""

import re
from pathlib import Path

import numpy as np
import pytest

import ensemble_diag as ed
from ensemble_diag.reporting import recommendation
from tests.blending.test_stack import missed_or_false, skewed, unlike
from tests.cli.conftest import files, run, zoo  # noqa: F401
from tests.reporting.consistency import check_against_compare, check_consistent
from tests.reporting.pages import Page
from tests.reporting.stores import noisy, store_of


def one_good(examples, seed, position=1, noise=4):
    logits, labels = noisy(3, noise, examples=examples, seed=seed, strength=1.2)
    logits[position] = noisy(1, 0, examples=examples, seed=seed, strength=1.2)[0][0]
    return logits, labels


def leaky(seed, has_leak):
    logits, labels = noisy(5, 2, seed=seed, examples=600, strength=1.5)
    logits[3] += has_leak * 30 * np.eye(4)[labels]
    return logits, labels


@pytest.fixture(autouse=True)
def in_its_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("make", "opening"),
    [(unlike, "Use a stack"), (one_good, "Blending shows no clear gain here, so use “model1” alone")],
    ids=["stack", "single"],
)
def test_the_opening_the_file_and_the_code_agree(read, make, opening):
    (store := store_of(val=make(1200, 1), test=make(1000, 2))).save("zoo")
    page = read("zoo", "recipe", "models", recipe="it's mine.json")
    assert page.headline("recipe").startswith(opening)
    check_consistent(page)
    check_against_compare(page, store)
    saved = Path("it's mine.json").read_text(encoding="utf-8")
    assert page.downloads()["it's mine.json"] == saved == ed.select("zoo").to_json()

    Path("new").mkdir()
    new = dict(zip(store.models.index, make(50, 3)[0], strict=True))
    for name in page.recipe().members:
        np.save(f"new/{name}.npy", new[name])
    Path("new/unused.csv").write_text("This is not read.", encoding="utf-8")
    np.testing.assert_allclose(page.run()["probabilities"], page.recipe().apply(new), atol=1e-6)
    assert Path("it's mine.json").read_text(encoding="utf-8") == saved


def test_the_gain_under_a_target_prior_is_that_of_compare(long_tailed):
    page, store, _ = long_tailed
    check_consistent(page)
    check_against_compare(page, store)


def test_a_recipe_that_loses_on_the_scored_split_is_not_recommended(read):
    page = read(store_of(val=one_good(600, 1, 0), test=one_good(600, 2, 2)), "recipe", "models")
    assert page.headline("recipe").startswith("Do not ship yet")
    assert page.table("recipe")["best single model"][0].endswith("model0")  # It was chosen on val.
    check_consistent(page)


def test_a_loss_on_another_split_is_said_at_the_top(read):
    store = store_of(val=one_good(600, 1), test=one_good(600, 2), fog=one_good(600, 3, 0))
    page = read(store, "recipe", "shift")
    [warning] = page.warnings()
    assert warning.startswith("On “fog” the recipe is worse than the plain average")
    gap = ed.compare(store, page.recipe(), splits="fog", metrics="nll")["difference"]
    assert page.numbers("recipe", "worse than the plain average by", 1) == pytest.approx(
        [gap.sel(baseline="plain average").item()], abs=6e-4
    )
    assert "loses to a simpler choice on “fog”" in page.headline("shift")


def test_a_blend_that_trails_one_model_is_not_presented_as_a_gain(read):
    """The members are equally noisy on val. On test, the one that led there has no noise."""
    val, (logits, labels) = noisy(3, 0.7, examples=300, seed=1), noisy(3, 0.7, examples=200)
    best = int(read(store_of(val=val), "recipe").recipe().rivals[0]["members"][0][-1])
    logits[best] = noisy(1, 0, examples=200)[0][0]
    page = read(store_of(val=val, test=(logits, labels)), "recipe", "models")
    assert page.headline("recipe").startswith("Blending shows no gain")
    assert "may have been lucky" in page.says("recipe")
    check_consistent(page)


def test_a_recipe_is_not_credited_with_what_it_has_memorised(read):
    """Among many useless models, a blend beats chance only on the examples that chose it."""
    rng = np.random.default_rng(0)
    page = read(store_of(test=(rng.normal(0, 3, (100, 100, 2)), rng.integers(2, size=100))), "recipe")
    assert page.numbers("recipe", "NLL is", 1)[0] > np.log(2) - 0.02


@pytest.mark.parametrize("splits", [["val"], ["val", "test"]])
@pytest.mark.parametrize("keep", [False, True])
def test_a_suspected_leak_is_the_first_thing_said(read, splits, keep):
    store = store_of({name: leaky(seed, name == "val") for seed, name in enumerate(splits)})
    with pytest.warns(UserWarning, match="“model3” may have a leak"):
        page = read(store, "recipe", keep_suspects=keep)
    assert re.match(r"\s*<p class=.warning leak.>“model3” may have a leak", page.markup.split("<main>")[1])
    assert ("model3" in page.recipe().members) == keep == ("keep_suspects" not in page.warnings()[0])


def test_a_model_that_leads_on_both_splits_is_kept(read):
    with pytest.warns(UserWarning, match="may have a leak"):
        page = read(store_of(val=leaky(0, True), test=leaky(1, True)), "recipe")
    assert "model3" in page.recipe().members


def test_the_cascade_is_that_of_the_recipe(read, monkeypatch):
    store = store_of(val=noisy(4, examples=600, seed=1), test=noisy(4, examples=2000))
    page = read(store, "recipe")
    cascade = page.recipe().with_cascade(store).cascade
    assert page.numbers("recipe", "it runs", 1) == pytest.approx([cascade["mean_cost"]], abs=0.006)
    assert page.numbers("recipe", "changes", 1) == pytest.approx([100 * cascade["changed"]], abs=0.06)

    monkeypatch.setattr(recommendation, "_MANY_EXAMPLES", 1500)
    sampled = read(store, "recipe")
    assert "1,500 examples of “test”" in sampled.says("recipe")
    assert sampled.numbers("recipe", "it runs", 1) == pytest.approx([cascade["mean_cost"]], abs=0.3)


@pytest.mark.usefixtures("files", "no_figures")
def test_the_command_saves_the_recipe_that_the_page_offers(run):  # noqa: F811
    outcome = run("report erm-seed*.npy --labels labels.npy --metric f1 --recipe mine.json --no-ids")
    assert outcome.words == "Wrote report.html and mine.json"
    page = Page(Path("report.html"))
    assert page.downloads()["mine.json"] == Path("mine.json").read_text(encoding="utf-8")
    assert "f1" in page.recipe().scores
    assert "names no example" in page.text


def test_a_users_metric_and_costs(read):
    own = ed.Metric(missed_or_false, higher_is_better=False, name="price")
    store = store_of(val=skewed(600, 1), test=skewed(600, 2), meta={"ms": [1, 1, 50]})
    page = read(store, metric=own, cost="ms")
    probs = page.recipe().predict_proba(store, split="test").values
    expected = [page.recipe().scores.loc["recipe", "price"], missed_or_false(skewed(600, 2)[1], probs)]
    assert page.numbers("recipe", "price is", 2) == pytest.approx(expected, abs=6e-4)
    assert "not meant to be" in page.headline("calibration")
    assert "at a cost of" in page.says("size")


def test_a_recipe_that_cannot_be_made_or_saved_is_refused_at_once(read):
    with pytest.raises(ValueError, match=r"No recipe can be made\. This needs labels"):
        read(store_of(test=(noisy(2)[0], None)), recipe="ship.json")
    with pytest.raises(ValueError, match=r"recipe's path .* must end in \.json"):
        read(store_of(test=noisy(2)), recipe="ship.html")
    assert not list(Path().iterdir())
