"""The layout that all figures share: axis labels, a title, and a legend that does not cover the data."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import rcParams
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.font_manager import font_scalings
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, ScalarFormatter
from matplotlib.transforms import Bbox

from ensemble_diag.plot.plain import FONT_SIZE, LINE, PlainAxes, make_plain
from ensemble_diag.plot.results import ResultView
from ensemble_diag.plot.style import (
    INK,
    MAX_BANDED_GROUPS,
    MAX_DASHED_GROUPS,
    MAX_GROUPS,
    group_colour,
    group_line,
    literal,
    shortened,
)

ANY, SHARE, POSITIVE = (-np.inf, np.inf), (0, 1), (0, np.inf)
NO_VALUES = "Every value is NaN. The split may lack labels or these models, or there may be just one model."

_LETTER_WIDTH, _LINE_HEIGHT = 0.56, 1.25  # Both are multiples of the font size.
_SUBPLOT_RATIO = 1.2  # Before layout, a subplot with its margins is this much larger than its axes.
_LEGEND_SHARES = {"small": 0.3, "x-small": 0.5}  # The largest share of the height, by font size.


class _TicksWithin(MaxNLocator):
    """A locator that leaves out ticks outside the range of the quantity, such as an accuracy above 1."""

    def __init__(self, bounds: tuple[float, float], most: int) -> None:
        super().__init__(most, steps=[1, 2, 5, 10], min_n_ticks=3)
        self._bounds = bounds

    def tick_values(self, vmin: float, vmax: float) -> Any:
        ticks = np.asarray(super().tick_values(vmin, vmax))
        return ticks[(ticks > self._bounds[0] - 1e-9) & (ticks < self._bounds[1] + 1e-9)]


class Panel:
    """One Axes while it is being drawn. A plot adds its data and legend entries, and then calls `finish`."""

    def __init__(self, view: ResultView, ax: Axes | None) -> None:
        if ax is None:
            from matplotlib import pyplot

            ax = pyplot.subplots(layout="constrained")[1]
        if not isinstance(ax, Axes):
            raise ValueError(f"ax= takes one matplotlib Axes, not a {type(ax).__name__}.")
        self.ax, self.facts = ax, view.facts
        self._keys: list[tuple[Any, str]] = []
        self._is_crowded = False
        self._is_plain = isinstance(ax, PlainAxes)
        self.small = self.font_size("small")
        ax.spines[["top", "right"]].set_visible(False)
        ax.tick_params(labelsize=self.small)

    def font_size(self, name: str) -> float:
        """Convert a relative font size, such as "small", to points."""
        return font_scalings[name] * (FONT_SIZE if self._is_plain else rcParams["font.size"])

    @property
    def letters(self) -> int:
        """The number of small letters that fit across the axes."""
        return self._letters_in(self.ax.bbox.width)

    @property
    def lines(self) -> int:
        """The number of lines of small text that fit down the axes."""
        return max(int(self._points(self.ax.bbox.height) / (_LINE_HEIGHT * self.small)), 2)

    def x(self, label: str, bounds: tuple[float, float] = ANY) -> None:
        """Label the x axis, and keep its ticks within `bounds`."""
        self._axis(self.ax.xaxis, label, bounds, self.letters / 8)

    def y(self, label: str, bounds: tuple[float, float] = ANY) -> None:
        """Label the y axis, and keep its ticks within `bounds`."""
        self._axis(self.ax.yaxis, label, bounds, self.lines * 0.6)

    def key(self, handle: Artist | tuple[Artist, ...], label: str) -> None:
        """Add a legend entry for an artist that has been drawn."""
        self._keys.append((handle, label))

    def line_key(self, label: str, **style: Any) -> None:
        """Add a legend entry with the given line style."""
        self.key(Line2D([], [], **(LINE if self._is_plain else {}) | style), label)

    def group_names(self, groups: Sequence[str], beside: int = 0) -> list[str]:
        """Return legend names for the groups that have their own style, and one name for all the rest.

        `beside` is the number of letters that the caller will add to each name.
        """
        rest = len(groups) - MAX_GROUPS
        self._is_crowded = len(groups) > MAX_BANDED_GROUPS
        return shortened(groups[:MAX_GROUPS], int(np.clip(self.letters * 0.55 - beside, 20, 40))) + (
            [f"{rest:,} more"] if rest > 0 else []
        )

    def group_keys(self, groups: Sequence[str], colours: Sequence[str] = ()) -> None:
        """Add a legend entry for each group. A group without a name holds all ensembles, and needs none."""
        for number, name in enumerate(self.group_names(groups)):
            if name:
                self.line_key(name, color=colours[number] if colours else INK, **group_line(number))

    def crossed_keys(self, groups: Sequence[str]) -> None:
        """Add legend entries for groups that were drawn with `crossed_line`."""
        if len(groups) <= MAX_DASHED_GROUPS:
            self.group_keys(groups)
            return
        for number, name in enumerate(self.group_names(groups)):
            self.line_key(name, color=group_colour(number), **group_line(number) | {"linestyle": "-"})

    def spread(
        self,
        x: np.ndarray,
        mean: np.ndarray,
        sd: np.ndarray,
        colour: str,
        groups: int,
        fact: str = "mean ± SD of ensembles",
    ) -> None:
        """Draw a band of one standard deviation, or an error bar at a point that has no neighbour."""
        if groups > MAX_BANDED_GROUPS:
            return
        has = np.pad(np.isfinite(sd), 1)
        lone = has[1:-1] & ~has[:-2] & ~has[2:]
        if has.sum() > lone.sum():
            self.ax.fill_between(x, mean - sd, mean + sd, color=colour, alpha=0.18 / groups**0.7, linewidth=0)
        if lone.any():
            self.ax.vlines(x[lone], (mean - sd)[lone], (mean + sd)[lone], color=colour, alpha=0.5)
        if has.any():
            self.facts.append(fact)

    def empty(self, reason: str = NO_VALUES) -> Axes:
        """Finish the panel with a message in place of data."""
        text = textwrap.fill(reason, self.letters * 4 // 5)
        self.ax.text(0.5, 0.5, text, transform=self.ax.transAxes, ha="center", va="center", size=self.small)
        self.ax.tick_params(bottom=False, left=False, labelbottom=False, labelleft=False)
        self._keys.clear()
        return self.finish()

    def finish(self) -> Axes:
        """Place the legend, set the title, wrap the axis labels and return the Axes."""
        self.ax.autoscale_view()
        width, height = self._room()
        if self._keys:
            width -= self._place_legend(width, height)
        self.ax.set_title(literal(self._title(self._letters_in(width))), size=self.small)
        for axis, length in ((self.ax.xaxis, width), (self.ax.yaxis, height)):
            # A label may reach a little past the ends of its axis.
            letters = int(1.25 * self._letters_in(length) * self.small / float(axis.label.get_fontsize()))
            label = textwrap.fill(axis.label.get_text(), max(letters, 26), break_on_hyphens=False)
            axis.set_label_text(label)
        return self.ax

    def _points(self, pixels: float) -> float:
        return pixels * 72 / self.ax.figure.dpi

    def _letters_in(self, pixels: float) -> int:
        return max(int(self._points(pixels) / (_LETTER_WIDTH * self.small)), 12)

    def _room(self) -> tuple[float, float]:
        """Estimate the width and height in pixels that the axes keep after layout makes room for labels."""
        if self._is_plain:
            make_plain(self.ax)
        box = self.ax.bbox
        left, below = (axis.get_tightbbox() or box for axis in (self.ax.yaxis, self.ax.xaxis))
        title = 2 * _LINE_HEIGHT * self.small / self._points(1)
        width = np.clip(_SUBPLOT_RATIO * box.width - (box.x0 - left.x0), box.width / 4, box.width)
        height = np.clip(
            _SUBPLOT_RATIO * box.height - (box.y0 - below.y0) - title, box.height / 4, box.height
        )
        return width, height

    def _axis(self, axis: Axis, label: str, bounds: tuple[float, float], ticks: float) -> None:
        axis.set_label_text(literal(label))
        axis.set_major_locator(_TicksWithin(bounds, int(np.clip(ticks, 3, 9))))
        axis.set_major_formatter(ScalarFormatter(useOffset=False))

    def _title(self, letters: int) -> str:
        """Join the facts into as few lines of `letters` characters as possible."""
        lines: list[str] = []
        for fact in dict.fromkeys(self.facts):
            if lines and len(lines[-1]) + len(fact) < letters:
                lines[-1] += f"; {fact}"
            else:
                lines.append(fact)
        return "\n".join(lines)

    def _legend(self, **options: Any) -> Bbox:
        handles, labels = zip(*self._keys, strict=True)
        tight = {"columnspacing": 1, "handletextpad": 0.5, "labelspacing": 0.25, "borderaxespad": 0.2}
        # Matplotlib drops a label that starts with an underscore, so the texts are set afterwards.
        legend = self.ax.legend(
            handles,
            [" "] * len(labels),
            loc="upper left",
            edgecolor="#E0E0E0",
            framealpha=0.9,
            **tight | options,
        )
        for text, label in zip(legend.get_texts(), labels, strict=True):
            text.set_text(literal(label))
        if self._is_plain:
            make_plain(legend)
        return legend.get_window_extent()

    def _place_legend(self, width: float, height: float) -> float:
        """Put the legend across the top if it fits, or else beside the axes. Return the width it takes."""
        count = len(self._keys)
        for size, largest in _LEGEND_SHARES.items():
            if self._is_crowded and count <= self.lines:
                break
            for columns in sorted({-(-count // rows) for rows in range(1, count + 1)}, reverse=True):
                box = self._legend(ncols=columns, fontsize=self.font_size(size))
                if box.width < width:
                    break
            if box.height < largest * height and (box.width < width or not self._is_crowded):
                self._clear_top(box.height / height)
                return 0
        return self._legend(bbox_to_anchor=(1, 1), fontsize=self.font_size("x-small")).width

    def _clear_top(self, share: float) -> None:
        """Leave `share` of the height free. Changing the data limits keeps shared axes autoscaling."""
        if np.isclose(*self.ax.dataLim.intervaly):
            self.ax.update_datalim([(0, y) for y in self.ax.get_ylim()], updatex=False)
        scale = self.ax.yaxis.get_transform()
        low, high = scale.transform(np.array([min(self.ax.get_ylim()), self.ax.dataLim.y1]))
        top = scale.inverted().transform(np.array([low + (high - low) / (0.98 - share)]))[0]
        self.ax.update_datalim([(0, top)], updatex=False)
        self.ax.autoscale_view()
