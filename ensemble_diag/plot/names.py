"""Users' names as text for a figure: short enough, still distinct, and never read as mathematics."""

from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import Any

from matplotlib import rcParams
from matplotlib.axis import Axis
from matplotlib.ticker import FixedFormatter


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


def shortened(names: Iterable[object], most: int = 24) -> list[str]:
    """Long names lose their middle and, if that leaves them alike, the start that they share."""
    whole = [" ".join(str(name).split()) for name in names]
    long = [name for name in whole if len(name) > most]
    shared = len(list(takewhile(lambda letters: len(set(letters)) == 1, zip(*long, strict=False))))
    for skipped in (0, shared):
        short = [_elided(name, skipped, most) for name in whole]
        if len(set(short)) == len(set(whole)):
            return short
    return [f"{name} ({number})" for number, name in enumerate(short, 1)]


def _elided(name: str, skipped: int, most: int) -> str:
    if skipped and len(name) > most:
        name = "…" + name[min(skipped, len(name) - most + 1) :]
    head = (most - 1) // 2
    return name if len(name) <= most else f"{name[:head]}…{name[head + 1 - most :]}"
