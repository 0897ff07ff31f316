"""`collect`, as users call it."""

import os
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ensemble_diag._messages import listing, option, warn
from ensemble_diag.records import Predictions, Provenance
from ensemble_diag.store import LogitStore, open_store
from ensemble_diag.store import access as storing
from ensemble_diag.store.access import first_provenances, provenance_of, refresh, splits_of
from ensemble_diag.validation.meta import checked_name
from ensemble_diag.zoo import preprocessing
from ensemble_diag.zoo.batches import BadDataError, ImageExamples, open_examples
from ensemble_diag.zoo.models import ModelSpec, architecture_of, listed_models, shard_of
from ensemble_diag.zoo.preprocessing import Transform
from ensemble_diag.zoo.running import ModelRun, Runner, Settings, computing, is_out_of_memory


def collect(
    store: LogitStore | str | os.PathLike[str],
    models: Any,
    data: Any,
    *,
    split: str,
    meta: Any = None,
    preprocessing: Transform | Mapping[str, Any] | None = None,
    recrop: bool = False,
    kind: str | None = None,
    shard: str | None = None,
    overwrite: bool = False,
    device: Any = None,
    batch_size: int | None = None,
    workers: int | None = None,
    share: int | None = None,
    half: bool = False,
    tf32: bool = False,
    trust_hub: bool = False,
    data_root: str | os.PathLike[str] | None = None,
    download: bool = True,
) -> LogitStore:
    """Run models on one split, add their logits to a store, and return the store.

    Models that the split has are skipped. If some fail, the rest are stored before a ValueError names them.

    Parameters
    ----------
    store
        A store that can be written to, or the path of a folder, which is created if it is new.
    models
        A name such as "timm/resnet18.a1_in1k", "torchvision/resnet50.IMAGENET1K_V1" or
        "hub/OWNER/REPO/ENTRY", a CIFAR ResNet's checkpoint or a zoo; a list of these; or a dict of name to
        one of these or to a `torch.nn.Module`.
    data
        An image folder, an .npz file, a manifest's name, a Dataset or a DataLoader. The items of the last two
        are an input, (input, label) or (input, label, id).
    meta
        A DataFrame or a dict of columns with a row for each model, in place of `architecture` and `weights`.
    preprocessing
        In place of each model's own: a function from a PIL image to a tensor, or a dict of `mean`, `std`,
        `resize`, `crop` and `interpolation`.
    recrop
        Whether to resize and crop images that are already cropped, as those of ImageNet-C are.
    kind
        What the models return, as in `store.add`. By default it is detected for modules and hub entries.
    shard
        "I/N" runs the Ith of N parts of the models, counted from 1.
    device
        By default CUDA, or else MPS, or else the CPU.
    batch_size, workers
        By default a DataLoader's own; otherwise 64, and on a GPU a worker for each spare core. Where
        processes are not forked, as on macOS and Windows, those default workers are threads.
    share
        The most models that share one decoding of the images: by default 8 on a GPU and 1 on a CPU.
    half
        Whether to compute in half precision, which is quicker on a GPU and changes the logits.
    tf32
        Whether CUDA may round to TF32 in convolutions and products, which is quicker and changes the logits.
    trust_hub
        Whether torch.hub may download and run the code of the repositories that are named.
    data_root, download
        Where manifests' data sets are kept, and whether missing files may be fetched.

    Notes
    -----
    | A `DataLoader` that | is |
    |---|---|
    | shuffles | read in its data set's order, with its own batch size, workers and `collate_fn` |
    | drops or repeats examples | refused before any work: pass its `Dataset`, or a `Subset` |
    | has another order than the split | aligned by id, or else refused if the labels differ |
    | wraps an `IterableDataset` | read whole, without workers. It needs labels or ids |

    Items may also be dicts with the keys `input` (or `image`), `label` and `id`. PIL images get each model's
    preprocessing, and tensors go in as they are.

    **Workers.** macOS and Windows start processes by `spawn`, and Linux by `forkserver` from Python 3.14.
    Both import your script again and pickle the data, so by default processes are started only where they can
    be forked. Elsewhere a folder, an .npz or a manifest is read by threads, which also call `preprocessing`;
    a `Dataset` is read by the main thread, with a warning, and its PIL images are preprocessed on threads.
    Threads share Python's lock, so if a fast GPU waits for images, pass `workers`. That, or a `DataLoader`'s
    own workers, starts processes, and a script then needs `if __name__ == "__main__":`. Data that do not
    pickle are read without workers, with a warning, and tensors on a GPU get none. The default is at most 16.

    **Sharing.** No model joins a pass once the weights and logits in it take 2 GB, and one that does not fit
    beside the others runs alone. Batches for CUDA are pinned, unless they are on a GPU already or come from
    threads.

    **Precision.** `half` is autocast: float16 on a GPU and bfloat16 on a CPU, which can make ties. torch's
    own default is TF32 for convolutions; `collect` sets torch's switches for the whole process while it runs,
    and puts them back. It also holds torch's threads to the usable cores, unless `OMP_NUM_THREADS` or
    `MKL_NUM_THREADS` is set.
    """
    if not isinstance(store, LogitStore | str | os.PathLike):
        raise ValueError(f"Expected a LogitStore or the path of a folder, but got {type(store).__name__}.")
    settings = Settings.checked(
        device=device,
        batch_size=batch_size,
        workers=workers,
        share=share,
        half=half,
        tf32=tf32,
        preprocessing=preprocessing,
        recrop=recrop,
        kind=kind,
        overwrite=overwrite,
    )
    chosen = shard_of(listed_models(models, meta=meta, trust_hub=trust_hub, recrop=recrop), shard)
    examples = open_examples(data, root=None if data_root is None else Path(data_root), download=download)
    job = CollectionJob(chosen, examples, split, settings)
    opened = store if isinstance(store, LogitStore) else open_store(store, mode="a")
    refresh(opened)
    job.check(opened)
    outcomes = list(job.run(opened))
    refresh(opened)
    if overwrite:
        warn_of_mixed_weights(opened, chosen)
    raise_failures(outcomes)
    return opened


