"""Colours, markers, line styles and the display of users' names, which all figures share."""

from collections.abc import Iterable, Sequence
from itertools import product, takewhile
from typing import Any

import numpy as np
from matplotlib import colormaps, rcParams
from matplotlib.axis import Axis
from matplotlib.colors import ListedColormap, to_hex
from matplotlib.ticker import FixedFormatter

# Both palettes suit colour-blind readers: Okabe and Ito's for poolings, and Paul Tol's for everything else.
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
MAX_GROUPS = len(MARKERS)  # A reader cannot tell more groups apart.
MAX_DASHED_GROUPS = 4  # Dashes tell this many groups apart. More groups need colours.
MAX_BANDED_GROUPS = 7  # The bands of more groups would hide their lines.

GUIDE: dict[str, Any] = {"color": INK, "linewidth": 0.7, "linestyle": ":", "zorder": 0.9}
MAX_VECTOR_MARKS = 2000  # More marks are rasterised, to keep an SVG or a PDF small.


class PoolingStyles:
    """The colour and marker of each pooling. Built-in poolings have fixed ones, and others take spare ones in
    order.
    """

    def __init__(self, poolings: Iterable[str] = ()) -> None:
        self._others = [name for name in poolings if name not in POOLING_COLOURS]
        spare = list(_SPARE_COLOURS)
        if len(self._others) > len(spare):  # This is usually a sweep of powers, which suits a scale.
            spare = [to_hex(colour) for colour in ORDERED(np.linspace(0, 1, len(self._others)))]
        self._colours = POOLING_COLOURS | dict(zip(self._others, spare, strict=False))

    def colour(self, pooling: str) -> str:
        return self._colours.get(pooling, INK)

    def marker(self, pooling: str) -> str:
        if pooling in self._others:
            return _SPARE_MARKERS[self._others.index(pooling) % len(_SPARE_MARKERS)]
        return _POOLING_MARKERS.get(pooling, "o")

    def line(self, pooling: str) -> dict[str, Any]:
        """Return a line style. Logit and prob often coincide, so logit, which lies beneath, is wider."""
        return {"color": self.colour(pooling), "linewidth": 2.0 if pooling == "logit" else 1.3}


def group_line(number: int) -> dict[str, Any]:
    """Return the dashes and marker of the group with this index."""
    if number >= MAX_GROUPS:
        return {"linewidth": 0.5, "alpha": 0.35, "marker": ".", "markersize": 2, "zorder": 1.5}
    return {"linestyle": DASHES[number % len(DASHES)], "marker": MARKERS[number], "markersize": 3.5}


def group_colour(number: int) -> str:
    return GROUP_COLOURS[number] if number < MAX_GROUPS else FAINT


def crossed_line(look: dict[str, Any], kind: int, group: int | None, groups: int) -> dict[str, Any]:
    """Return the style of a line that belongs to both a kind, such as a pooling, and a group.

    With few groups, the kind has the colour in `look` and the group has the dashes. With many, they swap. If
    `group` is None, the style is for the kind's legend entry.
    """
    if groups <= MAX_DASHED_GROUPS:
        return look | ({} if group is None else group_line(group))
    line = {"linestyle": DASHES[kind % len(DASHES)], "linewidth": 1.1}
    return (
        line | {"color": INK} if group is None else group_line(group) | line | {"color": group_colour(group)}
    )


def dots(count: int, **changes: Any) -> dict[str, Any]:
    """Return options for `scatter` that make the dots smaller and fainter as their number grows."""
    return {
        "s": float(np.clip(180 / np.sqrt(max(count, 1)), 3, 28)),
        "alpha": float(np.clip(25 / np.sqrt(max(count, 1)), 0.3, 0.85)),
        "linewidths": 0,
        "rasterized": count > MAX_VECTOR_MARKS,
    } | changes


# Users' names are shortened so that they stay distinct, and are never parsed as mathtext.

_HEAD_SHARES = (0.5, 0.65, 0.35, 0.8, 0.2)  # Shares of a name to keep before the ellipsis, tried in order.


def literal(text: str) -> str:
    """Escape dollar signs. Unlike `parse_math=False`, an escape survives when ticks are recreated."""
    return text.replace("$", r"\$") if rcParams["text.parse_math"] else text


def name_ticks(axis: Axis, places: Iterable[float], names: Sequence[str], **style: Any) -> None:
    """Label an axis's ticks. `set_ticks(labels=)` changes the warning filters, which is not thread-safe."""
    axis.set_ticks(list(places))
    axis.set_major_formatter(FixedFormatter([literal(name) for name in names]))
    for tick in axis.get_major_ticks():
        tick.label1.set(**style)
        tick.label2.set(**style)


def shortened(names: Iterable[object], most: int = 24, *, numbered: bool = False) -> list[str]:
    """Shorten names to `most` characters while keeping them distinct.

    A long name loses its middle. If that makes two names equal, another part or their common prefix is
    removed instead. Each name ends in its position if `numbered` is set, or if nothing else keeps them
    distinct.
    """
    whole = [" ".join(str(name).split()) for name in names]
    long = [name for name in whole if len(name) > most]
    shared = len(list(takewhile(lambda letters: len(set(letters)) == 1, zip(*long, strict=False))))
    for share, skipped in product(_HEAD_SHARES, (0, shared)):
        short = [_elided(name, skipped, most, int(share * (most - 1))) for name in whole]
        if len(set(short)) == len(set(whole)):
            break
    else:
        short, numbered = [_elided(name, 0, most, (most - 1) // 2) for name in whole], True
    return [f"{name} ({number})" for number, name in enumerate(short, 1)] if numbered else short


def _elided(name: str, skipped: int, most: int, head: int) -> str:
    if skipped and len(name) > most:
        name = "…" + name[min(skipped, len(name) - most + 1) :]
    return name if len(name) <= most else f"{name[:head]}…{name[head + 1 - most :]}"
