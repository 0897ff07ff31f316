"""Collection of logits: `collect` checks a job, runs each model on a split, and stores the results."""

import os
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ensemble_diag._messages import check_name, listing, option, warn
from ensemble_diag.records import Predictions, Provenance
from ensemble_diag.store import LogitStore, open_store
from ensemble_diag.store import access as storing
from ensemble_diag.store.access import first_provenances, provenance_of, refresh, splits_of
from ensemble_diag.validation.meta import checked_name
from ensemble_diag.zoo import preprocessing
from ensemble_diag.zoo.batches import BadDataError, ImageExamples, open_examples
from ensemble_diag.zoo.devices import computing, is_out_of_memory
from ensemble_diag.zoo.models import ModelSpec, architecture_of, listed_models, shard_of
from ensemble_diag.zoo.preprocessing import Transform
from ensemble_diag.zoo.running import ModelRun, Runner, Settings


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
    """Run models on one split, and add their logits to a store.

    Models that the split already has are skipped. If some models fail, the others are stored and a
    ValueError then names the failures.

    Parameters
    ----------
    store
        A writable store, or the path of a folder store, which is created if it does not exist.
    models
        A name such as "timm/resnet18.a1_in1k", "torchvision/resnet50.IMAGENET1K_V1" or
        "hub/OWNER/REPO/ENTRY", the checkpoint of a CIFAR ResNet, or a zoo. It may also be a list of these,
        or a dict that maps a name to one of these or to a `torch.nn.Module`.
    data
        An image folder, an .npz file, the name of a manifest, a Dataset or a DataLoader. Each item of a
        Dataset or DataLoader is an input, (input, label) or (input, label, id).
    split
        The name of the split to fill.
    meta
        A DataFrame or a dict of columns, with a row for each model. It replaces the default columns
        `architecture` and `weights`.
    preprocessing
        A preprocessing to use instead of each model's own. It is a function from a PIL image to a tensor,
        or a dict of `mean`, `std`, `resize`, `crop` and `interpolation`. A dict that maps the names of
        models to these gives each of those models its own.
    recrop
        Whether to resize and crop images that are already cropped, such as those of ImageNet-C.
    kind
        What the models return, as in `LogitStore.add`. By default it is detected for modules and hub entries.
    shard
        "I/N" runs every Nth model, starting from model I, where I counts from 1.
    overwrite
        Whether to run models again that the split already has.
    device
        The torch device. The default is CUDA if it is available, then MPS, then the CPU.
    batch_size
        The number of examples in a batch. The default is a DataLoader's own. Otherwise it is chosen from
        the GPU's memory on CUDA, and is 64 on other devices. It is halved if the device runs out of memory.
    workers
        The number of processes that decode images. The default is a DataLoader's own. Otherwise it is 0 on a
        CPU, and one for each spare core, up to 16, on a GPU. Arrays that need no resizing, and a
        `TensorDataset`, are sliced in whole batches without workers.
    share
        The largest number of models that share one pass over the images. The default is 8 on a GPU and 1 on
        a CPU.
    half
        Whether to compute in half precision, which is faster on a GPU and changes the logits.
    tf32
        Whether CUDA may use TF32 in convolutions and matrix products, which is faster and changes the logits.
    trust_hub
        Whether torch.hub may download and run the code of the named repositories.
    data_root
        The folder in which the data sets of manifests are kept.
    download
        Whether missing data files may be downloaded.

    Returns
    -------
    LogitStore
        The store, with the new logits.

    Notes
    -----
    | A `DataLoader` that | is |
    |---|---|
    | shuffles | read in its data set's order, with its own batch size, workers and `collate_fn` |
    | drops or repeats examples | refused before any work: pass its `Dataset`, or a `Subset` |
    | has another order than the split | aligned by id, or else refused if the labels differ |
    | wraps an `IterableDataset` | read whole, without workers. It needs labels or ids |

    Items may also be dicts with the keys `input` (or `image`), `label` and `id`. PIL images get each model's
    preprocessing, and tensors are passed to the models unchanged.

    **Workers.** macOS and Windows start processes by `spawn`, and Linux by `forkserver` from Python 3.14.
    Both methods import your script again and pickle the data, so by default processes are started only where
    they can be forked. Elsewhere, a folder or a manifest is read by threads, which also call `preprocessing`.
    A `Dataset` is then read by the main thread, with a warning, and its PIL images are preprocessed on
    threads. Threads share Python's global lock, so pass `workers` if a fast GPU waits for images. That
    option, like a `DataLoader`'s own workers, starts processes, and a script then needs
    `if __name__ == "__main__":`. Data that cannot be pickled are read without workers, with a warning.
    Tensors that are already on a GPU are also read without workers. If shared memory is too small for the
    default workers, as it often is in a container, a folder or a manifest is read by threads, and a `Dataset`
    by as many processes as fit.

    **Sharing.** Models share a pass if they resize and crop alike, even if their means and standard
    deviations differ. No model joins a pass once the weights and logits in it take 2 GB. A model that does
    not fit in memory beside the others is run again alone.

    **Precision.** `half` uses autocast, which means float16 on a GPU and bfloat16 on a CPU, and can create
    ties. torch allows TF32 in convolutions by default, so `collect` sets its switches for the whole process
    while it runs, and restores them afterwards. It also limits torch's threads to the usable cores, unless
    `OMP_NUM_THREADS` or `MKL_NUM_THREADS` is set.

    Examples
    --------
    >>> import torch
    >>> from ensemble_diag.zoo import collect
    >>> data = torch.utils.data.TensorDataset(torch.randn(6, 4), torch.tensor([0, 1, 2, 0, 1, 2]))
    >>> models = {"a": torch.nn.Linear(4, 3), "b": torch.nn.Linear(4, 3)}
    >>> store = collect("zoo", models, data, split="test", workers=0)
    >>> store.to_xarray("test")["logits"].shape
    (2, 6, 3)
    """
    if not isinstance(store, LogitStore | str | os.PathLike):
        raise ValueError(f"Expected a LogitStore or the path of a folder, but got {type(store).__name__}.")
    by_model = {}
    if isinstance(preprocessing, Mapping) and any(map(_is_preprocessing, preprocessing.values())):
        by_model, preprocessing = dict(preprocessing), None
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
    listed = listed_models(models, meta=meta, trust_hub=trust_hub, recrop=recrop)
    for name in by_model:
        check_name("model", name, [model.name for model in listed])
    chosen = shard_of(listed, shard)
    examples = open_examples(data, root=None if data_root is None else Path(data_root), download=download)
    job = CollectionJob(chosen, examples, split, settings, by_model)
    opened = store if isinstance(store, LogitStore) else open_store(store, mode="a")
    refresh(opened)
    job.check(opened)
    outcomes = list(job.run(opened))
    refresh(opened)
    if overwrite:
        warn_of_mixed_weights(opened, chosen)
    raise_failures(outcomes)
    return opened


