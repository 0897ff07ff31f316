"""Batches for a network: shuffled, augmented and normalised on the device."""

from collections.abc import Iterator
from contextlib import AbstractContextManager

import torch
from torch import Tensor
from torch.nn import functional as F

from ensemble_diag.train.images import Material
from ensemble_diag.train.schema import Training

_CHANNELS_LAST = ("cpu", "cuda")  # on MPS, batch norm then gives wrong gradients or fails


class Feeder:
    def __init__(self, material: Material, training: Training, device: torch.device) -> None:
        self.material, self.training, self.device = material, training, device
        self.layout = torch.channels_last if device.type in _CHANNELS_LAST else torch.contiguous_format
        self.prior = self._floats(material.counts / material.counts.sum())
        self._mean, self._std = map(self._floats, material.statistics)
        self._labels = torch.tensor(material.train.images.labels, dtype=torch.int64, device=device)
        self._padded = F.pad(torch.from_numpy(material.train.pixels), (0, 0, *[training.pad] * 4)).to(device)

    @property
    def n_batches(self) -> int:
        """A last batch of one example is left out, since batch norm cannot train on it."""
        return (len(self._labels) - 2) // self.training.batch_size + 1

    def epoch(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Inputs and labels. The draws are made on the CPU, so that every device sees the same."""
        n_images, height, width, _ = self.material.train.pixels.shape
        order = torch.randperm(n_images).to(self.device)
        tops, lefts = torch.randint(2 * self.training.pad + 1, (2, n_images, 1)).to(self.device)
        flipped = (torch.rand(n_images, 1) < 0.5 * self.training.flip).to(self.device)
        down, across = (torch.arange(length, device=self.device) for length in (height, width))
        for rows in order.split(self.training.batch_size)[: self.n_batches]:
            ys = tops[rows] + down
            xs = lefts[rows] + torch.where(flipped[rows], across.flip(0), across)
            yield self._inputs(self._crops(rows, ys, xs)), self._labels[rows]

    def plain(self, split: str) -> Iterator[Tensor]:
        """The inputs of a split, in order and not augmented."""
        for pixels in torch.from_numpy(self.material.splits[split].pixels).split(self.training.batch_size):
            yield self._inputs(pixels.to(self.device))

    def own_generators(self) -> AbstractContextManager[None]:
        """Within this, seeding torch leaves the caller's random numbers as they were."""
        return torch.random.fork_rng(range(torch.cuda.device_count()) if self.device.type == "cuda" else [])

    def _crops(self, rows: Tensor, ys: Tensor, xs: Tensor) -> Tensor:
        """One flat index is three times as fast as an index for each axis."""
        _, height, width, _ = self._padded.shape
        places = (rows[:, None, None] * height + ys[:, :, None]) * width + xs[:, None]
        return self._padded.flatten(0, 2).index_select(0, places.flatten()).unflatten(0, places.shape)

    def _inputs(self, pixels: Tensor) -> Tensor:
        # Written out along a row, since a broadcast over three channels is not vectorised.
        mean, std = (values.repeat(pixels.shape[2], 1) for values in (self._mean, self._std))
        return ((pixels - mean) / std).permute(0, 3, 1, 2).contiguous(memory_format=self.layout)

    def _floats(self, values: object) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self.device)
