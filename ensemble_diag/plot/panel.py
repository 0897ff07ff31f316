"""One Axes with its labels, its title, and a legend that has room of its own."""

import textwrap
from collections.abc import Sequence
from functools import partialmethod
from typing import Any

import numpy as np
from matplotlib import rcParams
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, font_scalings
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.legend import Legend
from matplotlib.lines import Line2D
from matplotlib.spines import Spine
from matplotlib.text import Text
from matplotlib.ticker import MaxNLocator, ScalarFormatter
from matplotlib.transforms import Bbox

from ensemble_diag.plot.results import ResultView
from ensemble_diag.plot.style import (
    INK,
    MOST_BANDED,
    MOST_DASHED,
    MOST_GROUPS,
    group_colour,
    group_line,
    literal,
    shortened,
)

ANY, SHARE, POSITIVE = (-np.inf, np.inf), (0, 1), (0, np.inf)
NO_VALUES = "Every value is NaN. The split may lack labels or these models, or there may be just one model."

_LETTER, _LINE = 0.56, 1.25  # the usual width of a letter and the height of a line, in font sizes
_CELL = 1.2  # a subplot with its margins, over its axes, before any layout
_LEGEND_SHARES = {"small": 0.3, "x-small": 0.5}  # the most of the axes' height that each font may take


class _TicksWithin(MaxNLocator):
    """Margins and the legend's room reach past what a quantity can be. Ticks should not."""

    def __init__(self, bounds: tuple[float, float], most: int) -> None:
        super().__init__(most, steps=[1, 2, 5, 10], min_n_ticks=3)
        self._bounds = bounds

    def tick_values(self, vmin: float, vmax: float) -> Any:
        ticks = np.asarray(super().tick_values(vmin, vmax))
        return ticks[(ticks > self._bounds[0] - 1e-9) & (ticks < self._bounds[1] + 1e-9)]