def _is_preprocessing(value: Any) -> bool:
    return isinstance(value, Mapping) or callable(value)


SHARED_BYTES = 2 * 10**9  # No model joins a pass whose weights and logits already take this much.
_LIBRARIES = ("ensemble_diag", "torch", "torchvision", "timm", "PIL", "numpy")


class CollectionOutcome(NamedTuple):
    """The result of running one model on one split."""

    model: str
    split: str
    skipped: bool = False
    accuracy: float | None = None
    error: Exception | None = None


def raise_failures(outcomes: list[CollectionOutcome]) -> None:
    """Raise one ValueError that lists the failed models, grouped by split and reason."""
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
            f"{len(failed):,} of {len(outcomes):,} failed. The other models are stored, and a second run "
            "retries only the failures.\n" + "\n".join(lines)
        ) from failed[0].error


@dataclass(eq=False)
class CollectionJob:
    """A list of models to run on one split. Call `check` first, and then `run`."""

    models: list[ModelSpec]
    examples: ImageExamples
    split: str
    settings: Settings
    preprocessing_of: Mapping[str, Any] = field(default_factory=dict)  # The user's, by the model's name.

    def __post_init__(self) -> None:
        self.split = checked_name("split", self.split)
        if (self.settings.preprocessing or self.preprocessing_of) and not self.examples.raw:
            raise ValueError(
                "preprocessing= is for images, but this data set already gives tensors. "
                "Leave it out, or pass a Dataset of PIL images."
            )
        if self.examples.raw and self.settings.preprocessing is None:
            _warn_of_no_preprocessing(
                [each for each in self.models if each.name not in self.preprocessing_of]
            )
        self.models = [replace(model, preprocessing=self._preprocessing(model)) for model in self.models]

    def _preprocessing(self, model: ModelSpec) -> preprocessing.Preprocessing | None:
        """Return the preprocessing to use for a model, or None if the data set gives tensors."""
        if not self.examples.raw:
            return None
        if model.name in self.preprocessing_of:
            return preprocessing.from_user(self.preprocessing_of[model.name])
        if self.settings.preprocessing is not None:
            return self.settings.preprocessing
        own, images = model.preprocessing or preprocessing.from_settings({}), self.examples.images
        return own.uncropped() if images and images.already_cropped and not self.settings.recrop else own

    def check(self, store: LogitStore) -> None:
        """Raise now if the store would reject the results, or if a stored model would be skipped wrongly."""
        n_classes, images = self._n_classes(store), self.examples.images
        _check_same_data(store, self.split, self.examples)
        if images and n_classes:
            given = self._predictions("the data", None, images.labels, images.ids)
            storing.check_examples(store, self.split, given, len(images), n_classes)
        if not self.settings.overwrite:
            for model in self.models:
                _check_same_model(store, self.split, model, self._provenance(model))

    def run(self, store: LogitStore) -> Iterator[CollectionOutcome]:
        """Run and store the models, and yield each one's outcome as soon as it is known."""
        waiting = deque(self.models)
        while waiting:
            runs: list[ModelRun] = []
            yield from self._load_group(store, waiting, runs)
            for outcome in self._run_together(store, runs):
                yield outcome
                if isinstance(outcome.error, BadDataError):  # Every other model would fail too.
                    yield from (self._not_run(store, waiting.popleft(), outcome) for _ in range(len(waiting)))

    def _not_run(self, store: LogitStore, model: ModelSpec, failed: CollectionOutcome) -> CollectionOutcome:
        """Return the outcome of a model that is not run because the data are faulty."""
        if self._is_stored(store, model):
            return CollectionOutcome(model.name, self.split, skipped=True)
        return failed._replace(model=model.name)

    def _is_stored(self, store: LogitStore, model: ModelSpec) -> bool:
        return not self.settings.overwrite and storing.holds(store, self.split, model.name)

    def _load_group(
        self, store: LogitStore, waiting: deque[ModelSpec], runs: list[ModelRun]
    ) -> Iterator[CollectionOutcome]:
        """Load the next models that can share a pass into `runs`, and yield those that skip or fail."""
        held, logits = 0, 4 * (self.examples.size or 0) * (self._n_classes(store) or 1000)
        for model in [other for other in waiting if other.transform == waiting[0].transform]:
            if len(runs) == self.settings.share or held >= SHARED_BYTES:
                return
            waiting.remove(model)
            if self._is_stored(store, model):
                yield CollectionOutcome(model.name, self.split, skipped=True)
                continue
            try:
                module = model.load()
                held += logits + sum(weight.nbytes for weight in module.parameters())
            except Exception as error:  # A download, a checkpoint or hub code may raise anything.
                yield CollectionOutcome(model.name, self.split, error=error)
            else:
                runs.append(ModelRun(model, module))

    def _run_together(self, store: LogitStore, runs: list[ModelRun]) -> Iterator[CollectionOutcome]:
        """Run models in one pass and store them. One that runs out of memory is retried alone."""
        if not runs:
            return
        try:
            labels, ids = self._forward(store, runs)
        except Exception as error:  # The user's data set or preprocessing may raise anything.
            yield from (CollectionOutcome(run.model.name, self.split, error=error) for run in runs)
            return
        crowded = [run for run in runs if len(runs) > 1 and is_out_of_memory(run.error)]
        for run in runs:
            if run not in crowded:
                yield self._store_logits(store, run, labels, ids)
        for run in crowded:
            yield from self._run_together(store, [ModelRun(run.model, run.module)])

    def _forward(self, store: LogitStore, runs: list[ModelRun]) -> tuple[Any, Any]:
        """Fill the runs with logits, and return the labels and ids of the examples."""
        settings, images = self.settings, self.examples.images
        top_label = 0 if images is None or images.labels is None else int(images.labels.max())
        runner = Runner(settings.device, settings.half, self._n_classes(store), top_label)
        batches = self.examples.batches(
            runs[0].model.transform,
            batch_size=settings.batch_size,
            workers=settings.workers,
            device=settings.device,
        )
        # If every model fails, the errors refer to the unfinished batches, whose workers would stay alive.
        with computing(settings.device, tf32=settings.tf32), closing(batches):
            return runner.run(runs, batches, self.examples.size)

    def _store_logits(self, store: LogitStore, run: ModelRun, labels: Any, ids: Any) -> CollectionOutcome:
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
            if self._is_stored(store, model):  # Another job stored it first.
                return CollectionOutcome(model.name, self.split, skipped=True)
            return CollectionOutcome(model.name, self.split, error=error)
        accuracy = storing.provenance_of(store, self.split, model.name).get("accuracy")
        _warn_if_far(model, self.examples.name, accuracy)
        return CollectionOutcome(model.name, self.split, accuracy=accuracy)

    def _meta(self, store: LogitStore, run: ModelRun) -> dict[str, Any] | None:
        if run.model.users_meta is not None:
            return run.model.users_meta
        if storing.splits_of(store, run.model.name) and not self.settings.overwrite:
            return None  # A model that is already in the store keeps its meta.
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
    """Return the versions of the imported libraries that can affect the logits."""
    return {name: str(sys.modules[name].__version__) for name in _LIBRARIES if name in sys.modules}


