# The quick study. Every key is described in Stopwell's docs/reference.md.

datasets:
  digits:
    source: digits  # write mnist here to move the three digit experiments to MNIST
    valid: 0.2
  iris:
    source: iris
    valid: 0.2

experiments:
  rnn:
    dataset: digits
    framework: torch
    model: rnn
    seed: 0
    training:
      learning_rate: 0.01
      label_smoothing: 0.1

  cnn:
    dataset: digits
    framework: torch
    model: cnn
    seed: 0
    training:
      learning_rate: 0.003
      batch_size: 64
    augment: {rotate: 8, zoom: 0.08, shift: 0.05}
    stopping:
      effort: 0.5  # of the default policy: a higher value trains longer for a small gain

  mlp:
    dataset: digits
    framework: torch
    model: mlp
    seed: 0
    stopping:
      patience: 10  # classic early stopping; the others use the default policy

  iris:
    dataset: iris
    framework: torch
    model: mlp
    seed: 0
    network:
      hidden: [10, 20, 10]
