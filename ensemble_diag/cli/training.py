"""The command that fills a store by training networks."""

import runpy
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ensemble_diag._messages import check_name, listing
from ensemble_diag.cli.display import say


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

    losses = dict(map(_named_loss, loss)) if loss else None
    job = prepare(
        recipe, store, losses, architecture or None, shard, device, checkpoints, data_root, download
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


def _named_loss(given: str) -> tuple[str, Any]:
    file, _, name = given.rpartition(":")
    if not file:
        if given.endswith(".py"):
            raise ValueError(f"Say which function of {given} is the loss: --loss {given}:FUNCTION")
        return given, given
    if not Path(file).is_file():
        raise ValueError(f"There is no file {file!r} to take the loss {name!r} from. Check the path.")
    functions = {key: value for key, value in runpy.run_path(file).items() if callable(value)}
    check_name(f"function in {file}", name, functions)
    return name, functions[name]
