"""What looks alike in every figure: colours, markers and line styles."""

from collections.abc import Iterable, Sequence
from itertools import product, takewhile
from typing import Any

import numpy as np
from matplotlib import colormaps, rcParams
from matplotlib.axis import Axis
from matplotlib.colors import ListedColormap, to_hex
from matplotlib.ticker import FixedFormatter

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


# Users' names as text for a figure: short enough, still distinct, and never read as mathematics.

_HEADS = (0.5, 0.65, 0.35, 0.8, 0.2)  # the share of a shortened name that comes before the gap


def literal(text: str) -> str:
    """An escape lasts where `parse_math=False` would not: ticks are made anew, and shared between axes."""
    return text.replace("$", r"\$") if rcParams["text.parse_math"] else text


def name_ticks(axis: Axis, places: Iterable[float], names: Sequence[str], **style: Any) -> None:
    """`set_ticks` would swap the process's warning filters to set labels, which is unsafe in threads."""
    axis.set_ticks(list(places))
    axis.set_major_formatter(FixedFormatter([literal(name) for name in names]))
    for tick in axis.get_major_ticks():
        tick.label1.set(**style)
        tick.label2.set(**style)


def shortened(names: Iterable[object], most: int = 24, *, numbered: bool = False) -> list[str]:
    """Long names lose their middle or, if that leaves them alike, another part, or the start that they share.

    They end in their number if `numbered`, or if nothing else keeps them apart.
    """
    whole = [" ".join(str(name).split()) for name in names]
    long = [name for name in whole if len(name) > most]
    shared = len(list(takewhile(lambda letters: len(set(letters)) == 1, zip(*long, strict=False))))
    for share, skipped in product(_HEADS, (0, shared)):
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
