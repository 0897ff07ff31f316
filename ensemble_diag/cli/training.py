"""The command that fills a store by training networks."""

import runpy
from collections.abc import Iterable, Sequence
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import ensemble_diag as ed
from ensemble_diag._messages import check_name, listing
from ensemble_diag.cli.display import print_summary, say

if TYPE_CHECKING:
    from ensemble_diag.train.job import Job

_METRICS = ["accuracy", "f1", "brier", "nll", "cal_pr_auc"]
_ROWS = ["architecture", "loss", "gamma", "size"]


def train(
    recipe: Annotated[str, Argument(metavar="RECIPE", help="A shipped recipe's name, or a .toml file.")],
    store: Annotated[Path, Argument(metavar="STORE", help="A folder, which is created if it is new.")],
    loss: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="In place of the recipe's: a name, or FILE.py:FUNCTION. Repeatable."),
    ] = None,
    architecture: Annotated[
        list[str] | None, Option(metavar="NAME", help="In place of the recipe's. Repeatable.")
    ] = None,
    shard: Annotated[str | None, Option(metavar="I/N", help="Train the Ith of N parts of the runs.")] = None,
    device: Annotated[
        str | None, Option(metavar="NAME", help="Such as cuda:1 or cpu. Default: CUDA, MPS or the CPU.")
    ] = None,
    checkpoints: Annotated[
        Path | None, Option(metavar="FOLDER", help="Where weights are kept. Default: STORE-checkpoints.")
    ] = None,
    data_root: Annotated[Path | None, Option(metavar="FOLDER", help="Where data sets are kept.")] = None,
    download: Annotated[bool, Option(help="Whether missing data may be fetched.")] = True,
) -> None:
    """Train the models of a recipe, and add their logits to a store."""
    from ensemble_diag.train.job import raise_failures
    from ensemble_diag.train.training import prepare

    job = prepare(
        recipe,
        store,
        losses=_losses(loss) if loss else None,
        architectures=architecture or None,
        shard=shard,
        device=device,
        checkpoints=checkpoints,
        data_root=data_root,
        download=download,
    )
    material = job.feeder.material
    say(
        f"Training {len(job.runs):,} run{'s' * (len(job.runs) != 1)} on {material.counts.sum():,} images, on "
        f"{job.feeder.device}, to score {listing(material.splits)}."
    )
    outcomes = []
    for outcome in job.run():
        say(f"{outcome.run}: {outcome.words}")
        outcomes.append(outcome)
    raise_failures(outcomes)
    if shard is None:
        _print_main_table(job)


def _print_main_table(job: "Job") -> None:
    """The recipe's models as the papers ensemble them, once all are there."""
    store, splits = job.store, job.feeder.material.splits
    labelled = [name for name, split in splits.items() if split.images.labels is not None]
    if not labelled or not job.is_complete():
        return
    split = "test" if "test" in labelled else labelled[0]
    families: dict[object, list[str]] = {}
    for run in job.runs:
        family = (run.architecture, run.loss_name) if run.gamma is None else run.name
        families.setdefault(family, []).extend(run.models)
    ensembles = [
        members
        for family, models in families.items()
        for members in (_fours(models) if isinstance(family, tuple) else [models])
    ]
    scores = ed.evaluate(store, ensembles, splits=split, metrics=_METRICS)
    differing = [name for name in _ROWS if name in scores.coords and len(set(scores[name].values)) > 1]
    say()
    print_summary(ed.summary(scores, by=differing))
    say("An ensemble is up to four seeds of one network and loss, or the models of one joint run.")


def _fours(models: list[str]) -> Iterable[Sequence[str]]:
    """Every four of a few seeds. Many seeds give enough fours that do not overlap."""
    if len(models) > 12:
        return [models[start : start + 4] for start in range(0, len(models) - 3, 4)]
    return combinations(models, min(4, len(models)))


def _losses(given: list[str]) -> dict[str, Any]:
    losses = {}
    for name, loss in map(_named_loss, given):
        if name in losses:
            raise ValueError(f"Two losses are named {name!r}. Give each a name of its own, and give it once.")
        losses[name] = loss
    return losses


def _named_loss(given: str) -> tuple[str, Any]:
    file, _, name = given.rpartition(":")
    if not file:
        if given.endswith(".py"):
            raise ValueError(f"Say which function of {given} is the loss: --loss {given}:FUNCTION")
        return given, given
    if not Path(file).is_file():
        raise ValueError(f"There is no file {file!r} to take the loss {name!r} from. Check the path.")
    try:
        functions = {key: value for key, value in runpy.run_path(file).items() if callable(value)}
    except (Exception, SystemExit) as error:  # a user's code may raise anything
        raise ValueError(
            f"The file {file!r} fails with {type(error).__name__}: {error}. It is run to find the loss "
            f"{name!r}, so mend it, or put the loss in a file of its own."
        ) from error
    check_name(f"function in {file}", name, functions)
    return name, functions[name]
