"""`time_limit` divides a study's time, ends with a submission, and leaves DVC nothing to repeat."""

import heapq
import math
import time
from pathlib import Path
from unittest import mock

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ruamel.yaml import YAML

from helpers import PATHS, init_study, load_splits, make_passenger_table, run_stages
from stopwell import Model, StopwellError
from stopwell.core.files import read_json
from stopwell.records.run import Record, list_trained_names
from stopwell.scaffold.duration import estimate_study_seconds, has_time_for_derived_features, reduce_portfolio
from stopwell.scaffold.params_generator import infer_params
from stopwell.scaffold.portfolio import BOOSTING, DERIVED_FEATURE_EXPERIMENTS, LINEAR, MLP, PRETRAINED, Portfolio
from stopwell.stages import train
from stopwell.study import costs, schedule
from stopwell.study.allocation import Demand, allocate_time
from stopwell.study.clock import START_TIME_VARIABLE, get_start_time
from stopwell.study.params import load_study
from stopwell.study.revisions import Revision
from stopwell.training import run
from stopwell.training.checkpoints import Checkpoints
from stopwell.training.data import TrainingData
from stopwell.training.deadlines import JobDeadlines, TimeShare
from stopwell.training.members import Job, train_member
from stopwell.training.settings import Experiment
from stopwell.training.workers.base import Workers

DATASET = "datasets: {d: {train: raw/train.csv, target: Kept}}\n"
EXPERIMENTS = """\
experiments:
  linear: {dataset: d, model: linear}
  trees: {dataset: d, model: boosting, folds: 2, refit: true}
blends: {b: {dataset: d, of: [linear, trees]}}
"""
OUTPUTS = ("models/*/*", "results/*/*", "submissions/*", "submission.csv")
SLOW_TRANSFORMER = """\
import time
from sklearn.base import BaseEstimator, TransformerMixin

class Slow(TransformerMixin, BaseEstimator):
    def fit(self, rows, labels=None):
        time.sleep(600)

    def transform(self, rows):
        return rows
"""
SECONDS = st.floats(0.01, 100)
DEMANDS = st.builds(Demand, SECONDS, SECONDS, st.floats(0, 2), st.just(0.0) | SECONDS)


@pytest.fixture(autouse=True)
def reference_speed(monkeypatch):
    """The estimates of the reference machine, whatever the load on this one."""
    monkeypatch.setattr(costs, "measure_slowdown", lambda: 1.0)


@pytest.fixture
def table(study_directory):
    make_passenger_table(200).to_csv("raw/train.csv", index=False)


def read_outputs():
    return {path: path.read_bytes() for pattern in OUTPUTS for path in Path().glob(pattern)}


@given(st.lists(DEMANDS, min_size=1, max_size=6), st.floats(0, 1000), st.randoms())
def test_experiments_that_use_all_their_time_stay_within_the_available_time(demand_list, available_seconds, random):
    demands = {str(index): demand for index, demand in enumerate(demand_list)}
    for name in random.sample(list(demands), len(demands)):
        if allocation := allocate_time(name, demands, available_seconds):
            assert 0 < allocation.seconds <= allocation.timeout_seconds + 1e-9
            available_seconds -= allocation.timeout_seconds + demands[name].overhead_seconds
        del demands[name]
    assert available_seconds > -1e-6


def test_expensive_experiment_listed_first_leaves_the_time_to_the_cheap_one():
    demands = {"cheap": Demand(10, 1), "expensive": Demand(100, 1)}
    assert allocate_time("expensive", demands, 20) is None
    assert allocate_time("cheap", demands, 20).seconds == 19


def test_first_experiment_is_not_cut_short_for_the_sake_of_later_ones():
    demands = {"first": Demand(4, 1), "second": Demand(10, 1)}
    assert allocate_time("first", demands, 16).seconds == 12
    demands["second"] = Demand(20, 1, is_required=True)
    assert allocate_time("first", demands, 16).seconds == 9


def test_last_experiment_is_tried_despite_a_large_estimate():
    assert allocate_time("last", {"last": Demand(1000, 1, embedding_seconds=1000)}, 11) == (10, 10)


@pytest.mark.parametrize("value", ["soon", "nan"])
def test_start_time_comes_from_the_caller_and_must_be_a_number(monkeypatch, value):
    monkeypatch.setenv(START_TIME_VARIABLE, "12.5")
    assert get_start_time() == 12.5
    monkeypatch.setenv(START_TIME_VARIABLE, value)
    with pytest.raises(StopwellError, match=START_TIME_VARIABLE):
        get_start_time()


def test_required_experiment_is_neither_skipped_nor_killed():
    assert allocate_time("only", {"only": Demand(10, 1, is_required=True)}, -5) == (0, math.inf)


