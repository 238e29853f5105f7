"""A forecast runs through the whole pipeline, and its stored model forecasts from old or newer history."""

import io
from contextlib import chdir
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import yaml

from helpers import generate_params, parse_dataset_settings, run_cli, run_experiment, run_stages
from panels import DAY_COUNT, HORIZON, KEY, make_panel, split_panel
from stopwell import Model, StopwellError, Study
from stopwell.core.files import read_json
from stopwell.features.encoders.hub import resolve_revision
from stopwell.features.encoders.settings import Encoder

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("forecasts")]

KNOWN, LATER = split_panel(make_panel(DAY_COUNT + 2 * HORIZON))
TRAIN, TEST = split_panel(KNOWN)
TINY_FORECASTER = "amazon/chronos-bolt-tiny"


@pytest.fixture(scope="module")
def finished_study(tmp_path_factory):
    directory = tmp_path_factory.mktemp("forecast")
    (directory / "raw").mkdir()
    with chdir(directory), mock.patch("stopwell.models.frameworks.is_installed", lambda name: name != "chronos"):
        params = generate_params(directory, TRAIN, "--target", "Sales", test=TEST)
        linear = "\nexperiments:\n  linear: {dataset: d, model: linear, folds: 3, stopping: {max_steps: 2}}\n"
        run_stages(params.replace("    seeds: 3\n", "").replace("\nexperiments:\n", linear))
    return directory


@pytest.fixture
def study(finished_study, monkeypatch):
    monkeypatch.chdir(finished_study)


def get_test_metrics(name):
    return read_json(Path(f"results/{name}/metrics.json"))["test"]


def test_every_family_beats_seasonal_naive(study):
    naive_error = np.abs(split_panel(TRAIN)[1]["Sales"].to_numpy() - TEST["Sales"]).mean()
    assert get_test_metrics("seasonal-naive")["mae"] == pytest.approx(naive_error, rel=1e-4)
    assert get_test_metrics("seasonal-naive")["wape"] == pytest.approx(naive_error / TEST["Sales"].mean(), rel=1e-4)
    for name in ("boosting", "mlp", "linear", "blend"):
        assert get_test_metrics(name)["mae"] < 0.7 * naive_error, name


def test_submission_and_predict_name_each_row_by_its_series_and_time(study):
    submission = pd.read_csv("submissions/blend.csv", parse_dates=["Date"])
    assert submission[KEY].to_numpy().tolist() == TEST[KEY].to_numpy().tolist()
    printed = pd.read_csv(io.StringIO(run_cli("predict", "blend", "raw/test.csv")), parse_dates=["Date"])
    pd.testing.assert_frame_equal(printed, submission)


def test_forecast_of_a_row_depends_on_no_other_row_nor_on_its_label(study):
    model = Model("blends/blend")
    assert model.predict(TEST[10:11].assign(Sales=1e6)) == pytest.approx(model.predict(TEST)[10:11])
    assert model.drift(TEST) == []


def test_rows_beyond_the_horizon_need_newer_history(study):
    with pytest.raises(StopwellError, match=r"14 steps after the history, which ends at 2024-03-22.*`history`"):
        Model("blends/blend").predict(LATER)
    LATER.to_csv("later.csv", index=False)
    TEST[[*KEY, "Sales"]].to_csv("history.csv", index=False)
    printed = run_cli("predict", "seasonal-naive", "later.csv", "--history", "history.csv")
    assert pd.read_csv(io.StringIO(printed))["Sales"].to_numpy() == pytest.approx(TEST["Sales"].to_numpy())

    model = Model("models/mlp")
    model.extend_history(TEST)
    forecasts = model.predict(LATER)
    assert np.abs(forecasts - LATER["Sales"]).sum() < 0.1 * LATER["Sales"].sum()
    model.extend_history(TEST.assign(Sales=3 * TEST["Sales"]))
    assert model.predict(LATER).sum() > 1.5 * forecasts.sum()
    with pytest.raises(StopwellError, match="none of the model's series"):
        model.extend_history(TEST.assign(Shop=TEST["Shop"] + 10))
    with mock.patch("stopwell.api.study.is_study"):
        assert Study().predict(LATER, model="mlp", history=TEST).to_numpy() == pytest.approx(forecasts)


def test_score_and_explain_take_a_forecast(study):
    assert "wape" in run_cli("score", "blend", "seasonal-naive", "raw/test.csv")
    assert "Promo" in run_cli("explain", "boosting")


def test_report_has_the_gain_and_the_charts(study):
    assert "of the mae of seasonal naive" in Path("report.md").read_text()
    page = Path("report.html").read_text()
    assert [page.count(f'aria-label="{title}') for title in ("Total", "Largest:", "Largest error:")] == [1, 2, 2]
    assert len(read_json(Path("results/blend/pairing.json"))["metrics"]["mae"]["seeds"][0]["fold_influences"]) == 3


def test_mase_scales_each_series_and_leaves_the_other_metrics(study_directory):
    options = ["--target", "Sales", "--metric", "mase", "--series", "Shop", "Item", "--horizon", 7, "--seasons", 7]
    params = generate_params(study_directory, TRAIN, *options, "--quick", test=TEST)
    assert parse_dataset_settings(params)["time"] == "Date"
    submission, metrics = run_experiment(params, "model: seasonal-naive")
    errors = np.abs(submission["Sales"].to_numpy() - TEST["Sales"])
    scales = TRAIN.groupby(KEY[:2], sort=False)["Sales"].agg(lambda sales: sales.diff(7).abs().mean())
    assert metrics["test"]["mase"] == pytest.approx((errors / scales.to_numpy().repeat(HORIZON)).mean(), rel=1e-4)
    assert metrics["test"]["mae"] == pytest.approx(errors.mean(), rel=1e-4)


def test_chronos_forecasts_from_its_stored_files(study_directory, monkeypatch):
    try:
        revision, _ = resolve_revision(Encoder(name=TINY_FORECASTER))
    except StopwellError as error:
        pytest.skip(str(error))
    params = generate_params(study_directory, TRAIN, "--target", "Sales", "--quick", test=TEST)
    network = f"{{name: {TINY_FORECASTER}, revision: {revision}, context: 56}}"
    submission, metrics = run_experiment(params, f"model: chronos, network: {network}")
    assert metrics["valid"]["wape"] < 0.3
    monkeypatch.delattr("stopwell.models.backends.chronos.fetch_encoder")
    assert Model("models/e").predict(TEST) == pytest.approx(submission["Sales"].to_numpy(), rel=1e-4)


def test_short_time_limit_keeps_the_baseline_beside_one_trained_model(study_directory):
    with mock.patch("stopwell.models.frameworks.is_installed", lambda name: name != "chronos"):
        params = generate_params(study_directory, TRAIN, "--target", "Sales", "--time-limit", "10", test=TEST)
    assert list(yaml.safe_load(params)["experiments"]) == ["boosting", "seasonal-naive"]
