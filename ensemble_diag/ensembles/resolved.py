"""Ensembles bound to one store, in the form that analyses hand to the engine."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from ensemble_diag.ensembles.builders import families
from ensemble_diag.ensembles.collection import Ensembles, member_table
from ensemble_diag.ensembles.groups import as_text, model_table
from ensemble_diag.store import LogitStore

EnsemblesLike: TypeAlias = (
    Ensembles | np.ndarray | Iterable[Iterable[Any]] | Mapping[str, Iterable[Any]] | None
)

MIXED = "mixed"


@dataclass(frozen=True, eq=False)
class ResolvedEnsembles:
    """Checked ensembles as compressed rows: those of ensemble e lie at `offsets[e]:offsets[e + 1]`."""

    names: list[str]
    offsets: np.ndarray
    models: np.ndarray  # positions in `meta`, strictly ascending within an ensemble
    weights: np.ndarray  # positive, and not normalised, so that sums of repeats stay exact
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
        totals = np.add.reduceat(self.weights, self.offsets[:-1])
        share_codes, shares = pd.factorize(self.weights / np.repeat(totals, np.diff(self.offsets)))
        # A sweep holds few distinct pairs of model and share, so each is written only once.
        pair_codes, pairs = pd.factorize(share_codes * len(self.meta) + self.models)
        quoted = [json.dumps(name, ensure_ascii=False) for name in self.meta.index.tolist()]
        pair_shares, pair_models = shares[pairs // len(self.meta)].tolist(), (pairs % len(self.meta)).tolist()
        written = [f"{quoted[model]}: {share}" for model, share in zip(pair_models, pair_shares, strict=True)]
        entries = np.array(written, dtype=object)[pair_codes].tolist()
        return [f"{{{', '.join(entries[start:stop])}}}" for start, stop in pairwise(self.offsets.tolist())]

    def _shared_value(self, column: pd.Series) -> np.ndarray:
        codes, values = pd.factorize(as_text(column))
        lowest = np.minimum.reduceat(codes[self.models], self.offsets[:-1])
        highest = np.maximum.reduceat(codes[self.models], self.offsets[:-1])
        return np.where(lowest == highest, values[lowest], MIXED)


def resolve(store: LogitStore, ensembles: EnsemblesLike) -> ResolvedEnsembles:
    """Check ensembles against a store. None stands for `families(store)`."""
    meta = model_table(store)
    known = meta.index.tolist()
    table = member_table(families(store) if ensembles is None else ensembles, known)
    rows = np.repeat(np.arange(len(table.names)), np.diff(table.offsets))

    # One sort by (ensemble, model) orders the members and brings repeats together.
    kept = table.weights > 0
    keys = (rows * len(known) + table.positions_in(known))[kept]
    order = np.argsort(keys, kind="stable")
    firsts = np.flatnonzero(np.diff(keys[order], prepend=-1))
    rows, models = np.divmod(keys[order[firsts]], len(known))
    offsets = np.append(np.flatnonzero(np.diff(rows, prepend=-1)), len(rows))
    counts = np.diff(firsts, append=len(keys))
    return ResolvedEnsembles(
        names=list(table.names),
        offsets=offsets,
        models=models,
        weights=np.add.reduceat(table.weights[kept][order], firsts),
        counts=counts,
        sizes=np.add.reduceat(counts, offsets[:-1]),
        meta=meta,
    )
