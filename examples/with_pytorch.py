"""python examples/with_pytorch.py [SEED]

A hand-written loop. The stopper logs its curves, its outcome and the validation rows to the tracked run.
"""

import sys

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import stopwell

params = {"width": 64, "learning_rate": 0.01}
seed = int(sys.argv[1]) if len(sys.argv) > 1 else 0
x, y = load_digits(return_X_y=True)
x, x_valid, y, y_valid = map(torch.tensor, train_test_split(x.astype("float32") / 16, y, random_state=0))
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), batch_size=64, shuffle=True)

torch.manual_seed(seed)
model = torch.nn.Sequential(torch.nn.Linear(64, params["width"]), torch.nn.ReLU(), torch.nn.Linear(params["width"], 10))
optimizer = torch.optim.AdamW(model.parameters(), params["learning_rate"])
stopper = stopwell.TorchAutoStopping(model, optimizer, lambda: (model(x_valid), y_valid))

with stopwell.track("pytorch", params, seed):
    for inputs, labels in stopper.batches(loader):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
