"""The progress bar of every layer."""

import sys

from tqdm import tqdm


def _is_watched() -> bool:
    return sys.stderr is not None and (sys.stderr.isatty() or "ipykernel" in sys.modules)


def notify(text: str) -> None:
    """Explain a wait, where a bar would show."""
    if _is_watched():
        tqdm.write(text, sys.stderr)


class Progress(tqdm):
    """A bar for work that outlasts a second, on a terminal or in a notebook. With no label it is hidden."""

    monitor_interval = 0  # or tqdm leaves a thread behind

    def __init__(self, label: str | None, total: float | None) -> None:
        super().__init__(
            desc=ascii(label)[1:-1],  # it may hold a model's name, which must not steer the terminal
            total=total,
            delay=1,
            leave=False,
            miniters=0,
            disable=not (label and _is_watched()),
            bar_format="{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}" if total else None,
        )
