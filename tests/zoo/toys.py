"""Small models and data sets for tests of `collect`."""

import numpy as np

from tests.optional import needs

torch = needs("torch")
torch.set_num_threads(1)  # tests run side by side, and torch crawls when its threads must wait for a core
PLAIN = {"mean": 0, "std": 1}


class Rows(torch.utils.data.Dataset):
    """Inputs, with any labels and ids. Through `Identity`, the inputs are the logits."""

    def __init__(self, inputs, *columns):
        self.columns, self.reads = (torch.as_tensor(inputs), *columns), 0

    def __len__(self):
        return len(self.columns[0])

    def __getitem__(self, row):
        self.reads += 1
        return tuple(column[row] for column in self.columns)


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, inputs):
        return self.function(inputs)


def rows(n=10, n_classes=3):
    rng = np.random.default_rng(0)
    return Rows(rng.normal(0, 3, (n, n_classes)).astype(np.float32), rng.integers(n_classes, size=n))


def logits_of(store, split="test"):
    return store.to_xarray(split)["logits"].values


def provenance_of(store, model=0, split="test"):
    return store._split_data(split).sources[model].provenance


def tf32_switches():
    backends = torch.backends
    return [
        switch.fp32_precision for switch in (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn)
    ]


def save_images(path, n=12):
    rng = np.random.default_rng(0)
    np.savez(path, images=rng.integers(256, size=(n, 32, 32, 3), dtype=np.uint8), labels=np.arange(n) % 10)
    return path


def save_checkpoint(path, seed=0, depth=8, n_classes=10):
    from ensemble_diag.zoo.networks import CifarResNet

    torch.manual_seed(seed)
    torch.save(CifarResNet(depth, n_classes=n_classes).state_dict(), path)
    return path
