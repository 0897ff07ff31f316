"""`size_curve`: what each further member brings."""

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from ensemble_diag.plot.panel import Panel
from ensemble_diag.plot.reading import By, MetricLike, Reading, Result, mean_and_sd
from ensemble_diag.plot.style import crossed_line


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
    reading = Reading(result, "size_curve", "ed.evaluate(store, ed.ensembles.sample(store, sizes, n))")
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
