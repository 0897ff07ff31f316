"""Ensembles bound to one store, in the form that analyses hand to the engine."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from ensemble_diag.engine.predictors import Predictors
from ensemble_diag.ensembles.builders import families
from ensemble_diag.ensembles.collection import Ensembles, member_table
from ensemble_diag.ensembles.groups import as_text, model_table
from ensemble_diag.store import LogitStore

EnsemblesLike: TypeAlias = (
    Ensembles | np.ndarray | Iterable[Iterable[Any]] | Mapping[str, Iterable[Any]] | None
)
Members: TypeAlias = str | Iterable[str | int] | Mapping[str, float] | None

MIXED = "mixed"


@dataclass(frozen=True, eq=False)
class ResolvedEnsembles:
    """Checked ensembles, with what a result says of them."""

    names: list[str]
    predictors: Predictors  # its models are positions in `meta`, strictly ascending within an ensemble
    counts: np.ndarray  # how often each model was listed
    sizes: np.ndarray  # members of each ensemble, with repeats
    meta: pd.DataFrame  # the store's table of models

    def __len__(self) -> int:
        return len(self.names)

    def coords(self) -> dict[str, tuple[str, np.ndarray]]:
        """The coordinates of a result's `ensemble` dimension."""
        columns = {
            "ensemble": np.array(self.names, dtype=object),
            "size": self.sizes,
            "members": np.array(self._members_as_json(), dtype=object),
            **{str(column): self._shared_value(values) for column, values in self.meta.items()},
        }
        return {name: ("ensemble", values) for name, values in columns.items()}

    def _members_as_json(self) -> list[str]:
        share_codes, shares = pd.factorize(self.predictors.shares)
        # A sweep holds few distinct pairs of model and share, so each is written only once.
        pair_codes, pairs = pd.factorize(share_codes * len(self.meta) + self.predictors.models)
        quoted = [json.dumps(name, ensure_ascii=False) for name in self.meta.index.tolist()]
        pair_shares, pair_models = shares[pairs // len(self.meta)].tolist(), (pairs % len(self.meta)).tolist()
        written = [f"{quoted[model]}: {share}" for model, share in zip(pair_models, pair_shares, strict=True)]
        entries = np.array(written, dtype=object)[pair_codes].tolist()
        return [
            f"{{{', '.join(entries[start:stop])}}}"
            for start, stop in pairwise(self.predictors.offsets.tolist())
        ]

    def _shared_value(self, column: pd.Series) -> np.ndarray:
        codes, values = pd.factorize(as_text(column))
        members = codes[self.predictors.models]
        lowest, highest = (self.predictors.over_members(end, members) for end in (np.minimum, np.maximum))
        return np.where(lowest == highest, values[lowest], MIXED)


def one_ensemble(store: LogitStore, members: Members) -> EnsemblesLike:
    """None stands for all the store's models."""
    return {
        "members": store.models.index
        if members is None
        else [members]
        if isinstance(members, str)
        else members
    }


def resolve(store: LogitStore, ensembles: EnsemblesLike) -> ResolvedEnsembles:
    """Check ensembles against a store. None stands for `families(store)`."""
    meta = model_table(store)
    known = meta.index.tolist()
    table = member_table(families(store) if ensembles is None else ensembles, known)
    kept = table.weights > 0
    offsets, models = np.append(0, np.cumsum(kept))[table.offsets], table.positions_in(known)[kept]
    predictors, counts = Predictors.of(offsets, models, table.weights[kept]).merged_with_counts()
    return ResolvedEnsembles(list(table.names), predictors, counts, np.diff(offsets), meta)
