"""Short loss curves and predictions for each backend, task and family, which a refactoring must leave unchanged.

After a change that is meant to alter them, record them again with: RENEW_GOLDEN=1 pytest tests/test_golden.py
"""

import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from helpers import PATHS, make_passenger_table, run_stages
from stopwell.core.files import read_arrays

pytestmark = pytest.mark.slow

GOLDEN_DIRECTORY = Path(__file__).with_name("golden")
CURVE_COLUMNS = ("train_loss", "valid_loss", "learning_rate", "train_penalty")
TABLE = "train: raw/t.csv, valid: 0.3"
EXTENDED_TABLE = "train: raw/extended.csv, valid: 0.3"
BASIC_DATASETS = {
    "classes": f"{TABLE}, target: Deck, ignore: [Price, Rare]",
    "rare": f"{TABLE}, target: Rare, ignore: [Price, Kept]",
    "numbers": f"{TABLE}, target: Price, metric: rmsle, ignore: [Rare]",
    "texts": "train: raw/texts.csv, target: Deck, valid: 0.3",
}
EXTENDED_DATASETS = {
    "targets": f"{EXTENDED_TABLE}, target: [Price, Age], ignore: [Grade, Bags]",  # `Age` has missing labels
    "multilabel": f"{EXTENDED_TABLE}, target: [Kept, Alone], ignore: [Grade, Bags]",
    "ordinal": f"{EXTENDED_TABLE}, target: Grade, task: ordinal, ignore: [Price, Bags]",
    "counts": f"{EXTENDED_TABLE}, target: Bags, task: counts, ignore: [Price, Grade]",
}
DATASETS = BASIC_DATASETS | EXTENDED_DATASETS | {"images": "source: digits, rows: 300, valid: 0.3"}
STOPPING = "stopping: {max_steps: 24, check_every: 6}"
MODELS = {
    "mlp": f"model: mlp, network: {{hidden: [8]}}, {STOPPING}",
    "ensemble": f"model: mlp, network: {{hidden: [8], waves: 3, members: 4}}, {STOPPING}",
    "cnn": f"model: cnn, network: {{stem: 4, blocks: [[4]], hidden: [8]}}, augment: {{shift: 0.05}}, {STOPPING}",
    "rnn": f"model: rnn, network: {{hidden: [8], cell: plain}}, {STOPPING}",
    "boosting": f"model: boosting, {STOPPING}",
    "linear": "model: linear, stopping: {max_steps: 3}",
}
TABLE_FAMILIES = [("torch", "mlp"), ("tensorflow", "mlp"), ("lightgbm", "boosting"), ("sklearn", "linear")]
CASES = [
    *(
        (framework, dataset, model)
        for framework, model in TABLE_FAMILIES
        for dataset in BASIC_DATASETS | EXTENDED_DATASETS
    ),
    *(
        (framework, dataset, model)
        for framework in ("torch", "tensorflow")
        for dataset, model in [("images", "cnn"), ("images", "rnn"), ("classes", "ensemble")]
    ),
]


def write_raw_tables():
    table = make_passenger_table(300)
    random = np.random.default_rng(0)
    prices = np.exp(table["Fare"] / 20).round(3)
    table.assign(Price=prices, Rare=table["Fare"] > 85).to_csv("raw/t.csv", index=False)

    notes = [f"{deck} {' '.join(map('word{}'.format, random.integers(900, size=30)))}" for deck in table["Deck"]]
    table[["Deck"]].assign(Note=notes).to_csv("raw/texts.csv", index=False)

    grades = (table["Fare"] // 20).astype(int)
    bag_counts = random.poisson(table["Fare"] / 30)
    table.assign(Price=prices, Grade=grades, Bags=bag_counts).to_csv("raw/extended.csv", index=False)


@pytest.mark.parametrize(("framework", "dataset", "model"), CASES)
def test_short_run_matches_golden_curve_and_predictions(study_directory, framework, dataset, model):
    write_raw_tables()
    run_stages(
        f"datasets: {{d: {{{DATASETS[dataset]}}}}}\n"
        f"experiments: {{e: {{dataset: d, framework: {framework}, {MODELS[model]}}}}}"
    )
    curve = pd.read_csv("results/e/curves.csv")
    actual = {name: curve[name].tolist() for name in CURVE_COLUMNS if name in curve}
    test_scores = read_arrays(PATHS.get_predictions_file("e"))[0]["test"]
    actual["test"] = test_scores[:3].astype(float).ravel().round(6).tolist()

    golden_path = GOLDEN_DIRECTORY / f"{framework}-{dataset}-{model}.json"
    if os.environ.get("RENEW_GOLDEN"):
        golden_path.write_text(json.dumps(actual) + "\n")
    for name, expected in json.loads(golden_path.read_text()).items():
        assert actual[name] == pytest.approx(expected, rel=2e-3, abs=2e-4), name  # processors round differently
