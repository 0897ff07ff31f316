from itertools import combinations

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import entr, softmax

import ensemble_diag as ed
from tests import twin
from tests.analysis.results import add_split, all_nan, assert_survives_netcdf, half_as_many, resnets
from tests.zoos import Zoo, assert_close, correlated, zoos

PAIRWISE = ["disagreement", "q_statistic", "correlation", "double_fault", "kappa"]
LABEL_FREE = ["disagreement", "mutual_information"]
LOGITS, LABELS = correlated(6, 150, 5)


@pytest.fixture
def store():
    meta = {"net": list("aaabbb"), "seed": [0, 1, 2] * 2}
    return ed.LogitStore.from_arrays(LOGITS, LABELS, meta=meta, train_counts=[5, 500, 50, 200, 10])


def of_pair(first, second, labels):
    one, two = first == labels, second == labels
    a, b, c, d = (np.mean(cell) for cell in (one & two, one & ~two, ~one & two, ~one & ~two))
    return {
        "disagreement": np.mean(first != second),
        "q_statistic": twin.ratio(a * d - b * c, a * d + b * c),
        "correlation": twin.ratio(a * d - b * c, np.sqrt((a + b) * (c + d) * (a + c) * (b + d))),
        "double_fault": d,
        "kappa": twin.ratio(2 * (a * d - b * c), (a + b) * (b + d) + (a + c) * (c + d)),
    }


def mean_of_defined(values):
    defined = [value for value in values if not np.isnan(value)]
    return twin.ratio(sum(defined), len(defined))


def measures(zoo, rows=slice(None)):
    logits, labels, weights = zoo.logits[:, rows].astype(float), zoo.labels[rows], zoo.weights
    guesses, probs = logits.argmax(-1), softmax(logits, -1)
    members = guesses if (weights % 1).any() else np.repeat(guesses, weights.astype(int), 0)
    pairs = [of_pair(*pair, labels) for pair in combinations(members, 2)]
    found = {name: mean_of_defined([pair[name] for pair in pairs]) for name in PAIRWISE}
    excess = entr(np.average(probs, 0, weights)) - np.average(entr(probs), 0, weights)
    single = np.average(np.mean(guesses != labels, 1), weights=weights)
    return found | {
        "mutual_information": excess.sum(-1).mean(),
        "improvement_rate": twin.ratio(single - np.mean(twin.vote(logits, weights) != labels), single),
        "disagreement_error_ratio": twin.ratio((1 - 1 / len(members)) * found["disagreement"], single),
    }


@half_as_many
@given(zoos(), st.sampled_from([None, "class", "example"]))
def test_measures_match_the_twin(zoo, per):
    result = ed.diversity(zoo.store(), zoo.ensemble(), per=per).isel(split=0, ensemble=0)
    cells = {None: 0 * zoo.labels, "class": zoo.labels, "example": np.arange(len(zoo.labels))}[per]
    overall, by_cell = measures(zoo), {cell: measures(zoo, cells == cell) for cell in {cells[0], cells[-1]}}
    assert set(result.data_vars) == set(overall)
    for name, got in result.items():
        if per in got.dims:
            assert_close(got[list(by_cell)], [found[name] for found in by_cell.values()], name)
            assert np.isnan(np.delete(got.values, cells)).all()
        else:
            assert per != "class"
            assert_close(got, overall[name], name)


@half_as_many
@given(zoos())
def test_two_measures_need_no_labels(zoo):
    result = ed.diversity(ed.LogitStore.from_arrays(zoo.logits, kind="logits"), zoo.ensemble())
    expected = measures(zoo)
    assert all_nan(result.drop_vars(LABEL_FREE))
    for name in LABEL_FREE:
        assert_close(result[name], expected[name], name)


def test_real_models(data):
    result = ed.diversity(resnets(data)).sel(split=["test", "cifar10.1"], ensemble="all")
    expected = {
        "disagreement": [0.061510, 0.128748],
        "mutual_information": [0.044620, 0.087737],
        "q_statistic": [0.965319, 0.944550],
        "correlation": [0.594385, 0.631135],
        "double_fault": [0.043570, 0.112618],
        "kappa": [0.594159, 0.630863],
        "improvement_rate": [0.174050, 0.149970],
        "disagreement_error_ratio": [0.703172, 0.631937],
    }
    for name, values in expected.items():
        assert_close(result[name], values, name)


