"""The `collect` and `train` commands, which fill a store by running or training networks."""

import runpy
import sys
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import ensemble_diag as ed
from ensemble_diag import manifests
from ensemble_diag._messages import checked_names, counted, listing, suggestion
from ensemble_diag.cli.options import names, names_option
from ensemble_diag.cli.output import print_summary, say
from ensemble_diag.store.default_splits import first_to_score

if TYPE_CHECKING:
    from ensemble_diag.train.training import TrainingJob
    from ensemble_diag.zoo.collecting import CollectionOutcome


@dataclass(frozen=True)
class CollectionInputs:
    """The options that choose the models and the data."""

    model: Annotated[
        list[str] | None,
        Option(
            metavar="SPEC",
            help="A model to run: timm/NAME.TAG, torchvision/NAME.TAG, hub/OWNER/REPO/ENTRY or a "
            "checkpoint. May be repeated.",
        ),
    ] = None
    zoo: Annotated[str | None, Option(metavar="NAME", help="The zoo to run, by name or .toml file.")] = None
    data: Annotated[
        str | None,
        Option(metavar="NAME", help="An image folder, an .npz file, or a data set's name or .toml file."),
    ] = None
    study: Annotated[
        str | None, Option(metavar="NAME", help="A study's name or .toml file. It sets the zoo and the data.")
    ] = None
    split: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="The split to fill (default: test), or the splits of a study to run."),
    ] = None
    recrop: Annotated[bool, Option("--recrop", help="Resize and crop images that are already cropped.")] = (
        False
    )

    def resolved(self) -> tuple[list[str], dict[str, str], bool]:
        """Return the models, the data of each split, and whether to crop again."""
        models = [*(self.model or []), *([self.zoo] if self.zoo else [])]
        if self.zoo:
            manifests.load(self.zoo, "zoo")
        if self.study is None:
            if not models or self.data is None:
                raise ValueError("Give --model or --zoo together with --data, or give --study.")
            split, *others = names(self.split) or ["test"]
            if others:
                raise ValueError("--data fills one split. Give --split once, with one name.")
            return models, {split: self.data}, self.recrop
        if self.data is not None:
            raise ValueError("A study names its own data. Leave out --data, or --study.")
        study = manifests.load(self.study, "study")
        splits = checked_names("split", names(self.split) or study.splits, study.splits)
        return (
            models or [study.zoo],
            {name: study.splits[name] for name in splits},
            self.recrop or study.recrop,
        )


@dataclass(frozen=True)
class RunOptions:
    """The options that control how the models are run."""

    device: Annotated[
        str | None,
        Option(
            metavar="NAME", help="The torch device, such as cuda:1. Default: CUDA, then MPS, then the CPU."
        ),
    ] = None
    batch_size: Annotated[
        int | None,
        Option(
            metavar="N", help="The number of images in a batch. Default: by memory on CUDA, otherwise 64."
        ),
    ] = None
    workers: Annotated[
        int | None, Option(metavar="N", help="The number of processes that decode images.")
    ] = None
    share: Annotated[
        int | None,
        Option(metavar="N", help="How many models may share a pass. Default: 8 on a GPU, 1 on a CPU."),
    ] = None
    half: Annotated[bool, Option("--half", help="Compute in half precision.")] = False
    tf32: Annotated[bool, Option("--tf32", help="Let CUDA use TF32, which is faster but less precise.")] = (
        False
    )
    overwrite: Annotated[bool, Option("--overwrite", help="Run models again that are already stored.")] = (
        False
    )


def collect(
    store: Annotated[Path, Argument(metavar="STORE", help="The store's folder. It is created if needed.")],
    inputs: CollectionInputs,
    options: RunOptions,
    shard: Annotated[
        str | None, Option(metavar="I/N", help="Run every Nth model, starting from model I.")
    ] = None,
    trust_hub: Annotated[bool, Option("--trust-hub", help="Let torch.hub fetch and run code.")] = False,
    data_root: Annotated[
        Path | None, Option(metavar="FOLDER", help="The folder in which data sets are kept.")
    ] = None,
    download: Annotated[bool, Option(help="Whether missing data may be downloaded.")] = True,
) -> None:
    """Run networks on images, and add their logits to a store."""
    named, splits, recrop = inputs.resolved()

    from ensemble_diag.zoo.batches import open_examples
    from ensemble_diag.zoo.collecting import CollectionJob, raise_failures, warn_of_mixed_weights
    from ensemble_diag.zoo.models import listed_models, shard_of
    from ensemble_diag.zoo.running import Settings

    settings = Settings.checked(**asdict(options), recrop=recrop)
    models = shard_of(listed_models(named, meta=None, trust_hub=trust_hub, recrop=recrop), shard)
    jobs = [
        CollectionJob(models, open_examples(data, root=data_root, download=download), split, settings)
        for split, data in splits.items()
    ]
    opened = ed.open_store(store, mode="a")  # This comes last, so that a mistake creates no store.
    for job in jobs:
        job.check(opened)
    say(f"Running {counted(len(models), 'model')} on {listing(splits)}, on {settings.device}.")
    outcomes = []
    for job in jobs:
        for outcome in job.run(opened):
            say(f"{outcome.model} on {outcome.split}: {_status(outcome)}")
            outcomes.append(outcome)
    if settings.overwrite:
        warn_of_mixed_weights(opened, models)
    raise_failures(outcomes)


