# Written by `python -m stopwell.template`. To add or change experiments, edit params.yaml.
stages:
  check:
    cmd: python pipeline/check.py
    deps:
    - custom
    - raw
    - pipeline/check.py
    - constraints.txt
    - src/stopwell/backends/settings.py
    - src/stopwell/custom.py
    - src/stopwell/data/containers.py
    - src/stopwell/data/rows.py
    - src/stopwell/data/settings.py
    - src/stopwell/features/settings.py
    - src/stopwell/files.py
    - src/stopwell/imports.py
    - src/stopwell/layout.py
    - src/stopwell/metrics.py
    - src/stopwell/plans.py
    - src/stopwell/settings.py
    - src/stopwell/stages/check.py
    - src/stopwell/stopping/auto.py
    - src/stopwell/stopping/evidence.py
    - src/stopwell/stopping/plateau.py
    - src/stopwell/stopping/referee.py
    - src/stopwell/stopping/rules.py
    - src/stopwell/stopping/settings.py
    - src/stopwell/stopping/stopper.py
    - src/stopwell/study.py
    - src/stopwell/training/augmentation.py
    - src/stopwell/training/callbacks.py
    - src/stopwell/training/defaults.py
    - src/stopwell/training/settings.py
    params:
    - params.yaml:
    outs:
    - plans
  fetch:
    foreach: ${datasets}
    do:
      cmd: python pipeline/fetch.py ${key}
      deps:
      - plans/fetch/${key}.json
      - pipeline/fetch.py
      - constraints.txt
      - src/stopwell/data/arrays.py
      - src/stopwell/data/cells.py
      - src/stopwell/data/columns.py
      - src/stopwell/data/containers.py
      - src/stopwell/data/delimited.py
      - src/stopwell/data/downloads.py
      - src/stopwell/data/fetching.py
      - src/stopwell/data/folders.py
      - src/stopwell/data/images.py
      - src/stopwell/data/labels.py
      - src/stopwell/data/own.py
      - src/stopwell/data/raw.py
      - src/stopwell/data/rows.py
      - src/stopwell/data/sample.py
      - src/stopwell/data/sample_reader.py
      - src/stopwell/data/settings.py
      - src/stopwell/data/sources.py
      - src/stopwell/data/tables.py
      - src/stopwell/files.py
      - src/stopwell/layout.py
      - src/stopwell/metrics.py
      - src/stopwell/settings.py
      - src/stopwell/stages/fetch.py
      outs:
      - data/${key}/source
  split:
    foreach: ${datasets}
    do:
      cmd: python pipeline/split.py ${key}
      deps:
      - plans/split/${key}.json
      - data/${key}/source
      - pipeline/split.py
      - constraints.txt
      - src/stopwell/data/rows.py
      - src/stopwell/data/settings.py
      - src/stopwell/data/splits.py
      - src/stopwell/data/summary.py
      - src/stopwell/files.py
      - src/stopwell/layout.py
      - src/stopwell/metrics.py
      - src/stopwell/settings.py
      - src/stopwell/stages/split.py
      outs:
      - data/${key}/train.arrow
      - data/${key}/valid.arrow
      - data/${key}/test.arrow
      - data/${key}/summary.json:
          cache: false
  train:
    foreach: ${experiments}
    do:
      cmd: python pipeline/train.py ${key}
      deps:
      - plans/train/${key}.json
      - data/${item.dataset}/train.arrow
      - data/${item.dataset}/valid.arrow
      - pipeline/train.py
      - constraints.txt
      - src/stopwell/backends/contract.py
      - src/stopwell/backends/layers.py
      - src/stopwell/backends/lightgbm.py
      - src/stopwell/backends/settings.py
      - src/stopwell/backends/tensorflow.py
      - src/stopwell/backends/tensorflow_optimizers.py
      - src/stopwell/backends/torch.py
      - src/stopwell/backends/torch_layers.py
      - src/stopwell/backends/torch_optimizers.py
      - src/stopwell/custom.py
      - src/stopwell/data/cells.py
      - src/stopwell/data/containers.py
      - src/stopwell/data/delimited.py
      - src/stopwell/data/images.py
      - src/stopwell/data/rows.py
      - src/stopwell/data/settings.py
      - src/stopwell/data/tables.py
      - src/stopwell/features/base.py
      - src/stopwell/features/encodings.py
      - src/stopwell/features/settings.py
      - src/stopwell/features/tables.py
      - src/stopwell/features/target.py
      - src/stopwell/features/texts.py
      - src/stopwell/features/transformer.py
      - src/stopwell/files.py
      - src/stopwell/imports.py
      - src/stopwell/layout.py
      - src/stopwell/metrics.py
      - src/stopwell/settings.py
      - src/stopwell/stages/train.py
      - src/stopwell/stopping/adapters/keras_weights.py
      - src/stopwell/stopping/adapters/torch_weights.py
      - src/stopwell/stopping/auto.py
      - src/stopwell/stopping/evidence.py
      - src/stopwell/stopping/plateau.py
      - src/stopwell/stopping/referee.py
      - src/stopwell/stopping/rules.py
      - src/stopwell/stopping/settings.py
      - src/stopwell/stopping/stopper.py
      - src/stopwell/training/augmentation.py
      - src/stopwell/training/batches.py
      - src/stopwell/training/callbacks.py
      - src/stopwell/training/checkpoints.py
      - src/stopwell/training/defaults.py
      - src/stopwell/training/loop.py
      - src/stopwell/training/members.py
      - src/stopwell/training/record.py
      - src/stopwell/training/settings.py
      outs:
      - models/${key}
  evaluate:
    foreach: ${experiments}
    do:
      cmd: python pipeline/evaluate.py ${key}
      deps:
      - models/${key}
      - data/${item.dataset}/valid.arrow
      - data/${item.dataset}/test.arrow
      - pipeline/evaluate.py
      - constraints.txt
      - src/stopwell/backends/contract.py
      - src/stopwell/backends/layers.py
      - src/stopwell/backends/lightgbm.py
      - src/stopwell/backends/settings.py
      - src/stopwell/backends/tensorflow.py
      - src/stopwell/backends/tensorflow_optimizers.py
      - src/stopwell/backends/torch.py
      - src/stopwell/backends/torch_layers.py
      - src/stopwell/backends/torch_optimizers.py
      - src/stopwell/custom.py
      - src/stopwell/data/cells.py
      - src/stopwell/data/containers.py
      - src/stopwell/data/delimited.py
      - src/stopwell/data/images.py
      - src/stopwell/data/rows.py
      - src/stopwell/data/settings.py
      - src/stopwell/data/tables.py
      - src/stopwell/evaluation/pairing.py
      - src/stopwell/evaluation/results.py
      - src/stopwell/features/base.py
      - src/stopwell/features/encodings.py
      - src/stopwell/features/settings.py
      - src/stopwell/features/tables.py
      - src/stopwell/features/target.py
      - src/stopwell/features/texts.py
      - src/stopwell/features/transformer.py
      - src/stopwell/files.py
      - src/stopwell/imports.py
      - src/stopwell/layout.py
      - src/stopwell/metrics.py
      - src/stopwell/settings.py
      - src/stopwell/stages/evaluate.py
      - src/stopwell/stopping/adapters/keras_weights.py
      - src/stopwell/stopping/adapters/torch_weights.py
      - src/stopwell/stopping/auto.py
      - src/stopwell/stopping/evidence.py
      - src/stopwell/stopping/plateau.py
      - src/stopwell/stopping/referee.py
      - src/stopwell/stopping/rules.py
      - src/stopwell/stopping/settings.py
      - src/stopwell/stopping/stopper.py
      - src/stopwell/training/augmentation.py
      - src/stopwell/training/callbacks.py
      - src/stopwell/training/defaults.py
      - src/stopwell/training/model.py
      - src/stopwell/training/record.py
      - src/stopwell/training/settings.py
      outs:
      - predictions/${key}.safetensors
      - results/${key}/pairing.json:
          cache: false
      metrics:
      - results/${key}/metrics.json:
          cache: false
      plots:
      - results/${key}/curves.csv:
          cache: false
          template: stopwell-curves
          x: epoch
          y: valid_loss
      - results/${key}/confusion.csv:
          cache: false
          template: stopwell-confusion
          x: predicted
          y: rows
  submit:
    foreach: ${experiments}
    do:
      cmd: python pipeline/submit.py ${key}
      deps:
      - predictions/${key}.safetensors
      - models/${key}/record.json
      - data/${item.dataset}/test.arrow
      - data/${item.dataset}/source/details.json
      - pipeline/submit.py
      - constraints.txt
      - src/stopwell/data/rows.py
      - src/stopwell/data/sample.py
      - src/stopwell/evaluation/results.py
      - src/stopwell/evaluation/submission.py
      - src/stopwell/files.py
      - src/stopwell/imports.py
      - src/stopwell/layout.py
      - src/stopwell/metrics.py
      - src/stopwell/stages/submit.py
      - src/stopwell/training/record.py
      outs:
      - submissions/${key}.csv
  report:
    cmd: python pipeline/report.py
    deps:
    - plans
    - results
    - models
    - predictions
    - submissions
    - pipeline/report.py
    - constraints.txt
    - src/stopwell/custom.py
    - src/stopwell/data/rows.py
    - src/stopwell/evaluation/intervals.py
    - src/stopwell/evaluation/pairing.py
    - src/stopwell/evaluation/results.py
    - src/stopwell/features/target.py
    - src/stopwell/files.py
    - src/stopwell/imports.py
    - src/stopwell/layout.py
    - src/stopwell/metrics.py
    - src/stopwell/reporting/charts.py
    - src/stopwell/reporting/examples.py
    - src/stopwell/reporting/leaderboard.py
    - src/stopwell/reporting/markdown.py
    - src/stopwell/reporting/page.py
    - src/stopwell/reporting/svg.py
    - src/stopwell/settings.py
    - src/stopwell/stages/report.py
    - src/stopwell/stopping/evidence.py
    - src/stopwell/training/record.py
    outs:
    - report.md:
        cache: false
    - report.html:
        cache: false
