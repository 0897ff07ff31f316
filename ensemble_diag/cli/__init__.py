"""The command `ensemble-diag`: arguments in, tables out."""

import io
import sys
import warnings
from collections.abc import Callable, Sequence

import typer

from ensemble_diag._messages import options_as_flags, warnings_to
from ensemble_diag.cli import (
    analyses,
    catalogue,
    comparisons,
    networks,
    recipes,
    reports,
    stores,
    submissions,
)
from ensemble_diag.cli import analyses as calibration
from ensemble_diag.cli import analyses as lines
from ensemble_diag.cli import analyses as mistakes
from ensemble_diag.cli import recipes as guarantees
from ensemble_diag.cli import stores as verification
from ensemble_diag.cli.options import flattened
from ensemble_diag.cli.output import ErrorPrinter

__all__ = ["main"]

_COMMANDS: dict[str, Callable[..., None]] = {
    "demo": reports.demo,
    "import": stores.import_files,
    "annotate": stores.annotate,
    "info": stores.info,
    "verify": verification.verify,
    "report": reports.report,
    "evaluate": analyses.evaluate,
    "decompose": analyses.decompose,
    "calibrate": calibration.calibrate,
    "curves": calibration.curves,
    "compare": comparisons.compare,
    "leaderboard": comparisons.leaderboard,
    "contributions": comparisons.contributions,
    "mcnemar": comparisons.mcnemar,
    "scatter-fit": lines.scatter_fit,
    "diversity": analyses.diversity,
    "pairwise": analyses.pairwise,
    "shift": lines.shift,
    "detect": mistakes.detect,
    "inspect": mistakes.inspect,
    "confusion": mistakes.confusion,
    "select": recipes.select,
    "frontier": recipes.frontier,
    "conformal": guarantees.conformal,
    "abstain": guarantees.abstain,
    "hold-out": guarantees.hold_out,
    "thresholds": guarantees.thresholds,
    "predict": submissions.predict,
    "manifests": catalogue.manifests,
    "collect": networks.collect,
    "train": networks.train,
    "compile": reports.compile_kernels,
}


def program() -> typer.Typer:
    app = typer.Typer(
        help="Diagnose classifier ensembles from their saved predictions. Start with: ensemble-diag demo",
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name, function in _COMMANDS.items():
        app.command(name)(flattened(function))
    return app


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command on `argv`, by default the program's arguments, and exit with its status."""
    app = program()
    complaints = ErrorPrinter(typer.main.get_command(app))
    if argv is None:  # the process is ours, so other libraries' warnings become plain lines too
        warnings.showwarning = complaints.warning
    if isinstance(sys.stdout, io.TextIOWrapper):  # redirected output is cp1252 on Windows
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings_to(complaints.warning), options_as_flags(complaints.as_flag):
        try:
            # The readers expand wildcards in paths. In other arguments, they stand for columns or models.
            app(argv, prog_name="ensemble-diag", windows_expand_args=False)
        except (ValueError, OSError, MemoryError) as error:
            complaints.error(error)
            raise SystemExit(1) from None
