"""Ridge fits of a stack's parts, many at once. Each *head* is one part, fitted on one set of examples."""

import tempfile
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ensemble_diag.analysis.inference import Design
from ensemble_diag.analysis.masks import masked_classes
from ensemble_diag.blending.held_out import gathered
from ensemble_diag.blending.problem import Problem
from ensemble_diag.poolings import log_softmax
from ensemble_diag.recipes.arithmetic import StackPart, smoothed_logs

# The members' probabilities as a stack's fits go over them, again and again: in blocks, with examples last.
#
# The cost of a fit is bounded by the shape of the split alone, so that memory changes no result. A long split
# is thinned, and of many classes each example keeps a sample.

_MOST_CLASSES, _LIKELIEST, _DRAWN = 40, 15, 8  # of more classes: the true one, the likeliest, and some others
_MOST_ROWS, _LEAST_ROWS = 40_000, 2_000
_MOST_SCORES, _MOST_TRUE = 400_000, 2**21  # examples times slots, and times models
_SCORES_PER_BLOCK, _VALUES_PER_BLOCK = 8_192, 2**20
_MOST_REPEATS = (
    10  # whole weights with a higher mean are a survey's, and count no more examples than there are
)
_LEAST_LOG = -160.0  # whose root a float32 holds
_MASKED = -1e4  # the log count of a masked slot, which stands for no class


