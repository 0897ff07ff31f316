"""What looks alike in every figure: colours, markers and line styles."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import ListedColormap, to_hex

# Okabe and Ito's colours for the poolings, and Paul Tol's for all else.
POOLING_COLOURS = {
    "single": "#777777",
    "logit": "#0072B2",
    "prob": "#D55E00",
    "vote": "#009E73",
    "median": "#CC79A7",
    "recipe": "#AA4499",
}
_SPARE_COLOURS = ("#E69F00", "#56B4E9", "#000000", "#882255", "#999933")
GROUP_COLOURS = (
    "#882255",
    "#DDAA33",
    "#66CCEE",
    "#332288",
    "#EE99AA",
    "#999933",
    "#AA4499",
    "#117733",
    "#EE7733",
    "#0077BB",
    "#000000",
    "#44AA99",
)
INK, FAINT = "#222222", "#C8C8C8"
ORDERED = ListedColormap(colormaps["RdPu"](np.linspace(0.27, 1, 256)))

MARKERS = ("o", "s", "^", "D", "v", "P", "X", "<", ">", "*", "p", "d")
DASHES = ("-", (0, (4, 1.5)), (0, (1, 1.2)), (0, (5, 1.2, 1, 1.2)), (0, (8, 2)), (0, (2, 3)), (0, (1, 3)))
_POOLING_MARKERS = {"single": "o", "logit": "s", "prob": "^", "vote": "D", "median": "v"}
_SPARE_MARKERS = ("P", "X", "<", ">", "p", "h", "d")
MOST_GROUPS = len(MARKERS)  # more cannot be told apart
MOST_DASHED = 4  # groups that dashes alone tell apart; more take the colours
MOST_BANDED = 7  # the bands of more groups would bury their lines

GUIDE: dict[str, Any] = {"color": INK, "linewidth": 0.7, "linestyle": ":", "zorder": 0.9}
MOST_VECTORS = 2000  # more marks are drawn as pixels, to keep an SVG or a PDF small


class PoolingLooks:
    """The usual poolings always look the same. The others in a result share out the spare looks, in order."""

    def __init__(self, poolings: Iterable[str] = ()) -> None:
        self._others = [name for name in poolings if name not in POOLING_COLOURS]
        spare = list(_SPARE_COLOURS)
        if len(self._others) > len(spare):  # so many are as a rule a sweep of powers, which a scale suits
            spare = [to_hex(colour) for colour in ORDERED(np.linspace(0, 1, len(self._others)))]
        self._colours = POOLING_COLOURS | dict(zip(self._others, spare, strict=False))

    def colour(self, pooling: str) -> str:
        return self._colours.get(pooling, INK)

    def marker(self, pooling: str) -> str:
        if pooling in self._others:
            return _SPARE_MARKERS[self._others.index(pooling) % len(_SPARE_MARKERS)]
        return _POOLING_MARKERS.get(pooling, "o")

    def line(self, pooling: str) -> dict[str, Any]:
        """Logit and prob often coincide, so the one beneath is the wider."""
        return {"color": self.colour(pooling), "linewidth": 2.0 if pooling == "logit" else 1.3}


def group_line(number: int) -> dict[str, Any]:
    if number >= MOST_GROUPS:
        return {"linewidth": 0.5, "alpha": 0.35, "marker": ".", "markersize": 2, "zorder": 1.5}
    return {"linestyle": DASHES[number % len(DASHES)], "marker": MARKERS[number], "markersize": 3.5}


def group_colour(number: int) -> str:
    return GROUP_COLOURS[number] if number < MOST_GROUPS else FAINT


def crossed_line(look: dict[str, Any], kind: int, group: int | None, groups: int) -> dict[str, Any]:
    """A line of one kind, such as a pooling, and one group; or with no group, the kind's key in a legend.

    The kind has its `look` and the group its dashes, until there are so many groups that they swap.
    """
    if groups <= MOST_DASHED:
        return look | ({} if group is None else group_line(group))
    line = {"linestyle": DASHES[kind % len(DASHES)], "linewidth": 1.1}
    return (
        line | {"color": INK} if group is None else group_line(group) | line | {"color": group_colour(group)}
    )


def dots(count: int, **changes: Any) -> dict[str, Any]:
    """Smaller and fainter as they crowd."""
    return {
        "s": float(np.clip(180 / np.sqrt(max(count, 1)), 3, 28)),
        "alpha": float(np.clip(25 / np.sqrt(max(count, 1)), 0.3, 0.85)),
        "linewidths": 0,
        "rasterized": count > MOST_VECTORS,
    } | changes
