"""The runs of a recipe on their way into a store: checked first, then trained and stored one by one."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from filelock import Timeout

from ensemble_diag._messages import listing
from ensemble_diag.store import LogitStore
from ensemble_diag.store import collecting as storing
from ensemble_diag.store.records import Predictions
from ensemble_diag.train.checkpoints import Checkpoint, difference
from ensemble_diag.train.feeding import Feeder
from ensemble_diag.train.loop import DivergedError, fit, score
from ensemble_diag.train.runs import Run
from ensemble_diag.zoo.job import library_versions


class Outcome(NamedTuple):
    run: str
    words: str
    failed: bool = False


def raise_failures(outcomes: list[Outcome]) -> None:
    if failed := [outcome for outcome in outcomes if outcome.failed]:
        raise ValueError(
            f"{len(failed):,} of {len(outcomes):,} runs diverged, and nothing of them is stored. Lower the "
            "learning rate, or check the loss.\n" + "\n".join(f"{run}: {words}" for run, words, _ in failed)
        )


@dataclass(eq=False)
class Job:
    runs: list[Run]
    feeder: Feeder
    store: LogitStore
    checkpoints: Path

    def check(self) -> None:
        """Refuse what the store would refuse after the work, or would be wrong to skip."""
        material, stored_counts = self.feeder.material, self.store.train_counts
        if stored_counts is not None and not np.array_equal(stored_counts, material.counts):
            raise ValueError(
                f"The store's models were trained on the class counts {listing(stored_counts)}, but this "
                f"recipe has {listing(material.counts)}. Choose another store."
            )
        for split, decoded in material.splits.items():
            given = self._predictions("the data", split, None)
            storing.check_examples(self.store, split, given, len(decoded.images), len(material.counts))
            self._check_same_images(split)
        for run in self.runs:
            self._check_same_run(run)

    def run(self) -> Iterator[Outcome]:
        """Each run's outcome, as soon as it is known."""
        self.checkpoints.mkdir(parents=True, exist_ok=True)
        for run in self.runs:
            checkpoint = self._checkpoint(run)
            try:
                with checkpoint.lock():
                    outcome = self._complete(run, checkpoint)
            except Timeout:
                outcome = Outcome(run.name, "another job is training it")
            yield outcome
        storing.refresh(self.store)

    def is_complete(self) -> bool:
        return not any(map(self._missing, self.runs))

    def _check_same_images(self, split: str) -> None:
        """Labels cannot tell noisy images from clean ones, but their digests can."""
        for provenance in storing.first_provenances(self.store, split):
            if provenance.get("data", {}).get("digest") not in (
                None,
                self.feeder.material.splits[split].digest,
            ):
                raise ValueError(
                    f"The store's split {split!r} holds other images than this recipe's. Give the split "
                    "another name, or choose another store."
                )

    def _check_same_run(self, run: Run) -> None:
        checkpoint = self._checkpoint(run)
        stored = [(split, model) for model in run.models for split in storing.splits_of(self.store, model)]
        for split, model in stored:
            earlier = storing.provenance_of(self.store, split, model).get("training")
            change = difference(earlier, checkpoint.settings) if earlier else "something other than a recipe"
            if change:
                raise ValueError(f"The store's {model!r} was trained with {change}. Choose another store.")
        if self._missing(run) and checkpoint.load() is None and stored:
            raise ValueError(
                f"{run.name!r} is stored but lacks the split {self._missing(run)[0][0]!r}, and its weights "
                f"are not in {self.checkpoints}. Training again might give another model. Name the folder "
                "that has them with checkpoints=, or choose another store."
            )

    def _missing(self, run: Run) -> list[tuple[str, str]]:
        wanted = ((split, model) for split in self.feeder.material.splits for model in run.models)
        return [(split, model) for split, model in wanted if not storing.holds(self.store, split, model)]

    def _complete(self, run: Run, checkpoint: Checkpoint) -> Outcome:
        if not (missing := self._missing(run)):
            return Outcome(run.name, "already stored")
        try:
            logits = self._logits(run, checkpoint, list(dict(missing)))
        except DivergedError as error:
            checkpoint.path.unlink(missing_ok=True)
            return Outcome(run.name, str(error), failed=True)
        for split, model in missing:
            given = self._predictions(model, split, logits[split][list(run.models).index(model)], run)
            storing.add_predictions(self.store, split, given, overwrite=False)
            if self.store.train_counts is None:
                self.store.train_counts = self.feeder.material.counts
        accuracies = [
            f"{np.mean(logits[split].argmax(axis=2) == labels):.4f} on {split}"
            for split in logits
            if (labels := self.feeder.material.splits[split].images.labels) is not None
        ]
        return Outcome(run.name, f"accuracy {', '.join(accuracies)}" if accuracies else "stored")

    def _logits(self, run: Run, checkpoint: Checkpoint, splits: list[str]) -> dict[str, np.ndarray]:
        with self.feeder.own_generators():
            members = fit(run, self.feeder, checkpoint)
        return {split: score(members, self.feeder, split).numpy() for split in splits}

    def _checkpoint(self, run: Run) -> Checkpoint:
        training = self.feeder.training
        settings = {
            **asdict(training),
            "milestones": list(training.milestones),  # as JSON gives it back
            "architecture": run.architecture,
            "members": run.n_members,
            "gamma": run.gamma,
            "training images": self.feeder.material.train.digest,
        }
        return Checkpoint(self.checkpoints, run.name, settings)

    def _predictions(self, name: str, split: str, logits: Any, run: Run | None = None) -> Predictions:
        material = self.feeder.material
        images = material.splits[split].images
        return Predictions(
            name,
            logits,
            "logits",
            images.labels,
            classes=material.class_names or images.class_names,
            example_ids=images.ids,
            meta=run.models[name] if run else None,
            provenance=self._provenance(run, split) if run else {},
        )

    def _provenance(self, run: Run, split: str) -> dict[str, Any]:
        decoded = self.feeder.material.splits[split]
        mean, std = ((values / 255).tolist() for values in self.feeder.material.statistics)
        return {
            "source": "ensemble_diag.train",
            "training": self._checkpoint(run).settings,
            "preprocessing": {"mean": mean, "std": std},
            "data": {
                **decoded.images.provenance,
                "name": decoded.images.name,
                "noise": decoded.noise,
                "digest": decoded.digest,
            },
            "device": str(self.feeder.device),
            "threads": torch.get_num_threads(),
            "versions": library_versions(),
        }
