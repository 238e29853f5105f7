"""python autogluon_peer.py TRAIN TEST TASK FOLDS [SECONDS], in an environment that has AutoGluon.

It prints the test error. With SECONDS, it runs the `best` preset under that limit on all cores, and ignores FOLDS.
"""

import sys
import tempfile

import pandas as pd

if __name__ == "__main__":
    from autogluon.tabular import TabularPredictor

    train_file, test_file, task, fold_count, *limits = sys.argv[1:]
    train = pd.read_csv(train_file)
    test = pd.read_csv(test_file)
    if task == "regression":
        problem = "regression"
    elif train["target"].nunique() == 2:
        problem = "binary"
    else:
        problem = "multiclass"
    metric = "root_mean_squared_error" if task == "regression" else "log_loss"
    bagging = {"num_bag_folds": int(fold_count), "ag_args_ensemble": {"fold_fitting_strategy": "sequential_local"}}
    with tempfile.TemporaryDirectory() as output_directory:
        predictor = TabularPredictor("target", problem, metric, output_directory, verbosity=0)
        if limits:
            predictor.fit(train, presets="best", time_limit=float(limits[0]))
        else:
            predictor.fit(train, num_cpus=1, **(bagging if int(fold_count) else {}))
        print(f"\n{-predictor.evaluate(test)[metric]}")
