"""The networks that a recipe can name. All but timm's are meant for images of about 32 pixels."""

import math
import re
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ensemble_diag._extras import require
from ensemble_diag._messages import suggestion
from ensemble_diag.zoo.models import CifarResNet

_SMALL = re.compile(r"resnet8-w([1-9]\d{0,2})")


class _ProjectionBlock(nn.Module):
    """A residual block whose shortcut is a projection where the shape changes (option B of He et al.)."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.change = nn.Sequential(
            *_normalised(inputs, outputs, 3, stride), nn.ReLU(inplace=True), *_normalised(outputs, outputs, 3)
        )
        same = stride == 1 and inputs == outputs
        self.shortcut = nn.Sequential(*([] if same else _normalised(inputs, outputs, 1, stride)))

    def forward(self, features: Tensor) -> Tensor:
        return F.relu(self.change(features) + self.shortcut(features), inplace=True)


def _normalised(inputs: int, outputs: int, kernel: int, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs)]


def _resnet(n_classes: int, *, width: int, stages: int, blocks: int, stem_stride: int) -> nn.Module:
    layers = [*_normalised(3, width, 3, stem_stride), nn.ReLU(inplace=True)]
    for stage in range(stages):
        stride = 2 if stage else 1
        layers.append(_ProjectionBlock(width, width * stride, stride))
        width *= stride
        layers += [_ProjectionBlock(width, width, 1) for _ in range(blocks - 1)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, n_classes))


def _densenet121(n_classes: int) -> nn.Module:
    """torchvision's, with a stem that keeps a small image's resolution."""
    models = require("torchvision.models", extra="torch", to="build a DenseNet")
    network = models.densenet121(num_classes=n_classes)
    network.features.conv0 = nn.Conv2d(3, 64, kernel_size=3, padding=1, bias=False)
    network.features.pool0 = nn.Identity()
    return network


def _cifar_resnet(depth: int, n_classes: int) -> nn.Module:
    return CifarResNet(depth, n_classes=n_classes)


_NAMED: dict[str, Callable[[int], nn.Module]] = {
    **{f"resnet{depth}": partial(_cifar_resnet, depth) for depth in (20, 32, 44, 56, 110)},
    "resnet18": partial(_resnet, width=64, stages=4, blocks=2, stem_stride=1),
    "densenet121": _densenet121,
}


def check_architecture(name: str) -> None:
    if name.startswith("timm/"):
        timm = require("timm", extra="torch", to="build timm's networks")
        if not timm.is_model(name.removeprefix("timm/")):
            choices = suggestion(name, (f"timm/{known}" for known in timm.list_models()))
            raise ValueError(f"timm has no network {name!r}. {choices}")
    elif name not in _NAMED and not _SMALL.fullmatch(name):
        raise ValueError(
            f"There is no network {name!r}. {suggestion(name, [*_NAMED, 'resnet8-w24'])} "
            "The last takes any width, and 'timm/NAME' is any network of timm."
        )


def build(name: str, n_classes: int) -> nn.Module:
    """A network with random weights, drawn from torch's global generator."""
    if name.startswith("timm/"):
        timm = require("timm", extra="torch", to="build timm's networks")
        return timm.create_model(name.removeprefix("timm/"), pretrained=False, num_classes=n_classes)
    if small := _SMALL.fullmatch(name):
        return _resnet(n_classes, width=int(small[1]), stages=3, blocks=1, stem_stride=2)
    return _NAMED[name](n_classes)


# The losses of Buchanan et al., and the joint objective of Abe et al.

# From logits (example, class), labels and the training class frequencies, to a value for each example.
Loss = Callable[[Tensor, Tensor, Tensor], Tensor]


def erm(logits: Tensor, labels: Tensor, prior: Tensor) -> Tensor:
    return F.cross_entropy(logits, labels, reduction="none")


def weighted(logits: Tensor, labels: Tensor, prior: Tensor) -> Tensor:
    return erm(logits, labels, prior) / prior[labels]


def d_weighted(logits: Tensor, labels: Tensor, prior: Tensor) -> Tensor:
    return weighted(logits, labels, prior) / len(prior)


def balanced_softmax(logits: Tensor, labels: Tensor, prior: Tensor) -> Tensor:
    return erm(logits + prior.log(), labels, prior)


def mse(logits: Tensor, labels: Tensor, prior: Tensor) -> Tensor:
    """The Brier score."""
    return (logits.softmax(dim=1) - F.one_hot(labels, len(prior))).square().sum(dim=1)


LOSSES: dict[str, Loss] = {
    "erm": erm,
    "weighted": weighted,
    "d-weighted": d_weighted,
    "balanced-softmax": balanced_softmax,
    "mse": mse,
}


def named_loss(name: str, *, weighted_mean: bool) -> Loss:
    """A weighted mean cancels any constant factor, so it makes the two weighted losses one."""
    return _over_mean_weight if weighted_mean and name in ("weighted", "d-weighted") else LOSSES[name]


def _over_mean_weight(logits: Tensor, labels: Tensor, prior: Tensor) -> Tensor:
    return weighted(logits, labels, prior) / prior[labels].reciprocal().mean()


def pooled(logits: Tensor) -> Tensor:
    """The log of the members' mean probabilities, from logits (member, example, class)."""
    return logits.log_softmax(dim=2).logsumexp(dim=0) - math.log(len(logits))


def objective(loss: Loss, logits: Tensor, labels: Tensor, prior: Tensor, gamma: float = 1.0) -> Tensor:
    """M [(1 - gamma) ensemble loss + gamma mean member loss], from logits (member, example, class).

    The factor M, which Abe et al. leave out, gives each member at gamma = 1 the gradient it would get alone.
    """
    of = partial(_batch_mean, loss, labels, prior)
    members = torch.stack([of(member) for member in logits]).sum()
    return members if gamma == 1 else (1 - gamma) * len(logits) * of(pooled(logits)) + gamma * members


def _batch_mean(loss: Loss, labels: Tensor, prior: Tensor, logits: Tensor) -> Tensor:
    return loss(logits.clone(), labels.clone(), prior.clone()).mean()  # a user's loss may edit them in place


def check_loss(name: str, loss: Loss, prior: Tensor) -> None:
    """Try a user's loss on a made-up batch, before any network is trained."""
    usage = "A loss is called as loss(logits, labels, prior). It returns each example's value, or their mean."
    labels = torch.arange(len(prior) + 1, device=prior.device) % len(prior)
    logits = F.one_hot(labels).float().requires_grad_()
    try:
        value = loss(logits.clone(), labels.clone(), prior.clone())
    except Exception as error:  # a user's code may raise anything
        raise ValueError(f"The loss {name!r} fails with {type(error).__name__}: {error}. {usage}") from error
    if not isinstance(value, Tensor) or value.shape not in ((), labels.shape):
        found = f"the shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        raise ValueError(f"The loss {name!r} returns {found} for {len(labels)} examples. {usage}")
    if not value.requires_grad:
        raise ValueError(f"The loss {name!r} has no gradient. Compute it from the logits, in torch.")