# Some models on one split: checked first, then run, and stored one by one.

SHARED_BYTES = 2 * 10**9  # no model joins a pass whose weights and logits take this much already
_LIBRARIES = ("ensemble_diag", "torch", "torchvision", "timm", "PIL", "numpy")


class CollectionOutcome(NamedTuple):
    model: str
    split: str
    skipped: bool = False
    accuracy: float | None = None
    error: Exception | None = None


def raise_failures(outcomes: list[CollectionOutcome]) -> None:
    failed = [outcome for outcome in outcomes if outcome.error]
    by_reason: dict[tuple[str, str], list[str]] = {}
    for model, split, *_, error in failed:
        plain = isinstance(error, ValueError)
        by_reason.setdefault((split, str(error) if plain else f"{type(error).__name__}: {error}"), []).append(
            model
        )
    if failed:
        lines = (f"{listing(names)} on {split!r}: {reason}" for (split, reason), names in by_reason.items())
        raise ValueError(
            f"{len(failed):,} of {len(outcomes):,} failed. What did not fail is stored, and a second run "
            "tries only these.\n" + "\n".join(lines)
        ) from failed[0].error


@dataclass(eq=False)
class CollectionJob:
    models: list[ModelSpec]
    examples: ImageExamples
    split: str
    settings: Settings

    def __post_init__(self) -> None:
        self.split = checked_name("split", self.split)
        if self.settings.preprocessing is not None and not self.examples.raw:
            raise ValueError(
                "preprocessing= is for images, but this data gives the models' inputs itself. "
                "Leave it out, or pass a Dataset of PIL images."
            )
        if self.examples.raw and self.settings.preprocessing is None:
            _warn_of_no_preprocessing(self.models)
        self.models = [replace(model, preprocessing=self._preprocessing(model)) for model in self.models]

    def _preprocessing(self, model: ModelSpec) -> preprocessing.Preprocessing | None:
        if not self.examples.raw:
            return None
        if self.settings.preprocessing is not None:
            return self.settings.preprocessing
        own, images = model.preprocessing or preprocessing.from_settings({}), self.examples.images
        return own.uncropped() if images and images.already_cropped and not self.settings.recrop else own

    def check(self, store: LogitStore) -> None:
        """Refuse what the store would refuse after the work, or would be wrong to skip."""
        n_classes, images = self._n_classes(store), self.examples.images
        check_same_data(store, self.split, self.examples)
        if images and n_classes:
            given = self._predictions("the data", None, images.labels, images.ids)
            storing.check_examples(store, self.split, given, len(images), n_classes)
        if not self.settings.overwrite:
            for model in self.models:
                check_same_model(store, self.split, model, self._provenance(model))

    def run(self, store: LogitStore) -> Iterator[CollectionOutcome]:
        """Each model's outcome, as soon as it is known."""
        waiting = deque(self.models)
        while waiting:
            runs: list[ModelRun] = []
            yield from self._load(store, waiting, runs)
            for outcome in self._pass(store, runs):
                yield outcome
                if isinstance(outcome.error, BadDataError):  # each of the others would meet it too
                    yield from (self._unrun(store, waiting.popleft(), outcome) for _ in range(len(waiting)))

    def _unrun(self, store: LogitStore, model: ModelSpec, failed: CollectionOutcome) -> CollectionOutcome:
        if self._done(store, model):
            return CollectionOutcome(model.name, self.split, skipped=True)
        return failed._replace(model=model.name)

    def _done(self, store: LogitStore, model: ModelSpec) -> bool:
        return not self.settings.overwrite and storing.holds(store, self.split, model.name)

    def _load(
        self, store: LogitStore, waiting: deque[ModelSpec], runs: list[ModelRun]
    ) -> Iterator[CollectionOutcome]:
        """Move the next model into `runs`, with those that can share its pass."""
        held, logits = 0, 4 * (self.examples.size or 0) * (self._n_classes(store) or 1000)
        for model in [other for other in waiting if other.preprocessing == waiting[0].preprocessing]:
            if len(runs) == self.settings.share or held >= SHARED_BYTES:
                return
            waiting.remove(model)
            if self._done(store, model):
                yield CollectionOutcome(model.name, self.split, skipped=True)
                continue
            try:
                module = model.load()
                held += logits + sum(weight.nbytes for weight in module.parameters())
            except Exception as error:  # of a download, a file or a stranger's code
                yield CollectionOutcome(model.name, self.split, error=error)
            else:
                runs.append(ModelRun(model, module))

    def _pass(self, store: LogitStore, runs: list[ModelRun]) -> Iterator[CollectionOutcome]:
        if not runs:
            return
        try:
            labels, ids = self._forward(store, runs)
        except Exception as error:  # of the data or its preprocessing
            yield from (CollectionOutcome(run.model.name, self.split, error=error) for run in runs)
            return
        crowded = [run for run in runs if len(runs) > 1 and is_out_of_memory(run.error)]
        for run in runs:
            if run not in crowded:
                yield self._keep(store, run, labels, ids)
        for run in crowded:
            yield from self._pass(store, [ModelRun(run.model, run.module)])

    def _forward(self, store: LogitStore, runs: list[ModelRun]) -> tuple[Any, Any]:
        settings, images, shared = self.settings, self.examples.images, runs[0].model.preprocessing
        top_label = 0 if images is None or images.labels is None else int(images.labels.max())
        runner = Runner(settings.device, settings.half, self._n_classes(store), top_label)
        batches = self.examples.batches(
            shared.transform if shared else None,
            batch_size=settings.batch_size,
            workers=settings.workers,
            device=settings.device,
        )
        with computing(settings.device, tf32=settings.tf32):
            return runner.run(runs, batches, self.examples.size)

    def _keep(self, store: LogitStore, run: ModelRun, labels: Any, ids: Any) -> CollectionOutcome:
        model = run.model
        if run.error:
            return CollectionOutcome(model.name, self.split, error=run.error)
        given = replace(
            self._predictions(model.name, run.logits(), labels, ids),
            kind=self.settings.kind or model.kind,
            meta=self._meta(store, run),
            provenance=self._provenance(model),
        )
        try:
            storing.add_predictions(store, self.split, given, overwrite=self.settings.overwrite)
        except ValueError as error:
            if self._done(store, model):  # another job got there first
                return CollectionOutcome(model.name, self.split, skipped=True)
            return CollectionOutcome(model.name, self.split, error=error)
        accuracy = storing.provenance_of(store, self.split, model.name).get("accuracy")
        warn_if_far(model, self.examples.name, accuracy)
        return CollectionOutcome(model.name, self.split, accuracy=accuracy)

    def _meta(self, store: LogitStore, run: ModelRun) -> dict[str, Any] | None:
        if run.model.users_meta is not None:
            return run.model.users_meta
        if storing.splits_of(store, run.model.name) and not self.settings.overwrite:
            return None  # it keeps what it has
        return {"architecture": architecture_of(run.module), **run.model.meta}

    def _predictions(self, name: str, logits: np.ndarray | None, labels: Any, ids: Any) -> Predictions:
        if (images := self.examples.images) is None:
            return Predictions(name, logits, labels=labels, example_ids=ids)
        return Predictions(name, logits, "auto", labels, 0, images.class_names, ids)

    def _n_classes(self, store: LogitStore) -> int | None:
        images = self.examples.images
        return (images.n_classes if images else None) or storing.axes_of(store, self.split).n_classes

    def _provenance(self, model: ModelSpec) -> Provenance:
        return {
            "source": model.source,
            "weights": model.weights,
            "preprocessing": model.preprocessing.settings if model.preprocessing else "by the data set",
            "data": self.examples.provenance,
            "device": str(self.settings.device),
            "half": self.settings.half,
            "tf32": self.settings.tf32,
            "versions": library_versions(),
        }


