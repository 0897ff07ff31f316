"""A plot as an image that lives inside the page."""

import base64
import io
import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import xarray as xr
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.backends.backend_mixed import MixedModeRenderer
from matplotlib.backends.backend_svg import RendererSVG
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont
from matplotlib.ft2font import FT2Font
from matplotlib.image import imsave
from matplotlib.transforms import Affine2D

from ensemble_diag.plot.plain import FONT, PlainFigure, make_plain, plain_font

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


# A figure as repeatable SVG whose text stays text, so that a browser finds glyphs that matplotlib lacks.
#
# `savefig` offers this through rcParams alone, which other threads would see.

_DPI = 200  # of what is drawn as pixels
_FONTS = f"text{{font-family: '{FONT}', Verdana, Geneva, Arial, Helvetica, sans-serif !important}}"
_NOT_IN_XML = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


class SvgCanvas(FigureCanvasBase):
    """For a figure of 72 dots to the inch."""

    def get_renderer(self) -> RendererSVG:
        return _Renderer(self.figure, io.StringIO())

    def text(self) -> str:
        svg, figure = io.StringIO(), self.figure
        renderer = _Renderer(figure, svg)
        width, height = figure.get_size_inches()
        figure.draw(MixedModeRenderer(figure, width, height, _DPI, renderer))  # type: ignore[arg-type]
        renderer.finalize()
        return _NOT_IN_XML.sub("\N{REPLACEMENT CHARACTER}", svg.getvalue())


class _Renderer(RendererSVG):
    def __init__(self, figure: Figure, svg: io.StringIO) -> None:
        metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        super().__init__(*figure.bbox.size, svg, image_dpi=_DPI, metadata=metadata)
        self.writer.element("style", _FONTS)
        self._numbers = itertools.count()

    def _make_id(self, type: str, content: object) -> str:
        return f"{type}{next(self._numbers)}"

    def get_text_width_height_descent(self, s: str, prop: FontProperties, ismath: Any) -> Any:
        """A letter that the font lacks is given a full width, and no warning."""
        known = "".join(letter if ord(letter) in _letters() else "W" for letter in s)
        return super().get_text_width_height_descent(known, prop, ismath)

    def _draw_text_as_path(self, *arguments: Any, **options: Any) -> None:
        self._draw_text_as_text(*arguments, **options)

    def draw_image(self, gc: Any, x: float, y: float, im: Any, transform: Any = None) -> None:
        """Always inside the file. The rows of `im` run upwards, and `transform` is of the unit square."""
        if not im.size:
            return
        (height, width, _), png = im.shape, io.BytesIO()
        imsave(png, im, format="png", origin="upper", metadata={"Software": None})  # type: ignore[dict-item]
        size = (
            Affine2D().scale(72 / _DPI)
            if transform is None
            else Affine2D().scale(1 / width, 1 / height) + transform
        )
        place = size + Affine2D().translate(x, y).scale(1, -1).translate(0, self.height)
        attributes = {
            "xlink:href": f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}",
            "transform": f"matrix({' '.join(f'{value:g}' for value in place.get_matrix()[:2].T.flat)})",
            "style": "image-rendering:crisp-edges;image-rendering:pixelated",
        }
        self.writer.element("image", attrib=attributes, width=str(width), height=str(height))


@cache
def _letters() -> frozenset[int]:
    return frozenset(FT2Font(findfont(plain_font())).get_charmap())
