"""Ridge fits of a stack's parts, many at once. Each *head* is one part, fitted on one set of examples."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ensemble_diag.analysis.blending.features import Block, Features
from ensemble_diag.analysis.blending.lbfgs import minimise
from ensemble_diag.recipes.stacking import Part

_MOST_CROSSED = 1_300_000  # numbers in the curvature of the crossed terms; past it they are left out


class Form(NamedTuple):
    """A kind of part. The numbers from `power` on are the standard deviations of its terms' priors."""

    pooling: str
    floor: float
    power: float  # which is centred on 1, and the others on 0
    tilts: float = 0
    logs: float = 0
    roots: float = 0
    bias: float = 0
    crossed: float = 0


class Head(NamedTuple):
    form: Form
    weights: np.ndarray  # of its pool, by model. One that has none takes no part
    mask: int


@dataclass(frozen=True, eq=False)
class Regression:
    """A head's parameters are its power, its tilts, its logs and roots, and then for each class a bias and a
    row of the crossed terms. They are searched for in units of their priors."""

    features: Features
    masks: np.ndarray  # (mask, example)
    tilts: np.ndarray  # (tilt, class): directions in which the classes may be moved
    heads: Sequence[Head]

    def parts(self) -> list[Part]:
        """Each head's, with a share of 1."""
        found, classes, models = [], self.features.n_classes, self.features.n_models
        for head, row in zip(self.heads, self._fitted.astype(float), strict=True):
            power, tilts, members, by_class = (each[0] for each in self._terms(row[None]))
            logs, roots = members.reshape(2, models) if self._n_members else np.zeros((2, models))
            bias = tilts @ self.tilts + (by_class[:, 0] if self._width else 0)
            crossed = by_class[:, 1:].reshape(classes, -1) if self._width > 1 else None
            found.append(
                Part(
                    1,
                    head.form.pooling,
                    head.weights,
                    head.form.floor,
                    power.item(),
                    logs,
                    roots,
                    bias,
                    crossed,
                )
            )
        return found

    def true_log_probs(self, shift: np.ndarray) -> np.ndarray:
        """(head, example), with `shift` added to each class's score."""
        found, everyone = (
            np.empty((len(self.heads), len(self.features.rows)), np.float32),
            np.arange(len(self.heads)),
        )
        for block in self.features:
            scores = (
                self._scores(self._fitted, self._pooled(everyone, block), block)
                + shift.astype(np.float32)[block.classes]
            )
            found[:, block.rows] = _normalise(scores, block)
        return found

    @cached_property
    def _fitted(self) -> np.ndarray:
        return self._unscaled(
            np.arange(len(self.heads)), minimise(self._objective, self._precondition, self._spreads.shape)
        )

    @cached_property
    def _n_members(self) -> int:
        return 2 * self.features.n_models if any(head.form.logs for head in self.heads) else 0

    @cached_property
    def _width(self) -> int:
        """The parameters that each class has to itself."""
        features = self.features
        if not (self._n_members and features.has_all_classes):
            return 0
        width = 1 + features.n_models * features.n_classes
        return width if features.n_classes * width**2 <= _MOST_CROSSED else 1

    def _terms(self, rows: np.ndarray) -> list[np.ndarray]:
        *shared, by_class = np.split(rows, np.cumsum([1, len(self.tilts), self._n_members]), axis=1)
        return [*shared, by_class.reshape(len(rows), self.features.n_classes, self._width)]

    def _spread(self, form: Form, used: np.ndarray) -> np.ndarray:
        members = np.append(form.logs * used, form.roots * used)[: self._n_members]
        by_class = np.append(
            form.bias, form.crossed * np.outer(used, self.features.seen).ravel()[: self._width]
        )
        by_class = np.tile(by_class[: self._width], self.features.n_classes)
        return np.concatenate([[form.power], np.full(len(self.tilts), form.tilts), members, by_class]).astype(
            np.float32
        )

    @cached_property
    def _spreads(self) -> np.ndarray:
        return np.array([self._spread(head.form, head.weights > 0) for head in self.heads])

    def _unscaled(self, heads: np.ndarray, points: np.ndarray) -> np.ndarray:
        parameters = points * self._spreads[heads]
        parameters[:, 0] += 1
        return parameters

    @cached_property
    def _pools(self) -> tuple[np.ndarray, np.ndarray]:
        """The different ones, each as whether it is of logits, its floor and its weights; and each head's."""
        rows = [[head.form.pooling == "logit", head.form.floor, *head.weights] for head in self.heads]
        pools, pool_of = np.unique(np.array(rows, np.float32), axis=0, return_inverse=True)
        return pools, pool_of.ravel()

    def _pooled(self, heads: np.ndarray, block: Block) -> np.ndarray:
        needed, places = np.unique(self._pools[1][heads], return_inverse=True)
        pools, roots = self._pools[0][needed], block.roots.reshape(self.features.n_models, -1)
        pooled = np.log(np.maximum(pools[:, 2:] @ np.square(roots), pools[:, 1:2]))
        for floor in np.unique(pools[pools[:, 0] > 0, 1]):
            own = (pools[:, 0] > 0) & (pools[:, 1] == floor)
            pooled[own] = 2 * pools[own, 2:] @ np.log(np.maximum(roots, np.sqrt(floor)))
        return pooled[places].reshape(len(heads), *block.roots.shape[1:])

    def _tilts(self, block: Block) -> np.ndarray:
        return np.broadcast_to(
            self.tilts.astype(np.float32)[:, block.classes], (len(self.tilts), *block.roots.shape[1:])
        )

    def _by_class(self, block: Block) -> np.ndarray:
        """(parameter, example): what a class's own parameters multiply."""
        roots = block.roots.reshape(-1, len(block.true))
        return np.vstack([np.ones((1, len(block.true)), np.float32), roots[: self._width - 1]])

    def _scores(self, parameters: np.ndarray, pooled: np.ndarray, block: Block) -> np.ndarray:
        power, tilts, members, by_class = self._terms(parameters)
        scores = pooled * power[:, :, None]
        scores += (tilts @ self.tilts.astype(np.float32))[:, block.classes] + block.log_counts
        if self._n_members:
            scores += np.tensordot(members, block.values, 1)
        if self._width:
            scores += np.tensordot(by_class, self._by_class(block), 1)
        return scores

    def _objective(self, heads: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        parameters, masks = self._unscaled(heads, points), [self.heads[head].mask for head in heads]
        values, slopes = np.square(points).sum(1, dtype=float) / 2, np.zeros_like(points)
        power, tilts, members, by_class = self._terms(slopes)
        for block in self.features:
            weights = self.masks[masks, block.rows] * self.features.weights[block.rows].astype(np.float32)
            pooled = self._pooled(heads, block)
            errors = self._scores(parameters, pooled, block)
            values -= (_normalise(errors, block) * weights).sum(1, dtype=float)
            errors -= np.arange(errors.shape[1])[:, None] == block.true
            errors *= weights[:, None]
            power[:, 0] += np.einsum("hsn,hsn->h", errors, pooled)
            tilts += _against(errors, self._tilts(block))
            if self._n_members:
                members += _against(errors, block.values)
            if self._width:
                by_class += (errors.reshape(-1, errors.shape[2]) @ self._by_class(block).T).reshape(
                    by_class.shape
                )
        return values, slopes * self._spreads[heads] + points

    @cached_property
    def _inverses(self) -> dict[Form, tuple[np.ndarray, np.ndarray]]:
        """Of each form's curvature near the plain average: in the shared terms, and in each class's own.

        Like members make terms that are all but collinear. Without this, a fit takes hundreds of passes.
        """
        size, classes = 1 + len(self.tilts) + self._n_members, self.features.n_classes
        shared, by_class = np.zeros((size, size)), np.zeros((classes, self._width, self._width), np.float32)
        for block in self.features:
            mean, weights = (
                np.square(block.roots).mean(0) + 1e-6,
                self.features.weights[block.rows].astype(np.float32),
            )
            chances = mean * np.exp(block.log_counts)
            chances /= chances.sum(0)
            terms = np.concatenate([np.log(mean)[None], self._tilts(block), block.values[: self._n_members]])
            terms = ((terms - (terms * chances).sum(1, keepdims=True)) * np.sqrt(chances * weights)).reshape(
                size, -1
            )
            shared += terms @ terms.T
            for own, chance in zip(by_class, chances, strict=True) if self._width else ():
                terms = self._by_class(block) * np.sqrt(chance * (1 - chance) * weights)
                own += terms @ terms.T
        found = {}
        for form in {head.form for head in self.heads}:
            spreads = self._spread(form, np.ones(self.features.n_models))
            own = spreads[size : size + self._width]
            found[form] = (
                _inverse(shared, spreads[:size]),
                np.array([_inverse(each, own) for each in by_class[: classes * bool(self._width)]]),
            )
        return found

    def _precondition(self, heads: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        found = np.empty_like(vectors)
        for form, (shared, by_class) in self._inverses.items():
            rows = [row for row, head in enumerate(heads) if self.heads[head].form == form]
            found[rows, : len(shared)] = vectors[rows, : len(shared)] @ shared
            if self._width and rows:
                own = self._terms(vectors[rows])[-1].transpose(1, 0, 2) @ by_class
                found[rows, len(shared) :] = own.transpose(1, 0, 2).reshape(len(rows), -1)
        return found


def _normalise(scores: np.ndarray, block: Block) -> np.ndarray:
    """Turn (head, slot, example) scores into probabilities, and give the true slot's logarithm."""
    scores -= scores.max(1, keepdims=True)
    true = block.at_true(scores)
    np.exp(np.maximum(scores, -30, out=scores), out=scores)  # products of smaller ones are denormal, and slow
    mass = scores.sum(1, keepdims=True)
    scores /= mass
    return true - np.log(mass[:, 0])


def _against(errors: np.ndarray, terms: np.ndarray) -> np.ndarray:
    return errors.reshape(len(errors), -1) @ terms.reshape(len(terms), errors[0].size).T


def _inverse(curvature: np.ndarray, spreads: np.ndarray) -> np.ndarray:
    scaled = curvature * np.outer(spreads, spreads).astype(float)
    # The ridge must outweigh the rounding of float32 sums.
    return np.linalg.inv(scaled + np.diag(1 + 1e-5 * np.diag(scaled))).astype(np.float32)
