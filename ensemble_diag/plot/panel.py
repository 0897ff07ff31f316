"""One Axes with its labels, its title, and a legend that has room of its own."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.font_manager import FontProperties
from matplotlib.legend import Legend
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, ScalarFormatter

from ensemble_diag.plot.names import literal, shortened
from ensemble_diag.plot.reading import Reading
from ensemble_diag.plot.style import INK, MOST_GROUPS, group_line

ANY, SHARE, POSITIVE = (-np.inf, np.inf), (0, 1), (0, np.inf)
NO_VALUES = "Every value is NaN: the split may lack labels, or these models."

_LETTER, _LINE = 0.56, 1.25  # the usual width of a letter and the height of a line, in font sizes
_SLACK = 0.85  # a layout engine may yet shrink the axes
_LARGEST_LEGEND = 0.45  # of the axes' height; a larger one stands beside them


class _TicksWithin(MaxNLocator):
    """Margins and the legend's room reach past what a quantity can be. Ticks should not."""

    def __init__(self, bounds: tuple[float, float], most: int) -> None:
        super().__init__(most, steps=[1, 2, 5, 10], min_n_ticks=3)
        self._bounds = bounds

    def tick_values(self, vmin: float, vmax: float) -> Any:
        ticks = np.asarray(super().tick_values(vmin, vmax))
        return ticks[(ticks > self._bounds[0] - 1e-9) & (ticks < self._bounds[1] + 1e-9)]


class Panel:
    def __init__(self, reading: Reading, ax: Axes | None) -> None:
        if ax is None:
            from matplotlib import pyplot

            ax = pyplot.subplots(layout="constrained")[1]
        if not isinstance(ax, Axes):
            raise ValueError(f"ax= takes one matplotlib Axes, not a {type(ax).__name__}.")
        self.ax, self.facts = ax, reading.facts
        self._keys: list[tuple[Any, str]] = []
        self._font_size = FontProperties(size="small").get_size_in_points()
        ax.spines[["top", "right"]].set_visible(False)
        ax.tick_params(labelsize="small")

    @property
    def letters(self) -> int:
        """How many small letters fit across the axes."""
        return max(int(self._points(self.ax.bbox.width) / (_LETTER * self._font_size)), 12)

    @property
    def lines(self) -> int:
        """How many lines of small text fit down the axes."""
        return max(int(self._points(self.ax.bbox.height) / (_LINE * self._font_size)), 2)

    def x(self, label: str, bounds: tuple[float, float] = ANY) -> None:
        self._axis(self.ax.xaxis, label, bounds, self.letters, int(np.clip(self.letters // 8, 3, 8)))

    def y(self, label: str, bounds: tuple[float, float] = ANY) -> None:
        letters = int(self.lines * _LINE / _LETTER)
        self._axis(self.ax.yaxis, label, bounds, letters, int(np.clip(self.lines * 0.6, 3, 9)))

    def key(self, handle: Artist | tuple[Artist, ...], label: str) -> None:
        self._keys.append((handle, label))

    def line_key(self, label: str, **style: Any) -> None:
        self.key(Line2D([], [], **style), label)

    def group_names(self, groups: Sequence[str]) -> list[str]:
        """Names for the groups that get a look of their own, and one for the rest."""
        rest = len(groups) - MOST_GROUPS
        return shortened(groups[:MOST_GROUPS]) + ([f"{rest:,} more"] if rest > 0 else [])

    def group_keys(self, groups: Sequence[str], colours: Sequence[str] = ()) -> None:
        """A line style for each group. One without a name is all the ensembles."""
        for number, name in enumerate(self.group_names(groups)):
            if name:
                self.line_key(name, color=colours[number] if colours else INK, **group_line(number))

    def spread(self, x: np.ndarray, mean: np.ndarray, sd: np.ndarray, colour: str, groups: int) -> None:
        """A band of one standard deviation, or a bar where a point has no neighbour to make one with."""
        has = np.pad(np.isfinite(sd), 1)
        lone = has[1:-1] & ~has[:-2] & ~has[2:]
        if has.sum() > lone.sum():
            self.ax.fill_between(x, mean - sd, mean + sd, color=colour, alpha=0.18 / groups**0.7, linewidth=0)
        if lone.any():
            self.ax.vlines(x[lone], (mean - sd)[lone], (mean + sd)[lone], color=colour, alpha=0.5)
        if has.any() and (fact := "mean ± SD of ensembles") not in self.facts:
            self.facts.append(fact)

    def empty(self, reason: str = NO_VALUES) -> Axes:
        text = textwrap.fill(reason, int(self.letters * _SLACK))
        self.ax.text(0.5, 0.5, text, transform=self.ax.transAxes, ha="center", va="center", size="small")
        self.ax.tick_params(bottom=False, left=False, labelbottom=False, labelleft=False)
        self._keys.clear()
        return self.finish()

    def finish(self) -> Axes:
        self.ax.set_title(literal(self._title()), size="small")
        self.ax.autoscale_view()
        if self._keys:
            self._place_legend()
        return self.ax

    def _points(self, pixels: float) -> float:
        return pixels * 72 / self.ax.figure.dpi

    def _axis(self, axis: Axis, label: str, bounds: tuple[float, float], letters: int, ticks: int) -> None:
        letters = int(letters * self._font_size / axis.label.get_size())
        axis.set_label_text(
            literal(textwrap.fill(label, max(int(1.15 * letters), 24), break_on_hyphens=False))
        )
        axis.set_major_locator(_TicksWithin(bounds, ticks))
        axis.set_major_formatter(ScalarFormatter(useOffset=False))

    def _title(self) -> str:
        lines: list[str] = []
        for fact in self.facts:
            if lines and len(lines[-1]) + len(fact) < self.letters:
                lines[-1] += f"; {fact}"
            else:
                lines.append(fact)
        return "\n".join(lines)

    def _legend(self, **options: Any) -> Legend:
        handles, labels = zip(*self._keys, strict=True)
        tight = {"columnspacing": 1, "handletextpad": 0.5, "labelspacing": 0.25, "borderaxespad": 0.2}
        # Matplotlib drops a label that starts with an underscore, so the texts are set afterwards.
        legend = self.ax.legend(
            handles,
            [" "] * len(labels),
            fontsize="small",
            edgecolor="none",
            framealpha=0.9,
            **tight | options,
        )
        for text, label in zip(legend.get_texts(), labels, strict=True):
            text.set_text(literal(label))
        return legend

    def _place_legend(self) -> None:
        """In the fewest rows that fit across the top, with the y axis stretched to clear it."""
        count = len(self._keys)
        for columns in sorted({-(-count // rows) for rows in range(1, count + 1)}, reverse=True):
            box = self._legend(loc="upper left", ncols=columns).get_window_extent()
            if box.width < self.ax.bbox.width:
                break
        share = box.height / (self.ax.bbox.height * _SLACK)
        if share > _LARGEST_LEGEND:
            self._legend(loc="upper left", bbox_to_anchor=(1, 1))
            return
        # Through the data limits, so that axes which are shared still scale to each other's data.
        scale = self.ax.yaxis.get_transform()
        low, high = scale.transform(np.array(self.ax.get_ylim()))
        top = scale.inverted().transform(np.array([low + (high - low) / (1 - share)]))[0]
        self.ax.update_datalim([(0, top)], updatex=False)
        self.ax.autoscale_view()
