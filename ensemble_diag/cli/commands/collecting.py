"""The command that fills a store by running networks."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import ensemble_diag as ed
from ensemble_diag import manifests
from ensemble_diag._messages import checked_names, counted, listing
from ensemble_diag.cli.display import say
from ensemble_diag.cli.options import names

if TYPE_CHECKING:
    from ensemble_diag.zoo.job import Outcome


@dataclass(frozen=True)
class Subject:
    """What to run, and on what."""

    model: Annotated[
        list[str] | None,
        Option(
            metavar="SPEC",
            help="timm/NAME.TAG, torchvision/NAME.TAG, hub/OWNER/REPO/ENTRY or a checkpoint. Repeatable.",
        ),
    ] = None
    zoo: Annotated[str | None, Option(metavar="NAME", help="A zoo's name, or its .toml file.")] = None
    data: Annotated[
        str | None, Option(metavar="NAME", help="An image folder, an .npz, or a data set's name or .toml.")
    ] = None
    study: Annotated[
        str | None, Option(metavar="NAME", help="A study's name or .toml, which says the zoo and the data.")
    ] = None
    split: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="The split to fill (default: test), or those of a study to run."),
    ] = None
    recrop: Annotated[bool, Option("--recrop", help="Crop even images that are already cropped.")] = False

    def resolved(self) -> tuple[list[str], dict[str, str], bool]:
        """The models, the data of each split, and whether to crop again."""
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
class Running:
    """How to run it."""

    device: Annotated[
        str | None, Option(metavar="NAME", help="Such as cuda:1 or cpu. Default: CUDA, MPS or the CPU.")
    ] = None
    batch_size: Annotated[
        int | None, Option(metavar="N", help="Default: 64, halved when the GPU runs out of memory.")
    ] = None
    workers: Annotated[int | None, Option(metavar="N", help="Processes that decode images.")] = None
    share: Annotated[
        int | None, Option(metavar="N", help="Most models to share a decoding. Default: 8 on a GPU, else 1.")
    ] = None
    half: Annotated[bool, Option("--half", help="Compute in half precision.")] = False
    tf32: Annotated[bool, Option("--tf32", help="Let CUDA round to TF32, which is quicker.")] = False
    overwrite: Annotated[bool, Option("--overwrite", help="Run models that are stored already.")] = False


def collect(
    store: Annotated[Path, Argument(metavar="STORE", help="A folder, which is created if it is new.")],
    subject: Subject,
    running: Running,
    shard: Annotated[str | None, Option(metavar="I/N", help="Run the Ith of N parts of the models.")] = None,
    trust_hub: Annotated[bool, Option("--trust-hub", help="Let torch.hub fetch and run code.")] = False,
    data_root: Annotated[Path | None, Option(metavar="FOLDER", help="Where data sets are kept.")] = None,
    download: Annotated[bool, Option(help="Whether missing data may be fetched.")] = True,
) -> None:
    """Run networks on images, and add their logits to a store."""
    named, splits, recrop = subject.resolved()

    from ensemble_diag.zoo.batches import open_examples
    from ensemble_diag.zoo.checks import warn_of_mixed_weights
    from ensemble_diag.zoo.job import CollectionJob, raise_failures
    from ensemble_diag.zoo.model_list import listed_models, shard_of
    from ensemble_diag.zoo.settings import Settings

    settings = Settings.checked(**asdict(running), recrop=recrop)
    models = shard_of(listed_models(named, meta=None, trust_hub=trust_hub, recrop=recrop), shard)
    jobs = [
        CollectionJob(models, open_examples(data, root=data_root, download=download), split, settings)
        for split, data in splits.items()
    ]
    opened = ed.open_store(store, mode="a")  # last, so that a mistake creates no store
    for job in jobs:
        job.check(opened)
    say(f"Running {counted(len(models), 'model')} on {listing(splits)}, on {settings.device}.")
    outcomes = []
    for job in jobs:
        for outcome in job.run(opened):
            say(f"{outcome.model} on {outcome.split}: {_in_words(outcome)}")
            outcomes.append(outcome)
    if settings.overwrite:
        warn_of_mixed_weights(opened, models)
    raise_failures(outcomes)


def _in_words(outcome: "Outcome") -> str:
    if outcome.error:
        return "failed"
    if outcome.skipped:
        return "already stored"
    return "stored" if outcome.accuracy is None else f"accuracy {outcome.accuracy:.4f}"
