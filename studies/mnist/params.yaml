# MNIST at full size: three models with the default settings, and an ensemble. Run: dvc repro studies/mnist/dvc.yaml

datasets:
  mnist:
    source: mnist

experiments:
  cnn:
    dataset: mnist
    framework: torch
    model: cnn
    seed: 0

  rnn:
    dataset: mnist
    framework: torch
    model: rnn
    seed: 0

  mlp:
    dataset: mnist
    framework: tensorflow
    model: mlp
    seed: 0

  cnn-long:
    dataset: mnist
    framework: torch
    model: cnn
    seed: 0
    seeds: 4
    stopping: {effort: 3, max_epochs: 30}

blends:
  all: {dataset: mnist, of: [cnn, rnn, mlp, cnn-long]}
