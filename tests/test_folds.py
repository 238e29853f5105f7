"""Folds, refits and test-time augmentation."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import PATHS, count_rows, make_passenger_table, make_text_rows, run_stages
from stopwell import Model, StopwellError
from stopwell.core import layout
from stopwell.core.files import read_arrays, read_json
from stopwell.data.rows import Rows
from stopwell.data.splitting.folds import assign_folds
from stopwell.data.splitting.row_keys import assign_positional_keys, assign_row_keys
from stopwell.records.pairing import Pairing
from stopwell.training.augmentation import Augment

TABLE = "datasets: {d: {train: raw/train.csv, target: Kept, valid: 0.2}}\nexperiments:\n"
TREES = "dataset: d, framework: lightgbm, model: boosting"


@pytest.fixture
def table(study_directory):
    table = make_passenger_table(300)
    table.to_csv("raw/train.csv", index=False)
    return table


def read_metrics(name):
    return read_json(PATHS.get_results_directory(name) / "metrics.json")


def read_record(name):
    return read_json(PATHS.get_model_directory(name) / "record.json")


# Fixed cases: few rows may move against their hash, so about 3% of small random datasets exceed this bound.
@pytest.mark.parametrize("sizes", [(200, 2000), (500, 900, 1300), (2000, 1500, 1000, 600, 300)])
@pytest.mark.parametrize("fold_count", [2, 5, 10])
@pytest.mark.parametrize("seed", range(3))
def test_folds_are_stratified(sizes, fold_count, seed):
    labels = np.repeat(np.arange(len(sizes) + 1), [*sizes, 20])
    folds = assign_folds(
        assign_positional_keys(make_text_rows([f"row {n}" for n in range(len(labels))], labels)), fold_count, seed
    )
    counts = pd.crosstab(folds, labels).to_numpy()
    expected_counts = np.array([*sizes, 20]) / fold_count
    assert (np.abs(counts - expected_counts) < 2.5 * np.sqrt(expected_counts)).all()


@given(st.integers(0, 99))
def test_duplicates_and_groups_share_a_fold(seed):
    random = np.random.default_rng(seed)
    texts = random.integers(3000, size=300)
    groups = random.integers(100, size=300)
    rows = replace(make_text_rows(list(map(str, texts)), random.integers(3, size=300)), groups=groups)
    rows = assign_row_keys(rows, None, lambda: texts.astype(np.uint64), pd.Series(groups).astype(str))
    folds = pd.Series(assign_folds(rows, 4, seed))
    assert folds.groupby(texts).nunique().max() == folds.groupby(groups).nunique().max() == 1


@pytest.mark.slow
def test_out_of_fold_rows_are_unseen_by_their_member(table):
    Path("custom/mine.py").write_text(
        "class Remember:\n    def fit(self, table, labels):\n        self.fares = table['Fare'].tolist()\n"
        "    def transform(self, table):\n        return table\n"
    )
    run_stages(f"{TABLE}  e: {{{TREES}, folds: 3, transformer: 'mine:Remember'}}")
    saved = pd.read_csv("predictions/e.csv").merge(table, on="Ticket", validate="1:1")
    assert len(saved) == count_rows("train", "valid")
    assert (saved["actual"] == saved["Kept"]).all()
    assert (saved["actual"] == saved["predicted"]).mean() == pytest.approx(
        read_metrics("e")["valid"]["accuracy"], abs=1e-6
    )
    (predictor,) = Model("models/e").parts
    assert len(predictor.features) == 3
    for index, features in enumerate(predictor.features.values()):
        held_out = saved[saved["fold"] == index + 1]
        assert sorted(features.preprocessor.transformer.fares) == sorted(saved["Fare"].drop(held_out.index))
        logits = predictor._load_backend(index).predict(features.transform(held_out[table.columns]))[:, 1]
        probabilities = 1 / (1 + np.exp(-logits / predictor.members[index].temperature))
        assert probabilities == pytest.approx(held_out["True"], abs=1e-6)


@pytest.mark.slow
def test_folds_cannot_learn_noise(study_directory):
    random = np.random.default_rng(0)
    noise = pd.DataFrame(random.normal(size=(500, 20))).add_prefix("x").assign(Kept=random.normal(size=500))
    noise.to_csv("raw/train.csv", index=False)
    run_stages(f"{TABLE}  e: {{{TREES}, folds: 4, stopping: {{policy: classic, monitor: train_loss, max_steps: 200}}}}")
    assert read_metrics("e")["valid"]["r2"] < 0


@pytest.mark.slow
def test_folded_seeds_are_ranked_on_the_valid_split(table):
    run_stages(f"{TABLE}  folded: {{{TREES}, folds: 3, seeds: 2}}\n  plain: {{{TREES}}}")
    folded = read_metrics("folded")
    assert [(member["seed"], member["fold"]) for member in read_record("folded")["members"]] == [
        (n, n % 3 + 1) for n in range(6)
    ]
    assert (folded["seeds"], folded["folds"]) == (2, 3)
    assert len(Pairing.read(Path("results/folded/pairing.json")).metrics["accuracy"].seeds) == 2
    shared = pd.read_csv("predictions/folded.csv").merge(pd.read_csv("predictions/plain.csv")["Ticket"])
    accuracy = (shared["actual"] == shared["predicted"]).mean()
    assert folded["valid_split"]["accuracy"] == pytest.approx(accuracy, abs=1e-6)
    assert f"{accuracy:.2%}" in next(line for line in layout.REPORT.read_text().splitlines() if "| folded" in line)
    assert "valid split's rows alone" in layout.REPORT.read_text()


@pytest.mark.parametrize(
    "experiment",
    [
        f"{TREES}, stopping: {{give_back: false}}",
        f"{TREES}, folds: 3",
        "dataset: d, framework: torch, model: mlp, seeds: 2, stopping: {max_steps: 60}",
        "dataset: d, framework: tensorflow, model: mlp, training: {schedule: cosine}, "
        "stopping: {patience: 1, max_epochs: 9}",
    ],
)
@pytest.mark.slow
def test_refit_uses_all_rows_and_keeps_the_validation_score(table, experiment):
    run_stages(f"{TABLE}  once: {{{experiment}}}\n  again: {{{experiment}, refit: true}}")
    once = read_metrics("once")
    again = read_metrics("again")
    refits = read_record("again")["refits"]
    assert (again["valid"], again["valid_is_of"]) == (once["valid"], "the model before the refit")
    assert again["test"]["loss"] != once["test"]["loss"]
    assert again["test"]["accuracy"] > 0.7
    assert np.mean([member["epochs"] for member in refits]) == pytest.approx(once["best_epoch"], abs=0.01)
    assert sum(Model("models/again").task.counts) == refits[0]["rows"] == count_rows("train", "valid")
    assert len(list(Path("models/again").glob("weights*"))) == len(refits) == once.get("seeds", 1)
    assert all("earlier model" in file.read_text() for file in (layout.REPORT, layout.HTML_REPORT))


@pytest.mark.slow
def test_test_time_augmentation_is_stored_and_batch_independent(study_directory, framework):
    experiment = f"dataset: d, framework: {framework}, model: mlp, stopping: {{max_steps: 99}}, augment: {{zoom: 0.1}}"
    run_stages(
        "datasets: {d: {source: digits}}\n"
        f"experiments: {{a: {{{experiment}}}, b: {{{experiment}, test_augment: 3}}}}"
    )
    assert Path("models/a/weights-0.safetensors").read_bytes() == Path("models/b/weights-0.safetensors").read_bytes()
    assert 0 < abs(read_metrics("a")["valid"]["loss"] - read_metrics("b")["valid"]["loss"]) < 0.1
    images = Rows.load(PATHS.get_split_file("d", "valid")).inputs
    model = Model("models/b")
    assert model.predict_scores(images[5:7]) == pytest.approx(
        read_arrays(PATHS.get_predictions_file("b"))[0]["valid"][5:7], abs=1e-4
    )


def test_test_warps_are_opposite_pairs_and_follow_flip():
    first, second = Augment(shift=0.1).get_test_warps(2, (8, 8, 1))
    assert first[:, 2] == pytest.approx(-second[:, 2])
    assert first[:, :2] == pytest.approx(np.eye(2))
    assert [view[0, 0] for view in Augment(flip=True).get_test_warps(2, (8, 8, 1))] == [-1, 1]


@pytest.mark.parametrize(
    ("dataset", "keys", "message"),
    [
        ("group: Deck, test: 0.34, rows: null", "folds: 9", "too few"),
        ("seed: 0", "folds: 1", "greater than or equal to 2"),
        ("seed: 0", "folds: 10, seeds: 11", "110 members"),
        ("seed: 0", "test_augment: 2", "for images"),
    ],
)
def test_invalid_fold_settings_are_refused(table, dataset, keys, message):
    with pytest.raises(StopwellError, match=message):
        run_stages(f"{TABLE.replace('valid: 0.2', f'valid: 0.5, {dataset}')}  e: {{{TREES}, {keys}}}")
