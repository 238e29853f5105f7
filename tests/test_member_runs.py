"""An experiment with folds in MLflow while it trains: live curves on the parent, and the true state of each fold."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import PATHS
from mlflow_stores import PARAMS, create_repository, enter_project, train_study
from stopwell.records import events
from stopwell.records.run import Record
from stopwell.tracking import worker
from stopwell.tracking.mirrors.mean_curve import MemberCurve, compute_mean_curve

START_TIME = 1_700_000_000


def make_member_curve(steps, values, kept_step):
    points = {
        step: {"step": step, "epoch": step / 10, "seconds": step / 2, "valid_loss": value}
        for step, value in zip(steps, values, strict=False)
    }
    return MemberCurve(points, kept_step)


def test_finished_member_counts_with_its_kept_weights():
    members = [make_member_curve([10, 20], [1.0, 3.0], 10), make_member_curve([10, 30], [5.0, 7.0], 30)]
    assert compute_mean_curve(members) == [
        {"step": 10, "epoch": 1, "seconds": 5, "valid_loss": 3},
        {"step": 20, "epoch": 2, "seconds": 10, "valid_loss": 4.5},
        {"step": 30, "epoch": 3, "seconds": 12.5, "valid_loss": 4},
    ]


@given(st.lists(st.sets(st.integers(1, 30), min_size=1).map(sorted), min_size=2, max_size=4), st.randoms())
def test_mean_curve_during_training_is_a_prefix_of_the_final_one(member_steps, random):
    final = []
    partial = []
    for steps in member_steps:
        values = [random.random() for _ in steps]
        final.append(make_member_curve(steps, values, random.choice(steps)))
        is_finished = random.random() < 0.4
        point_count = random.randint(1, len(steps))
        partial.append(final[-1] if is_finished else make_member_curve(steps[:point_count], values, None))
    live_curve = compute_mean_curve(partial)
    assert live_curve == compute_mean_curve(final)[: len(live_curve)]


@pytest.mark.slow
def test_parent_curve_and_finished_folds_survive_an_interruption(tmp_path, monkeypatch):
    monkeypatch.setattr(worker, "WRITE_INTERVAL_SECONDS", 0)
    params = PARAMS.replace("stopping: {max_steps: 40}", "folds: 2, stopping: {max_steps: 80}")
    project = train_study(create_repository(tmp_path / "project"), params)

    def dispatch(event):
        dispatcher.dispatch(events.Event.parse(event.serialize()))

    def train_fold(index, point_count=None):
        """Each step takes a second, and each fold starts 1,000 seconds after the one before."""
        start_time = START_TIME + 1000 * index
        dispatch(events.ChildStartEvent(index=index, time=start_time))
        for point in record.members[index].curve[:point_count]:
            dispatch(events.CurvePointEvent(index=index, point=point | {"time": start_time + point["step"]}))
        if point_count is None:
            dispatch(events.ChildFinishEvent(index=index, member=record.members[index], time=start_time + 100))

    def get_statuses():
        return [
            run.info.status for name in ("trees", "trees fold 1", "trees fold 2") for run in project.find_runs(name)
        ]

    def get_history(key):
        history = project.create_client().get_metric_history(project.find_runs("trees")[0].info.run_id, key)
        return sorted((metric.step, metric.timestamp / 1000 - START_TIME, metric.value) for metric in history)

    with enter_project(project):
        record = Record.load(PATHS.get_model_directory("trees"))
        first_point = record.members[0].curve[0]
        dispatcher = worker.EventDispatcher(PATHS)
        dispatch(events.BeginEvent(run=record, time=START_TIME))
        train_fold(0)
        assert len(get_history("member_curve/valid_loss fold 1")) == len(record.members[0].curve)
        train_fold(1, point_count=1)
        assert get_statuses() == ["RUNNING", "FINISHED", "RUNNING"]
        assert get_history("curve/epoch") == [(first_point["step"], first_point["step"], first_point["epoch"])]

        dispatch(events.AbortEvent(cause="it was ended by Ctrl-C."))
        assert get_statuses() == ["KILLED", "FINISHED", "KILLED"]
        assert "Did not finish" not in project.find_runs("trees fold 1")[0].data.tags["mlflow.note.content"]

        dispatch(events.BeginEvent(run=record))
        dispatch(events.ChildStartEvent(index=0))
        dispatch(events.ChildFinishEvent(index=0, member=record.members[0]))
        train_fold(1)
        dispatch(events.EndEvent(time=START_TIME + 1200))

    assert get_statuses() == ["FINISHED"] * 3
    durations = [
        run.info.end_time - run.info.start_time for name in ("trees", "trees fold 1") for run in project.find_runs(name)
    ]
    assert durations == [1_200_000, 100_000]
    steps, _, losses = zip(*get_history("curve/valid_loss"), strict=True)
    assert len(set(steps)) == len(steps) > 1
    assert losses[0] == pytest.approx(sum(member.curve[0]["valid_loss"] for member in record.members) / 2)
