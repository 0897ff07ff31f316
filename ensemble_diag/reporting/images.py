"""A plot as an image that lives inside the page."""

import base64
import io
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import matplotlib.style
import xarray as xr
from matplotlib.figure import Figure

_INCHES = (4.4, 3.2)  # at a phone's width, small text is still ten pixels high
# Text stays text, so the browser finds glyphs that matplotlib lacks. The salt makes the file repeatable.
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 11, "axes.labelsize": 10}
_NOT_IN_XML = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


@dataclass(frozen=True)
class Image:
    title: str
    caption: str
    source: str


def drawn(title: str, caption: str, plot: Callable[..., Any], result: xr.Dataset, **options: Any) -> Image:
    svg = io.StringIO()
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font|Matplotlib currently does not support")
        figure = Figure(_INCHES, layout="constrained")
        plot(result, ax=figure.subplots(), **options)
        figure.savefig(
            svg, format="svg", dpi=200, metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"])
        )
    text = _NOT_IN_XML.sub("\N{REPLACEMENT CHARACTER}", svg.getvalue())
    return Image(title, caption, f"data:image/svg+xml;base64,{base64.b64encode(text.encode()).decode()}")
