import pytest

import ensemble_diag as ed


@pytest.fixture(scope="module")
def store():
    return ed.demo_store()


def test_demo_store_holds_families_of_real_and_differing_models(store):
    assert set(store.splits) == {"val", "test"}
    assert ed.ensembles.families(store).sizes.tolist() == [5, 5, 5, 15]
    assert (ed.evaluate(store, ed.ensembles.subsets(store, 1))["accuracy"] > 0.7).all()  # chance is 0.1
    assert (ed.decompose(store)["diversity"] > 0.001).all()


def test_demo_fits_one_screen_and_names_the_pooling_that_wins(run, store):
    outcome = run("demo")
    lines = outcome.out.splitlines()
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 80
    assert outcome.err == ""

    nll = ed.evaluate(store)["nll"].sel(split="test").to_pandas()
    for name, row in nll.iterrows():
        scores, reasons = (" ".join(line.split()) for line in lines if line.startswith(f"{name} "))
        assert scores.endswith(" ".join(f"{value:.3f}" for value in row))
        assert reasons.endswith(f"{row.idxmin()}, by {abs(row['logit'] - row['prob']):.3f}")