def library_versions() -> dict[str, str]:
    return {name: str(sys.modules[name].__version__) for name in _LIBRARIES if name in sys.modules}


def _warn_of_no_preprocessing(models: list[ModelSpec]) -> None:
    if unknown := [model.name for model in models if model.preprocessing is None]:
        warn(
            f"No preprocessing is known for {listing(unknown)}, so the images are only scaled to [0, 1]. "
            "Give the one used in training, as preprocessing= or in a zoo's manifest."
        )


# Whether a job agrees with what the store holds, and its results with what is known of the models.

TOLERANCE = 0.015  # published figures for the same weights differ by up to 0.007


def check_same_data(store: LogitStore, split: str, examples: ImageExamples) -> None:
    """Labels and ids cannot tell corrupted images from clean ones, but where they came from can."""
    source = examples.provenance.get("data")
    held = [provenance.get("data", {}) for provenance in first_provenances(store, split)]
    for data in held:
        if data.get("noise") or (examples.name and data.get("name") not in (None, examples.name)):
            what = "images with added noise" if data.get("noise") else repr(data["name"])
            raise ValueError(
                f"The split {split!r} holds {what}, not {examples.name or source!r}. Choose another "
                f"{option('split')}."
            )
    paths = [data["data"] for data in held if "data" in data]
    if paths and source not in paths and examples.images and not examples.name:
        warn(  # no error, since the same images have other paths on other machines
            f"The split {split!r} was made from {paths[0]!r}, and this job reads {source!r}. Unless these "
            f"are the same images, stop it and choose another {option('split')}."
        )


