# Five recipes from public early-stopping tutorials; docs/measurements.md says what was changed and why.
# Run one: dvc repro studies/tutorials/dvc.yaml:submit@iris

datasets:
  # For Kaggle's own files and a submission of 28,000 rows, write kaggle-digits as the source of these two.
  digits-80-20: {source: mnist, rows: 42000, valid: 0.2, seed: 42}
  digits-90-10: {source: mnist, rows: 42000, valid: 0.1, seed: 3141}
  mnist-55000: {source: mnist, valid: 0.08333}
  iris: {source: iris, valid: 0.2}
  newsgroups: {source: newsgroups}

experiments:
  # 1. Digits with a plain RNN
  rnn:
    dataset: digits-80-20
    framework: torch
    model: rnn
    defaults: plain
    network: {cell: plain, hidden: [100, 100, 100]}
    training: {optimizer: sgd, learning_rate: 0.05, batch_size: 100, clip_norm: null}
    stopping: {patience: 6, min_epochs: 6, max_epochs: 8, check_every: 56}

  # 2. Digits with a CNN
  cnn:
    dataset: digits-90-10
    framework: tensorflow
    model: cnn
    defaults: plain
    network:
      stem: 0
      blocks: [[32, 32], [64, 64]]
      block_dropout: 0.25
      hidden: [512, 1024]
      dropout: [0.25, 0.5]
      norm_after_activation: true
    augment: {rotate: 10, zoom: 0.1, shift: 0.1}
    training: {optimizer: adam, learning_rate: 0.001, batch_size: 64, schedule: exponential, decay: 0.9}
    stopping: {patience: 20, min_delta: 0.001, max_epochs: 50}

  # 3. Digits with an MLP, stopped at a target
  mlp-to-50:
    dataset: mnist-55000
    framework: tensorflow
    model: mlp
    defaults: plain
    network: {hidden: [256, 256], activation: tanh, init: unit_normal}
    training: {optimizer: sgd, learning_rate: 0.1, batch_size: 128}
    stopping: {policy: classic, monitor: valid_accuracy, target: 0.5, max_epochs: 100}

  mlp-to-85:
    dataset: mnist-55000
    framework: tensorflow
    model: mlp
    defaults: plain
    network: {hidden: [256, 256], activation: tanh, init: unit_normal}
    training: {optimizer: sgd, learning_rate: 0.1, batch_size: 128}
    stopping: {policy: classic, monitor: valid_accuracy, target: 0.85, max_epochs: 100}

  # 4. Iris with a validation monitor
  iris:
    dataset: iris
    framework: tensorflow
    model: mlp
    defaults: plain
    network: {hidden: [10, 20, 10]}
    training: {optimizer: adagrad, learning_rate: 0.05, batch_size: 120}
    stopping: {check_every: 50, patience: 4, max_steps: 50000}

  # 5. 20 Newsgroups with an MLP, in seven experiments
  news-1:
    dataset: newsgroups
    framework: tensorflow
    model: mlp
    defaults: plain
    seed: 42
    text: {weighting: presence, max_words: 1000}
    network: {hidden: [128, 128], init: glorot_normal, l2: 0.03}
    training: {optimizer: adam, learning_rate: 0.001, batch_size: 32}
    stopping: {policy: classic, max_epochs: 100}

  news-2:
    dataset: newsgroups
    framework: tensorflow
    model: mlp
    defaults: plain
    seed: 42
    text: {weighting: presence, max_words: 1000}
    network: {hidden: [128, 128], init: glorot_normal, dropout: 0.1}
    training: {optimizer: adam, learning_rate: 0.001, batch_size: 32}
    stopping: {policy: classic, max_epochs: 100}

  news-3:
    dataset: newsgroups
    framework: tensorflow
    model: mlp
    defaults: plain
    seed: 42
    text: {weighting: presence, max_words: 1000}
    network: {hidden: [128, 128], init: glorot_normal}
    training: {optimizer: adam, learning_rate: 0.001, batch_size: 32}
    stopping: {patience: 3, max_epochs: 100}

  news-4:
    dataset: newsgroups
    framework: tensorflow
    model: mlp
    defaults: plain
    seed: 42
    text: {weighting: presence, max_words: 1000}
    network: {hidden: [128, 128], init: glorot_normal, l2: 0.03, dropout: 0.1}
    training: {optimizer: adam, learning_rate: 0.001, batch_size: 32}
    stopping: {policy: classic, max_epochs: 100}

  news-5:
    dataset: newsgroups
    framework: tensorflow
    model: mlp
    defaults: plain
    seed: 42
    text: {weighting: presence, max_words: 1000}
    network: {hidden: [128, 128, 128], init: glorot_normal, dropout: 0.1}
    training: {optimizer: adam, learning_rate: 0.001, batch_size: 32}
    stopping: {patience: 3, max_epochs: 100}

  news-6:
    dataset: newsgroups
    framework: tensorflow
    model: mlp
    defaults: plain
    seed: 42
    text: {weighting: presence, max_words: 1000}
    network: {hidden: [128, 128, 128], init: glorot_normal, l2: 0.03}
    training: {optimizer: adam, learning_rate: 0.001, batch_size: 32}
    stopping: {patience: 3, max_epochs: 100}

  news-7:
    dataset: newsgroups
    framework: tensorflow
    model: mlp
    defaults: plain
    seed: 42
    text: {weighting: presence, max_words: 1000}
    network: {hidden: [128, 128, 128], init: glorot_normal, l2: 0.03, dropout: 0.1}
    training: {optimizer: adam, learning_rate: 0.001, batch_size: 32}
    stopping: {patience: 3, max_epochs: 100}
