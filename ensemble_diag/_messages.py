"""Helpers for the wording of errors and warnings, which every layer shares.

A message names an option as its user would type it, so the same error reads `per='class'` in Python and
`--per class` on the command line.
"""

import difflib
import sys
import unicodedata
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from numbers import Integral
from pathlib import Path

_PACKAGE = str(Path(__file__).parent)
_listener: ContextVar[Callable[[str], object] | None] = ContextVar("listener", default=None)
_as_flag: ContextVar[Callable[[str, object], str | None] | None] = ContextVar("as_flag", default=None)


def option(name: str, value: object = ...) -> str:
    """Spell an option, with its value if one is given, for Python or for the command line.

    Call this when the message is made. A module-level constant would be built once for both kinds of user.
    """
    if (as_flag := _as_flag.get()) and (flag := as_flag(name, value)):
        return flag
    return f"{name}=" if value is ... else f"{name}={value!r}"


def advice_for(*, python: str, command: str) -> str:
    """Choose between advice for Python and for the command line, when more than an option differs."""
    return command if _as_flag.get() else python


def as_loose_files() -> str:
    """Say how to read files that are not a store."""
    return advice_for(python="with LogitStore.from_files", command="by naming them, as in FOLDER/*.npy")


def adding() -> str:
    """Name the way to add models to a store."""
    return advice_for(python="add or add_files", command="`ensemble-diag import`")


@contextmanager
def options_as_flags(as_flag: Callable[[str, object], str | None]) -> Iterator[None]:
    """Word this thread's messages for a command. `as_flag` returns None for an option without a flag."""
    token = _as_flag.set(as_flag)
    try:
        yield
    finally:
        _as_flag.reset(token)


def listing(names: Iterable[object], *, most: int = 12) -> str:
    """Quote names for a message, and count those past the first few."""
    quoted = [repr(str(name)) for name in names]
    hidden = len(quoted) - most
    return ", ".join(quoted[:most]) + (f" and {hidden:,} more" if hidden > 0 else "")


def counted(count: int, noun: str, plural: str = "") -> str:
    """Write a count with its noun, as in "1 model" or "2,000 models"."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def suggestion(name: object, known: Iterable[str]) -> str:
    """Offer the nearest known name, if one is near, and list the choices."""
    choices = list(known)
    if not choices:
        return "There are none to choose from."
    composed = unicodedata.normalize("NFC", str(name))
    for choice in choices:
        if choice != str(name) and unicodedata.normalize("NFC", choice) == composed:
            return f"{choice!r} looks the same, but in Unicode it is {choice!a} and yours is {str(name)!a}."
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(str(name).lower(), by_lower_case, n=1, cutoff=0.5)
    offer = f"Did you mean {by_lower_case[nearest[0]]!r}? " if nearest else ""
    return f"{offer}The choices are {listing(choices)}."


def check_name(what: str, name: object, known: Collection[str]) -> None:
    """Refuse a name that is not among `known`. `what` is its noun, such as "split"."""
    if not isinstance(name, str) or name not in known:
        shown = str(name) if isinstance(name, str) else name  # NumPy's strings have a noisy repr
        raise ValueError(f"There is no {what} {shown!r}. {suggestion(name, known)}")


def checked_names(what: str, names: str | Iterable[str], known: Collection[str]) -> list[str]:
    """Return one name or several as a list without repeats, and refuse any that is not in `known`."""
    given = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    if not given:
        raise ValueError(f"Name at least one {what}. The choices are {listing(known)}.")
    for name in given:
        check_name(what, name, known)
    return list(dict.fromkeys(map(str, given)))


def checked_count(name: str, value: object, least: int = 1) -> int:
    """Return an option's value as an integer, and refuse one below `least`."""
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
        raise ValueError(f"{option(name)} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


@contextmanager
def warnings_to(listener: Callable[[str], object]) -> Iterator[None]:
    """Hand this thread's calls of `warn` to `listener`. Python's filters, which all threads share, stay put.

    A thread that the block starts warns in the usual way, unless it runs in `contextvars.copy_context()`.
    """
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def warn(message: str) -> None:
    """Warn at the user's own line, however deep in the package the cause was found."""
    if listener := _listener.get():
        listener(message)
        return
    level, frame = 2, sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, UserWarning, stacklevel=level)


@contextmanager
def warnings_once() -> Iterator[None]:
    """Give each distinct warning once, since every model of a call may give cause for the same words."""
    outside, said = copy_context(), set()

    def once(message: str) -> None:
        if message not in said:
            said.add(message)
            outside.run(warn, message)

    with warnings_to(once):
        yield
