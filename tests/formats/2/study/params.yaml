datasets:
  table:
    train: raw/table.csv
    test: raw/table-test.csv
    sample: raw/table-sample.csv
    target: Outcome
    id: Ticket
    weight: Importance
    group: Party
    positive: lost
    metric: f1
    balance: true
    valid: 0.4
    ignore: [Remark]
    types: {Port: category, Serial: long, Paid date: date}
    label_map: {gone: lost}
    value_map: {Deck: {top: upper}}
    read: {missing: ["-999"]}
    submit: blend
  prices:
    train: raw/prices.csv
    target: Price
    time: Sold
    metric: rmsle
    valid: 0.3
  custom:
    train: raw/numbers.csv
    target: Amount
    key: [X, Y]
    ignore: [Other, Count, Grade, Large, Red, Round]
    metric: "mine:median_error"
    metric_mode: min
    valid: 0.4
  targets: {train: raw/numbers.csv, target: [Amount, Other], ignore: [Count, Grade, Large, Red, Round], valid: 0.4}
  counts: {train: raw/numbers.csv, target: Count, metric: tweedie, ignore: [Amount, Other, Grade, Large, Red, Round], valid: 0.4}
  grades: {train: raw/numbers.csv, target: Grade, task: ordinal, order: [low, middle, high], ignore: [Amount, Other, Count, Large, Red, Round], valid: 0.4}
  flags: {train: raw/numbers.csv, target: [Red, Round], task: multilabel, ignore: [Amount, Other, Count, Grade, Large], valid: 0.4}
  texts: {train: raw/texts.csv, target: Tags, task: multilabel, valid: 0.4}
  pixels: {train: raw/pixels.csv, target: label, image_shape: [4, 4], valid: 0.4}
  depths: {train: raw/depths.npy, labels: raw/depth-labels.npy, valid: 0.4}
  pictures: {train: raw/pictures.zip, image_shape: [4, 4], valid: 0.4}
  photos: {train: raw/photos.csv, target: Sold, images: raw/photos.zip, types: {Photo: photo, Note: text}, valid: 0.4}

experiments:
  mlp:
    dataset: table
    model: mlp
    seeds: 2
    network: {hidden: [3], waves: 2, members: 2}
    table: {bins: 2, statistics: 4, dates: true, scaling: robust}
    training: {batch_size: 16, learning_rate: 0.03}
  mlp-tensorflow:
    dataset: table
    framework: tensorflow
    model: mlp
    network: {hidden: [3], waves: 2, members: 2}
    table: {bins: 0, scaling: standard, dates: false}
    training: {class_weights: {lost: 2}}
    stopping: {max_steps: 20}
  boosting:
    dataset: table
    model: boosting
    folds: 2
    network: {leaves: 4, min_leaf_rows: 2, column_share: 1, row_share: 0.9}
    table: {statistics: 4}
    training: {learning_rate: 0.5}
    stopping: {max_steps: 6}
  margin:
    dataset: table
    model: linear
    refit: true
    network: {margin: true, l2: 8, weakening: 2}
    table: {bins: 0}
  forward-folds:
    dataset: prices
    model: linear
    folds: 2
    stopping: {max_steps: 3}
  custom-torch:
    dataset: custom
    framework: torch
    model: mine:Net
    network: {args: {width: 2}}
    transformer: mine:Ratios
    training: {loss: "mine:absolute_error", optimizer: {use: "torch.optim:NAdam", args: {eps: 1.0e-6}}, learning_rate: 0.1}
    stopping: {monitor: valid_own_loss, patience: 2, max_epochs: 5}
    callbacks: [{use: "mine:StopAtEpoch", args: {epoch: 3}}]
  custom-tensorflow:
    dataset: custom
    framework: tensorflow
    model: mine:build_keras_model
    stopping: {max_steps: 10}
  targets: {dataset: targets, model: linear, stopping: {max_steps: 4}}
  counts: {dataset: counts, model: boosting, network: {random_splits: true}, stopping: {max_steps: 4}}
  grades:
    dataset: grades
    model: mlp
    defaults: plain
    network: {hidden: [3], batch_norm: true, dropout: 0.1}
    training: {learning_rate: 0.1, batch_size: 8}
    stopping: {patience: 3, max_epochs: 12}
  flags: {dataset: flags, model: boosting, training: {learning_rate: 0.5}, stopping: {max_steps: 3}}
  sparse:
    dataset: texts
    model: mlp
    network: {hidden: [1], activation: tanh}
    text: {ngrams: 2, characters: true, min_texts: 1, max_words: 1950, strip: [quotes]}
    stopping: {max_steps: 10}
  fine-tuned:
    dataset: texts
    model: pretrained
    encoder: {name: raw/text-encoder, tokens: 8, windows: 2}
    network: {tune: 1}
    training: {learning_rate: 0.05, warmup_steps: 0}
    stopping: {max_steps: 60}
  cnn:
    dataset: pixels
    model: cnn
    test_augment: 2
    network: {stem: 2, blocks: [[2]], hidden: [3]}
    augment: {rotate: 10, zoom: 0.1, shift: 0.1, flip: true}
    stopping: {max_steps: 20}
  cnn-tensorflow:
    dataset: pixels
    framework: tensorflow
    model: cnn
    network: {stem: 2, blocks: [[2]], hidden: [3]}
    augment: {}
    stopping: {max_steps: 20}
  rnn: {dataset: depths, model: rnn, network: {hidden: [3, 2], cell: lstm}, training: {learning_rate: 0.1}, stopping: {max_steps: 40}}
  rnn-tensorflow: {dataset: depths, framework: tensorflow, model: rnn, network: {hidden: [2], cell: gru}, training: {learning_rate: 0.1}, stopping: {max_steps: 40}}
  frozen: {dataset: pictures, model: pretrained, encoder: {name: raw/image-encoder, size: 16}, stopping: {max_steps: 2}}
  photos:
    dataset: photos
    model: linear
    encoder: [{name: raw/image-encoder, components: 2}, raw/text-encoder]
    text: {weighting: presence}
    folds: 2
    stopping: {max_steps: 4}

blends:
  blend: {dataset: table, of: [boosting, margin]}

sweeps:
  grades:
    search: grid
    space:
      training.learning_rate: [0.00001, 0.0001, 0.001, 0.1, 0.2]
  cnn:
    trials: 2
    space:
      training.learning_rate: {low: 1.0e+29, high: 1.0e+30}  # diverges, so that a trial fails
