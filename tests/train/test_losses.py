"""Each loss against its formula, and the joint objective against its gradient."""

from math import log

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

from tests.optional import needs
from tests.train.tiny import torch

losses = needs("ensemble_diag.train.losses")

PRIOR = torch.tensor([0.7, 0.2, 0.1], dtype=torch.float64)
LOGITS = torch.tensor([[0.5, 0.25, 0.25], [0.6, 0.3, 0.1]], dtype=torch.float64).log() + 3
LABELS = torch.tensor([0, 2])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("erm", [log(2), log(10)]),
        ("weighted", [log(2) / 0.7, log(10) / 0.1]),
        ("d-weighted", [log(2) / 2.1, log(10) / 0.3]),
        ("balanced-softmax", [-log(0.35 / (0.35 + 0.05 + 0.025)), -log(0.01 / (0.42 + 0.06 + 0.01))]),
        ("mse", [0.25 + 0.0625 + 0.0625, 0.36 + 0.09 + 0.81]),
    ],
)
def test_a_worked_example(name, expected):
    loss = losses.named_loss(name, weighted_mean=False)
    np.testing.assert_allclose(loss(LOGITS, LABELS, PRIOR), expected)
    assert losses.objective(loss, LOGITS[None], LABELS, PRIOR).item() == pytest.approx(np.mean(expected))


@pytest.mark.parametrize("name", ["weighted", "d-weighted"])
def test_the_weighted_mean_is_that_of_torch(name):
    expected = torch.nn.functional.cross_entropy(LOGITS, LABELS, weight=1 / PRIOR)
    found = losses.named_loss(name, weighted_mean=True)(LOGITS, LABELS, PRIOR).mean()
    assert found.item() == pytest.approx(expected.item())


def drawn(seed, n_members, scale=3):
    rng = np.random.default_rng(seed)
    return rng.normal(0, scale, (n_members, 6, 3)), rng.integers(3, size=6)


def gradient(loss, logits, labels, gamma=1.0):
    logits = torch.tensor(logits, requires_grad=True)
    losses.objective(loss, logits, torch.tensor(labels), PRIOR, gamma).backward()
    return logits.grad.numpy()


@pytest.mark.parametrize("name", ["erm", "mse", "balanced-softmax"])
@given(seed=st.integers(0, 999), n_members=st.integers(2, 5))
def test_at_gamma_1_each_member_gets_the_gradient_it_would_get_alone(name, seed, n_members):
    logits, labels = drawn(seed, n_members)
    alone = [gradient(losses.LOSSES[name], member[None], labels)[0] for member in logits]
    np.testing.assert_array_equal(gradient(losses.LOSSES[name], logits, labels), alone)


@given(st.integers(0, 999), st.integers(2, 5), st.floats(0, 5), st.sampled_from([3, 300]))
def test_the_gradient_of_the_cross_entropy_objective(seed, n_members, gamma, scale):
    logits, labels = drawn(seed, n_members, scale)
    true_log_probs = torch.tensor(logits).log_softmax(dim=2).numpy()[:, np.arange(6), labels]
    responsibility = softmax(true_log_probs, axis=0)[..., None]
    expected = ((1 - gamma) * n_members * responsibility + gamma) * (softmax(logits, 2) - np.eye(3)[labels])
    np.testing.assert_allclose(gradient(losses.erm, logits, labels, gamma), expected / 6, atol=1e-12)


@given(st.integers(0, 999), st.integers(2, 5), st.floats(0, 5))
def test_the_mse_objective_is_the_ensemble_loss_and_gamma_gaps(seed, n_members, gamma):
    logits, labels = drawn(seed, n_members)
    probs = softmax(logits, 2)
    ensemble_loss = ((probs.mean(0) - np.eye(3)[labels]) ** 2).sum(1).mean()
    gap = probs.var(0).sum(1).mean()
    found = losses.objective(losses.mse, torch.tensor(logits), torch.tensor(labels), PRIOR, gamma)
    assert found.item() == pytest.approx(n_members * (ensemble_loss + gamma * gap))


def test_a_loss_may_edit_its_arguments():
    def careless(logits, labels, prior):
        logits += prior.log_()
        return losses.erm(logits, labels, prior)

    logits, prior = LOGITS[None].clone().requires_grad_(), PRIOR.clone()
    found = losses.objective(careless, logits * 1, LABELS, prior)
    assert found.item() == pytest.approx(losses.balanced_softmax(LOGITS, LABELS, PRIOR).mean().item())
    assert torch.equal(prior, PRIOR)
