import numpy as np
import pytest
from matplotlib.colors import to_hex

import ensemble_diag as ed
from tests.plot.drawn import PROB, assert_xy, draw, legend, lines, points, ticks

RUNS = np.arange(18).reshape(9, 2).tolist()  # three each of gamma 10, 0.5 and 1


def scores(joint, ensembles):
    return ed.evaluate(joint, ensembles, metrics="nll", splits="test")


def bands(ax):
    return [(band.get_y(), band.get_y() + band.get_height()) for band in ax.patches]


def two_errors(values):
    reach = 2 * np.std(values, ddof=1) / np.sqrt(len(values))
    return np.mean(values) - reach, np.mean(values) + reach


def test_runs_give_two_standard_errors_in_the_order_of_the_numbers(joint):
    result = scores(joint, [*RUNS, [18, 19], [20, 21], [0, 6]])  # the last mixes gammas
    single, _, prob = result["nll"].values[0].T
    ax, by_gamma = draw("gamma_curve", result), [prob[3:6], prob[6:9], prob[:3]]
    assert_xy(lines(ax, PROB)[0], [0.5, 1, 10], np.mean(by_gamma, 1))
    bars = np.array(ax.collections[0].get_segments())[..., 1]
    np.testing.assert_allclose(bars, [two_errors(runs) for runs in by_gamma])
    np.testing.assert_allclose(bands(ax), [two_errors(runs) for runs in (prob[6:9], prob[9:11], single[6:9])])
    assert legend(ax) == [
        "trained jointly",
        "gamma = 1",
        "trained separately (± 2 SE of 2 runs)",
        "single models",
    ]
    assert ax.get_title() == "split: test; pooling: prob; ± 2 SE of 3 runs"


def test_overlapping_subsets_get_a_range_and_no_standard_error(joint):
    result = scores(joint, [*RUNS, [18, 19], [18, 20], [19, 21], [18, 19, 20, 21]])
    ax, pairs = draw("gamma_curve", result), result["nll"].sel(pooling="prob").values[0, 9:12]
    np.testing.assert_allclose(bands(ax)[1], [pairs.min(), pairs.max()])
    assert "trained separately (range of 3 overlapping)" in legend(ax)


def test_a_baseline_of_another_size_says_so(joint):
    assert "trained separately, 4 members (one run)" in legend(draw("gamma_curve", scores(joint, None)))


def test_architectures_are_never_averaged_together(joint):
    result = scores(joint, [*RUNS, [18, 19], [20, 21]])
    result["architecture"].values[-2:] = "wide"
    assert legend(draw("gamma_curve", result)) == ["trained jointly", "gamma = 1", "single models"]
    result["architecture"].values[0] = "wide"
    with pytest.raises(ValueError, match=r"differ in architecture \('net', 'wide'\).*result\.sel\("):
        draw("gamma_curve", result)


def test_gamma_may_be_a_coordinate_of_numbers(joint):
    result = scores(joint, [*RUNS[:2], [18, 19]]).assign_coords(gamma=("ensemble", [2, 0, np.nan]))
    ax = draw("gamma_curve", result.sel(pooling="prob"))
    assert_xy(*lines(ax, PROB), [0, 2], result["nll"].sel(pooling="prob")[0, [1, 0]])
    assert legend(ax) == ["trained jointly", "trained separately"]


def test_a_result_without_gamma_is_refused(results):
    with pytest.raises(ValueError, match="meta column gamma"):
        draw("gamma_curve", results["size_curve"])


def test_the_tradeoff_darkens_with_gamma_and_rings_one(joint):
    result = ed.decompose(joint, [*RUNS, [18, 19]], splits="test")
    ax, terms = draw("tradeoff", result, by="gamma"), result.sel(split="test", pooling="prob")
    shades = ax.collections[0].get_facecolor()[:, :3]
    assert len({to_hex(shade) for shade in shades}) == 3
    assert shades[3].sum() > shades[6].sum() > shades[0].sum()
    assert ticks(ax.figure.axes[1].yaxis) == ["0.5", "1", "10"]
    for drawn, rows in zip(points(ax), [slice(9), slice(6, 9), slice(9, 10)], strict=True):
        assert_xy(drawn, terms["gap"][rows], terms["member_loss"][rows])
    assert legend(ax)[:2] == ["gamma = 1", "no gamma"]