@given(st.integers(1, 12), st.integers(0, 3), st.integers(1, 4), st.randoms())
def test_members_and_refits_all_get_time_and_end_by_the_deadline(member_count, refit_count, worker_count, random):
    deadlines = JobDeadlines(TimeShare(100, deadline=100), member_count, refit_count, worker_count)
    free_times = [0.0]
    for indices in (range(member_count), range(member_count, member_count + refit_count)):
        free_times = [max(free_times)] * worker_count
        for index in indices:
            now = heapq.heappop(free_times)
            with mock.patch("time.time", return_value=now):
                deadline = deadlines.start_job(index, is_refit=index >= member_count)
            assert deadline - now > 2
            heapq.heappush(free_times, now + (deadline - now) * random.choice([0.3, 1]))
    assert max(free_times) <= 100 + 1e-9


def test_measured_prediction_time_is_reserved():
    deadlines = JobDeadlines(TimeShare(100, time.time() + 100, test_row_count=1000), 2, 0, 1)
    deadlines.remove_job(0)
    deadlines.record_prediction_speed(0.02)
    assert deadlines.start_job(1, is_refit=False) - time.time() == pytest.approx(60, abs=1)


def create_iris_data():
    return TrainingData([load_splits("iris")[name] for name in ("train", "valid")])


def test_member_cools_down_before_its_deadline():
    experiment = Experiment(dataset="iris", model="boosting", stopping={"min_epochs": 10**6})
    clock = mock.Mock(side_effect=(index / 1000 for index in range(10**6)))
    with (
        mock.patch("stopwell.stopping.stopper.monotonic", clock),
        mock.patch("time.time", return_value=0),
        # A backend call of one step makes the number of clock readings independent of the machine.
        mock.patch("stopwell.training.loop.SECONDS_PER_CALL", 0),
    ):
        member = train_member(create_iris_data(), experiment, Job(0, 0, deadline=1), None, print).member
    assert member.is_cut_short
    assert member.outcome.stop_reason == "time_limit"
    assert member.outcome.cooldown.start_step / member.outcome.stopped_step == pytest.approx(5 / 6, abs=0.05)
    assert member.curve[-1]["learning_rate"] < 0.1 * member.curve[0]["learning_rate"]


