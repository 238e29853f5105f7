datasets:
  d: {train: raw/train.csv, target: Kept, valid: 0.2}
experiments:
  torch: {dataset: d, framework: torch, model: mlp, network: {hidden: [2]}, table: {bins: 2}, training: {learning_rate: 0.05}, stopping: {max_steps: 40}}
  tensorflow: {dataset: d, framework: tensorflow, model: mlp, network: {hidden: [2]}, training: {learning_rate: 0.05}, stopping: {max_steps: 40}}
  lightgbm: {dataset: d, framework: lightgbm, model: boosting, seeds: 2, network: {leaves: 2}, training: {learning_rate: 0.5}, stopping: {max_steps: 4, check_every: 2}}
