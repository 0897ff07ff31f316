"""`leaderboard` and `contributions`."""

from itertools import combinations, permutations

import numpy as np
import pytest
import xarray as xr
from scipy import stats

import ensemble_diag as ed
from benchmarks import intervals
from ensemble_diag.analysis import ranking
from ensemble_diag.analysis.inference import holm
from tests import twin
from tests.zoos import assert_close, correlated

LOGITS, LABELS = correlated(6, 500, 4)
LOGITS[4:] += np.random.default_rng(1).normal(0, 1.5, LOGITS[4:].shape).astype(np.float32)


@pytest.fixture(scope="module")
def store():
    meta = {"net": list("aabbcc"), "seed": [0, 1] * 3}
    return ed.LogitStore.from_arrays(LOGITS, LABELS, models=list("uvwxyz"), meta=meta)


def losses(model):
    return twin.per_example(twin.pool(LOGITS[[model]], [1], "logit"), LABELS)["nll"]


@pytest.mark.parametrize("metric", ["nll", "accuracy", "f1", "ece"])
def test_the_leaders_p_values_are_those_of_compare_adjusted_over_all_pairs(store, metric):
    board = ed.leaderboard(store, metric=metric, n_boot=50).isel(split=0)
    alone = [[model] for model in range(6)]
    scores = ed.evaluate(store, alone, metrics=metric, poolings="logit")[metric].values.ravel()
    costs = scores if metric in ("nll", "ece") else -scores
    table = [
        ed.compare(store, alone, baseline=each, metrics=metric, n_boot=50).p_value.values.ravel()
        for each in alone
    ]
    adjusted, pairs = np.ones((6, 6)), np.triu_indices(6, 1)
    adjusted[pairs] = adjusted.T[pairs] = holm(np.array(table)[pairs])
    assert board["group"].values.tolist() == list("uvwxyz")
    assert_close(board["score"], scores)
    assert_close(board["difference"], scores - scores[costs.argmin()])
    assert board["rank"].values.tolist() == stats.rankdata(costs.round(9), "min").tolist()
    assert_close(board["p_value"], adjusted[costs.argmin()])
    assert (board["tied"] == (board["p_value"] >= 0.05)).all()
    assert not board["seed_noise"].any()


def test_a_scores_interval(store):
    board = ed.leaderboard(store).sel(split="test", group="u")
    assert_close(board["ci_high"] - board["score"], 1.959964 * losses(0).std() / np.sqrt(500))
    rate = ed.leaderboard(store, metric="accuracy").sel(split="test", group="u")
    wilson = stats.binomtest(round(500 * rate["score"].item()), 500).proportion_ci(method="wilson")
    assert_close([rate["ci_low"], rate["ci_high"]], wilson)


def test_means_over_seeds_take_the_form_of_hillis(store):
    board = ed.leaderboard(store, by="net").isel(split=0)
    families = np.array([losses(model) for model in range(6)]).reshape(3, 2, -1)
    centred = families - families.mean(1, keepdims=True)
    spread, noise = (centred.mean(2) ** 2).sum(1) / 2, centred.var(2).sum(1) / 500 / 2
    p_values = {}
    for pair in map(list, combinations(range(3), 2)):
        gaps = np.subtract(*families[pair].mean(1))
        variance = spread[pair].sum() + max(0, gaps.var() / 500 - noise[pair].sum())
        p_values[tuple(pair)] = 2 * stats.t.sf(
            abs(gaps.mean()) / np.sqrt(variance), variance**2 / np.sum(spread[pair] ** 2)
        )
    adjusted, leader = (
        dict(zip(p_values, holm(np.array([*p_values.values()])), strict=True)),
        families.mean((1, 2)).argmin(),
    )
    assert board["group"].values.tolist() == list("abc")
    assert board["seed_noise"].all()
    assert_close(board["p_value"], [adjusted.get(tuple(sorted((leader, row))), 1) for row in range(3)])


@pytest.mark.slow
def test_equal_families_are_seldom_told_apart_and_a_worse_one_is():
    assert max(intervals.losers(60, 0.05).values()) < 0.12
    assert min(intervals.losers(15, 0.05, handicap=1.6).values()) > 0.85


def test_what_cannot_be_scored_is_not_ranked(store, tmp_path):
    more = ed.LogitStore.from_arrays(LOGITS, LABELS)
    more.add("model0", LOGITS[0], split="bare")
    more.add("model1", LOGITS[1], labels=LABELS, split="few")
    with pytest.warns(UserWarning, match="lacks"):
        board = ed.leaderboard(more)
    assert board["tied"].sum("group").sel(split=["bare", "few"]).values.tolist() == [0, 1]
    assert board["rank"].sel(split="few").fillna(0).values.tolist() == [0, 1, 0, 0, 0, 0]
    board.to_netcdf(tmp_path / "board.nc")
    xr.testing.assert_identical(xr.load_dataset(tmp_path / "board.nc"), board)
    votes = ed.leaderboard(
        store, {"all": list("uvwxyz"), "weak": list("yz")}, metric="accuracy", pooling="vote"
    )
    assert votes["tied"].values.tolist() == [[True, False]]


def gain(members, weights, metric, pooling):
    members = sorted(members)
    logits, weights = (LOGITS[members], weights[members]) if members else (0 * LOGITS[:1], [1])
    value = twin.metrics(twin.pool(logits[:, :150], weights, pooling), LABELS[:150])[metric]
    return -value if metric == "nll" else value