def _warn_of_no_preprocessing(models: list[ModelSpec]) -> None:
    if unknown := [model.name for model in models if model.preprocessing is None]:
        warn(
            f"No preprocessing is known for {listing(unknown)}, so the images are only scaled to [0, 1]. "
            "Give the one used in training, as preprocessing= or in a zoo's manifest."
        )


# Checks of a job against what the store holds, and of its accuracy against published figures.

_TOLERANCE = 0.015  # Published accuracies of the same weights differ by up to 0.007.


def _check_same_data(store: LogitStore, split: str, examples: ImageExamples) -> None:
    """Check that a split was made from this job's images.

    Labels and ids cannot distinguish corrupted images from clean ones, so the provenance is compared.
    """
    source = examples.provenance.get("data")
    held = [provenance.get("data", {}) for provenance in first_provenances(store, split)]
    for data in held:
        if data.get("noise") or (examples.name and data.get("name") not in (None, examples.name)):
            what = "images with added noise" if data.get("noise") else repr(data["name"])
            raise ValueError(
                f"The split {split!r} holds {what}, not {examples.name or source!r}. Choose another "
                f"{option('split')}."
            )
    files = [data for data in held if "data" in data]
    key = "fingerprint" if all("fingerprint" in data for data in files) else "data"
    differs = files and examples.provenance.get(key) not in [data[key] for data in files]
    if differs and examples.images and not examples.name:
        warn(  # This is not an error, because the same images may be saved in another order or format.
            f"The split {split!r} was made from {files[0]['data']!r}, and this job reads other data from "
            f"{source!r}. Unless these are the same images, stop it and choose another {option('split')}."
        )


