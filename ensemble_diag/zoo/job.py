"""Some models on one split: checked first, then run, and stored one by one."""

import sys
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ensemble_diag._messages import listing, warn
from ensemble_diag.store import LogitStore
from ensemble_diag.store import collecting as storing
from ensemble_diag.store.records import Predictions, Provenance
from ensemble_diag.store.validation.meta import checked_name
from ensemble_diag.zoo import checks, preprocessing
from ensemble_diag.zoo.arithmetic import computing
from ensemble_diag.zoo.batches import BadDataError, Examples
from ensemble_diag.zoo.models import Model, architecture_of
from ensemble_diag.zoo.running import ModelRun, Runner, is_out_of_memory
from ensemble_diag.zoo.settings import Settings

SHARED_BYTES = 2 * 10**9  # no model joins a pass whose weights and logits take this much already
_LIBRARIES = ("ensemble_diag", "torch", "torchvision", "timm", "PIL", "numpy")


class Outcome(NamedTuple):
    model: str
    split: str
    skipped: bool = False
    accuracy: float | None = None
    error: Exception | None = None


def raise_failures(outcomes: list[Outcome]) -> None:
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
    models: list[Model]
    examples: Examples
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

    def _preprocessing(self, model: Model) -> preprocessing.Preprocessing | None:
        if not self.examples.raw:
            return None
        if self.settings.preprocessing is not None:
            return self.settings.preprocessing
        own, images = model.preprocessing or preprocessing.from_settings({}), self.examples.images
        return own.uncropped() if images and images.already_cropped and not self.settings.recrop else own

    def check(self, store: LogitStore) -> None:
        """Refuse what the store would refuse after the work, or would be wrong to skip."""
        n_classes, images = self._n_classes(store), self.examples.images
        checks.check_same_data(store, self.split, self.examples)
        if images and n_classes:
            given = self._predictions("the data", None, images.labels, images.ids)
            storing.check_examples(store, self.split, given, len(images), n_classes)
        if not self.settings.overwrite:
            for model in self.models:
                checks.check_same_model(store, self.split, model, self._provenance(model))

    def run(self, store: LogitStore) -> Iterator[Outcome]:
        """Each model's outcome, as soon as it is known."""
        waiting = deque(self.models)
        while waiting:
            runs: list[ModelRun] = []
            yield from self._load(store, waiting, runs)
            for outcome in self._pass(store, runs):
                yield outcome
                if isinstance(outcome.error, BadDataError):  # each of the others would meet it too
                    yield from (self._unrun(store, waiting.popleft(), outcome) for _ in range(len(waiting)))

    def _unrun(self, store: LogitStore, model: Model, failed: Outcome) -> Outcome:
        if self._done(store, model):
            return Outcome(model.name, self.split, skipped=True)
        return failed._replace(model=model.name)

    def _done(self, store: LogitStore, model: Model) -> bool:
        return not self.settings.overwrite and storing.holds(store, self.split, model.name)

    def _load(self, store: LogitStore, waiting: deque[Model], runs: list[ModelRun]) -> Iterator[Outcome]:
        """Move the next model into `runs`, with those that can share its pass."""
        held, logits = 0, 4 * (self.examples.size or 0) * (self._n_classes(store) or 1000)
        for model in [other for other in waiting if other.preprocessing == waiting[0].preprocessing]:
            if len(runs) == self.settings.share or held >= SHARED_BYTES:
                return
            waiting.remove(model)
            if self._done(store, model):
                yield Outcome(model.name, self.split, skipped=True)
                continue
            try:
                module = model.load()
                held += logits + sum(weight.nbytes for weight in module.parameters())
            except Exception as error:  # of a download, a file or a stranger's code
                yield Outcome(model.name, self.split, error=error)
            else:
                runs.append(ModelRun(model, module))

    def _pass(self, store: LogitStore, runs: list[ModelRun]) -> Iterator[Outcome]:
        if not runs:
            return
        try:
            labels, ids = self._forward(store, runs)
        except Exception as error:  # of the data or its preprocessing
            yield from (Outcome(run.model.name, self.split, error=error) for run in runs)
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

    def _keep(self, store: LogitStore, run: ModelRun, labels: Any, ids: Any) -> Outcome:
        model = run.model
        if run.error:
            return Outcome(model.name, self.split, error=run.error)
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
                return Outcome(model.name, self.split, skipped=True)
            return Outcome(model.name, self.split, error=error)
        accuracy = storing.provenance_of(store, self.split, model.name).get("accuracy")
        checks.warn_if_far(model, self.examples.name, accuracy)
        return Outcome(model.name, self.split, accuracy=accuracy)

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

    def _provenance(self, model: Model) -> Provenance:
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


def _warn_of_no_preprocessing(models: list[Model]) -> None:
    if unknown := [model.name for model in models if model.preprocessing is None]:
        warn(
            f"No preprocessing is known for {listing(unknown)}, so the images are only scaled to [0, 1]. "
            "Give the one used in training, as preprocessing= or in a zoo's manifest."
        )
