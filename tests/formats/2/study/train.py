"""python train.py NAME SEED, where NAME is classifier, regressor, language-model or crash."""

import sys

import numpy as np
import torch

import stopwell

name, seed = sys.argv[1], int(sys.argv[2])
random = np.random.RandomState(0)
inputs = torch.tensor(random.normal(size=(64, 2)), dtype=torch.float32)
amounts = inputs[:, 0] + torch.tensor(random.normal(size=64), dtype=torch.float32)
labels = (amounts > 0).long()
ids = np.arange(32)
torch.manual_seed(seed)
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), 2.0)

with stopwell.track(name, params={"rate": 2.0, "sizes": [2, 2]}, seed=seed) as run:
    with stopwell.TorchStopping(model, stopwell.Patience(2)) as stopper:
        for epoch in range(1, 11):
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(inputs[32:]), labels[32:])
            loss.backward()
            optimizer.step()
            run.log(epoch, train_loss=loss)
            losses = torch.nn.functional.cross_entropy(model(inputs[:32]), labels[:32], reduction="none").detach()
            if stopper.check(valid_loss=losses.mean()):
                break
    logits = model(inputs).detach()
    if name == "classifier":
        run.score("valid", ids=ids, labels=labels[:32], logits=logits[:32], groups=ids // 2)
        run.score("test", ids=ids + 32, labels=labels[32:], predictions=logits[32:].argmax(dim=1))
        run.keep("requirements.txt")
    elif name == "regressor":
        run.score("valid", ids=ids, labels=amounts[:32], predictions=logits[:32, 1])
    elif name == "language-model":
        run.score("valid", ids=ids, losses=losses)
    else:
        raise RuntimeError("the script crashed")
