"""A figure with matplotlib's default look, whatever the user's rcParams say. The report draws on it.

rcParams are shared by every thread of the process, so they are never changed. Each setting is passed to its
artist instead.
"""

from functools import partialmethod
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.legend import Legend
from matplotlib.lines import Line2D
from matplotlib.spines import Spine
from matplotlib.text import Text
from matplotlib.ticker import ScalarFormatter

FONT = "DejaVu Sans"  # This font comes with matplotlib.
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
    """Axes whose drawing methods default to fixed values in place of rcParams."""

    plot = partialmethod(Axes.plot, **LINE)
    hlines = partialmethod(Axes.hlines, linewidth=LINE["linewidth"])
    vlines = partialmethod(Axes.vlines, linewidth=LINE["linewidth"])
    scatter = partialmethod(Axes.scatter, marker="o")
    imshow = partialmethod(Axes.imshow, origin="upper")
    legend = partialmethod(Axes.legend, **_LEGEND)
    set_title = partialmethod(Axes.set_title, loc="center", pad=6)


class PlainFigure(Figure):
    """A figure with one panel, `ax`. It has 72 dots to the inch, so a pixel is a point."""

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
        """Reset the style of axes that are added later, such as those of a colour bar."""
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
    """Reset the properties that no plot sets, in an artist and its children. Call it before drawing."""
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