def _check_same_model(store: LogitStore, split: str, model: ModelSpec, provenance: Provenance) -> None:
    """Check that a stored model, which will be skipped, was made as this job would make it."""
    now = _what_decides_logits(provenance)
    for held in splits_of(store, model.name):
        earlier = _what_decides_logits(provenance_of(store, held, model.name))
        for part in now if held == split else ("weights",):
            if earlier[part] is not None and earlier[part] != now[part]:
                raise ValueError(
                    f"The store has {model.name!r} on split {held!r} with {part} {earlier[part]}, but this "
                    f"job has {now[part]}. Choose another name or store, or pass "
                    f"{option('overwrite', True)}."
                )


def _what_decides_logits(provenance: Provenance) -> dict[str, Any]:
    """Return the parts of a provenance that a rerun must match. Those that were not recorded are None."""
    settings = {part: provenance.get(part) for part in ("weights", "preprocessing", "half", "tf32")}
    return settings | {"data": provenance.get("data", {}).get("fingerprint")}


def warn_of_mixed_weights(store: LogitStore, models: list[ModelSpec]) -> None:
    """Warn if overwriting has left a model with different weights on different splits.

    A blend that is fitted on one split would then be applied to another network's logits.
    """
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


def _warn_if_far(model: ModelSpec, data: str | None, accuracy: float | None) -> None:
    """Warn if a model's accuracy is far from the one that its zoo expects, and name the likely causes."""
    expected = model.expected.get(data or "")
    if expected is None or accuracy is None or abs(accuracy - expected) <= _TOLERANCE:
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
        f"causes: {causes}. Its logits are stored; once the cause is fixed, run it again with "
        f"{option('overwrite', True)}."
    )