class Panel:
    def __init__(self, reading: ResultView, ax: Axes | None) -> None:
        if ax is None:
            from matplotlib import pyplot

            ax = pyplot.subplots(layout="constrained")[1]
        if not isinstance(ax, Axes):
            raise ValueError(f"ax= takes one matplotlib Axes, not a {type(ax).__name__}.")
        self.ax, self.facts = ax, reading.facts
        self._keys: list[tuple[Any, str]] = []
        self._is_crowded = False
        self._is_plain = isinstance(ax, PlainAxes)
        self.small = self.font_size("small")
        ax.spines[["top", "right"]].set_visible(False)
        ax.tick_params(labelsize=self.small)

    def font_size(self, name: str) -> float:
        """In points, of a relative size such as "small"."""
        return font_scalings[name] * (FONT_SIZE if self._is_plain else rcParams["font.size"])

    @property
    def letters(self) -> int:
        """How many small letters fit across the axes."""
        return self._letters_in(self.ax.bbox.width)

    @property
    def lines(self) -> int:
        """How many lines of small text fit down the axes."""
        return max(int(self._points(self.ax.bbox.height) / (_LINE * self.small)), 2)

    def x(self, label: str, bounds: tuple[float, float] = ANY) -> None:
        self._axis(self.ax.xaxis, label, bounds, self.letters / 8)

    def y(self, label: str, bounds: tuple[float, float] = ANY) -> None:
        self._axis(self.ax.yaxis, label, bounds, self.lines * 0.6)

    def key(self, handle: Artist | tuple[Artist, ...], label: str) -> None:
        self._keys.append((handle, label))

    def line_key(self, label: str, **style: Any) -> None:
        self.key(Line2D([], [], **(LINE if self._is_plain else {}) | style), label)

    def group_names(self, groups: Sequence[str], beside: int = 0) -> list[str]:
        """Names for the groups that get a look of their own, and one for the rest.

        `beside` is how many more letters their keys will have.
        """
        rest = len(groups) - MOST_GROUPS
        self._is_crowded = len(groups) > MOST_BANDED
        return shortened(groups[:MOST_GROUPS], int(np.clip(self.letters * 0.55 - beside, 20, 40))) + (
            [f"{rest:,} more"] if rest > 0 else []
        )

    def group_keys(self, groups: Sequence[str], colours: Sequence[str] = ()) -> None:
        """A line style for each group. One without a name is all the ensembles."""
        for number, name in enumerate(self.group_names(groups)):
            if name:
                self.line_key(name, color=colours[number] if colours else INK, **group_line(number))

    def crossed_keys(self, groups: Sequence[str]) -> None:
        """The groups of `crossed_line`."""
        if len(groups) <= MOST_DASHED:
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
        """A band of one standard deviation, or a bar where a point has no neighbour to make one with."""
        if groups > MOST_BANDED:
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
        text = textwrap.fill(reason, self.letters * 4 // 5)
        self.ax.text(0.5, 0.5, text, transform=self.ax.transAxes, ha="center", va="center", size=self.small)
        self.ax.tick_params(bottom=False, left=False, labelbottom=False, labelleft=False)
        self._keys.clear()
        return self.finish()

    def finish(self) -> Axes:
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
        return max(int(self._points(pixels) / (_LETTER * self.small)), 12)

    def _room(self) -> tuple[float, float]:
        """The pixels that the axes will keep, at least, if a layout engine makes way for their labels."""
        if self._is_plain:
            make_plain(self.ax)
        box = self.ax.bbox
        left, below = (axis.get_tightbbox() or box for axis in (self.ax.yaxis, self.ax.xaxis))
        title = 2 * _LINE * self.small / self._points(1)
        width = np.clip(_CELL * box.width - (box.x0 - left.x0), box.width / 4, box.width)
        height = np.clip(_CELL * box.height - (box.y0 - below.y0) - title, box.height / 4, box.height)
        return width, height

    def _axis(self, axis: Axis, label: str, bounds: tuple[float, float], ticks: float) -> None:
        axis.set_label_text(literal(label))
        axis.set_major_locator(_TicksWithin(bounds, int(np.clip(ticks, 3, 9))))
        axis.set_major_formatter(ScalarFormatter(useOffset=False))

    def _title(self, letters: int) -> str:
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
        """In the fewest rows that fit across the top, or else beside the axes. Gives the width lost."""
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
        """Through the data limits, so that axes which are shared still scale to each other's data."""
        if np.isclose(*self.ax.dataLim.intervaly):
            self.ax.update_datalim([(0, y) for y in self.ax.get_ylim()], updatex=False)
        scale = self.ax.yaxis.get_transform()
        low, high = scale.transform(np.array([min(self.ax.get_ylim()), self.ax.dataLim.y1]))
        top = scale.inverted().transform(np.array([low + (high - low) / (0.98 - share)]))[0]
        self.ax.update_datalim([(0, top)], updatex=False)
        self.ax.autoscale_view()


# A figure with matplotlib's own look, whatever the rcParams say.
#
# rcParams belong to the whole process, so they are never changed: each setting is given to its artist.

FONT = "DejaVu Sans"  # comes with matplotlib
FONT_SIZE, LABEL_SIZE = 11, 10
LINE: dict[str, Any] = {"linewidth": 1.5, "linestyle": "-", "marker": "", "markeredgewidth": 1}

_TICKS: dict[str, Any] = {
    **{
        "length": 3.5,
        "width": 0.8,
        "pad": 3.5,
        "direction": "out",
        "colors": "black",
        "labelsize": FONT_SIZE,
    },
    **dict.fromkeys(["bottom", "left", "labelbottom", "labelleft"], True),
    **dict.fromkeys(["top", "right", "labeltop", "labelright"], False),
}
_LEGEND: dict[str, Any] = {
    **{"frameon": True, "fancybox": True, "shadow": False, "facecolor": "white", "borderpad": 0.4},
    **{"handlelength": 2, "handleheight": 0.7, "numpoints": 1, "scatterpoints": 1, "markerscale": 1},
}


class PlainAxes(Axes):
    plot = partialmethod(Axes.plot, **LINE)
    hlines = partialmethod(Axes.hlines, linewidth=LINE["linewidth"])
    vlines = partialmethod(Axes.vlines, linewidth=LINE["linewidth"])
    scatter = partialmethod(Axes.scatter, marker="o")
    imshow = partialmethod(Axes.imshow, origin="upper")
    legend = partialmethod(Axes.legend, **_LEGEND)
    set_title = partialmethod(Axes.set_title, loc="center", pad=6)


class PlainFigure(Figure):
    """One panel, `ax`, measured in points."""

    def __init__(self, inches: tuple[float, float]) -> None:
        super().__init__(
            inches,
            dpi=72,
            facecolor="white",
            edgecolor="white",
            frameon=True,
            layout=ConstrainedLayoutEngine(h_pad=3 / 72, w_pad=3 / 72, hspace=0.02, wspace=0.02),
        )
        self.subplotpars.update(left=0.125, bottom=0.11, right=0.9, top=0.88)
        self.ax = _cleared(self.add_subplot(axes_class=PlainAxes))

    def add_axes(self, *arguments: Any, **options: Any) -> Axes:
        """A colour bar's axes come this way."""
        return _cleared(super().add_axes(*arguments, **options))


def _cleared(ax: Axes) -> Axes:
    ax.set(facecolor="white", axisbelow="line", xmargin=0.05, ymargin=0.05)
    ax.grid(False, which="both")
    ax.tick_params(**_TICKS)
    ax.spines[:].set_visible(True)
    for axis in (ax.xaxis, ax.yaxis):
        axis.labelpad = 4
        axis.label.set_fontsize(LABEL_SIZE)
    return ax


def plain_font(size: float | str = FONT_SIZE) -> FontProperties:
    return FontProperties(
        family=[FONT], style="normal", variant="normal", weight="normal", stretch="normal", size=size
    )


def make_plain(artist: Artist) -> None:
    """Reset what no plot chooses, in an artist and all its parts. Do so before measuring or drawing it."""
    for ax in artist.findobj(Axes):
        ax.minorticks_off()
        for formatter in (ax.xaxis.get_major_formatter(), ax.yaxis.get_major_formatter()):
            if isinstance(formatter, ScalarFormatter):
                formatter.set_usetex(False)
                formatter.set_useMathText(False)
                formatter.set_useLocale(False)
                formatter.set_powerlimits((-5, 6))
    for part in artist.findobj():
        part.set_path_effects([])
        part.set_sketch_params(None)
        if isinstance(part, Text):
            part.set_fontproperties(plain_font(part.get_fontsize()))
            part.set_color("black")
            part.set_usetex(False)
        elif isinstance(part, Spine):
            part.set_edgecolor("black")
            part.set_linewidth(0.8)
        elif isinstance(part, Legend):
            part.get_frame().set_linewidth(1)
        elif isinstance(part, Line2D):
            part.set_solid_capstyle("projecting")
            part.set_dash_capstyle("butt")
            part.set_markeredgecolor(part.get_color())
