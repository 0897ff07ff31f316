import numpy as np
import pytest

import ensemble_diag as ed
from tests.plot.drawn import PROB, draw, points


@pytest.mark.parametrize("per", [None, "frequency"])
def test_each_row_has_its_values_and_the_target_is_marked(store, per):
    for plot, result, name, target in (
        ("coverage", ed.conformal(store, alpha=0.2, per=per), "coverage", 0.8),
        ("abstention", ed.abstain(store, max_error=0.45, per=per), "error", 0.45),
    ):
        ax, values = draw(plot, result), result[name].sel(pooling="prob")
        values = values.sel(split="test").T if per else values
        np.testing.assert_allclose(points(ax, PROB)[0][:, 0], values.values.ravel())
        assert ax.lines[0].get_xdata()[0] == pytest.approx(target)
        assert "no guarantee" in draw(plot, result.assign(guaranteed=~result["guaranteed"])).get_title()
