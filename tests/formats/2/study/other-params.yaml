datasets:
  digits: {source: digits, test: 0.3, rows: 500, seed: 1, metric: "mine:median_error", metric_mode: min, metric_reads: labels}
  arrays: {train: raw/depths.npy, labels: raw/depth-labels.npy, test: raw/depths.npy, test_labels: raw/depth-labels.npy}
  table:
    train: raw/table.csv
    test: raw/table-test.csv
    target: Outcome
    types: {Count: number, Alone: boolean, Departs: time}
    read: {separator: ";", decimal: ",", skip: 0, header: true, quotes: true, encoding: utf-8, day_first: true, first_year: 1950}
    read_test: {sheet: first}
  counts: {train: raw/numbers.csv, target: Count, task: counts, metric: poisson}
experiments:
  classic:
    dataset: digits
    model: cnn
    seed: 3
    defaults: tuned
    network: {l2: 0.01, init: he_normal, norm_after_activation: true, block_dropout: 0.1}
    training: {optimizer: sgd, momentum: 0.9, schedule: exponential, decay: 0.8, clip_norm: 1, label_smoothing: 0.1, precision: fp32}
    stopping:
      policy: classic
      monitor: valid_accuracy
      mode: max
      max_minutes: 5
      check_every: 10
      patience: 3
      min_delta: 0.01
      relative: true
      baseline: 0.2
      min_epochs: 2
      target: 0.99
      diverged_at: 0.01
      gl: 5
      pq: 1
      up: 2
      strip: 3
  auto:
    dataset: table
    model: mlp
    table: {max_categories: 10}
    training: {weight_decay: 0.1}
    stopping: {effort: 2, give_back: false}
  plain-cell: {dataset: arrays, model: rnn, network: {cell: plain}}
  pinned:
    dataset: table
    model: boosting
    encoder: {name: sentence-transformers/all-MiniLM-L6-v2, revision: main}
  counts: {dataset: counts, model: linear}
sweeps:
  auto:
    search: optuna
    trials: 5
    prune: false
    seed: 1
    space:
      training.learning_rate: {low: 0.001, high: 0.1, log: true}