def check_same_model(store: LogitStore, split: str, model: ModelSpec, now: dict[str, Any]) -> None:
    """What is stored is skipped, so it must be what this job would have made."""
    for held in splits_of(store, model.name):
        earlier = provenance_of(store, held, model.name)
        for field in ("weights", "preprocessing", "half", "tf32") if held == split else ("weights",):
            if field in earlier and earlier[field] != now[field]:
                raise ValueError(
                    f"The store has {model.name!r} on split {held!r} with {field} {earlier[field]}, but this "
                    f"job has {now[field]}. Choose another name or store, or pass "
                    f"{option('overwrite', True)}."
                )


def warn_of_mixed_weights(store: LogitStore, models: list[ModelSpec]) -> None:
    """After overwriting: a fit on one split would be applied to another network's logits."""
    for model in models:
        weights = {
            split: provenance_of(store, split, model.name).get("weights", model.weights)
            for split in splits_of(store, model.name)
        }
        if stale := [split for split, held in weights.items() if held != model.weights]:
            warn(
                f"The logits of {model.name!r} on {listing(stale)} still come from other weights. Collect "
                f"those splits again too, with {option('overwrite', True)}."
            )


def warn_if_far(model: ModelSpec, data: str | None, accuracy: float | None) -> None:
    expected = model.expected.get(data or "")
    if expected is None or accuracy is None or abs(accuracy - expected) <= TOLERANCE:
        return
    if accuracy > expected:
        causes = "other weights than were meant, or images that the model was trained on"
    elif accuracy < expected / 4:
        causes = "labels or classes in another order than the model's head, or weights that did not load"
    else:
        causes = (
            "a wrong preprocessing (mean, std, size or crop), other weights than were meant, "
            "images that were resized or saved again, or half precision"
        )
    warn(
        f"{model.name!r} has accuracy {accuracy:.4f} on {data}, where {expected:.4f} is expected. Likely "
        f"causes: {causes}. Its logits are stored; once the cause is mended, run it with "
        f"{option('overwrite', True)}."
    )
