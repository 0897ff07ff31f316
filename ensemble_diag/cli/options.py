"""Options that several commands share, and the parsing of their values.

A dataclass declares a group of options once. A command takes the whole group by using that class as the type
of a parameter (see `with_option_groups`).
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, is_dataclass
from typing import Annotated, Any

from typer import Option

from ensemble_diag.analysis.metrics import DEFAULT_METRICS, METRICS
from ensemble_diag.poolings import POOLINGS


def names_option(description: str, metavar: str = "NAME") -> Any:
    """Declare an option that takes several names. Parse its value with `names`."""
    return Option(metavar=metavar, help=f"{description} Repeat the option or use commas for several.")


def names(texts: list[str] | None) -> list[str] | None:
    """Parse a repeatable, comma-separated option. Return None if it is absent, and [] if it is ''."""
    return [name.strip() for text in texts for name in text.split(",") if name.strip()] if texts else None


def given(**options: Any) -> dict[str, Any]:
    """Keep the options that the user set, so that all others take the library's defaults."""
    return {name: value for name, value in options.items() if value is not None}


def numbers(texts: list[str] | None, flag: str, expected: str) -> list[float] | None:
    """Parse a repeatable, comma-separated option as numbers. `expected` describes them in the error."""
    try:
        return [float(text) for text in names(texts) or []] if texts else None
    except ValueError:
        raise ValueError(f"{flag} takes {expected}.") from None


def class_mix(text: str | None, flag: str = "--target-prior") -> str | list[float] | None:
    """Convert the text of a class mix to the value that `target_prior=` takes."""
    if text is None or text == "uniform":
        return text
    try:
        return [float(share) for share in text.split(",")]
    except ValueError:
        raise ValueError(
            f"{flag} {text!r} must be uniform, or a share for each class, as in 0.5,0.3,0.2."
        ) from None


Metrics = Annotated[list[str] | None, names_option(f"Metrics to compute: {', '.join(METRICS)}, or all.")]
POOLED = f"{', '.join(POOLINGS)}, or a power mean such as 'power(0.5)'"
Poolings = Annotated[list[str] | None, names_option(f"Poolings to use: single, vote, {POOLED}.")]
SoftPoolings = Annotated[list[str] | None, names_option(f"Poolings to use: single, {POOLED}.")]
Loss = Annotated[str | None, Option(metavar="NAME", help="The loss: nll (the default), brier or zero_one.")]
Family = Annotated[
    list[str] | None,
    names_option("Meta columns that define a family (default: all but seed); '' makes one family.", "COLUMN"),
]
Fit = Annotated[
    str | None,
    Option(metavar="SPLIT", help="The split to fit on (default: val, or else test or the only one)."),
]
Folds = Annotated[int | None, Option(metavar="N", help="Number of cross-validation folds (default: 5).")]
Resamples = Annotated[int | None, Option(metavar="N", help="Number of bootstrap resamples (default: 1000).")]
TargetPrior = Annotated[
    str | None, Option(metavar="MIX", help="The class mix to fit for: uniform, or shares as in 0.5,0.3,0.2.")
]


GroupColumn = Annotated[
    str | None,
    Option(metavar="COLUMN", help="The column that groups related examples, such as a patient id."),
]
WeightColumn = Annotated[str | None, Option(metavar="COLUMN", help="The column of sample weights.")]
FoldColumn = Annotated[
    str | None, Option(metavar="COLUMN", help="The column that gives each example's cross-validation fold.")
]
ExampleColumns = Annotated[
    list[str] | None, names_option("Other columns to keep, for use with --per and --where.", "COLUMNS")
]


@dataclass(frozen=True)
class Breakdown:
    """The options that break a result down by parts of a split."""

    per: Annotated[
        str | None,
        Option(
            metavar="WHAT",
            help="Break results down by class, example, frequency (head, medium, tail) or a column.",
        ),
    ] = None
    frequency: Annotated[
        str | None,
        Option(
            metavar="RULE",
            help="How --per frequency groups classes: thirds (the default), or thresholds of 100 and 20 "
            "training examples.",
        ),
    ] = None

    def __post_init__(self) -> None:
        if self.frequency is not None and self.per != "frequency":
            raise ValueError("--frequency says how classes are grouped, so it needs --per frequency.")

    def options(self) -> dict[str, Any]:
        """Return the keyword arguments for an analysis."""
        return given(per=self.per, frequency=self.frequency)

    def metrics(self, asked: list[str] | None) -> list[str] | None:
        """Return the metrics asked for, or else the default metrics that support this breakdown."""
        per = "class" if self.per == "frequency" else self.per
        return names(asked) or [name for name in DEFAULT_METRICS if per in METRICS[name].per] or None


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap a command for Typer, replacing each dataclass parameter with the fields of that class."""

    @functools.wraps(command)
    def run(**values: Any) -> None:
        _call(command, values)

    parameters = list(_parameters(command))
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _parameters(target: Any) -> Iterator[inspect.Parameter]:
    """List the parameters of a function or dataclass, expanding nested option groups."""
    for parameter in inspect.signature(target).parameters.values():
        if is_dataclass(parameter.annotation):
            yield from _parameters(parameter.annotation)
        else:
            yield parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)


def _call(target: Any, values: dict[str, Any]) -> Any:
    """Call a function or dataclass with the parsed values, building its option groups first."""
    arguments = {
        name: _call(parameter.annotation, values) if is_dataclass(parameter.annotation) else values[name]
        for name, parameter in inspect.signature(target).parameters.items()
    }
    return target(**arguments)
