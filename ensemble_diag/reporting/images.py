"""A plot as an image that lives inside the page."""

import base64
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import xarray as xr

from ensemble_diag.plot.plain import PlainFigure, make_plain
from ensemble_diag.reporting.svg import SvgCanvas

_INCHES = (4.4, 3.2)  # at a phone's width, small text is still ten pixels high


@dataclass(frozen=True)
class Image:
    title: str
    caption: str
    source: str


def drawn(
    title: str, caption: str, plot: Callable[..., Any], result: xr.Dataset, *, lines: int = 0, **options: Any
) -> Image:
    """`lines` of text must fit above one another."""
    figure = PlainFigure((_INCHES[0], max(_INCHES[1], 1.2 + 0.21 * lines)))
    canvas = SvgCanvas(figure)
    plot(result, ax=figure.ax, **options)
    make_plain(figure)
    svg = base64.b64encode(canvas.text().encode()).decode()
    return Image(title, caption, f"data:image/svg+xml;base64,{svg}")
