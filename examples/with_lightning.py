"""python examples/with_lightning.py [SEED]

A LightningModule without an epoch limit. The callback decides when to stop.
"""

import sys

import lightning
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch.utils.data import DataLoader, TensorDataset

import stopwell

params = {"width": 64, "learning_rate": 0.01}
seed = int(sys.argv[1]) if len(sys.argv) > 1 else 0
x, y = load_digits(return_X_y=True)
x, x_valid, y, y_valid = map(torch.tensor, train_test_split(x.astype("float32") / 16, y, random_state=0))


class Classifier(lightning.LightningModule):
    def __init__(self, width, learning_rate):
        super().__init__()
        self.learning_rate = learning_rate
        self.layers = torch.nn.Sequential(torch.nn.Linear(64, width), torch.nn.ReLU(), torch.nn.Linear(width, 10))

    def training_step(self, batch):
        inputs, labels = batch
        return torch.nn.functional.cross_entropy(self.layers(inputs), labels)

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.learning_rate)


lightning.seed_everything(seed)
train_loader = DataLoader(TensorDataset(x, y), batch_size=64, shuffle=True)
valid_loader = DataLoader(TensorDataset(x_valid, y_valid), batch_size=256)

with stopwell.track("lightning", params, seed):
    trainer = lightning.Trainer(max_epochs=-1, callbacks=[stopwell.LightningAutoStopping()], logger=False)
    trainer.fit(Classifier(**params), train_loader, valid_loader)
