"""The command that fills a store by training networks."""

from collections.abc import Iterable, Sequence
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import ensemble_diag as ed
from ensemble_diag._messages import counted, listing
from ensemble_diag.cli.commands.loss_files import named_losses
from ensemble_diag.cli.display import print_summary, say
from ensemble_diag.cli.options import names, names_option
from ensemble_diag.store.default_splits import first_to_score

if TYPE_CHECKING:
    from ensemble_diag.train.job import TrainingJob

_METRICS = ["accuracy", "f1", "brier", "nll", "cal_pr_auc"]
_ROWS = ["architecture", "loss", "gamma", "size"]


def train(
    recipe: Annotated[str, Argument(metavar="RECIPE", help="A shipped recipe's name, or a .toml file.")],
    store: Annotated[Path, Argument(metavar="STORE", help="A folder, which is created if it is new.")],
    loss: Annotated[
        list[str] | None, names_option("In place of the recipe's: a name, or FILE.py:FUNCTION.")
    ] = None,
    architecture: Annotated[list[str] | None, names_option("In place of the recipe's.")] = None,
    shard: Annotated[str | None, Option(metavar="I/N", help="Train the Ith of N parts of the runs.")] = None,
    device: Annotated[
        str | None, Option(metavar="NAME", help="Such as cuda:1 or cpu. Default: CUDA, MPS or the CPU.")
    ] = None,
    tf32: Annotated[bool, Option("--tf32", help="Let CUDA round to TF32, which is quicker.")] = False,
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
        losses=named_losses(names(loss) or []) if loss else None,
        architectures=names(architecture),
        shard=shard,
        device=device,
        tf32=tf32,
        checkpoints=checkpoints,
        data_root=data_root,
        download=download,
    )
    material = job.feeder.material
    say(
        f"Training {counted(len(job.runs), 'run')} on {material.counts.sum():,} images, on "
        f"{job.feeder.device}, to score {listing(material.splits)}."
    )
    outcomes = []
    for outcome in job.run():
        say(f"{outcome.run}: {outcome.words}")
        outcomes.append(outcome)
    raise_failures(outcomes)
    if shard is None:
        _print_main_table(job)


def _print_main_table(job: "TrainingJob") -> None:
    """The recipe's models as the papers ensemble them, once all are there."""
    store, splits = job.store, job.feeder.material.splits
    labelled = [name for name, split in splits.items() if split.images.labels is not None]
    if not labelled or not job.is_complete():
        return
    split = first_to_score(labelled)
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
