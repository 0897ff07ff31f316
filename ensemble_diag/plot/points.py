"""A point for each ensemble, coloured by its group or along a scale of numbers."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.cm import ScalarMappable
from matplotlib.colors import BoundaryNorm

from ensemble_diag.plot.names import literal, name_ticks, shortened
from ensemble_diag.plot.panel import Panel
from ensemble_diag.plot.reading import By, Reading
from ensemble_diag.plot.style import (
    FAINT,
    GROUP_COLOURS,
    INK,
    MARKERS,
    MOST_BANDED,
    MOST_GROUPS,
    ORDERED,
    POOLING_COLOURS,
    dots,
)


def numbers_in(values: np.ndarray) -> np.ndarray:
    """Meta columns are text in a result. What is no number becomes NaN."""
    return pd.to_numeric(values, errors="coerce").astype(float)


class Points:
    """The ensembles that have both variables."""

    def __init__(self, reading: Reading, x: str, y: str, by: By) -> None:
        reading.span("ensemble")
        reading.drop_undefined("ensemble", x, y)
        self.x, self.y = reading[x], reading[y]
        self._groups, self._group_of = reading.group(by), reading["group"]
        columns = reading.columns(by)
        self._column = columns[0] if len(columns) == 1 else ""
        has_scale = self._column == "gamma" or (self._column and len(self._groups) > MOST_BANDED)
        self._numbers = numbers_in(reading[self._column]) if has_scale else np.full(len(self), np.nan)

    def __len__(self) -> int:
        return len(self.x)

    def draw(self, panel: Panel, colour: str) -> None:
        """`colour` is for ensembles that are not grouped."""
        on_scale = np.isfinite(self._numbers)
        if self._groups == [""]:
            panel.ax.scatter(self.x, self.y, color=colour, **dots(len(self)))
        elif on_scale.any():
            self._draw_scale(panel, on_scale)
            self._draw_groups(
                panel, ~on_scale, [*GROUP_COLOURS[1:], POOLING_COLOURS["single"]], MARKERS[1:] + MARKERS[:1]
            )
        else:
            self._draw_groups(panel, ~on_scale, GROUP_COLOURS, MARKERS)

    def _draw_groups(
        self, panel: Panel, shown: np.ndarray, colours: Sequence[str], markers: Sequence[str]
    ) -> None:
        ranks, held = pd.factorize(self._group_of[shown])
        for number, name in enumerate(panel.group_names([self._groups[group] for group in held])):
            own = np.minimum(ranks, MOST_GROUPS) == number
            colour, marker = [*colours, FAINT][number], [*markers, "o"][number]
            # A small group lies on top of a large one, and the unnamed rest beneath all.
            height = 2 - own.mean() if number < MOST_GROUPS else 1
            x, y = self.x[shown][own], self.y[shown][own]
            panel.ax.scatter(
                x, y, color=colour, marker=marker, zorder=height, **dots(max(len(x), min(len(self), 200)))
            )
            panel.line_key(name, color=colour, marker=marker, markersize=4.5, linestyle="")

    def _draw_scale(self, panel: Panel, shown: np.ndarray) -> None:
        """Colours go by rank, since a sweep's values are seldom evenly spaced."""
        levels, ranks = np.unique(self._numbers[shown], return_inverse=True)
        steps = len(levels)
        scale = ScalarMappable(BoundaryNorm(np.arange(steps + 1) - 0.5, steps), ORDERED.resampled(steps))
        x, y, colours = self.x[shown], self.y[shown], scale.to_rgba(ranks)
        panel.ax.scatter(x, y, color=colours, zorder=2, **dots(len(self)))
        bar = panel.ax.figure.colorbar(scale, ax=panel.ax, fraction=0.05, pad=0.03, aspect=30)
        ticks = range(0, steps, -(-steps // max(panel.lines // 2, 1)))
        name_ticks(bar.ax.yaxis, ticks, [f"{levels[tick]:g}" for tick in ticks], size=panel.small)
        bar.minorticks_off()
        bar.set_label(literal(shortened([self._column])[0]))
        if self._column == "gamma" and (usual := self._numbers[shown] == 1).any():
            ring = dots(len(self), alpha=1, linewidths=0.9, facecolors="none", edgecolors=INK)
            ring["s"] *= 2.2
            panel.key(panel.ax.scatter(x[usual], y[usual], zorder=3, **ring), "gamma = 1")