class FeatureBlock(NamedTuple):
    """A *slot* is a class: all of them in order, or an example's own sample."""

    rows: slice  # among the examples that are used
    values: np.ndarray  # (2 model, slot, example): the smoothed logs, then the square roots
    true: np.ndarray  # each example's slot
    classes: np.ndarray  # (slot, example), or one column for all
    log_counts: np.ndarray  # likewise: how many classes each slot stands for

    @property
    def roots(self) -> np.ndarray:
        return self.values[len(self.values) // 2 :]

    def at_true(self, scores: np.ndarray) -> np.ndarray:
        return scores[..., self.true, np.arange(len(self.true))]


class Features:
    """Blocks are held in memory if they fit in half of it, and otherwise in a temporary file.

    Where classes get parameters of their own, a class that the split lacks is left out of the softmax. The
    fit then learns nothing about it, rather than learning that it never occurs.
    """

    def __init__(self, problem: Problem, cleanup: ExitStack, same_rows: "Features | None" = None) -> None:
        split, rng, models = problem.split, np.random.default_rng(problem.seed), problem.models
        self.n_models, self.n_classes = len(models), split.n_classes
        self.has_all_classes = split.n_classes <= _MOST_CLASSES
        slots = split.n_classes if self.has_all_classes else 1 + _LIKELIEST + _DRAWN
        most = max(min(_MOST_ROWS, _MOST_SCORES // slots, _MOST_TRUE // len(models)), _LEAST_ROWS)
        self.rows: np.ndarray
        self.weights: np.ndarray
        if same_rows is None:
            self.rows, self.weights = _thinned(problem.labels, in_examples(problem), most, rng)
        else:
            self.rows, self.weights = same_rows.rows, same_rows.weights
        self.seen = ~np.isin(np.arange(split.n_classes), problem.unseen)
        self.labels = problem.labels[self.rows]
        in_memory = 8 * len(models) * slots * len(self.rows) <= problem.resources.memory // 2
        self._file = None if in_memory else cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._blocks: list[FeatureBlock] = []
        self._kept: np.ndarray | slice = slice(None)
        self.true_probs = np.empty((len(models), len(self.rows)), np.float32)

        step = max(min(_SCORES_PER_BLOCK // slots, _VALUES_PER_BLOCK // (2 * len(models) * slots)), 1)
        for rows in (slice(start, start + step) for start in range(0, len(self.rows), step)):
            labels = self.labels[rows]
            pieces = [
                self._slots(log_softmax(logits), masked_classes(split, models, logits), labels[places], rng)
                for places, logits in gathered(split, models, self.rows[rows])
            ]
            logs, true, classes, log_counts = (np.concatenate(each, -1) for each in zip(*pieces, strict=True))
            if self.has_all_classes:
                classes, log_counts = classes[:, :1], log_counts if log_counts.any() else log_counts[:, :1]
            roots = np.exp(np.maximum(logs, _LEAST_LOG) / 2)
            values = np.ascontiguousarray(np.concatenate([smoothed_logs(roots**2, split.n_classes), roots]))
            block = FeatureBlock(rows, values, true, classes, log_counts)
            self.true_probs[:, rows] = block.at_true(block.roots) ** 2
            if self.has_all_classes and 1 < self.seen.sum() < self.n_classes:
                self.true_probs[:, rows] /= np.square(roots[:, self.seen]).sum(1) + 1e-12
            if self._file:
                np.save(self._file, values)
            self._blocks.append(block._replace(values=np.empty(0)) if self._file else block)

    def __iter__(self) -> Iterator[FeatureBlock]:
        if self._file:
            self._file.seek(0)
        for block in self._blocks:
            yield block._replace(values=(np.load(self._file) if self._file else block.values)[self._kept])

    def keep(self, places: np.ndarray) -> None:
        """From now on, give only these of the models."""
        if len(places) < self.n_models:
            self._kept, self.n_models = np.append(places, self.n_models + places), len(places)
            self.true_probs = self.true_probs[places]

    def _slots(
        self, logs: np.ndarray, masked: np.ndarray | None, labels: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, ...]:
        """A piece of a block: log-probabilities (model, slot, example), and the rest of its fields."""
        penalties = np.zeros(logs.shape[1:], np.float32)
        if masked is not None:
            penalties[masked] = _MASKED
        if self.has_all_classes:
            penalties[:, ~self.seen] = _MASKED
            return logs.transpose(0, 2, 1), labels, np.arange(self.n_classes)[:, None], penalties.T
        rows = np.arange(len(labels))[:, None]
        chances = np.sqrt(np.exp(logs).mean(0, dtype=float)) + 1e-8  # flatter, as a temperature may make them
        chances[rows, labels[:, None]] = 0
        certain = np.column_stack([labels, np.argpartition(-chances, _LIKELIEST)[:, :_LIKELIEST]])
        chances[rows, certain] = 0
        chances /= chances.sum(1, keepdims=True)
        points = (np.arange(_DRAWN) + rng.uniform(1e-9, 1 - 1e-9, rows.shape)) / _DRAWN
        drawn = (chances.cumsum(1)[:, None] < points[..., None]).sum(2)
        classes = np.hstack([certain, drawn])
        log_counts = np.hstack([np.zeros(certain.shape), -np.log(_DRAWN * chances[rows, drawn])]).astype(
            np.float32
        )
        log_counts += penalties[rows, classes]
        return logs[:, rows, classes].transpose(0, 2, 1), 0 * labels, classes.T, log_counts.T


def in_examples(problem: Problem) -> np.ndarray:
    """The split's weights, on the scale against which a fit's prior is weighed: that of whole examples."""
    weights, design = problem.split.weights, Design.of(problem.split)
    if weights is not None and not (weights % 1).any() and weights[weights > 0].mean() <= _MOST_REPEATS:
        return weights
    return design.shares * design.effective_size


def _thinned(
    labels: np.ndarray, weights: np.ndarray, most: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """At most so many rows, with their weights. Only the commoner classes lose any, and weigh more for it."""
    rows = np.flatnonzero(weights > 0)
    if len(rows) <= most:
        return rows, weights[rows]
    rows = rng.permutation(rows)
    rows = rows[np.argsort(labels[rows], kind="stable")]
    turns = np.arange(len(rows)) - np.searchsorted(labels[rows], labels[rows])
    kept = np.sort(rows[np.argsort(turns + rng.random(len(rows)))[:most]])
    before, after = (np.bincount(labels[some], weights[some])[labels[kept]] for some in (rows, kept))
    return kept, weights[kept] * before / after * most / len(rows)


# Ridge fits of a stack's parts, many at once. Each *head* is one part, fitted on one set of examples.

_MOST_CROSSED = 1_300_000  # numbers in the curvature of the crossed terms; past it they are left out


class Priors(NamedTuple):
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
    form: Priors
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

    def parts(self) -> list[StackPart]:
        """Each head's, with a share of 1."""
        found, classes, models = [], self.features.n_classes, self.features.n_models
        for head, row in zip(self.heads, self._fitted.astype(float), strict=True):
            power, tilts, members, by_class = (each[0] for each in self._terms(row[None]))
            logs, roots = members.reshape(2, models) if self._n_members else np.zeros((2, models))
            bias = tilts @ self.tilts + (by_class[:, 0] if self._width else 0)
            crossed = by_class[:, 1:].reshape(classes, -1) if self._width > 1 else None
            found.append(
                StackPart(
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

    def _spread(self, form: Priors, used: np.ndarray) -> np.ndarray:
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

    def _pooled(self, heads: np.ndarray, block: FeatureBlock) -> np.ndarray:
        needed, places = np.unique(self._pools[1][heads], return_inverse=True)
        pools, roots = self._pools[0][needed], block.roots.reshape(self.features.n_models, -1)
        pooled = np.log(np.maximum(pools[:, 2:] @ np.square(roots), pools[:, 1:2]))
        for floor in np.unique(pools[pools[:, 0] > 0, 1]):
            own = (pools[:, 0] > 0) & (pools[:, 1] == floor)
            pooled[own] = 2 * pools[own, 2:] @ np.log(np.maximum(roots, np.sqrt(floor)))
        return pooled[places].reshape(len(heads), *block.roots.shape[1:])

    def _tilts(self, block: FeatureBlock) -> np.ndarray:
        return np.broadcast_to(
            self.tilts.astype(np.float32)[:, block.classes], (len(self.tilts), *block.roots.shape[1:])
        )

    def _by_class(self, block: FeatureBlock) -> np.ndarray:
        """(parameter, example): what a class's own parameters multiply."""
        roots = block.roots.reshape(-1, len(block.true))
        return np.vstack([np.ones((1, len(block.true)), np.float32), roots[: self._width - 1]])

    def _scores(self, parameters: np.ndarray, pooled: np.ndarray, block: FeatureBlock) -> np.ndarray:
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
    def _inverses(self) -> dict[Priors, tuple[np.ndarray, np.ndarray]]:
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


def _normalise(scores: np.ndarray, block: FeatureBlock) -> np.ndarray:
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


# Limited-memory BFGS on many convex problems at once, so that one pass over the data serves them all.

_HISTORY, _MOST_PASSES = 6, 100
_ENOUGH = 0.02  # nats over all the examples: a step that promises less is not taken

# Both take the numbers of some problems, and a row for each. The objective gives values and gradients.
Objective = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
Preconditioner = Callable[[np.ndarray, np.ndarray], np.ndarray]


def minimise(objective: Objective, precondition: Preconditioner, shape: tuple[int, int]) -> np.ndarray:
    """(problem, parameter), from zeros. No step is kept that raises a value, so an early end is harmless."""
    found = np.zeros(shape, np.float32)
    open_: np.ndarray = np.arange(shape[0])
    point: np.ndarray
    point, scale, reach = found.copy(), np.ones((shape[0], 1), np.float32), np.ones((shape[0], 1), np.float32)
    value, gradient = objective(open_, point)
    history: deque[tuple[np.ndarray, ...]] = deque(maxlen=_HISTORY)
    for _ in range(_MOST_PASSES):
        step, pulls = -gradient, []
        for moved, turned, inverse in reversed(history):
            pulls.append(inverse * _dot(moved, step))
            step -= pulls[-1] * turned
        step = scale * precondition(open_, step)
        for (moved, turned, inverse), pull in zip(history, reversed(pulls), strict=True):
            step += (pull - inverse * _dot(turned, step)) * moved
        step *= reach
        promise = -_dot(gradient, step)[:, 0]
        if not (going := promise > _ENOUGH).all():
            found[open_] = point
            open_, point, value, gradient, step, promise, scale, reach = (
                each[going] for each in (open_, point, value, gradient, step, promise, scale, reach)
            )
            history = deque((tuple(each[going] for each in entry) for entry in history), _HISTORY)
            if not len(open_):
                break

        new_value, new_gradient = objective(open_, point + step)
        better, turned = (new_value <= value - 1e-4 * promise)[:, None], new_gradient - gradient
        bend = _dot(step, turned)  # a step that went too far still tells the curvature
        history.append((step, turned, np.divide(1, bend, out=np.zeros_like(bend), where=bend > 0)))
        np.divide(bend, _dot(turned, precondition(open_, turned)), out=scale, where=bend > 0)
        point, gradient = np.where(better, point + step, point), np.where(better, new_gradient, gradient)
        value, reach = np.where(better[:, 0], new_value, value), np.where(better, np.float32(1), reach / 2)
    found[open_] = point
    return found


def _dot(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", first, second)[:, None]