def test_frequency_groups_average_their_classes(store):
    result, zoo = ed.diversity(store, [range(6)], per="frequency"), Zoo(LOGITS, LABELS, np.ones(6))
    by_class = [measures(zoo, zoo.labels == label) for label in range(5)]
    for name, got in result.items():
        expected = [mean_of_defined([by_class[c][name] for c in group]) for group in ([1, 3], [2, 4], [0])]
        assert_close(got[0, 0], expected, name)


@pytest.mark.parametrize("measure", PAIRWISE)
def test_pairwise_holds_every_pair(store, measure):
    guesses = LOGITS.argmax(-1)
    for rows, got in (
        (slice(None), ed.pairwise(store, measure=measure)[measure][0]),
        (np.equal(LABELS, 2), ed.pairwise(store, measure=measure, per="class")[measure][0, ..., 2]),
    ):
        some = guesses[:, rows]
        assert_close(got, [[of_pair(one, two, LABELS[rows])[measure] for two in some] for one in some])


def test_little_memory_gives_the_same_numbers():
    store = ed.LogitStore.from_arrays(*correlated(7, 2000, 4))
    for analysis in (ed.diversity, ed.pairwise):
        small = analysis(store, per="example", memory="1MB")
        xr.testing.assert_allclose(small, analysis(store, per="example"))


@pytest.mark.parametrize("per", [None, "class", "example", "frequency"])
def test_missing_labels_and_models(store, per, tmp_path):
    add_split(store, "new", LOGITS[:, :40])
    add_split(store, "some", LOGITS[:4], LABELS)
    with pytest.warns(UserWarning, match="split 'some' lacks"):
        result, pairs = ed.diversity(store, per=per), ed.pairwise(store, per=per)
    new, first = result.sel(split="new"), result.isel(ensemble=0)
    assert all_nan(new.drop_vars(LABEL_FREE))
    assert all_nan(new[LABEL_FREE]) == (per in ("class", "frequency"))
    assert all_nan(result.sel(split="some").isel(ensemble=[1, 2]))
    xr.testing.assert_allclose(first.sel(split="some", drop=True), first.sel(split="test", drop=True))
    some = pairs["disagreement"].sel(split="some")
    assert some[4:].isnull().all()
    assert_close(some[:4, :4], pairs["disagreement"].sel(split="test")[:4, :4])
    assert_survives_netcdf(result, tmp_path)
    assert_survives_netcdf(pairs, tmp_path)


def test_an_unknown_measure_is_named(store):
    with pytest.raises(ValueError, match="Did you mean 'kappa'"):
        ed.pairwise(store, measure="kapa")


def test_a_size_curve(store):
    scores = ed.evaluate(store, ed.ensembles.subsets(store, range(1, 4), by="net"), metrics="nll")
    curve = ed.summary(scores, by=["net", "size"])
    pairs = [twin.evaluate(LOGITS[list(pair)], [1, 1], LABELS, "prob") for pair in combinations(range(3), 2)]
    assert_close(curve.loc[("test", "a", 2, "prob"), "nll"], np.mean([found["nll"] for found in pairs]))
    assert (np.diff(ed.summary(scores, by="size")["nll"].xs("prob", level="pooling")) < 0).all()


def test_the_trade_off_plane(store):
    ensembles = ed.ensembles.families(store) + ed.ensembles.heterogeneous(store, shuffles=3)
    plane = xr.merge(
        [ed.decompose(store, ensembles), ed.diversity(store, ensembles)], join="exact", compat="equals"
    )
    prob = plane.sel(split="test", pooling="prob")
    assert set(prob["net"].values) == {"a", "b", "mixed"}
    assert_close(prob["gap"], prob["dependency"])
    line = stats.linregress(prob["disagreement"], prob["dependency"])
    fit = ed.scatter_fit(plane, x="disagreement", y="dependency")
    assert_close(fit[["slope", "r2"]].to_dataarray()[:, 0, 0], [line.slope, line.rvalue**2])
