"""Damaged probabilities are read right or refused, and honest logits pass without a word."""

import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from scipy.special import expit, log_softmax, softmax

from ensemble_diag import LogitStore
from tests.real_rows import A_FIRST, P_FIRST, assert_scores, probabilities
from tests.zoos import correlated

make = LogitStore.from_arrays
floors_allowed = pytest.mark.filterwarnings("ignore:Zero probabilities")


def test_a_probability_just_above_one(real):
    real.P[0].flat[real.P[0].argmax()] = 1.00001
    assert_scores(make([real.P[0]], real.Y), P_FIRST, within=2e-4)


@floors_allowed
@pytest.mark.parametrize("nudge", [-1e-5, 1 + 1e-5, -0.015, 1.015])
def test_one_column_just_outside_its_range(real, nudge):
    real.A[0, np.abs(real.A[0] - nudge).argmin()] = nudge
    assert_scores(make([real.A[0]], real.animal), A_FIRST, within=1e-4)


@pytest.mark.parametrize("kind", ["auto", "probs"])
@pytest.mark.parametrize("scale", [100, 255, 7, 1e6])
def test_probabilities_on_another_scale(real, scale, kind):
    assert_scores(make([scale * real.P[0]], real.Y, kind=kind), P_FIRST)


def test_one_column_of_percentages_is_read_once_it_is_declared(real):
    with pytest.raises(ValueError, match=r"ambiguous.*kind=.percent"):
        make([100 * real.A[0]], real.animal)
    with pytest.warns(UserWarning, match=r"log-odds.*kind=.percent"):
        make([np.array([2.5, 0.5, 3.1])], [1, 0, 1])
    with pytest.raises(ValueError, match=r"kind=.percent"):
        make([100 * real.A[0]], real.animal, kind="probs")
    assert_scores(make([100 * real.A[0]], real.animal, kind="percent"), A_FIRST)


def test_a_few_wild_rows_do_not_turn_probabilities_into_logits(real):
    real.P[0, 17, 0], real.A[0, 17] = 1.5, -0.3
    with pytest.raises(ValueError, match=r"look like probabilities, except in 1 of 200 rows \(first: row 17"):
        make([real.P[0]])
    with pytest.raises(ValueError, match=r"except in 1 of 200 rows.*row 17.*kind="):
        make([real.A[0]])


@pytest.mark.parametrize("scale", [1, 100])
@pytest.mark.parametrize("kind", ["auto", "probs"])
def test_rows_of_zeros_are_named_at_once(real, kind, scale):
    real.P[0, 5:9] = 0
    with pytest.raises(ValueError, match=r"4 of 200 rows.*row 5.*never predicted"):
        make([scale * real.P[0]], kind=kind)


DAMAGE = {
    "none": lambda p, rng: p,
    "float16": lambda p, rng: p.astype(np.float16).astype(float),
    **{f"{digits} digits": lambda p, rng, digits=digits: p.round(digits) for digits in (1, 2, 4)},
    "noise": lambda p, rng: p + rng.uniform(-1e-5, 1e-5, p.shape),
    "above one": lambda p, rng: np.where(p == p.max(), max(p.max(), (p.max() > 0.99) * 1.00001), p),
    "below zero": lambda p, rng: np.where(p == p.min(), min(p.min(), (p.min() < 0.01) * -1e-4 or 1), p),
}


@settings(max_examples=settings().max_examples * 10)
@given(
    seed=st.integers(0, 2**32),
    n_rows=st.sampled_from([1, 3, 12, 30, 200]),
    n_classes=st.sampled_from([1, 2, 3, 10, 100]),
    sharpness=st.sampled_from([0.1, 1, 4, 15]),
    damage=st.lists(st.sampled_from(list(DAMAGE)), min_size=1, max_size=2),
    scale=st.sampled_from([1, 1, 0.5, 3, 100, 100, 255, 1000]),
)
def test_damaged_probabilities_are_never_taken_for_logits_in_silence(
    seed, n_rows, n_classes, sharpness, damage, scale
):
    rng = np.random.default_rng(seed)
    logits = sharpness * rng.normal(size=(n_rows, n_classes))
    scores = expit(logits) if n_classes == 1 else softmax(logits, axis=1)
    for name in damage:
        scores = DAMAGE[name](scores, rng)
    # A few rows of an odd sum are valid logits, and a lone column on a small one is valid as it is.
    odd = scale not in (1, 100, 255) or not np.allclose(scores.sum(1), 1, atol=0.02)
    assume(scores.max() > 1e-3)  # or rounding has left nothing
    few = n_rows < 30 or np.ptp(scores.max(1)) < 1e-4
    if (few and n_classes > 1 and odd) or (n_classes == 1 and scale * scores.max() <= 1.02):
        scale = 1
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            store = make([scale * scores])
        except ValueError as error:
            assert "kind=" in str(error) or "never predicted" in str(error)  # noqa: PT017
            return
    if not any("kind=" in str(warning.message) for warning in caught):
        expected = np.hstack([1 - scores, scores]) if n_classes == 1 else scores
        expected = np.maximum(expected, 0)
        np.testing.assert_allclose(
            probabilities(store)[0], expected / expected.sum(1, keepdims=True), atol=1e-5
        )


