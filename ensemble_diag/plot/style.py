"""What looks alike in every figure: colours, markers and line styles."""

from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import ListedColormap

# Okabe and Ito's colours for the poolings, and Paul Tol's for all else.
POOLING_COLOURS = {"single": "#777777", "logit": "#0072B2", "prob": "#D55E00", "vote": "#009E73"}
GROUP_COLOURS = ("#882255", "#DDAA33", "#66CCEE", "#332288", "#EE99AA", "#999933", "#AA4499")
INK, FAINT = "#222222", "#C8C8C8"
ORDERED = ListedColormap(colormaps["RdPu"](np.linspace(0.27, 1, 256)))

MARKERS = ("o", "s", "^", "D", "v", "P", "X")
DASHES = ("-", (0, (4, 1.5)), (0, (1, 1.2)), (0, (5, 1.2, 1, 1.2)), (0, (8, 2)), (0, (2, 3)), (0, (1, 3)))
MOST_GROUPS = len(MARKERS)  # more cannot be told apart

GUIDE: dict[str, Any] = {"color": INK, "linewidth": 0.7, "linestyle": ":", "zorder": 0.9}
MOST_VECTORS = 2000  # more marks are drawn as pixels, to keep an SVG or a PDF small


def pooling_line(pooling: str) -> dict[str, Any]:
    """Logit and prob often coincide, so the one beneath is the wider."""
    return {"color": POOLING_COLOURS[pooling], "linewidth": 2.0 if pooling == "logit" else 1.3}


def group_line(number: int) -> dict[str, Any]:
    if number >= MOST_GROUPS:
        return {"linewidth": 0.5, "alpha": 0.35, "marker": ".", "markersize": 2, "zorder": 1.5}
    return {"linestyle": DASHES[number], "marker": MARKERS[number], "markersize": 3.5}


def dots(count: int, **changes: Any) -> dict[str, Any]:
    """Smaller and fainter as they crowd."""
    return {
        "s": float(np.clip(180 / np.sqrt(max(count, 1)), 3, 28)),
        "alpha": float(np.clip(25 / np.sqrt(max(count, 1)), 0.3, 0.85)),
        "linewidths": 0,
        "rasterized": count > MOST_VECTORS,
    } | changes
