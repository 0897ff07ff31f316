"""Results to draw, and what can be read back from an Axes."""

import io
from xml.etree import ElementTree

import matplotlib
import numpy as np
from matplotlib.collections import PathCollection
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

import ensemble_diag as ed
from ensemble_diag.plot.style import POOLING_COLOURS
from tests.zoos import correlated

AWKWARD = ["<script>", "$x$", "_a", "a&b", r"$\no{$", r"\$"]
SINGLE, LOGIT, PROB = (to_hex(POOLING_COLOURS[name]) for name in ("single", "logit", "prob"))


def zoo(n_models, n_classes=4, splits=("test", "fog"), n_examples=150, **options):
    logits, labels = correlated(n_models, n_examples, n_classes)
    store = ed.LogitStore.from_arrays(logits, labels, kind="logits", split=splits[0], label_base=0, **options)
    noise = np.random.default_rng(1).normal(size=logits.shape)
    for split in splits[1:]:
        for name, values in zip(store.models.index, logits + noise, strict=True):
            store.add(name, values, labels=labels, split=split, kind="logits")
    return store


def results_of(store, ensembles):
    scores, terms = ed.evaluate(store, ensembles, metrics=["nll", "accuracy"]), ed.decompose(store, ensembles)
    curves = ed.curves(store, ensembles)
    return {
        "size_curve": scores,
        "pooling_scatter": scores,
        "power_curve": scores,
        "class_disagreement": ed.diversity(store, ensembles, per="class"),
        "class_diversity": ed.decompose(store, ensembles, per="class"),
        "tradeoff": terms,
        "decomposition": terms,
        "gap_scatter": ed.diversity(store, ensembles).assign(terms),
        "reliability": curves,
        "risk_coverage": curves,
        "intervals": ed.compare(store, ensembles),
        "leaderboard": ed.leaderboard(store),
        "contributions": ed.contributions(store, store.models.index[:8]),
        "mistakes": ed.inspect(store),
        "confusion": ed.confusion(store, ensembles),
        "detection": ed.detect(store, ensembles),
        "heat_map": ed.pairwise(store),
        "accuracy_line": ed.shift(store, ensembles),
    }


def draw(plot, result, size=(6.4, 4.8), **options):
    ax = Figure(size, layout="constrained").subplots()
    assert getattr(ed.plot, plot)(result, ax=ax, **options) is ax
    return ax


def lines(ax, colour):
    return [line.get_xydata() for line in ax.lines if to_hex(line.get_color()) == to_hex(colour)]


def points(ax, colour=None):
    """Of each scatter that has any."""
    found = [one for one in ax.collections if isinstance(one, PathCollection) and len(one.get_offsets())]
    return [
        np.asarray(one.get_offsets())
        for one in found
        if colour is None or to_hex([*one.get_facecolor(), *one.get_edgecolor()][0]) == to_hex(colour)
    ]


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def ticks(axis):
    return [text.get_text() for text in axis.get_ticklabels()]


def svg_texts(figure):
    """Mathematics would come out as a span for each letter, with no text of its own."""
    file = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(file, format="svg")
    return [node.text or "" for node in ElementTree.fromstring(file.getvalue()).findall(".//{*}text")]


def assert_xy(drawn, x, y):
    np.testing.assert_allclose(drawn, np.column_stack([x, y]), atol=1e-12)
