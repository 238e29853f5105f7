"""What `init` writes for a table, and the encodings and folds that its experiments use."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ruamel.yaml import YAML

from helpers import generate_params, load_splits, make_passenger_table, run_experiment, run_stages
from stopwell import Model
from stopwell.core.files import read_json
from stopwell.data.rows import Rows
from stopwell.data.splitting.folds import assign_folds, get_training_mask
from stopwell.features.factory import fit_features
from stopwell.features.settings import FeatureConfig
from stopwell.records.schema import Schema
from stopwell.scaffold.portfolio import PortfolioOptions, build_portfolio
from stopwell.training.settings import Experiment


@pytest.mark.slow
def test_table_portfolio_blends_four_cross_validated_experiments(study_directory):
    table = make_passenger_table(400).assign(Kept=lambda rows: (rows["Fare"] > 50) ^ rows["Alone"])
    params_text = generate_params(study_directory, table, "--target", "Kept")
    params = YAML(typ="safe").load(params_text)
    assert params["blends"]["blend"]["of"] == ["boosting", "mlp", "random-boosting", "linear"]
    assert {experiment["folds"] for experiment in params["experiments"].values()} == {5}
    run_stages(params_text.replace("folds: 5", "folds: 2"))
    metrics = read_json(Path("results/blend/metrics.json"))
    assert metrics["weights"]["linear"] == 0
    assert metrics["test"]["accuracy"] > 0.93
    weighted_names = [name for name, weight in metrics["weights"].items() if weight]
    assert [part.record.experiment for part in Model("blends/blend").parts] == weighted_names
    assert not Path("blends/blend/parts/linear").exists()


def list_fold_counts(experiments):
    return [(name, experiment.get("folds")) for name, experiment in experiments.items()]


def test_quick_portfolio_has_two_experiments_without_folds(study_directory):
    params_text = generate_params(study_directory, make_passenger_table(200), "--target", "Kept", "--quick")
    params = YAML(typ="safe").load(params_text)
    assert list_fold_counts(params["experiments"]) == [("boosting", None), ("mlp", None)]
    assert "blends" not in params


def test_large_table_has_two_experiments_without_folds():
    splits = {name: rows.take(np.resize(np.arange(len(rows)), 500_000)) for name, rows in load_splits("iris").items()}
    portfolio = build_portfolio(splits, PortfolioOptions())
    assert list_fold_counts(portfolio.experiments) == [("boosting", None), ("mlp", None)]


@settings(max_examples=25)
@given(st.integers(0, 999), st.integers(2, 4), st.integers(5, 150))
def test_expanding_window_folds_train_only_on_earlier_rows(seed, fold_count, valid_count):
    random = np.random.default_rng(seed)
    times = np.append(random.integers(50, size=200 - valid_count), random.integers(50, 99, size=valid_count))
    rows = Rows(
        Schema("regression"),
        pd.DataFrame(index=range(200)),
        random.normal(size=200),
        times=times,
        split_keys=np.arange(200),
    )
    folds = assign_folds(rows, fold_count, 0, valid_count)
    assert (folds[-valid_count:] >= 0).all()
    for fold in range(fold_count):
        assert times[get_training_mask(rows, folds, fold)].max() < times[folds == fold].min()


@pytest.mark.slow
def test_time_split_uses_expanding_window_folds_and_a_refit(study_directory):
    params = generate_params(study_directory, make_passenger_table(400), "--target", "Kept", "--time", "Booked")
    assert "folds: 3" in params
    datasets_section = params.partition("\nexperiments:")[0]
    run_stages(f"""{datasets_section}
experiments:
  a: {{dataset: d, model: linear, folds: 3}}
  b: {{dataset: d, model: boosting, folds: 2, stopping: {{max_steps: 40}}}}
blends: {{both: {{dataset: d, of: [a, b]}}}}""")
    scored = pd.read_csv("predictions/a.csv")
    assert len(scored) == pytest.approx(160, abs=8)
    assert set(scored["fold"]) == {1, 2, 3}
    assert len(pd.read_csv("blends/both.csv")) == len(scored)
    assert Model("models/a").record.refits[0].rows == pytest.approx(320, abs=8)


def make_shop_table(effect_size):
    random = np.random.default_rng(0)
    shop_ids = random.integers(1500, size=6000)
    return pd.DataFrame(
        {
            "shop": [f"s{shop_id}" for shop_id in shop_ids],
            "target": (effect_size * random.normal(size=1500)[shop_ids] + random.normal(size=6000)).round(3),
        }
    )


@pytest.mark.slow
def test_target_encoding_improves_boosting_on_many_categories(study_directory):
    params = generate_params(study_directory, make_shop_table(2).assign(x=np.arange(6000) % 997), "--quick")
    _, baseline = run_experiment(params, "model: boosting, table: {statistics: null}")
    _, encoded = run_experiment(params, "model: boosting, table: {statistics: 20}")
    assert encoded["test"]["rmse"] < 0.9 * baseline["test"]["rmse"]


def test_target_encoding_does_not_leak_training_labels():
    table = make_shop_table(0)
    rows = Rows(Schema("regression", {"shop": "category"}, metric="rmse"), table[["shop"]], table["target"].to_numpy())
    features, inputs = fit_features(rows, FeatureConfig(table={"statistics": 20}, for_trees=True))
    training_correlation = np.corrcoef(inputs.dense[:, 1], rows.labels)[0, 1]
    inference_correlation = np.corrcoef(features.transform(rows.inputs).dense[:, 1], rows.labels)[0, 1]
    assert abs(training_correlation) < 0.05
    assert inference_correlation > 0.3


@pytest.mark.slow
@pytest.mark.parametrize("model", ["boosting", "linear"])
def test_date_difference_is_a_feature(study_directory, model):
    random = np.random.default_rng(0)
    sent = pd.Timestamp("2015-01-01") + pd.to_timedelta(random.integers(3000, size=500), "D")
    days = random.integers(20, size=500)
    table = pd.DataFrame(
        {"sent": sent, "delivered": sent + pd.to_timedelta(days, "D"), "target": (days > 9).astype(int)}
    )
    params = generate_params(study_directory, table, "--quick")
    _, baseline = run_experiment(params, f"model: {model}, table: {{dates: false}}")
    _, with_dates = run_experiment(params, f"model: {model}, table: {{dates: true}}")
    assert with_dates["test"]["accuracy"] > max(0.95, baseline["test"]["accuracy"])


def test_dropout_list_sets_the_mlp_depth():
    experiment = Experiment(dataset="iris", model="mlp", network={"dropout": [0.1, 0.2]})
    assert len(experiment.resolve_defaults(load_splits("iris")["train"]).network.hidden) == 2
