"""A blend that is ready to deploy, and its file."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr

from ensemble_diag._messages import check_name, listing
from ensemble_diag.analysis.prediction import chosen_split, pooled_log_probs
from ensemble_diag.engine.resources import Resources
from ensemble_diag.store import LogitStore, SplitData, StoreLike, as_store
from ensemble_diag.store.access import names_its_classes
from ensemble_diag.store.alignment import check_header_only_counts
from ensemble_diag.store.file_names import PathLike

FORMAT = "ensemble-diag recipe"
VERSION = 1


@dataclass(frozen=True, eq=False, kw_only=True)
class Recipe:
    """What :func:`select` chose. It predicts ``softmax(l / temperature - tau * log_prior_ratio)``.

    Here l is the pooled log-probabilities of `members` under `weights`, and `log_prior_ratio` is the log of
    each class's training frequency over its share of the target prior. `scores` holds cross-fitted scores on
    the split `fit`, beside those of the best single model and the plain average.
    """

    members: list[str]
    weights: list[float]
    pooling: str
    temperature: float
    tau: float
    classes: list[str]
    log_prior_ratio: list[float]
    fit: str
    scores: pd.DataFrame

    def __post_init__(self) -> None:
        check_name("pooling", self.pooling, ("logit", "prob"))
        for names, values in (("members", "weights"), ("classes", "log_prior_ratio")):
            listed, numbers = getattr(self, names), getattr(self, values)
            if not listed or len({name for name in listed if isinstance(name, str)}) != len(listed):
                raise ValueError(f"A recipe's {names} must be different names, but are {listed!r}.")
            if np.shape(numbers) != (len(listed),) or not np.isfinite(numbers).all():
                raise ValueError(f"A recipe's {values} must be one number for each of its {names}.")
        if not (min(self.weights) > 0 and 0 < self.temperature < np.inf and np.isfinite(self.tau)):
            raise ValueError(
                "A recipe's weights and temperature must be positive numbers, and its tau a number."
            )

    def predict_proba(
        self, scores: StoreLike | Mapping[str, Any], *, kind: str = "auto", split: str | None = None
    ) -> xr.DataArray:
        """Probabilities, as :func:`predict` gives them, from a store or a dict of model name to new scores.

        Models that the recipe does not use are ignored. Named columns are matched by name.
        """
        from scipy.special import softmax

        if isinstance(scores, Mapping) and not isinstance(scores, xr.Dataset):
            self._check_members(list(scores))
            own = {name: scores[name] for name in self.members}
            scores = LogitStore.from_arrays(own, kind=kind, split=split or "test")
        store = as_store(scores)
        data = chosen_split(store, split)
        self._check_members(store.models.index[data.present].tolist())
        columns, classes = self._columns(store, data)
        members = dict(zip(self.members, self.weights, strict=True))
        logs = pooled_log_probs(store, members, self.pooling, split, Resources.checked())
        logs = logs.isel({"class": columns})
        adjusted = logs.values / self.temperature - self.tau * np.array(self.log_prior_ratio)
        return logs.copy(data=softmax(adjusted, axis=1)).assign_coords({"class": classes})

    def _check_members(self, given: list[str]) -> None:
        if missing := [name for name in self.members if name not in given]:
            raise ValueError(
                f"The recipe needs the scores of {listing(missing)}, and has {listing(given) or 'none'}. "
                "Give each model the name that it had when the recipe was made."
            )

    def _columns(self, store: LogitStore, data: SplitData) -> tuple[np.ndarray, list[str]]:
        """Where each of the recipe's classes is among the store's, and what to call them."""
        given, positions = store.classes, [str(position) for position in range(len(self.classes))]
        if names_its_classes(store) and set(given) == set(self.classes):
            return pd.Index(given).get_indexer(pd.Index(self.classes)), self.classes
        if given == positions:
            for name, source in zip(store.models.index, data.sources, strict=True):
                if source and name in self.members:
                    check_header_only_counts(source.provenance, self.classes, repr(name))
            return np.arange(len(given)), self.classes
        if self.classes == positions and len(given) == len(positions) and set(given).isdisjoint(positions):
            return np.arange(len(given)), given  # the recipe's classes have none
        raise ValueError(
            f"The recipe is for the {len(self.classes):,} classes {listing(self.classes)}, but the scores "
            f"have the {len(given):,} classes {listing(given)}. Give scores for the same classes."
        )

    def save(self, path: PathLike) -> None:
        """Write the recipe as JSON."""
        content = {field.name: getattr(self, field.name) for field in fields(self)}
        content["scores"] = self.scores.astype(object).where(self.scores.notna(), None).to_dict("index")
        text = json.dumps({"format": FORMAT, "version": VERSION, **content}, indent=2, ensure_ascii=False)
        Path(path).write_text(text + "\n", encoding="utf-8")

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read what `save` wrote."""
        try:
            content = json.loads(Path(path).read_bytes())
            if content["format"] != FORMAT:
                raise ValueError(f"its format is {content['format']!r}")
            if content["version"] <= VERSION:
                content["scores"] = pd.DataFrame.from_dict(content["scores"], orient="index", dtype=float)
                return cls(**{field.name: content[field.name] for field in fields(cls)})
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
            raise ValueError(f"{path} cannot be read as a recipe: {cause}. Make one with select.") from error
        raise ValueError(
            f"The recipe {path} has format version {content['version']}, newer than the version {VERSION} "
            "that this release reads. Upgrade ensemble-diag."
        )

    def __repr__(self) -> str:
        weights = pd.Series(self.weights, self.members).to_string(float_format="{:.3f}".format, max_rows=30)
        return (
            f"Recipe: {self.pooling} pooling, temperature {self.temperature:.3f}, tau {self.tau:.3f}\n"
            f"{weights}\n\n"
            f"Cross-fitted on {self.fit!r}:\n{self.scores.to_string(float_format='{:.4f}'.format)}"
        )
