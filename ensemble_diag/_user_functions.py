"""Naming and calling the functions that users supply as metrics and poolings."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import numpy as np


class _Named(Protocol):
    @property
    def name(self) -> str: ...


Named = TypeVar("Named", bound=_Named)


def checked_function_name(what: str, function: Any, name: Any) -> str:
    """Return the given name, or else the function's own. `what` is "metric" or "pooling"."""
    if not callable(function):
        raise ValueError(f"A {what} needs a function, not {function!r}.")
    if name == "" or name is None:
        own = getattr(function, "__name__", "")
        return own if own.isidentifier() else f"own_{what}"
    if not isinstance(name, str) or not name.strip() or not name.isprintable() or "/" in name:
        raise ValueError(f"A {what}'s name must be printable text without a slash, not {name!r}.")
    return name


def chosen_once(what: str, listed: list[Named]) -> list[Named]:
    """Remove repeats, and refuse two different functions of one name, since results are labelled by name."""
    by_name: dict[str, Named] = {}
    for each in listed:
        if by_name.setdefault(each.name, each) is not each:
            raise ValueError(f"Two {what}s are named {each.name!r}. Give yours a name of its own.")
    return list(by_name.values())


def called(
    subject: str, function: Callable[..., Any], *arguments: np.ndarray, **options: np.ndarray
) -> np.ndarray:
    """Call a user's function and return its result as float64. Any error names `subject`."""
    try:
        result = function(*arguments, **options)
    except MemoryError:
        raise
    except Exception as error:
        shapes = " and ".join(str(argument.shape) for argument in arguments)
        weighted = " The split is weighted, so it must take the keyword sample_weight." if options else ""
        raise ValueError(
            f"{subject} raised {type(error).__name__} on arrays of shape {shapes}: {error}."
            + (weighted if isinstance(error, TypeError) else "")
        ) from error
    try:
        if (array := np.asarray(result)).dtype.kind in "fiub":
            return array.astype(np.float64, copy=False)
    except (ValueError, TypeError):
        pass
    raise ValueError(f"{subject} must give real numbers, but gave {result!r:.80}.")
