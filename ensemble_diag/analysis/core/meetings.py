"""Which pairs of models meet in which ensembles, without ever listing all the meetings at once."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ensemble_diag.ensembles.resolved import ResolvedEnsembles


class Meetings:
    """Of each member that is in a band of models with the members after it. A repeat counts as a member."""

    def __init__(self, resolved: ResolvedEnsembles, band: range, most: int) -> None:
        self._band, self._most, self._n_models = band, most, len(resolved.meta)
        self._members, ends = (
            np.repeat(resolved.predictors.models, resolved.counts),
            np.cumsum(resolved.sizes),
        )
        self._places = np.flatnonzero((self._members >= band.start) & (self._members < band.stop))
        self._ensembles = np.searchsorted(ends, self._places, "right")
        self._later = ends[self._ensembles] - self._places - 1
        meet = np.zeros(len(band) * self._n_models, bool)
        for _, codes in self._listed():
            meet[codes] = True
        first, second = np.divmod(np.flatnonzero(meet), self._n_models)
        self.pairs, self._pair_of = (first + band.start, second), meet.cumsum() - 1

    def times(self, pairs: slice) -> Iterator[tuple[slice, Any]]:
        """Runs of ensembles, each with a sparse (ensemble, one of those `pairs`) of how often they meet."""
        from scipy.sparse import csr_array

        for some, codes in self._listed():
            rows = slice(self._ensembles[some][0], self._ensembles[some][-1] + 1)
            counts = np.bincount(self._ensembles[some] - rows.start, self._later[some]).astype(int)
            entries = np.ones(len(codes)), self._pair_of[codes], np.append(0, counts.cumsum())
            yield rows, csr_array(entries, (len(counts), len(self.pairs[0])))[:, pairs]

    def _listed(self) -> Iterator[tuple[slice, np.ndarray]]:
        """Runs of the members, and a code for the pair in each of their meetings."""
        before = np.cumsum(self._later) - self._later
        starts = np.flatnonzero(np.diff(before // self._most, prepend=-1))
        for some in map(slice, starts, [*starts[1:], None]):
            places, later = self._places[some], self._later[some]
            partners = np.arange(later.sum()) + np.repeat(
                places + 1 - (before[some] - before[some][0]), later
            )
            firsts = (self._members[places] - self._band.start) * self._n_models
            yield some, np.repeat(firsts, later) + self._members[partners]
