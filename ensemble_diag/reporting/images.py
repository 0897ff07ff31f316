"""Draw a plot as an SVG image that is embedded in the page.

The same data always give the same bytes. Text is stored as text, so a browser can show characters that
matplotlib's font lacks. `savefig` offers both only through rcParams, which would affect other threads, so
this module has its own renderer, built on the public interface of matplotlib's SVG renderer.
"""

import base64
import io
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache
from typing import Any

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.backends.backend_mixed import MixedModeRenderer
from matplotlib.backends.backend_svg import RendererSVG
from matplotlib.font_manager import FontProperties, findfont
from matplotlib.ft2font import FT2Font
from matplotlib.image import imsave
from matplotlib.textpath import text_to_path
from matplotlib.transforms import Affine2D

from ensemble_diag.plot.plain import FONT, PlainFigure, make_plain, plain_font

_INCHES = (4.0, 3.0)  # At a phone's width, small text is then still ten pixels high.
_DPI = 200  # The resolution of rasterised marks.
_STYLE = f"text{{font-family: '{FONT}', Verdana, Geneva, Arial, Helvetica, sans-serif}}"
_NOT_IN_XML = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_RANDOM_ID = re.compile(r'(?:(?<= id=")|(?<=href="#)|(?<=url\(#))[a-zA-Z]\w*[0-9a-f]{10}(?=[")])')


@dataclass(frozen=True)
class Figure:
    """A figure of the page, which is drawn by calling ``plot(result, ax=ax, **options)``."""

    title: str
    caption: str
    plot: Callable[..., Any]
    result: Any
    options: dict[str, Any] = field(default_factory=dict)
    lines: int = 0  # The figure is made tall enough for this many lines of text.

    def data_url(self) -> str:
        """Draw the figure, and return it as the source of an ``img`` element."""
        figure = PlainFigure((_INCHES[0], max(_INCHES[1], 1.2 + 0.21 * self.lines)))
        canvas = _Canvas(figure)
        self.plot(self.result, ax=figure.ax, **self.options)
        make_plain(figure)
        return f"data:image/svg+xml;base64,{base64.b64encode(canvas.svg().encode()).decode()}"


class _Canvas(FigureCanvasBase):
    @cached_property
    def _for_layout(self) -> RendererSVG:
        return _Renderer(self.figure.bbox.size, io.StringIO())

    def get_renderer(self) -> RendererSVG:
        return self._for_layout

    def svg(self) -> str:
        file, figure = io.StringIO(), self.figure
        renderer = _Renderer(figure.bbox.size, file)
        width, height = figure.get_size_inches()
        figure.draw(MixedModeRenderer(figure, width, height, _DPI, renderer))  # type: ignore[arg-type]
        renderer.finalize()
        ids: dict[str, str] = {}
        text = _RANDOM_ID.sub(lambda found: ids.setdefault(found[0], f"id{len(ids)}"), file.getvalue())
        return _NOT_IN_XML.sub("\N{REPLACEMENT CHARACTER}", text)


class _Renderer(RendererSVG):
    def __init__(self, size: Any, file: io.StringIO) -> None:
        metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        super().__init__(size[0], size[1], file, image_dpi=_DPI, metadata=metadata)
        self.writer.element("style", _STYLE)

    def get_text_width_height_descent(self, s: str, prop: FontProperties, ismath: Any) -> Any:
        return _text_size(s, prop.get_size_in_points())

    def draw_text(
        self, gc: Any, x: float, y: float, s: str, prop: FontProperties, angle: float, *_: Any, **__: Any
    ) -> None:
        """Write a line of text, which the browser fits to its measured width in whichever font it has."""
        width, _height, _descent = self.get_text_width_height_descent(s, prop, False)
        attributes = {
            "transform": f"translate({x:.2f} {y:.2f}) rotate({-angle:g})",
            "font-size": f"{prop.get_size_in_points():.2f}",
            "textLength": f"{width:.2f}",
            "lengthAdjust": "spacingAndGlyphs",
        }
        self.writer.element("text", s, attrib=attributes)

    def draw_image(self, gc: Any, x: float, y: float, im: Any, transform: Any = None) -> None:
        """Embed an image in the file. The rows of `im` run upwards, and `transform` maps the unit square."""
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


@lru_cache(4096)
def _text_size(text: str, size: float) -> tuple[float, float, float]:
    """Measure plain text. A letter that the font lacks counts as a wide one, and gives no warning."""
    known = "".join(letter if ord(letter) in _letters() else "W" for letter in text)
    return text_to_path.get_text_width_height_descent(known, plain_font(size), False)


@cache
def _letters() -> frozenset[int]:
    return frozenset(FT2Font(findfont(plain_font())).get_charmap())
