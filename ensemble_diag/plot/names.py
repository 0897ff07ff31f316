"""Users' names as text for a figure: short enough, still distinct, and never read as mathematics."""

from collections.abc import Iterable
from itertools import takewhile

from matplotlib import rcParams


def literal(text: str) -> str:
    """An escape lasts where `parse_math=False` would not: ticks are made anew, and shared between axes."""
    return text.replace("$", r"\$") if rcParams["text.parse_math"] else text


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