def _status(outcome: "CollectionOutcome") -> str:
    if outcome.error:
        return "failed"
    if outcome.skipped:
        return "already stored"
    return "stored" if outcome.accuracy is None else f"accuracy {outcome.accuracy:.4f}"


# The columns and rows of the table that `train` prints.

_METRICS = ["accuracy", "f1", "brier", "nll", "cal_pr_auc"]
_ROWS = ["architecture", "loss", "gamma", "size"]


def train(
    recipe: Annotated[str, Argument(metavar="RECIPE", help="A shipped recipe's name, or a .toml file.")],
    store: Annotated[Path, Argument(metavar="STORE", help="The store's folder. It is created if needed.")],
    loss: Annotated[
        list[str] | None, names_option("A loss to use instead of the recipe's: a name or FILE.py:FUNCTION.")
    ] = None,
    architecture: Annotated[
        list[str] | None, names_option("A network to use instead of the recipe's.")
    ] = None,
    shard: Annotated[
        str | None, Option(metavar="I/N", help="Train every Nth run, starting from run I.")
    ] = None,
    device: Annotated[
        str | None,
        Option(
            metavar="NAME", help="The torch device, such as cuda:1. Default: CUDA, then MPS, then the CPU."
        ),
    ] = None,
    tf32: Annotated[
        bool, Option("--tf32", help="Let CUDA use TF32, which is faster but less precise.")
    ] = False,
    checkpoints: Annotated[
        Path | None, Option(metavar="FOLDER", help="The folder for the weights. Default: STORE-checkpoints.")
    ] = None,
    data_root: Annotated[
        Path | None, Option(metavar="FOLDER", help="The folder in which data sets are kept.")
    ] = None,
    download: Annotated[bool, Option(help="Whether missing data may be downloaded.")] = True,
) -> None:
    """Train the models of a recipe, and add their logits to a store."""
    from ensemble_diag.train.training import prepare, raise_failures

    job = prepare(
        recipe,
        store,
        losses=_named_losses(names(loss) or []) if loss else None,
        architectures=names(architecture),
        shard=shard,
        device=device,
        tf32=tf32,
        checkpoints=checkpoints,
        data_root=data_root,
        download=download,
    )
    data = job.loader.data
    say(
        f"Training {counted(len(job.runs), 'run')} on {data.counts.sum():,} images, on "
        f"{job.loader.device}, to score {listing(data.splits)}."
    )
    outcomes = []
    for outcome in job.run():
        say(f"{outcome.run}: {outcome.status}")
        outcomes.append(outcome)
    raise_failures(outcomes)
    if shard is None:
        _print_main_table(job)


def _print_main_table(job: "TrainingJob") -> None:
    """Print the scores of ensembles formed as in the papers, if all the recipe's models are stored."""
    store, splits = job.store, job.loader.data.splits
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
        for members in (_groups_of_four(models) if isinstance(family, tuple) else [models])
    ]
    scores = ed.evaluate(store, ensembles, splits=split, metrics=_METRICS)
    differing = [name for name in _ROWS if name in scores.coords and len(set(scores[name].values)) > 1]
    say()
    print_summary(ed.summary(scores, by=differing))
    say("An ensemble is up to four seeds of one network and loss, or the models of one joint run.")


def _groups_of_four(models: list[str]) -> Iterable[Sequence[str]]:
    """Return every combination of four models, or disjoint groups of four if there are over 12."""
    if len(models) > 12:
        return [models[start : start + 4] for start in range(0, len(models) - 3, 4)]
    return combinations(models, min(4, len(models)))


def _named_losses(given: list[str]) -> dict[str, Any]:
    """Resolve the values of --loss, which name built-in losses or functions in the user's files."""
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
    sys.path.append(str(Path(file).resolve().parent))  # The file may import the files beside it.
    try:
        functions = {key: value for key, value in runpy.run_path(file).items() if callable(value)}
    except (Exception, SystemExit) as error:  # A user's code may raise anything.
        raise ValueError(
            f"The file {file!r} fails with {type(error).__name__}: {error}. It is run to find the loss "
            f"{name!r}, so fix it, or put the loss in a file of its own."
        ) from error
    if name not in functions:
        raise ValueError(f"The file {file!r} has no function {name!r}. {suggestion(name, functions)}")
    return name, functions[name]
