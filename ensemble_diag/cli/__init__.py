"""The `ensemble-diag` command line.

A command is a function whose parameters are its options. It calls the library and prints the result through
`ed.summary`. To add one, write the function in the module for its topic and list it in `_COMMANDS`.
"""

import io
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import typer

from ensemble_diag._messages import options_as_flags, warnings_to
from ensemble_diag.cli import (
    analyses,
    catalogue,
    comparisons,
    decisions,
    networks,
    recipes,
    reports,
    stores,
    submissions,
)
from ensemble_diag.cli.options import with_option_groups
from ensemble_diag.cli.output import ErrorPrinter

__all__ = ["main"]

_COMMANDS: dict[str, Callable[..., None]] = {
    "demo": reports.demo,
    "import": stores.import_files,
    "annotate": stores.annotate,
    "info": stores.info,
    "verify": stores.verify,
    "report": reports.report,
    "evaluate": analyses.evaluate,
    "decompose": analyses.decompose,
    "calibrate": analyses.calibrate,
    "curves": analyses.curves,
    "compare": comparisons.compare,
    "leaderboard": comparisons.leaderboard,
    "contributions": comparisons.contributions,
    "mcnemar": comparisons.mcnemar,
    "scatter-fit": analyses.scatter_fit,
    "diversity": analyses.diversity,
    "pairwise": analyses.pairwise,
    "shift": analyses.shift,
    "detect": analyses.detect,
    "inspect": analyses.inspect,
    "confusion": analyses.confusion,
    "select": recipes.select,
    "frontier": recipes.frontier,
    "conformal": decisions.conformal,
    "abstain": decisions.abstain,
    "hold-out": decisions.hold_out,
    "thresholds": decisions.thresholds,
    "cascade": decisions.cascade,
    "adjust": decisions.adjust,
    "estimate-prior": decisions.estimate_prior,
    "export": decisions.export,
    "predict": submissions.predict,
    "manifests": catalogue.manifests,
    "collect": networks.collect,
    "train": networks.train,
    "compile": reports.compile_kernels,
}


@cache
def program() -> Any:
    """Build the group of all commands. It is built once in a process."""
    app = typer.Typer(
        help="Diagnose classifier ensembles from their saved predictions. Start with: ensemble-diag demo",
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name, function in _COMMANDS.items():
        app.command(name)(with_option_groups(function))
    return typer.main.get_command(app)


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command line on `argv`, or on the program's arguments, and exit with its status."""
    errors = ErrorPrinter(program())
    if argv is None:  # As a program, it also prints other libraries' warnings as plain lines.
        warnings.showwarning = errors.warning
    if isinstance(sys.stdout, io.TextIOWrapper):  # Redirected output is cp1252 on Windows.
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings_to(errors.warning), options_as_flags(errors.as_flag):
        try:
            # The readers expand wildcards in paths. In other arguments, they stand for columns or models.
            program()(argv, prog_name="ensemble-diag", windows_expand_args=False)
        except (ValueError, OSError, MemoryError) as error:
            errors.error(error)
            raise SystemExit(1) from None
