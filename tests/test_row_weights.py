"""A dataset's `weight`, in training, in the scores and in their intervals."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import accuracy_score

from helpers import generate_params, parse_dataset_settings, run_cli, run_experiment
from stopwell.records.pairing import Pairing


def make_weighted_rows(row_count, seed=0):
    """Return rows of which a quarter have the label x > 0 and a large weight. The rest have the opposite label."""
    random = np.random.default_rng(seed)
    x = random.normal(size=row_count)  # unrounded, since a test row that equals a training row is not scored
    is_heavy = random.random(row_count) < 0.25
    return pd.DataFrame({"x": x, "w": np.where(is_heavy, 3000, 100), "target": ((x > 0) == is_heavy).astype(int)})


@pytest.mark.parametrize("model", ["boosting", "linear", "mlp", "mlp, framework: tensorflow", "linear, folds: 2"])
@pytest.mark.slow
def test_weights_apply_to_training_and_scores(study_directory, model):
    test = make_weighted_rows(300, 1)
    params = generate_params(study_directory, make_weighted_rows(800), "--weight", "w", "--quick", test=test)
    assert "ignore" not in parse_dataset_settings(params)
    submission, metrics = run_experiment(params, f"model: {model}, stopping: {{max_steps: 40}}")
    assert ((submission["target"] == 1) == (test["x"] > 0)).mean() > 0.85
    expected = accuracy_score(test["target"], submission["target"], sample_weight=test["w"])
    assert metrics["test"]["accuracy"] == pytest.approx(expected, abs=0.01)
    assert f"{expected:.2%}" in run_cli("score", "e", "raw/test.csv")


@pytest.mark.slow
def test_uneven_weights_widen_the_interval(study_directory):
    rows = make_weighted_rows(2000).assign(target=lambda table: (table["x"] + np.sin(np.arange(2000)) > 0).astype(int))
    errors = []
    for option in ("--ignore", "--weight"):
        run_experiment(generate_params(study_directory, rows, option, "w", "--quick"), "model: linear")
        pairing = Pairing.read(Path("results/e/pairing.json"))
        errors.append(pairing.metrics["accuracy"].seeds[0].standard_error)
    assert errors[1] > 1.3 * errors[0]


@pytest.mark.parametrize(("cell", "message"), [(-1, "line 5: w is -1"), (None, "line 5: w is empty")])
def test_invalid_weight_error_names_its_line(study_directory, cell, message):
    rows = make_weighted_rows(100).astype({"w": object})
    rows.loc[3, "w"] = cell
    with pytest.raises(SystemExit, match=message):
        generate_params(study_directory, rows, "--weight", "w")
