"""`size_curve`: what each further member brings."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.ticker import MaxNLocator, NullFormatter, StrMethodFormatter

from ensemble_diag._messages import counted, listing
from ensemble_diag.analysis.inference import LEVEL
from ensemble_diag.analysis.long_tail import mean_of_defined
from ensemble_diag.analysis.metric_names import described
from ensemble_diag.plot.panel import POSITIVE, SHARE, Panel
from ensemble_diag.plot.results import By, MetricLike, Result, ResultView, mean_and_sd
from ensemble_diag.plot.style import (
    FAINT,
    GROUP_COLOURS,
    GUIDE,
    INK,
    MOST_GROUPS,
    POOLING_COLOURS,
    crossed_line,
    dots,
    group_colour,
    group_line,
    name_ticks,
    shortened,
)
from ensemble_diag.poolings import alpha_of


def size_curve(
    result: Result,
    *,
    metric: MetricLike | None = None,
    split: str | None = None,
    by: By = None,
    ax: Axes | None = None,
) -> Axes:
    """A metric of `evaluate` against ensemble size: a colour for each pooling, a line style for each group.

    With more than four groups, the two swap. A line is the mean over the ensembles of one size, and its band
    their standard deviation, as `summary` gives them. By default only repeats are averaged, so each group of
    models that ensembles were drawn from has its own line. After Fig. 1 of Buchanan et al. (2023).
    """
    reading = ResultView(result, "size_curve", "ed.evaluate(store, ed.ensembles.sample(store, sizes, n))")
    described = reading.keep_metric(metric)
    reading.pick_split(split)
    reading.span("ensemble", "pooling")
    reading.drop_undefined("ensemble", "value")
    groups = reading.group_for_means(by, along_size=True)

    panel = Panel(reading, ax)
    panel.x("ensemble size (members)")
    panel.y(described.label, described.range)
    if not groups:
        return panel.empty()
    poolings = reading.poolings("value")
    kinds = sorted(poolings, key=lambda pooling: pooling == "single")  # the solid line is an ensemble's
    for pooling, name in poolings.items():
        kind = kinds.index(pooling)
        table = mean_and_sd(reading.data["value"].sel(pooling=pooling), ["group", "size"]).reset_index()
        for number, rows in table.sort_values("size").groupby("group"):
            size, mean, sd = (rows[column].to_numpy() for column in ("size", "value", "value_std"))
            style = crossed_line(reading.looks.line(pooling), kind, number, len(groups))
            panel.ax.plot(size, mean, **style, markevery=max(len(size) // 15, 1))
            panel.spread(size, mean, sd, style["color"], len(groups))
        panel.line_key(name, **crossed_line(reading.looks.line(pooling), kind, None, len(groups)))
    panel.crossed_keys(groups)
    panel.ax.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    return panel.finish()


# `power_curve`: from logit pooling to prob pooling, and beyond.

_CALL = "ed.evaluate(store, poolings=[ed.Pooling.power(alpha) for alpha in (0, 0.25, 0.5, 0.75, 1)])"
_BEST: dict[str, Any] = {"marker": "*", "edgecolors": INK, "linewidths": 0.6, "s": 130, "zorder": 3}
_TIE = 1e-9  # of the values' size; a mean over ensembles rounds by far less


def power_curve(
    result: Result,
    *,
    metric: MetricLike = "nll",
    split: str | None = None,
    by: By = None,
    ax: Axes | None = None,
) -> Axes:
    """A metric of `evaluate` or `calibrate` against the alpha of `Pooling.power`: logit is 0, and prob 1.

    A line is the mean over a group's ensembles, and a star marks the best of the alphas in the result, or
    each of those that tie. The band is the standard deviation of an ensemble's curve about its own mean, so
    it shows whether the ensembles agree on the shape, however much they differ in level. By default a
    group holds the ensembles that are repeats of one another, as in `summary`.

    "edge" says that a better alpha may lie beyond those drawn. Choose alpha on one split, and report another.
    """
    reading = ResultView(result, "power_curve", _CALL)
    described = reading.keep_metric(metric)
    if described.higher_is_better is None:
        raise reading.refusal(
            f"This one does not say whether a higher {described.label!r} is better. Pass its ed.Metric."
        )
    reading.pick_split(split)
    reading.span("ensemble", "pooling")
    alphas = _keep_powers(reading)
    # An ensemble that counted at some alphas only would bend the mean.
    reading.data = reading.data.where((abs(reading.data["value"]) < np.inf).all("pooling"))
    reading.drop_undefined("ensemble", "value")
    groups = reading.group_for_means(by)

    panel = Panel(reading, ax)
    panel.x("alpha (power of the mean)")
    panel.y(described.label, described.range)
    if not groups:
        return panel.empty()
    values = reading.data["value"]
    means, sds = (
        mean_and_sd(part, "group")[column].to_numpy().reshape(len(groups), -1)
        for part, column in ((values, "value"), (values - values.mean("pooling"), "value_std"))
    )
    colours = [INK] if groups == [""] else GROUP_COLOURS
    for number, name in enumerate(panel.group_names(groups, beside=16)[:MOST_GROUPS]):
        mean, style = means[number], {"color": colours[number], **group_line(number)}
        panel.ax.plot(alphas, mean, **style, markevery=max(len(alphas) // 15, 1))
        shown = min(len(groups), MOST_GROUPS)
        panel.spread(alphas, mean, sds[number], colours[number], shown, "mean ± SD of centred curves")
        best = _best(mean, described.higher_is_better)
        if not best.all():
            panel.ax.scatter(alphas[best], mean[best], color=colours[number], **_BEST)
        panel.line_key(f"{name}: {_verdict(alphas, best)}" if name else _verdict(alphas, best), **style)
    if len(rest := means[MOST_GROUPS:]):
        curves = [np.column_stack([alphas, mean]) for mean in rest]
        panel.ax.add_collection(LineCollection(curves, colors=FAINT, linewidths=0.5, zorder=0.8))
        panel.line_key(panel.group_names(groups)[-1], color=FAINT, linewidth=0.5)
    for pooling, alpha in (("logit", 0), ("prob", 1)):
        guide = panel.ax.axvline(alpha, color=POOLING_COLOURS[pooling], linewidth=1, zorder=0.9)
        panel.ax.update_datalim([(alpha, 0)], updatey=False)
        panel.key(guide, f"{pooling} ({alpha})")
    return panel.finish()


def _keep_powers(reading: ResultView) -> np.ndarray:
    """Narrow to one pooling for each alpha, in rising order, and give those alphas."""
    held = reading.labels("pooling")
    places = {alpha: place for place, name in enumerate(held) if (alpha := alpha_of(name)) is not None}
    if len(places) < 2:
        raise reading.refusal(f"A curve needs two powers or more, and this one has {listing(held)}.")
    reading.data = reading.data.isel(pooling=[places[alpha] for alpha in sorted(places)])
    return np.array(sorted(places))


def _best(mean: np.ndarray, higher_is_better: bool) -> np.ndarray:
    return np.isclose(mean, mean.max() if higher_is_better else mean.min(), rtol=_TIE, atol=0)


def _verdict(alphas: np.ndarray, best: np.ndarray) -> str:
    if best.all():
        return "alike at every alpha"
    if best.sum() > 2:
        return f"best at {best.sum()} alphas"
    edge = "" if best[1:-1].any() else " (edge)"  # a better one may lie beyond those tried
    return "best at " + " and ".join(f"{alpha:.3g}" for alpha in alphas[best]) + edge


# `frontier`: what a blend scores at each cost.

_LOG_SPAN = 100  # the dearest cost over the least, from which the axis is logarithmic


def frontier(result: Result, *, ax: Axes | None = None) -> Axes:
    """The held-out scores of `frontier` against cost, with the best and the cheapest that ties with it.

    Ties come from paired tests, so two points may differ although their 95% intervals overlap.
    """
    reading = ResultView(result, "frontier", "ed.frontier(store)")
    reading.keep("cost", "n_models", "score", "ci_low", "ci_high", "tied")
    attrs = reading.data.attrs
    metric = described(attrs.get("metric", "score"), reading.data["score"].attrs)
    reading.span("budget")
    reading.drop_undefined("budget", "score")
    reading.data = reading.data.isel(budget=np.argsort(reading["cost"], kind="stable"))
    if "fit" in attrs:
        reading.facts.append(f"cross-fitted on {shortened([attrs['fit']], 32)[0]}")
    if "method" in attrs:
        reading.facts.append(f"method: {attrs['method']}")
    if "target_prior" in attrs:
        reading.facts.append(f"weighted to the prior: {shortened([attrs['target_prior']], 32)[0]}")

    panel = Panel(reading, ax)
    direction = {None: "", True: ", higher is better", False: ", lower is better"}[metric.higher_is_better]
    unit = attrs.get("cost", "cost")
    panel.x(unit if unit in ("cost", "models") else f"cost ({unit})", POSITIVE)
    panel.y(metric.label + direction, metric.range)
    cost, score, tied = reading["cost"], reading["score"], reading["tied"].astype(bool)
    if not len(cost):
        return panel.empty()
    if cost[0] > 0 and cost[-1] >= _LOG_SPAN * cost[0]:
        panel.ax.set_xscale("log")
        panel.ax.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        panel.ax.xaxis.set_minor_formatter(NullFormatter())
    elif np.all(cost % 1 == 0):
        panel.ax.locator_params("x", integer=True)

    best, cheapest = (reading["budget"] == attrs.get(name) for name in ("best", "cheapest"))
    named, grey = best | cheapest, POOLING_COLOURS["single"]
    leader = "best, and no cheaper tie" if (best & cheapest).any() else "best"
    panel.ax.plot(cost, score, color=grey, linewidth=0.7, zorder=1)
    for name, own, colour, marker, size in (
        (leader + _size(reading, best), best, GROUP_COLOURS[0], "*", 11),
        ("cheapest tie" + _size(reading, cheapest), cheapest & ~best, GROUP_COLOURS[1], "D", 6),
        ("tied with the best", tied & ~named, GROUP_COLOURS[0], "o", 4.5),
        ("worse (paired test)", ~tied & ~named, grey, "s", 3.5),
    ):
        if own.any():
            panel.ax.vlines(cost[own], reading["ci_low"][own], reading["ci_high"][own], color=colour)
            panel.ax.scatter(cost[own], score[own], size**2, color=colour, marker=marker, zorder=3)
            panel.line_key(name, color=colour, marker=marker, markersize=size, linestyle="")
    if best.any() and np.isfinite(score[best][0]):
        panel.ax.axhline(score[best][0], **GUIDE)
    panel.facts.append(f"{1 - LEVEL:.0%} intervals over {reading.units}")
    return panel.finish()


def _size(reading: ResultView, point: np.ndarray) -> str:
    """Empty for a point that was selected away."""
    if not point.any():
        return ""
    count, cost = int(reading["n_models"][point][0]), reading["cost"][point][0]
    return f": {counted(count, 'model')}" + ("" if cost == count else f", cost {cost:.4g}")


# `class_disagreement` and `class_diversity`: from the head classes to the tail.

_MOST_JOINED = 40  # through more classes, a line is a scribble
_MOST_DOTTED = 3  # the dots of more groups would bury their lines
_BINS = 20


def class_disagreement(
    result: Result, *, split: str | None = None, by: By = None, ax: Axes | None = None
) -> Axes:
    """The disagreement on each class, from `diversity` with ``per="class"``, with a line for each group.

    By default a group holds the ensembles that are repeats of one another, as in `summary`.
    Classes run from the most frequent in training, where the store has counts. Past 40 classes each is a
    dot, and the line joins the means in 20 bins of neighbours. After Fig. 2 of Buchanan et al. (2023).
    """
    reading = ResultView(result, "class_disagreement", "ed.diversity(store, per='class')")
    groups = _read(reading, ["disagreement"], split, by)
    panel = Panel(reading, ax)
    panel.y("disagreement rate", SHARE)
    _class_axis(panel, reading)
    if not groups:
        return panel.empty()
    colours = [group_colour(number) for number in range(len(groups))]
    _draw(
        panel,
        reading,
        "disagreement",
        [{"color": colour} | group_line(n) for n, colour in enumerate(colours)],
    )
    panel.group_keys(groups, colours)
    return panel.finish()


def class_diversity(
    result: Result, *, split: str | None = None, by: By = None, ax: Axes | None = None
) -> Axes:
    """Diversity and dependency on each class, from `decompose` with ``per="class"``.

    They are the NLL that logit and prob pooling gain, and have those poolings' colours. The layout is that
    of `class_disagreement`. After Fig. 3 of Buchanan et al. (2023).
    """
    reading = ResultView(result, "class_diversity", "ed.decompose(store, loss='nll', per='class')")
    groups = _read(reading, ["diversity", "dependency"], split, by)
    panel = Panel(reading, ax)
    panel.y("gain in NLL (nats)", POSITIVE)
    _class_axis(panel, reading)
    if not groups:
        return panel.empty()
    for kind, (name, pooling) in enumerate((("diversity", "logit"), ("dependency", "prob"))):
        look, count = reading.looks.line(pooling), len(groups)
        _draw(panel, reading, name, [crossed_line(look, kind, number, count) for number in range(count)])
        panel.line_key(f"{name} ({pooling})", **crossed_line(look, kind, None, count))
    panel.crossed_keys(groups)
    return panel.finish()


def _read(reading: ResultView, names: list[str], split: str | None, by: By) -> list[str]:
    reading.keep(*names)
    reading.pick_split(split)
    reading.span("ensemble", "class")
    if _is_ranked(reading):
        reading.data = reading.data.isel({"class": np.argsort(-reading["class_train_count"], kind="stable")})
    reading.drop_undefined("ensemble", *names)
    return reading.group_for_means(by)


def _is_ranked(reading: ResultView) -> bool:
    return "class_train_count" in reading.data.coords and np.ptp(reading["class_train_count"]) > 0


def _class_axis(panel: Panel, reading: ResultView) -> None:
    names = reading.labels("class")
    named = len(names) <= min(panel.letters // 2.4, _MOST_JOINED)
    label = "class" if named else "class number"
    if _is_ranked(reading):
        most, least = reading["class_train_count"][[0, -1]]
        label = f"{'class' if named else 'class rank'} ({most:,} to {least:,} training examples)"
    panel.x(label, (0, len(names)))
    panel.ax.update_datalim([(-0.25, 0), (len(names) - 0.75, 0)])
    if named:
        names = shortened(names, 16)
        upright = len(names) * (max(map(len, names)) + 1) <= panel.letters
        slant: dict[str, Any] = {} if upright else {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
        name_ticks(panel.ax.xaxis, range(len(names)), names, **slant)


def _draw(panel: Panel, reading: ResultView, name: str, styles: list[dict[str, Any]]) -> None:
    table = mean_and_sd(reading.data[name], "group")
    x = np.arange(reading.data.sizes["class"])
    means, sds = (table[column].to_numpy().reshape(-1, len(x)) for column in table)
    for mean, sd, style in zip(means, sds, styles, strict=True):
        if len(x) <= _MOST_JOINED:
            panel.ax.plot(x, mean, **style)
            panel.spread(x, mean, sd, style["color"], len(means))
        elif _is_ranked(reading):
            if len(means) <= _MOST_DOTTED:
                faint = dots(means.size, alpha=0.2, zorder=1)
                panel.ax.scatter(x, mean, color=style["color"], marker=style["marker"], **faint)
            bins = np.array_split(x, _BINS)
            panel.ax.plot([own.mean() for own in bins], [mean_of_defined(mean[own]) for own in bins], **style)
            panel.facts.append(f"lines: means in {_BINS} bins")
        else:  # neighbours have nothing in common
            panel.ax.scatter(x, mean, color=style["color"], marker=style["marker"], **dots(means.size))
