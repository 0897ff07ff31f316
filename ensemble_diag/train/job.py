"""The runs of a recipe on their way into a store: checked first, then trained and stored one by one."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from filelock import Timeout

from ensemble_diag._messages import listing, option, warn
from ensemble_diag.store import LogitStore
from ensemble_diag.store import collecting as storing
from ensemble_diag.store.records import Predictions
from ensemble_diag.train import checks
from ensemble_diag.train.checkpoints import Checkpoint
from ensemble_diag.train.feeding import Feeder
from ensemble_diag.train.loop import DivergedError, Members, fit, score
from ensemble_diag.train.runs import TrainingRun
from ensemble_diag.zoo.arithmetic import computing, uses_tf32
from ensemble_diag.zoo.job import library_versions
from ensemble_diag.zoo.models import weights_digest
from ensemble_diag.zoo.running import is_out_of_memory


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
class TrainingJob:
    runs: list[TrainingRun]
    feeder: Feeder
    store: LogitStore
    checkpoints: Path
    asks_tf32: bool = False

    def __post_init__(self) -> None:
        self._tf32 = uses_tf32(self.asks_tf32, self.feeder.device)

    def check(self) -> None:
        """Refuse what the store would refuse after the work, or would be wrong to skip."""
        self._check_store(self.runs)
        for run in self.runs:
            self._check_checkpoint(run)

    def run(self) -> Iterator[Outcome]:
        """Each run's outcome, as soon as it is known."""
        self.checkpoints.mkdir(parents=True, exist_ok=True)
        left = []
        for run in self.runs:
            checkpoint = self._checkpoint(run)
            try:
                with checkpoint.lock(), computing(self.feeder.device, tf32=self._tf32):
                    outcome = self._complete(run, checkpoint)
            except Timeout:
                left.append(run)
                outcome = Outcome(run.name, "another job is training it")
            yield outcome
        storing.refresh(self.store)
        if unfinished := [run.name for run in left if self._missing(run)]:
            warn(f"Another job has yet to store {listing(unfinished)}. If it stops early, run this again.")

    def is_complete(self) -> bool:
        return not any(map(self._missing, self.runs))

    def _check_store(self, runs: list[TrainingRun]) -> None:
        material = self.feeder.material
        checks.check_same_counts(self.store, material)
        for split, decoded in material.splits.items():
            given = self._predictions("the data", split, None)
            storing.check_examples(self.store, split, given, len(decoded.images), len(material.counts))
            checks.check_same_images(self.store, split, decoded)
        for run in runs:
            checks.check_same_settings(self.store, run, self._checkpoint(run).settings)

    def _check_checkpoint(self, run: TrainingRun) -> None:
        if not (missing := self._missing(run)):
            return
        state = self._checkpoint(run).load()
        finished = state is not None and state["epochs"] == self.feeder.training.epochs
        if not finished and any(storing.splits_of(self.store, model) for model in run.models):
            raise ValueError(
                f"{run.name!r} is stored but lacks the split {missing[0][0]!r}, and its weights are not in "
                f"{self.checkpoints}. Training again might give another model. Name the folder that has them "
                f"with {option('checkpoints')}, or choose another store."
            )

    def _missing(self, run: TrainingRun) -> list[tuple[str, str]]:
        wanted = ((split, model) for split in self.feeder.material.splits for model in run.models)
        return [(split, model) for split, model in wanted if not storing.holds(self.store, split, model)]

    def _complete(self, run: TrainingRun, checkpoint: Checkpoint) -> Outcome:
        if not (missing := self._missing(run)):
            return Outcome(run.name, "already stored")
        try:
            with self.feeder.own_generators():
                members = self._fit(run, checkpoint)
            logits = {split: score(members, self.feeder, split).numpy() for split in dict(missing)}
        except DivergedError as error:
            checkpoint.path.unlink(missing_ok=True)
            return Outcome(run.name, str(error), failed=True)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise ValueError(
                f"{run.name!r} ran out of memory on {self.feeder.device}. Free some and run this again, or "
                "lower `training.batch_size`."
            ) from error
        self._keep(run, logits, dict(zip(run.models, map(weights_digest, members), strict=True)))
        accuracies = [
            f"{np.mean(logits[split].argmax(axis=2) == labels):.4f} on {split}"
            for split in logits
            if (labels := self.feeder.material.splits[split].images.labels) is not None
        ]
        return Outcome(run.name, f"accuracy {', '.join(accuracies)}" if accuracies else "stored")

    def _fit(self, run: TrainingRun, checkpoint: Checkpoint) -> Members:
        try:
            return fit(run, self.feeder, checkpoint)
        except RuntimeError as error:
            if run.n_members == 1 or not is_out_of_memory(error):
                raise
        # Outside the handler, whose traceback holds on to the memory.
        warn(
            f"The members of {run.name!r} do not fit in the memory of {self.feeder.device} together, so each "
            "is computed again for its backward pass. That is slower, and gives the same gradients."
        )
        return fit(run, self.feeder, checkpoint, in_turn=True)

    def _keep(self, run: TrainingRun, logits: dict[str, np.ndarray], weights: dict[str, str]) -> None:
        storing.refresh(self.store)  # other jobs may have added to it while this one trained
        self._check_store([run])
        missing = self._missing(run)
        for model in run.models if missing else ():
            checks.check_same_weights(self.store, model, weights[model])
        if self.store.train_counts is None:  # first, since a job that goes on skips what is stored
            self.store.train_counts = checks.counts_in_order(self.store, self.feeder.material)
        for split, model in missing:
            given = replace(
                self._predictions(model, split, logits[split][list(run.models).index(model)]),
                meta=run.models[model],
                provenance=self._provenance(run, split, weights[model]),
            )
            storing.add_predictions(self.store, split, given, overwrite=False)

    def _checkpoint(self, run: TrainingRun) -> Checkpoint:
        training = self.feeder.training
        settings = {
            **asdict(training),
            "milestones": list(training.milestones),  # as JSON gives it back
            "architecture": run.architecture,
            "members": run.n_members,
            "gamma": run.gamma,
            "tf32": self.asks_tf32,  # as asked, so that a CPU can score what a GPU has trained
            "training images": self.feeder.material.train.digest,
        }
        return Checkpoint(self.checkpoints, run.name, settings)

    def _predictions(self, name: str, split: str, logits: np.ndarray | None) -> Predictions:
        images = self.feeder.material.splits[split].images
        return Predictions(
            name,
            logits,
            "logits",
            images.labels,
            label_base=0,
            classes=self.feeder.material.class_names,
            example_ids=images.ids,
            trained_here=True,
        )

    def _provenance(self, run: TrainingRun, split: str, weights: str) -> dict[str, Any]:
        decoded = self.feeder.material.splits[split]
        mean, std = ((values / 255).tolist() for values in self.feeder.material.statistics)
        return {
            "source": "ensemble_diag.train",
            "weights": weights,
            "training": self._checkpoint(run).settings,
            "preprocessing": {"mean": mean, "std": std},
            "data": {
                **decoded.images.provenance,
                "name": decoded.images.name,
                "noise": decoded.noise,
                "digest": decoded.digest,
            },
            "device": str(self.feeder.device),
            "tf32": self._tf32,
            "threads": torch.get_num_threads(),
            "versions": library_versions(),
        }
