"""One example in float64 and log space, for the rare row where float32 underflows or nearly ties."""

import math
from typing import NamedTuple

import numpy as np

from ensemble_diag._pooling_codes import JOINT_CODE, LOGIT_CODE
from ensemble_diag.engine.kernels.routes import KernelGroup
from ensemble_diag.engine.kernels.tiles import Block, logits_of
from ensemble_diag.engine.simd.jit import helper, kernel
from ensemble_diag.engine.tallies import PROBABILITY_TIE

_SMALLEST = 1e-290


class Row(NamedTuple):
    """Room to work on one example."""

    logs: np.ndarray  # by class: the pooled log-probabilities, up to a constant
    member: np.ndarray  # by class
    normalisers: np.ndarray  # by slot

    @classmethod
    def allocate(cls, classes: int, models: int) -> "Row":
        return cls(np.empty(classes), np.empty(classes), np.empty(models + 1))


class Verdict(NamedTuple):
    prediction: int
    sureness: float  # -log(1 - confidence)
    nll: float
    brier: float
    ahead: int  # classes ranked before the true one
    entropy: float


@helper
def _pool_logits(block: Block, example: int, group: KernelGroup, index: int, row: Row) -> None:
    logs, weight = row.logs, 0.0
    for c in range(len(logs)):
        logs[c] = 0.0
    for member in range(group.offsets[index], group.offsets[index + 1]):
        if group.weights[member] > 0:
            weight += group.weights[member]
            z = logits_of(block, len(logs), group.models[group.slots[member]], example)
            for c in range(len(logs)):
                logs[c] += group.weights[member] * z[c]
    for c in range(len(logs)):
        logs[c] /= weight


@helper
def _pool_probs(block: Block, example: int, group: KernelGroup, index: int, beta: float, row: Row) -> None:
    logs, members = row.logs, range(group.offsets[index], group.offsets[index + 1])
    for c in range(len(logs)):
        logs[c] = 0.0
    for member in members:
        if group.weights[member] > 0:
            z = logits_of(block, len(logs), group.models[group.slots[member]], example)
            top, mass = -math.inf, 0.0
            for c in range(len(logs)):
                top = max(top, z[c])
            for c in range(len(logs)):
                row.member[c] = math.exp(beta * (z[c] - top))
                mass += row.member[c]
            for c in range(len(logs)):
                logs[c] += row.member[c] * (group.weights[member] / mass)
            row.normalisers[group.slots[member]] = beta * top + math.log(mass)
    for c in range(len(logs)):
        if logs[c] > _SMALLEST:
            logs[c] = math.log(logs[c])
            continue
        logs[c] = -math.inf
        for member in members:
            if group.weights[member] > 0:
                slot = group.slots[member]
                log_prob = (
                    beta * logits_of(block, len(logs), group.models[slot], example)[c] - row.normalisers[slot]
                )
                logs[c] = np.logaddexp(logs[c], log_prob + math.log(group.weights[member]))


@helper
def pool_exactly(block: Block, example: int, group: KernelGroup, index: int, beta: float, row: Row) -> float:
    """Fill `row.logs` at the temperature 1 / beta, and return the distance within which two of them tie."""
    tie = 0.0
    if group.poolings[index] == LOGIT_CODE or group.weights[group.offsets[index] + 1] == 0:
        _pool_logits(block, example, group, index, row)
    elif group.poolings[index] == JOINT_CODE:
        _pool_probs(block, example, group, index, beta, row)
        return PROBABILITY_TIE
    else:
        _pool_probs(block, example, group, index, 1.0, row)
        tie = PROBABILITY_TIE
    for c in range(len(row.logs)):
        row.logs[c] *= beta
    return tie * beta


@helper
def _peak(logs: np.ndarray, tie: float) -> tuple[int, float]:
    """The top class, and the log of the other classes' odds against it."""
    prediction, second = 0, -math.inf
    for c in range(1, len(logs)):
        second = max(second, min(logs[c], logs[prediction]))
        if logs[c] > logs[prediction] + tie:
            prediction = c
    rest = 0.0
    for c in range(len(logs)):
        if c != prediction:
            rest += math.exp(logs[c] - second)
    return prediction, second - logs[prediction] + math.log(rest)


@helper
def judge(logs: np.ndarray, tie: float, label: int) -> Verdict:
    prediction, log_odds = _peak(logs, tie)
    log_mass = math.log1p(math.exp(log_odds))
    brier, ahead, entropy = 0.0, 0, 0.0
    for c in range(len(logs)):
        log_prob = logs[c] - logs[prediction] - log_mass
        prob = math.exp(log_prob)
        brier += (math.expm1(log_prob) if c == label else prob) ** 2
        entropy -= prob * log_prob
        ahead += logs[c] >= logs[label] - tie if c < label else logs[c] > logs[label] + tie
    return Verdict(
        prediction, log_mass - log_odds, logs[prediction] - logs[label] + log_mass, brier, ahead, entropy
    )


@kernel
def write_log_probs(block: Block, group: KernelGroup, row: Row, out: np.ndarray) -> None:
    """Fill the block's part of `out` (predictor, example, class) with pooled log-probabilities."""
    for index in range(len(group.rows)):
        for example in range(block.size):
            tie = pool_exactly(block, example, group, index, 1.0, row)
            prediction, log_odds = _peak(row.logs, tie)
            log_mass = math.log1p(math.exp(log_odds))
            for c in range(len(row.logs)):
                out[group.rows[index], block.start + example, c] = (
                    row.logs[c] - row.logs[prediction] - log_mass
                )
