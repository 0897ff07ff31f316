"""Every pooling and metric that has a name can be typed."""

import pytest
import xarray as xr

import ensemble_diag as ed

pytestmark = pytest.mark.usefixtures("zoo")

METRICS = ["mcc", "kappa", "quadratic_kappa", "average_precision", "roc_auc"]
POOLINGS = ["median", "power(0.5)"]


@pytest.mark.parametrize("command", ["evaluate", "calibrate", "compare"])
def test_a_command_gives_what_its_function_does(run, command):
    few = {"n_boot": 20} if command == "compare" else {}
    line = f"{command} zoo --pooling median --pooling power(.5) --metric {','.join(METRICS)} -o got.nc"
    assert "power(0.5)" in run(line, *(["--n-boot", 20] if few else [])).out
    expected = getattr(ed, command)("zoo", metrics=METRICS, poolings=POOLINGS, **few)
    xr.testing.assert_equal(xr.load_dataset("got.nc"), expected)
    assert "median, or a power mean such as 'power(0.5)'" in run(f"{command} --help").words


def test_compare_takes_two_poolings_or_one_and_a_baseline(run):
    assert "median minus baseline" in run("compare zoo --pooling median --baseline single").words
    for options in ("median", "median,prob,logit", "median,prob --baseline single"):
        assert "two names to compare" in run(f"compare zoo --pooling {options}", status=1).err


def test_a_line_between_any_two(run):
    assert "of median on power(0.5)" in run("scatter-fit zoo --size 3 --x power(.5) --y median").words
    assert "Did you mean 'median'" in run("scatter-fit zoo --x medain", status=1).err


@pytest.mark.parametrize("pooling", POOLINGS)
def test_select_takes_any_pooling(run, pooling):
    assert f"{pooling} pooling" in run(f"select zoo --pooling {pooling} --steps 3 -o recipe.json").words
    saved, expected = ed.Recipe.load("recipe.json"), ed.select("zoo", poolings=[pooling], steps=3)
    assert (saved.pooling, saved.members) == (pooling, expected.members)
    assert saved.temperature == pytest.approx(expected.temperature)
