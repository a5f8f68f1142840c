"""Trains a LightningModule on the digits, with a new Trainer for each task."""

import lightning
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fedkeel


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))

    def training_step(self, batch):
        x, y = batch
        return nn.functional.cross_entropy(self.layers(x), y)

    def test_step(self, batch):
        x, y = batch
        self.log("accuracy", (self.layers(x).argmax(1) == y).float().mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


lightning.seed_everything(0)
module = Classifier()
site = fedkeel.connect(initial_model=module.state_dict)
images, labels = load_digits(return_X_y=True)
x = torch.tensor(images[site.index :: site.count] / 16, dtype=torch.float32)
y = torch.tensor(labels[site.index :: site.count])
training = DataLoader(TensorDataset(x[100:], y[100:]), batch_size=32, shuffle=True)
testing = DataLoader(TensorDataset(x[:100], y[:100]), batch_size=100)

for task in site.tasks():
    module.load_state_dict(task.model)
    # A Trainer that has reached its max_epochs would train no further.
    trainer = lightning.Trainer(
        max_epochs=1, devices=1, logger=False, enable_checkpointing=False, enable_progress_bar=False
    )
    if task.kind == "train":
        trainer.fit(module, training)
        site.finish(fedkeel.Result(model=module.state_dict(), weight=len(training.dataset)))
    else:
        [scores] = trainer.test(module, testing, verbose=False)
        site.finish(fedkeel.Result(weight=len(testing.dataset), metrics=scores))
