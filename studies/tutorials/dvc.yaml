# Written by `python -m stopwell.template`. To add or change experiments, edit params.yaml.
vars:
- blends: {}
stages:
  check:
    cmd: python ../../pipeline/check.py
    deps:
    - custom
    - raw
    - ../../src/stopwell
    - ../../constraints.txt
    params:
    - params.yaml:
    outs:
    - plans:
        persist: true
    - encoders.lock:
        cache: false
        persist: true
  fetch:
    foreach: ${datasets}
    do:
      cmd: python ../../pipeline/fetch.py ${key}
      deps:
      - plans/fetch/${key}.json
      - plans/code/fetch.json
      outs:
      - data/${key}/source
  split:
    foreach: ${datasets}
    do:
      cmd: python ../../pipeline/split.py ${key}
      deps:
      - plans/split/${key}.json
      - data/${key}/source
      - plans/code/split.json
      outs:
      - data/${key}/train.arrow
      - data/${key}/valid.arrow
      - data/${key}/test.arrow
      - data/${key}/summary.json:
          cache: false
  train:
    foreach: ${experiments}
    do:
      cmd: python ../../pipeline/train.py ${key}
      deps:
      - plans/train/${key}.json
      - data/${item.dataset}/train.arrow
      - data/${item.dataset}/valid.arrow
      - plans/code/train-${key}.json
      outs:
      - models/${key}
  evaluate:
    foreach: ${experiments}
    do:
      cmd: python ../../pipeline/evaluate.py ${key}
      deps:
      - models/${key}
      - data/${item.dataset}/train.arrow
      - data/${item.dataset}/valid.arrow
      - data/${item.dataset}/test.arrow
      - data/${item.dataset}/summary.json
      - plans/code/evaluate.json
      outs:
      - predictions/${key}.safetensors
      - predictions/${key}.csv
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
      cmd: python ../../pipeline/submit.py ${key}
      deps:
      - predictions/${key}.safetensors
      - models/${key}/record.json
      - data/${item.dataset}/test.arrow
      - data/${item.dataset}/source/details.json
      - plans/code/submit.json
      outs:
      - submissions/${key}.csv
  blend:
    foreach: ${blends}
    do:
      cmd: python ../../pipeline/blend.py ${key}
      deps:
      - plans/blend/${key}.json
      - models
      - predictions
      - data/${item.dataset}/train.arrow
      - data/${item.dataset}/valid.arrow
      - data/${item.dataset}/test.arrow
      - data/${item.dataset}/summary.json
      - data/${item.dataset}/source/details.json
      - plans/code/blend.json
      outs:
      - blends/${key}
      - submissions/${key}.csv
      - blends/${key}.safetensors
      - blends/${key}.csv
      - results/${key}/pairing.json:
          cache: false
      metrics:
      - results/${key}/metrics.json:
          cache: false
      plots:
      - results/${key}/confusion.csv:
          cache: false
          template: stopwell-confusion
          x: predicted
          y: rows
  report:
    cmd: python ../../pipeline/report.py
    deps:
    - plans/report/study.json
    - results
    - models
    - predictions
    - submissions
    - plans/code/report.json
    outs:
    - report.md:
        cache: false
    - report.html:
        cache: false