@pytest.mark.parametrize(("metric", "pooling"), [("nll", "logit"), ("f1", "prob"), ("nll", "median")])
def test_contributions_match_their_definitions(metric, pooling):
    weights, everyone = np.array([1.0, 3, 1, 2]), set(range(4))
    store = ed.LogitStore.from_arrays(LOGITS[:4, :150], LABELS[:150])
    found = ed.contributions(
        store, dict(zip(store.models.index, weights, strict=True)), metric=metric, pooling=pooling
    )
    gains = {
        frozenset(some): gain(some, weights, metric, pooling)
        for size in range(5)
        for some in combinations(range(4), size)
    }
    shapley = np.zeros(4)
    for order in permutations(range(4)):
        for turn, model in enumerate(order):
            shapley[model] += (gains[frozenset(order[: turn + 1])] - gains[frozenset(order[:turn])]) / 24
    assert_close(found["shapley"], shapley)
    assert_close(
        found["leave_one_out"],
        [gains[frozenset(everyone)] - gains[frozenset(everyone - {m})] for m in range(4)],
    )


def test_the_interval_of_a_contribution_is_that_of_compare(store):
    found = ed.contributions(store, shapley=False).sel(model="z")
    expected = ed.compare(store, [list("uvwxy")], baseline=list("uvwxyz"), metrics="nll")
    assert_close(
        [found["ci_low"].item(), found["ci_high"].item()],
        [expected["ci_low"].item(), expected["ci_high"].item()],
    )
    assert "shapley" not in found


def test_a_lone_model_and_a_twin(store):
    alone = ed.contributions(store, "u")
    assert_close([alone["shapley"].item(), alone["leave_one_out"].item()], np.log(4) - losses(0).mean())
    twins = ed.LogitStore.from_arrays(LOGITS[[0, 1, 2, 0]], LABELS)
    assert_close(*ed.contributions(twins)["shapley"].values[0, [0, 3]])


def test_sampled_values_add_up_and_are_near_the_exact_ones(monkeypatch):
    logits, labels = correlated(13, 200, 4)
    logits[:3] *= 3
    store = ed.LogitStore.from_arrays(logits, labels)
    sampled = ed.contributions(store)
    monkeypatch.setattr(ranking, "_MAX_EXACT_MEMBERS", 13)
    exact = ed.contributions(store)
    assert (sampled.attrs["shapley"], exact.attrs["shapley"]) == ("the mean of 325 orders", "exact")
    assert_close(sampled["shapley"].sum(), exact["shapley"].sum())
    assert abs(sampled["shapley"] - exact["shapley"]).max() < 0.15 * exact["shapley"].std()


def test_too_many_members_are_refused_with_a_way_out():
    store = ed.LogitStore.from_arrays(*correlated(201, 8, 2), kind="logits")
    with pytest.raises(ValueError, match="shapley=False"):
        ed.contributions(store)
    assert ed.contributions(store, shapley=False)["leave_one_out"].notnull().all()


COUNTS = np.array([500, 120, 40, 5])


@pytest.fixture(scope="module")
def skewed():
    store = ed.LogitStore.from_arrays(LOGITS[:3], LABELS)
    store.train_counts = COUNTS
    store.annotate("test", site=np.where(np.arange(500) % 3, "north", "south"), rank=np.arange(500) % 2)
    return store


@pytest.mark.parametrize(
    ("per", "metric", "tau"),
    [(None, "nll", 1), ("class", "accuracy", 0), ("frequency", "nll", 0.5), ("site", "f1", 1)],
)
def test_a_leaderboard_has_the_scores_of_evaluate(skewed, per, metric, tau):
    board = ed.leaderboard(skewed, metric=metric, per=per, tau=tau)
    scores = ed.evaluate(skewed, [[0], [1], [2]], metrics=metric, poolings="logit", per=per, tau=tau)
    assert_close(board["score"].squeeze(), scores[metric].squeeze().T)
    assert board.attrs.get("tau", 0) == tau
    ranks = ed.summary(board)["rank"].to_numpy().reshape(-1, 3)
    assert (np.diff(ranks) >= 0).all()


def test_a_breakdown_is_the_analysis_of_those_examples_alone(skewed):
    south = ed.LogitStore.from_arrays(LOGITS[:3, ::3], LABELS[::3])
    for analysis in (ed.leaderboard, ed.contributions):
        found = analysis(skewed, per="site").sel(site="south", drop=True)
        xr.testing.assert_allclose(found, analysis(south), atol=1e-5)
    assert "example_rank" in ed.leaderboard(skewed, per="rank").dims


def test_a_class_without_examples_is_not_ranked():
    store = ed.LogitStore.from_arrays(LOGITS[:2], np.minimum(LABELS, 2), label_base=0)
    assert ed.leaderboard(store, per="class")["rank"].count("group").values.tolist() == [[2, 2, 2, 0]]


@pytest.mark.parametrize(("metric", "pooling"), [("nll", "prob"), ("accuracy", "vote")])
def test_adjusted_contributions_add_up_to_the_gain_over_the_uniform_prediction(skewed, metric, pooling):
    for members in ([0, 1, 2], [0]):
        found = ed.contributions(skewed, members, metric=metric, pooling=pooling, tau=1)
        whole = ed.evaluate(skewed, [members], metrics=metric, poolings=pooling, tau=1)[metric].item()
        gain = np.log(4) - whole if metric == "nll" else whole - np.mean(LABELS == 0)
        assert_close(found["shapley"].sum(), gain)
    assert_close(found["leave_one_out"], gain)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"per": "example"}, "per="),
        ({"per": "class", "metric": "f1"}, "per="),
        ({"frequency": "thresholds"}, "frequency="),
        ({"tau": "1"}, "tau="),
    ],
)
def test_options_without_a_meaning_are_refused(skewed, options, named):
    with pytest.raises(ValueError, match=named):
        ed.leaderboard(skewed, **options)
