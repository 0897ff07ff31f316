import numpy as np

import ensemble_diag as ed
from tests.plot.drawn import draw, legend, points, zoo


def test_confusion_draws_the_pairs_of_the_summary(store):
    result = ed.confusion(store, splits="test", poolings="prob")
    ax, table = draw("confusion", result, top=5), ed.summary(result.sel(ensemble="all")).head(5)
    assert [bar.get_width() for bar in ax.patches] == table["count"].tolist()
    assert [text.get_text() for text in ax.get_yticklabels()] == [f"{a} → {b}" for *_, a, b in table.index]


def test_every_example_and_every_ensemble_is_drawn(results):
    drawn = np.concatenate(points(draw("mistakes", results["mistakes"])))
    np.testing.assert_array_equal(np.sort(drawn[:, 0]), np.sort(results["mistakes"]["confidence"]))
    areas = results["detection"]["fpr_at_95"].sel(split="fog").values
    drawn = np.concatenate(points(draw("detection", results["detection"], split="fog", metric="fpr_at_95")))
    np.testing.assert_array_equal(np.sort(drawn[:, 0]), np.sort(areas[np.isfinite(areas)]))


def test_a_title_says_where_intervals_are_over_groups():
    store = zoo(3)
    store.annotate("test", groups=np.arange(len(store.examples("test"))) // 2)
    for plot, result in (("leaderboard", ed.leaderboard(store)), ("intervals", ed.compare(store))):
        assert "over groups" in draw(plot, result, split="test").get_title()
        assert "over examples" in draw(plot, result, split="fog").get_title()


def test_the_ensemble_of_all_keeps_its_name(store):
    names = [text.partition(":")[0] for text in legend(draw("power_curve", ed.evaluate(store), by="loss"))]
    assert names[:3] == ["erm", "weighted", "all"]
