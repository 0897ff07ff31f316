"""`class_disagreement` and `class_diversity`: from the head classes to the tail."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from ensemble_diag.analysis.core.long_tail import mean_of_defined
from ensemble_diag.plot.names import name_ticks, shortened
from ensemble_diag.plot.panel import POSITIVE, SHARE, Panel
from ensemble_diag.plot.reading import By, Reading, Result, mean_and_sd
from ensemble_diag.plot.style import crossed_line, dots, group_colour, group_line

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
    reading = Reading(result, "class_disagreement", "ed.diversity(store, per='class')")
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
    reading = Reading(result, "class_diversity", "ed.decompose(store, loss='nll', per='class')")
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


def _read(reading: Reading, names: list[str], split: str | None, by: By) -> list[str]:
    reading.keep(*names)
    reading.pick_split(split)
    reading.span("ensemble", "class")
    if _is_ranked(reading):
        reading.data = reading.data.isel({"class": np.argsort(-reading["class_train_count"], kind="stable")})
    reading.drop_undefined("ensemble", *names)
    return reading.group_for_means(by)


def _is_ranked(reading: Reading) -> bool:
    return "class_train_count" in reading.data.coords and np.ptp(reading["class_train_count"]) > 0


def _class_axis(panel: Panel, reading: Reading) -> None:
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


def _draw(panel: Panel, reading: Reading, name: str, styles: list[dict[str, Any]]) -> None:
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
