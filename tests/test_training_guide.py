"""The guide to logging from a training loop, run on tiny models in each of its frameworks."""

import numpy as np
import pytest

import ensemble_diag as ed
from tests.optional import needs
from tests.test_docs import TRAINING_GUIDE, examples

torch = needs("torch")

*PLAIN, LIGHTNING, HUGGING_FACE = (example.code for example in examples(TRAINING_GUIDE))


@pytest.fixture
def reader(tmp_path, monkeypatch):
    """The variables that the guide expects the reader to have."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    inputs = torch.randn(90, 3)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(inputs, inputs.argmax(dim=1)), 16)
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Dropout(0.1))
    model[0].weight.data = 3 * torch.eye(3)
    return {"model": model, "train_loader": loader, "val_loader": loader}


def logged():
    return ed.open_store("my-zoo").to_xarray("val")["logits"]


def outputs(reader):
    return reader["model"].eval()(reader["val_loader"].dataset.tensors[0]).detach().numpy()


def test_pytorch_checkpoints_and_dropout(reader, capsys):
    expected = {}
    for epoch in (10, 20, 30):
        reader["model"][0].bias.data += 0.1
        torch.save(reader["model"].state_dict(), f"epoch{epoch}.pt")
        expected[f"epoch{epoch}"] = outputs(reader)
    for code in PLAIN:
        exec(code, reader)
    logits = logged()
    for name, values in (expected | {"final": expected["epoch30"]}).items():
        np.testing.assert_allclose(logits.sel(model=name), values, atol=1e-5)
    assert (logits.sel(model="dropout0") != logits.sel(model="dropout1")).any()
    np.testing.assert_array_equal(outputs(reader), expected["epoch30"])  # Batch norm was not updated.
    printed = capsys.readouterr().out
    assert "checkpoints" in printed
    assert "mc-dropout" in printed


# Neither framework is a dependency, so these two tests run only where it happens to be installed.


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_lightning(reader):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = reader["model"]

        def training_step(self, batch):
            return torch.nn.functional.cross_entropy(self.model(batch[0]), batch[1])

        def validation_step(self, batch):
            return self.model(batch[0])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    exec(LIGHTNING, reader | {"module": Module()})
    assert logged()["model"].values.tolist() == ["seed0-epoch0", "seed0-epoch1", "seed0-epoch2"]
    np.testing.assert_allclose(logged()[-1], outputs(reader), atol=1e-4)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_hugging_face(reader):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    sizes = {"vocab_size": 9, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.BertConfig(**sizes, id2label={0: "sad", 1: "calm", 2: "glad"})
    model = transformers.BertForSequenceClassification(config)
    trainer = transformers.Trainer(model, transformers.TrainingArguments("out", report_to=[], use_cpu=True))
    tokens = torch.randint(9, (20, 4))
    dataset = [{"input_ids": row, "labels": number % 3} for number, row in enumerate(tokens)]
    exec(HUGGING_FACE, {"trainer": trainer, "val_dataset": dataset})
    assert ed.open_store("my-zoo").classes == ["sad", "calm", "glad"]
    np.testing.assert_allclose(logged()[0], model(tokens).logits.detach(), atol=1e-5)
