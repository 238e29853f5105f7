"""Integers that are read as categories, and features that are derived from several columns."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import PATHS, generate_params, make_passenger_table, run_experiment, run_stages
from stopwell.core.files import read_arrays
from stopwell.data.columns import infer_column_type, parse_table
from stopwell.data.parsing import ValueFormat
from stopwell.data.rows import Rows
from stopwell.features import supervision as supervision_module
from stopwell.features.base import FEATURES_FILE
from stopwell.features.derived.base import ColumnRanking, PointSpace, Sources
from stopwell.features.derived.features import DERIVATIONS, MAX_FEATURE_COUNT
from stopwell.features.factory import fit_features, load_features
from stopwell.features.settings import FeatureConfig
from stopwell.features.supervision import Supervision
from stopwell.features.target_encoding import FOLD_COUNT
from stopwell.records.schema import Schema
from stopwell.scaffold.portfolio import SPARE_TIME_EXPERIMENTS, PortfolioOptions, build_portfolio, list_extensions
from stopwell.training.settings import Experiment

ALL_KINDS = list(DERIVATIONS)


def make_rows(table, labels, **arrays):
    columns = {name: "number" if column.dtype.kind in "fi" else "category" for name, column in table.items()}
    inputs = table.astype({name: float for name, type_name in columns.items() if type_name == "number"})
    return Rows(Schema("regression", columns, metric="rmse"), inputs, np.asarray(labels, float), **arrays)


def fit_table(rows, for_trees=True, **table_settings):
    return fit_features(rows, FeatureConfig(table=table_settings, for_trees=for_trees))


def compute_correlations(matrix, target):
    return pd.DataFrame(matrix.dense).corrwith(pd.Series(target)).abs().fillna(0).to_numpy()


def make_mixed_table(row_count, seed=0):
    random = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "shop": [f"s{index}" for index in random.integers(30, size=row_count)],
            "product": random.integers(25, size=row_count),
            "x": random.uniform(1, 3, row_count),
            "y": random.uniform(1, 3, row_count),
        }
    )


def make_code_table(row_count=2000):
    """Return a code with an effect for each value, an integer with a smooth effect, and one with none."""
    random = np.random.default_rng(0)
    codes = random.integers(400, size=row_count)
    table = pd.DataFrame(
        {"code": 7 * codes + 100, "age": random.integers(90, size=row_count), "noise": random.permutation(codes)}
    )
    target = 2 * random.normal(size=400)[codes] + np.sin(table["age"] / 15) + random.normal(size=row_count)
    return table, target


@pytest.mark.parametrize("for_trees", [True, False])
def test_only_integer_codes_are_target_encoded_and_stay_numbers(for_trees):
    features, inputs = fit_table(make_rows(*make_code_table()), for_trees, integer_categories=True, statistics=20)
    assert [encoder.column for encoder in features.preprocessor.target_encoders] == ["code"]
    assert not features.preprocessor.categories
    assert inputs.dense.shape[1] == 4


def test_integer_codes_without_target_encoding_are_category_codes():
    rows = make_rows(*make_code_table())
    features, _ = fit_table(rows, integer_categories=True)
    assert features.categorical_indices == [0]
    assert features.source_columns == [("code",), ("code",), ("age",), ("noise",)]
    code = int(features.preprocessor.categories["code"][0])
    new_rows = pd.DataFrame({"code": [str(code), f"{code}.0", "5", ""], "age": 1, "noise": 1})
    assert features.transform(new_rows).dense[:, 0].tolist() == [1, 1, 0, 0]


@settings(max_examples=20, derandomize=True)
@given(st.integers(0, 999), st.integers(25, 500), st.floats(0, 3))
def test_integers_with_a_smooth_effect_are_not_categories(seed, value_count, slope):
    random = np.random.default_rng(seed)
    values = random.integers(value_count, size=1500)
    rows = make_rows(pd.DataFrame({"count": values}), slope * values / value_count + random.normal(size=1500))
    assert not fit_table(rows, integer_categories=True)[0].preprocessor.categories


def test_integers_that_identify_the_groups_are_not_categories():
    table, target = make_code_table()
    rows = make_rows(table, target, split_keys=table["code"].to_numpy())
    assert "code" not in fit_table(rows, integer_categories=True)[0].preprocessor.categories


def make_sources(random, row_count):
    columns = [random.integers(6, size=row_count).astype(float) for _ in range(2)]
    columns += [random.normal(size=row_count) for _ in range(2)]
    ranking = ColumnRanking(discrete=[0, 1], numeric=[2, 3], split_counts=np.array([1.0, 2, 3, 4]))
    space = PointSpace.fit(columns, 1, ranking.split_counts)
    return Sources(columns, space.transform(columns)), ranking, space


@pytest.mark.parametrize("kind", ALL_KINDS)
@settings(max_examples=5, derandomize=True, deadline=None)
@given(seed=st.integers(0, 999), fold=st.integers(0, FOLD_COUNT - 1))
def test_training_features_are_independent_of_the_labels_of_their_fold(kind, seed, fold):
    random = np.random.default_rng(seed)
    sources, ranking, space = make_sources(random, 120)
    folds = np.arange(120) % FOLD_COUNT
    supervision = Supervision(random.normal(size=(120, 2)), random.uniform(0.5, 2, 120), folds, np.arange(120))
    is_held_out = folds == fold
    relabeled = replace(supervision, targets=supervision.targets + random.normal(size=(120, 2)) * is_held_out[:, None])
    candidates = DERIVATIONS[kind].list_candidates(sources, ranking, space)
    assert candidates
    for candidate in candidates:
        _, expected = candidate(sources, supervision)
        _, actual = candidate(sources, relabeled)
        np.testing.assert_array_equal(actual[is_held_out], expected[is_held_out])


def test_duplicated_rows_of_one_group_do_not_leak_their_label():
    groups = np.arange(1500) // 3
    table = make_mixed_table(500).iloc[groups].reset_index(drop=True)
    rows = make_rows(table, np.random.default_rng(1).normal(size=500)[groups], split_keys=groups)
    features, inputs = fit_table(rows, derived=ALL_KINDS)
    assert compute_correlations(inputs, rows.labels).max() < 0.2
    assert compute_correlations(features.transform(rows.inputs), rows.labels).max() > 0.6


def test_rows_with_times_get_consecutive_folds():
    rows = make_rows(make_mixed_table(80), np.arange(80), times=np.arange(80)[::-1] // 2)
    folds = Supervision.from_rows(rows, rows.task.fit(rows.labels)).folds
    assert folds.tolist() == np.repeat(np.arange(FOLD_COUNT), 10)[::-1].tolist()


def compute_planted_signal(kind, table):
    shops = table["shop"].str[1:].astype(int)
    if kind == "crosses":
        return np.random.default_rng(2).normal(size=(30, 25))[shops, table["product"]]
    signals = {
        "aggregates": table["x"] - shops % 7,
        "arithmetic": np.sign(table["x"] - table["y"]) + table["x"] - table["y"],
        "linear": table["x"] + table["y"] - table["product"] / 12,
        "kernel": np.sin(2 * table["x"] + 2 * table["y"]),
        "neighbors": np.sin(5 * table["x"] + 5 * table["y"]),
    }
    return signals[kind].to_numpy()


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_each_kind_finds_its_planted_signal_in_new_rows(kind):
    table = make_mixed_table(3500)
    if kind == "aggregates":
        table["x"] += table["shop"].str[1:].astype(int) % 7
    signal = compute_planted_signal(kind, table)
    features, _ = fit_table(make_rows(table[:3000], signal[:3000]), derived=[kind])
    correlations = compute_correlations(features.transform(table[3000:]), signal[3000:])
    width = features.preprocessor.derived.width
    assert correlations[-width:].max() > max(0.85, correlations[:-width].max() + 0.1)


@pytest.mark.parametrize("for_trees", [True, False])
def test_stored_features_encode_each_row_as_in_a_batch(tmp_path, for_trees):
    table = make_mixed_table(800)
    target = sum(compute_planted_signal(kind, table) for kind in ("crosses", "linear", "neighbors"))
    features, _ = fit_table(make_rows(table, target), for_trees, derived=ALL_KINDS, statistics=20)
    (tmp_path / FEATURES_FILE).write_bytes(features.serialize()[FEATURES_FILE])
    loaded = load_features(tmp_path)
    new_rows = pd.DataFrame(
        {
            "shop": ["s1", "unseen", None, "s2"],
            "product": [3, 99, np.nan, -0.0],
            "x": [2, 1e300, np.nan, 0],
            "y": [1.5, 1e300, np.nan, 0],
        }
    )
    expected = features.transform(new_rows).dense
    actual = np.vstack([loaded.transform(new_rows[index : index + 1]).dense for index in range(4)])
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-6)
    assert not np.isinf(expected).any()


def test_search_is_bounded_for_a_wide_table():
    inputs = np.random.default_rng(0).integers(30, size=(700, 150))
    rows = make_rows(pd.DataFrame(inputs).add_prefix("x"), inputs.sum(axis=1))
    features, matrix = fit_table(rows, derived=ALL_KINDS)
    assert matrix.dense.shape[1] == len(features.source_columns) == 150 + MAX_FEATURE_COUNT


def test_features_selected_on_a_sample_are_fitted_on_all_rows(monkeypatch):
    monkeypatch.setattr(supervision_module, "MAX_SAMPLE_ROWS", 400)
    table = make_mixed_table(1200)
    features, inputs = fit_table(make_rows(table, table["x"] + table["product"] % 2), derived=ALL_KINDS)
    crosses = [
        selection.derivation for selection in features.preprocessor.derived.selections if selection.kind == "crosses"
    ]
    assert {cross.statistics[:, -1].sum() for cross in crosses} == {1200}
    assert len(inputs) == 1200


def test_rows_without_weight_do_not_change_the_features_through_their_labels():
    table = make_mixed_table(600)
    weights = (np.arange(600) % 3 > 0).astype(float)
    target = compute_planted_signal("neighbors", table)
    shuffled = target.copy()
    shuffled[::3] = target[::3][::-1]
    expected, actual = (
        fit_table(make_rows(table, labels, weights=weights), derived=ALL_KINDS)[1].dense
        for labels in (target, shuffled)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize(("row_count", "is_constant"), [(10, False), (200, True)])
def test_no_feature_is_derived_without_evidence(row_count, is_constant):
    table = make_mixed_table(row_count)
    features, inputs = fit_table(make_rows(table, np.ones(row_count) if is_constant else table["x"]), derived=ALL_KINDS)
    assert features.preprocessor.derived is None
    assert inputs.dense.shape[1] == 4


@pytest.mark.parametrize(
    ("row_count", "columns", "expected"),
    [(1000, ["shop", "x"], True), (999, ["shop", "x"], False), (1000, ["x"], False)],
)
def test_portfolio_derives_features_given_enough_rows_and_columns(row_count, columns, expected):
    rows = make_rows(make_mixed_table(row_count)[columns], np.arange(row_count))
    splits = {"train": rows.take(np.arange(800)), "valid": rows.take(np.arange(800, row_count))}
    portfolio = build_portfolio(splits, PortfolioOptions(allow_folds=False))
    assert ("derived-mlp" in portfolio.experiments) == expected
    kinds = {kind for entry in portfolio.experiments.values() for kind in entry.get("table", {}).get("derived", [])}
    assert not kinds & {"kernel", "neighbors"}, "these store training rows in the model"


def test_spare_time_goes_to_more_folds_and_then_to_more_experiments():
    rows = make_rows(make_mixed_table(1000)[["shop", "x"]], np.arange(1000))
    rows = replace(rows, split_keys=np.arange(1000, dtype=np.uint64))
    splits = {"train": rows.take(np.arange(800)), "valid": rows.take(np.arange(800, 1000))}
    portfolio = build_portfolio(splits, PortfolioOptions())
    first, *_, last = list_extensions(splits, PortfolioOptions(), portfolio)
    assert list(first.experiments) == list(portfolio.experiments)
    assert list(last.experiments) == [*portfolio.experiments, *SPARE_TIME_EXPERIMENTS]
    assert {Experiment(dataset="d", **settings).folds for settings in last.experiments.values()} == {10}
    assert "over 10 folds" in last.findings[1]
    quick_options = PortfolioOptions(quick=True)
    assert not list_extensions(splits, quick_options, build_portfolio(splits, quick_options))


@pytest.mark.slow
def test_integer_categories_and_crosses_improve_boosting(study_directory):
    table, target = make_code_table(3000)
    table["region"] = np.arange(3000) % 3
    interaction = 2 * np.random.default_rng(1).normal(size=(90, 3))[table["age"], table["region"]]
    params = generate_params(study_directory, table.assign(target=(target + interaction).round(3)), "--quick")
    common = "model: boosting, training: {learning_rate: 0.2}, stopping: {max_steps: 40}"
    _, numbers = run_experiment(params, f"{common}, table: {{integer_categories: false}}")
    _, categories = run_experiment(params, common)
    _, crosses = run_experiment(params, f"{common}, table: {{derived: [crosses]}}")
    assert categories["test"]["rmse"] < 0.9 * numbers["test"]["rmse"]
    assert crosses["test"]["rmse"] < 0.95 * categories["test"]["rmse"]


def test_source_columns_name_every_value_of_each_column_type():
    table = make_passenger_table(300).assign(Left=lambda rows: rows["Booked"].to_numpy()[::-1], Time="10:30")
    table.loc[::2, "Time"] = "23:15"
    types = {name: infer_column_type(column, ValueFormat()).value for name, column in table.items()}
    inputs = parse_table(table, types, ValueFormat())
    features, matrix = fit_table(
        Rows(Schema("regression", types, metric="rmse"), inputs, table["Fare"].to_numpy()), dates=True, statistics=2
    )
    sources = features.source_columns
    assert len(sources) == matrix.dense.shape[1]
    assert ("Booked", "Left") in sources
    np.testing.assert_allclose(matrix.dense[:, sources.index(("Fare",))], table["Fare"], rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "target_keys",
    [
        "target: Deck",
        "target: [Fare, Age]",  # `Age` has missing labels
        "target: [Kept, Alone]",
        "target: Grade, task: ordinal",
        "target: Grade, task: counts",
    ],
)
def test_each_task_trains_and_predicts_with_derived_features(study_directory, target_keys):
    table = make_passenger_table(200)
    table.assign(Grade=(table["Fare"] // 20 + table["Alone"]).astype(int)).to_csv("raw/t.csv", index=False)
    run_stages(
        f"datasets: {{d: {{train: raw/t.csv, {target_keys}}}}}\n"
        "experiments: {e: {dataset: d, model: linear, stopping: {max_steps: 2}, "
        f"table: {{derived: {ALL_KINDS}}}}}}}"
    )
    assert load_features(PATHS.get_model_directory("e")).preprocessor.derived.width > 0
    assert np.isfinite(read_arrays(PATHS.get_predictions_file("e"))[0]["test"]).all()


@pytest.mark.slow
def test_neighbors_of_mostly_zero_points_are_found_while_subnormals_are_flushed():
    import torch

    points = np.zeros((200, 2))
    points[:40] = np.random.default_rng(0).random((40, 2))
    neighbors = DERIVATIONS["neighbors"](np.ones(2), points, np.ones((200, 1)), np.ones(200))
    torch.set_flush_denormal(True)
    try:
        assert neighbors.transform(Sources([], points[-1:])).tolist() == [[1, 1, 0]]
    finally:
        torch.set_flush_denormal(False)
