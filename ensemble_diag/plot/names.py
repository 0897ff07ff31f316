"""Users' names as text for a figure: short enough, still distinct, and never read as mathematics."""

from collections.abc import Iterable, Sequence
from itertools import product, takewhile
from typing import Any

from matplotlib import rcParams
from matplotlib.axis import Axis
from matplotlib.ticker import FixedFormatter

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
