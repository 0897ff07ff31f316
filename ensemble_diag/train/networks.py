"""The networks that a recipe can name. Apart from timm's, they are meant for images of about 32 pixels."""

import re
from collections.abc import Callable
from functools import partial

from torch import Tensor, nn
from torch.nn import functional as F

from ensemble_diag._extras import require
from ensemble_diag._messages import suggestion
from ensemble_diag.zoo.networks import CifarResNet

_SMALL = re.compile(r"resnet8-w([1-9]\d{0,2})")


def build(name: str, n_classes: int) -> nn.Module:
    """Build a network with random weights, which are drawn from torch's global generator."""
    if name.startswith("timm/"):
        timm = require("timm", extra="torch", to="build timm's networks")
        return timm.create_model(name.removeprefix("timm/"), pretrained=False, num_classes=n_classes)
    if small := _SMALL.fullmatch(name):
        return _resnet(n_classes, width=int(small[1]), stages=3, blocks=1, stem_stride=2)
    return _NAMED[name](n_classes)


def check_architecture(name: str) -> None:
    """Raise a ValueError with a suggestion if there is no network of this name."""
    if name.startswith("timm/"):
        timm = require("timm", extra="torch", to="build timm's networks")
        if not timm.is_model(name.removeprefix("timm/")):
            choices = suggestion(name, (f"timm/{known}" for known in timm.list_models()))
            raise ValueError(f"timm has no network {name!r}. {choices}")
    elif name not in _NAMED and not _SMALL.fullmatch(name):
        raise ValueError(
            f"There is no network {name!r}. {suggestion(name, [*_NAMED, 'resnet8-w24'])} "
            "'resnet8-wN' takes any width N, and 'timm/NAME' names any timm network."
        )


class _ProjectionBlock(nn.Module):
    """A change block whose shortcut is a projection where the shape changes (option B of He et al.)."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.change = nn.Sequential(
            *_conv_norm(inputs, outputs, 3, stride), nn.ReLU(inplace=True), *_conv_norm(outputs, outputs, 3)
        )
        same = stride == 1 and inputs == outputs
        self.shortcut = nn.Sequential(*([] if same else _conv_norm(inputs, outputs, 1, stride)))

    def forward(self, features: Tensor) -> Tensor:
        return F.relu(self.change(features) + self.shortcut(features), inplace=True)


def _conv_norm(inputs: int, outputs: int, kernel: int, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs)]


def _resnet(n_classes: int, *, width: int, stages: int, blocks: int, stem_stride: int) -> nn.Module:
    """Build a ResNet whose stages after the first each halve the resolution and double the width."""
    layers = [*_conv_norm(3, width, 3, stem_stride), nn.ReLU(inplace=True)]
    for stage in range(stages):
        stride = 2 if stage else 1
        layers.append(_ProjectionBlock(width, width * stride, stride))
        width *= stride
        layers += [_ProjectionBlock(width, width, 1) for _ in range(blocks - 1)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, n_classes))


def _densenet121(n_classes: int) -> nn.Module:
    """Build torchvision's DenseNet-121, with a stem that keeps the resolution of a small image."""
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