HONEST = {
    "plain": lambda z: z,
    "shifted": lambda z: z + 50,
    "far shifted": lambda z: z + 1000,
    "shifted to zero": lambda z: z - z.min(),
    "each row shifted to zero": lambda z: z - z.min(1, keepdims=True),
    "each row topped at zero": lambda z: z - z.max(1, keepdims=True),
    "centred": lambda z: z - z.mean(1, keepdims=True),
    "rounded": np.round,
    "cut at zero": lambda z: np.maximum(z, 0),
    "rounded and cut": lambda z: np.maximum(z, 0).round(),
    "log-probabilities": lambda z: log_softmax(z, axis=1),
    "tiny": lambda z: z / 1000,
    "huge": lambda z: z * 1e9,
    "one class marked": lambda z: 4 * (z == z.max(1, keepdims=True)) + 1.0,
}


@pytest.mark.parametrize("n_classes", [2, 3, 10, 100])
@pytest.mark.parametrize("form", HONEST)
def test_honest_logits_pass_without_a_word(form, n_classes):
    [logits], labels = correlated(1, 200, n_classes)
    scores = HONEST[form](logits).astype(np.float32)
    np.testing.assert_array_equal(make([scores], labels).to_xarray("test")["logits"][0], scores)


def test_logits_of_one_sum_are_never_taken_for_probabilities(real):
    with pytest.raises(ValueError, match=r"ambiguous.*kind=.logits"):
        make([real.Z[0] + 5])
    assert_scores(make([real.Z[0] + 5], real.Y, kind="logits"), P_FIRST)


@pytest.mark.parametrize(
    "mask", [-np.inf, np.finfo(np.float32).min, np.finfo(float).min, -65504, -1e9, -1e30, -1e38, -3.39e38]
)
def test_a_masked_class_is_a_zero(real, mask):
    logits = real.Z[0].astype(float)
    logits[:50, 9] = mask
    with pytest.warns(UserWarning, match="floor"):
        assert_scores(make([logits], real.Y), (0.905, 0.135315, 1.294901))


def test_zeros_on_the_true_class_are_counted(real):
    real.A[0, :40] = 0
    with pytest.raises(ValueError, match="never predicted"):
        make([real.A[0]], real.animal)
    with pytest.warns(UserWarning, match="23 zeros on the true class, adding 3.178 to its NLL"):
        store = make([np.c_[1 - real.A[0], real.A[0]]], real.animal)
    assert -np.log(probabilities(store)[0, np.arange(200), real.animal]).mean() == pytest.approx(
        3.209348, abs=1e-5
    )


def test_another_kind_on_the_next_split_draws_a_warning(store):
    store.add("a", [-2.5, 0.3, 4.0], split="val")
    with pytest.warns(UserWarning, match="probabilities on split 'test', but as logits on 'val'.*kind="):
        store.add("a", [0.3, 0.8])
    store.add("a", [0.3, 0.8], kind="logits", overwrite=True)
    np.testing.assert_allclose(probabilities(store)[0, :, 1], expit([0.3, 0.8]), atol=1e-6)


def test_only_float16_is_blamed_on_float16():
    for dtype in (np.float16, np.float64):
        with pytest.raises(ValueError, match="NaN in 1 of 2 rows") as refusal:
            make([np.array([[1, 2], [np.nan, 0]], dtype)])
        assert ("float16" in str(refusal.value)) == (dtype == np.float16)


@pytest.mark.parametrize(
    ("heading", "classes", "of"),
    [
        *((heading, None, 0) for heading in ["prob_0", "p0", "P(y=0)", "class_0_prob", "prob_False"]),
        *(
            (heading, None, 1)
            for heading in ["prob_1", "0", "column_0", "target", "pred_lgbm", "fold0", "prob_10"]
        ),
        *(
            (heading, ["machine", "animal"], 0)
            for heading in ["machine", "Prob Machine", "is_machine", "p_0"]
        ),
        *((heading, ["machine", "animal"], 1) for heading in ["prob_animal", "not_machine", "score"]),
    ],
)
def test_a_lone_column_is_for_the_class_that_it_names(real, tmp_path, heading, classes, of):
    column = pd.Series(real.A[0] if of else 1 - real.A[0], name=heading)
    assert_scores(make([column], real.animal, classes=classes), A_FIRST)
    column.to_frame().assign(label=real.animal).to_csv(tmp_path / "m.csv", index=False)
    options = {"label_column": "label", "header": True} if heading in ("target", "0") else {}
    assert_scores(LogitStore.from_files(tmp_path / "m.csv", classes=classes, **options), A_FIRST)


@pytest.mark.parametrize(
    ("heading", "spelling", "options"),
    [
        ("logit_a", ["a", "b"], {}),
        ("logit_z", ["z", "b"], {}),
        ("p1", [1, 2], {"label_base": 1}),
        ("p_-1", [-1, 1], {}),
    ],
)
def test_the_labels_show_which_class_a_heading_names(real, heading, spelling, options):
    table = pd.DataFrame(
        {heading: np.log((1 - real.A[0]) / real.A[0]), "label": np.take(spelling, real.animal)}
    )
    assert_scores(make([table], **options), A_FIRST)


def test_a_heading_that_later_proves_to_name_the_first_class_is_refused(store):
    store.add("a", pd.Series([0.2, 0.9], name="prob_cat"))
    with pytest.raises(ValueError, match=r"'prob_cat' of 'a' was taken for the second class.*classes="):
        store.add("b", [0.3, 0.6], classes=["cat", "dog"], split="val")