@pytest.mark.parametrize(("second_limit", "expected_indices"), [(10, [1]), (20, [0, 1])])
def test_interrupted_run_keeps_cut_members_only_under_the_same_limit(
    study_directory, monkeypatch, second_limit, expected_indices
):
    experiment = Experiment(dataset="iris", model="boosting", seeds=2)

    monkeypatch.setattr("stopwell.training.members.MIN_MEMBER_SECONDS", 1e-6)

    def run_experiment(time_limit, observer):
        with Checkpoints("e", "key", PATHS, time_limit) as checkpoints:
            run.train_experiment(
                experiment, Workers(create_iris_data()), observer, checkpoints, TimeShare(time_limit, deadline=0)
            )

    interrupting_observer = run.Observer()
    interrupting_observer.on_member_end = mock.Mock(side_effect=KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        run_experiment(10, interrupting_observer)
    with mock.patch.object(run, "train_member", wraps=train_member) as spy:
        run_experiment(second_limit, run.Observer())
    assert [call.args[2].index for call in spy.call_args_list] == expected_indices


@pytest.mark.slow
def test_expired_limit_submits_the_cheapest_strong_experiment_and_a_higher_one_matches_no_limit(table, monkeypatch):
    monkeypatch.setattr("stopwell.training.members.MIN_MEMBER_SECONDS", 1e-6)
    run_stages("time_limit: 0.01\n" + DATASET + EXPERIMENTS)
    assert len(pd.read_csv("submission.csv")) == read_json(PATHS.get_summary_file("d"))["test"]["rows"]
    assert Revision.from_directory(Path()).skipped_names == ["linear"]
    assert list_trained_names(PATHS) == ["b", "trees"]
    assert Record.load(Path("blends/b")).weights == {"trees": 1}
    with pytest.raises(StopwellError, match="linear was skipped, because `time_limit`"):
        Model("models/linear")
    report = Path("report.md").read_text()
    assert "The time limit left too little time for linear. Raise `time_limit`" in report
    assert "The time limit cut short the training of trees (" in report
    assert "The time limit left no time to explain" in Path("report.html").read_text()

    # Without a timeout, the work stays in this process.
    monkeypatch.setattr(schedule, "KILL_MARGIN_FRACTION", math.inf)
    monkeypatch.setattr("stopwell.stages.report.FINISHING_SECONDS", -math.inf)
    run_stages("time_limit: 9000\n" + DATASET + EXPERIMENTS)
    outputs = read_outputs()
    with mock.patch.object(run, "train_member", side_effect=AssertionError("a finished member trained again")):
        run_stages("time_limit: 0.001\n" + DATASET + EXPERIMENTS)
    assert read_outputs() == outputs
    for directory in Path(".stopwell/checkpoints").iterdir():
        directory.rename(directory.with_name(f"unused-{directory.name[:4]}"))
    run_stages(DATASET + EXPERIMENTS)
    assert read_outputs() == outputs


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize("slow_step", ["transformer", "embedding"])
def test_slow_feature_step_is_killed_and_skipped(table, monkeypatch, capsys, slow_step):
    Path("custom/slow.py").write_text(SLOW_TRANSFORMER)
    experiments = "experiments: {slow: {dataset: d, model: linear, transformer: 'slow:Slow'}}"
    with mock.patch.object(train, "run"), pytest.raises(StopwellError, match=r"record\.json is missing"):
        run_stages(f"time_limit: 30\n{DATASET}{experiments}")
    monkeypatch.setenv("STOPWELL_TRACKING", "off")
    monkeypatch.setattr(train, "allocate_share", lambda *_: TimeShare(30, time.time() + 1, time.time() + 2))
    monkeypatch.setattr("stopwell.training.workers.local.can_fork", lambda: True)
    if slow_step == "embedding":
        plan = read_json(PATHS.get_plan_file("train", "slow"))
        plan["settings"]["encoder"] = "owner/model"
        monkeypatch.setattr(train, "read_plan", lambda *_: plan)
        monkeypatch.setattr(train, "precompute_embeddings", lambda *_: time.sleep(600))
    start_time = time.monotonic()
    train.run("slow", PATHS)
    assert time.monotonic() - start_time < 60
    assert "slow: skipped, because its share of time_limit ended" in capsys.readouterr().out
    assert list_trained_names(PATHS) == []


@pytest.mark.slow
def test_dvc_has_nothing_to_repeat_and_the_gate_notices_a_skipped_experiment(tmp_path):
    study = init_study(make_passenger_table(200), tmp_path)
    dataset = DATASET.replace("raw/", "raw/study/")
    experiments = EXPERIMENTS.replace("of: [linear, trees]", "of: [trees, linear]")
    (study.path / "params.yaml").write_text(f"time_limit: 9000\n{dataset}{experiments}")
    study.repro(STOPWELL_TRACKING="off")
    assert "time limit" not in study.output
    study.commit()

    study.edit("params.yaml", "9000", "0.5")
    study.edit("params.yaml", "model: linear", "model: linear, seed: 1")
    study.repro(STOPWELL_TRACKING="off")
    assert "linear: skipped" in study.output
    assert study.repro() == set()
    output = study.run("stopwell", "diff", "--check", fails=True)
    assert "The time limit left too little time for linear" in output
    assert "stale" not in output.lower()


@pytest.mark.parametrize("value", ["0", "-1", "true", "5m", ".inf"])
def test_invalid_limit_is_refused(study_directory, value):
    PATHS.params_file.write_text(f"time_limit: {value}\n{DATASET}{EXPERIMENTS}")
    with pytest.raises(StopwellError, match=r"params\.yaml:1: time_limit"):
        load_study(PATHS.params_file)


def test_init_writes_the_limit_and_fewer_experiments_under_a_small_one(table):
    def generate_params(time_limit):
        generated = infer_params({"train": "raw/train.csv", "target": "Kept"}, time_limit=time_limit)
        return YAML(typ="safe").load(generated.render_yaml("d", {})), generated.duration_sentence

    unlimited, estimate = generate_params(None)
    generous, _ = generate_params(9000.0)
    small, _ = generate_params(5)
    assert "time_limit" not in unlimited
    assert "will take roughly" in estimate
    assert generous["time_limit"] == 9000
    assert generous["experiments"] == unlimited["experiments"]
    assert [settings["model"] for settings in small["experiments"].values()] == ["boosting"]
    assert "blends" not in small


def test_init_orders_by_priority_and_omits_an_encoder_that_is_too_slow():
    encoder = {"encoder": [{"name": "owner/model"}]}
    portfolio = Portfolio({"pretrained": PRETRAINED | encoder, "linear": LINEAR, "mlp": MLP, "boosting": BOOSTING})
    workload = costs.Workload("table", 5000, 500, 1000, 100, 2, embedding_seconds=500)
    assert list(reduce_portfolio(portfolio, workload, 100).experiments) == ["boosting", "mlp", "linear"]
    assert list(reduce_portfolio(portfolio, workload, 1000).experiments)[-1] == "pretrained"


@pytest.mark.parametrize(("row_count", "time_limit", "expected"), [(3000, 900, True), (150_000, 20, False)])
def test_features_are_derived_only_if_their_search_fits(row_count, time_limit, expected):
    workload = costs.Workload("table", row_count, row_count // 9, 1000, 100, 2)
    with mock.patch.object(costs, "count_cores", return_value=2):
        assert has_time_for_derived_features(Portfolio(DERIVED_FEATURE_EXPERIMENTS), workload, time_limit) == expected
        assert has_time_for_derived_features(Portfolio({"mlp": MLP, "boosting": BOOSTING}), workload, time_limit)


def test_estimate_scales_with_the_data_and_the_machine(monkeypatch):
    portfolio = Portfolio({"mlp": MLP, "boosting": BOOSTING})
    small, large = (costs.Workload("table", count, count // 9, count, 100, 2) for count in (1000, 100_000))
    seconds = estimate_study_seconds(portfolio, small)
    assert estimate_study_seconds(portfolio, large) > 2 * seconds
    monkeypatch.setattr(costs, "measure_slowdown", lambda: 3.0)
    assert estimate_study_seconds(portfolio, small) == pytest.approx(3 * seconds)
