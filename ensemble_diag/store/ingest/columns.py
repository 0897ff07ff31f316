"""What the files of one call say of a split's examples, which must agree with each other and the store."""

import numpy as np
import pandas as pd

from ensemble_diag._messages import advice_for, option, warn
from ensemble_diag.store.backends.base import Backend
from ensemble_diag.store.readers.descriptions import as_columns
from ensemble_diag.store.readers.example_columns import checked_column, differences, warn_of_columns
from ensemble_diag.store.readers.files.names import typed_fields
from ensemble_diag.store.records import FOLDS, OWN_FOLDS, Axes, Columns, Predictions
from ensemble_diag.store.validation.alignment import rows_in_split_order, show_ids


class ColumnsOfCall:
    def __init__(self, backend: Backend, split: str) -> None:
        self._backend, self._split = backend, split
        self._stored = backend.columns(split)
        self._new: dict[str, np.ndarray] = {}
        self._origins: dict[str, str] = {}
        self._joined: dict[str, np.ndarray] = {}  # the folds of up to two models that were cut differently
        self._models: set[str] = set()

    def take(self, model: str, given: Predictions, axes: Axes) -> None:
        """From predictions that have been found to match `axes`."""
        self._models.add(model)
        if not given.descriptions and FOLDS not in given.provenance:
            return
        rows = rows_in_split_order(given, axes)
        for each in given.descriptions:
            for name, values in as_columns(each).items():
                ordered = values[rows] if len(values) == len(rows) else values  # which the check refuses
                column = checked_column(name, ordered, axes, each.file, heading=each.heading)
                self._agree(name, each.heading, column, each.file, axes)
        if len(sizes := given.provenance.get(FOLDS, {})) > 1 and len(self._joined) < 2:
            folds = np.repeat(typed_fields(list(sizes)), list(sizes.values()))[rows]
            if not any(_are_one_cut(folds, other) for other in self._joined.values()):
                self._joined[model] = checked_column(OWN_FOLDS, folds, axes, repr(model))

    def _agree(self, name: str, heading: str, values: np.ndarray, file: str, axes: Axes) -> None:
        held = self._new.get(name, self._stored.get(name))
        if held is None:
            self._new[name], self._origins[name] = values, file
        elif (different := differences(held, values)).any():
            row = int(different.argmax())
            first = f"row {row:,}" if axes.example_ids is None else show_ids(axes.example_ids[row : row + 1])
            replacing = advice_for(python="store.annotate", command="`ensemble-diag annotate`")
            raise ValueError(
                f"The column {heading!r} of {file} disagrees with {self._origins.get(name, 'the store')} in "
                f"{different.sum():,} of {len(values):,} examples: for {first} it has {str(values[row])!r}, "
                f"not {str(held[row])!r}. Check the ids and the order of the rows; {replacing} replaces a "
                "stored column."
            )

    def changes(self) -> Columns:
        """The columns that the split lacks. It warns, so call it once."""
        new = self._new | self._folds_of_join()
        warn_of_columns(new, self._stored, self._split)
        return new

    def _folds_of_join(self) -> dict[str, np.ndarray]:
        """Folds that the models do not share are nobody's. Those that are named or stored come first."""
        if not self._joined or OWN_FOLDS in self._new:
            return {}
        backend, split, names = self._backend, self._split, list(self._joined)
        if OWN_FOLDS in self._stored:
            if odd := [
                name for name in names if not _are_one_cut(self._joined[name], self._stored[OWN_FOLDS])
            ]:
                dropping = advice_for(python="store.drop_columns", command="`ensemble-diag annotate --drop`")
                warn(
                    f"{odd[0]!r} was joined from other folds than those of split {split!r}, which stay. To "
                    f"have fits cut their own, remove them with {dropping}."
                )
            return {}
        if len(names) > 1:
            warn(
                f"{names[0]!r} and {names[1]!r} were joined from different folds, so split {split!r} keeps "
                f"none, and fits cut their own. To choose some, give {option('fold_column')} or annotate it."
            )
            return {}
        earlier = backend.splits.get(split, set()) - self._models
        if any(FOLDS in backend.logits(split, name).provenance for name in earlier):
            return {}  # they disagreed, or their folds were removed
        return {OWN_FOLDS: self._joined[names[0]]}


def _are_one_cut(one: np.ndarray, other: np.ndarray) -> bool:
    """Whatever the folds are called."""
    return np.array_equal(pd.factorize(one)[0], pd.factorize(other)[0])
