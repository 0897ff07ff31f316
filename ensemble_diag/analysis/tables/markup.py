"""How Markdown and LaTeX spell plain text, a marked cell and a direction."""

import re
from collections.abc import Callable
from typing import NamedTuple

_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "*": "{*}", "±": r"$\pm$"}
    | {"`": r"\textasciigrave{}", '"': r'\string"'}  # babel makes a command of the quote
)
_LIGATURE = re.compile(r"([-',])(?=\1)")
# Underscores within a word are never markup, and stay legible.
_MARKDOWN = re.compile(r"((?<=[^\W_])_+(?=[^\W_]))|[\\`*_<\[&$~^@{]")


class Markup(NamedTuple):
    escape: Callable[[object], str]
    marks: tuple[str, str, str]  # around a cell that is unmarked, tied and best
    arrows: tuple[str, str]  # lower is better, and higher


def _markdown(text: object) -> str:
    escaped = _MARKDOWN.sub(lambda match: match[1] or f"\\{match[0]}", _one_line(text))
    return escaped.replace("|", "&#124;")


def _latex(text: object) -> str:
    return _LIGATURE.sub(r"\1{}", _one_line(text).translate(_LATEX))


def _one_line(text: object) -> str:
    return " ".join(str(text).split())


MARKDOWN = Markup(_markdown, ("{}", "<ins>{}</ins>", "**{}**"), ("↓", "↑"))
LATEX = Markup(_latex, ("{}", r"\underline{{{}}}", r"\textbf{{{}}}"), (r"$\downarrow$", r"$\uparrow$"))
