"""The losses of Buchanan et al. (2023), and the joint training objective of Abe et al."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

# A loss takes logits (example, class), labels and the training class frequencies, and scores each example.
Loss = Callable[[Tensor, Tensor, Tensor], Tensor]


def erm(logits: Tensor, labels: Tensor, prior: Tensor) -> Tensor:
    """Return the cross entropy, which is plain empirical risk minimisation."""
    return F.cross_entropy(logits, labels, reduction="none")


def weighted(logits: Tensor, labels: Tensor, prior: Tensor) -> Tensor:
    """Return the cross entropy divided by the training frequency of the label."""
    return erm(logits, labels, prior) / prior[labels]


def d_weighted(logits: Tensor, labels: Tensor, prior: Tensor) -> Tensor:
    """Return the weighted loss divided by the number of classes, so that the weights average 1."""
    return weighted(logits, labels, prior) / len(prior)


def balanced_softmax(logits: Tensor, labels: Tensor, prior: Tensor) -> Tensor:
    """Return the cross entropy of the logits plus the log of the training frequencies."""
    return erm(logits + prior.log(), labels, prior)


def mse(logits: Tensor, labels: Tensor, prior: Tensor) -> Tensor:
    """Return the Brier score."""
    return (logits.softmax(dim=1) - F.one_hot(labels, len(prior))).square().sum(dim=1)


LOSSES: dict[str, Loss] = {
    "erm": erm,
    "weighted": weighted,
    "d-weighted": d_weighted,
    "balanced-softmax": balanced_softmax,
    "mse": mse,
}


def named_loss(name: str, *, weighted_mean: bool) -> Loss:
    """Return a built-in loss. A weighted mean cancels constant factors, so both weighted losses are then
    equal.
    """
    return _over_mean_weight if weighted_mean and name in ("weighted", "d-weighted") else LOSSES[name]


def _over_mean_weight(logits: Tensor, labels: Tensor, prior: Tensor) -> Tensor:
    """Return the weighted loss divided by the batch's mean weight, as torch's `cross_entropy` does."""
    return weighted(logits, labels, prior) / prior[labels].reciprocal().mean()


def pooled(logits: Tensor) -> Tensor:
    """Return the log of the members' mean probabilities, from logits (member, example, class)."""
    return logits.log_softmax(dim=2).logsumexp(dim=0) - math.log(len(logits))


def objective(loss: Loss, logits: Tensor, labels: Tensor, prior: Tensor, gamma: float = 1.0) -> Tensor:
    """Return M [(1 - gamma) ensemble loss + gamma mean member loss], from logits (member, example, class).

    M is the number of members. Abe et al. omit this factor; with it, each member at gamma = 1 gets the
    gradient that it would get alone.
    """
    of = partial(_batch_mean, loss, labels, prior)
    members = torch.stack([of(member) for member in logits]).sum()
    return members if gamma == 1 else (1 - gamma) * len(logits) * of(pooled(logits)) + gamma * members


def _batch_mean(loss: Loss, labels: Tensor, prior: Tensor, logits: Tensor) -> Tensor:
    return loss(logits.clone(), labels.clone(), prior.clone()).mean()  # A user's loss may modify them.


def check_loss(name: str, loss: Loss, prior: Tensor) -> None:
    """Try a loss on a small synthetic batch, so that a mistake is found before any training."""
    usage = "A loss is called as loss(logits, labels, prior). It returns each example's value, or their mean."
    labels = torch.arange(len(prior) + 1, device=prior.device) % len(prior)
    logits = F.one_hot(labels).float().requires_grad_()
    try:
        value = loss(logits.clone(), labels.clone(), prior.clone())
    except Exception as error:  # A user's code may raise anything.
        raise ValueError(f"The loss {name!r} fails with {type(error).__name__}: {error}. {usage}") from error
    if not isinstance(value, Tensor) or value.shape not in ((), labels.shape):
        found = f"the shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        raise ValueError(f"The loss {name!r} returns {found} for {len(labels)} examples. {usage}")
    if not value.requires_grad:
        raise ValueError(f"The loss {name!r} has no gradient. Compute it from the logits, in torch.")
