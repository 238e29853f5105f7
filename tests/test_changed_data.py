"""The verdict and the gate after the changes that teams review: rows, labels, features, the metric, the submission."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import make_passenger_table, run_cli, run_stages
from stopwell.core.files import decode_array, encode_array

pytestmark = pytest.mark.slow

TABLE = make_passenger_table(900).drop(columns="Ticket")
TREES = "dataset: d, framework: lightgbm, model: boosting, folds: 3"
PARAMS = f"""
datasets: {{d: {{train: raw/t.csv, target: Kept, metric: f1}}}}
experiments: {{good: {{{TREES}, stopping: {{max_steps: 60}}}}}}
"""
CRIPPLED = "max_steps: 60}", "max_steps: 60}, network: {min_leaf_rows: 900}"


@pytest.fixture
def change(repository, study_directory, monkeypatch):
    """Commit a study, and return a function that changes it and returns the diff's entries."""
    monkeypatch.setenv("STOPWELL_WORKERS", "1")
    monkeypatch.setattr("stopwell.diff.review.find_stale_experiments", lambda *_: {})  # these stages write no dvc.lock
    Path("dvc.yaml").write_text("# stopwell.template")

    def apply_change(table=TABLE, *edits):
        table.to_csv("raw/t.csv", index=False)
        params = PARAMS
        for old, new in zip(edits[::2], edits[1::2], strict=True):
            params = params.replace(old, new)
        run_stages(params)
        return json.loads(run_cli("diff", "--json"))

    apply_change()
    repository.commit()
    return apply_change


def get_verdict(review):
    (entry,) = review["submitted"]
    return entry["verdict"], review["passes"]


def test_changed_rows_labels_features_and_metrics_get_a_verdict(change):
    inverted = make_passenger_table(900, 1).drop(columns="Ticket").pipe(lambda table: table.assign(Kept=~table["Kept"]))
    review = change(pd.concat([TABLE, inverted]))
    assert get_verdict(review) == ("worse", False)
    assert f"About {review['submitted'][0]['paired_rows']} are the same" in run_cli("diff")
    assert 550 < review["submitted"][0]["paired_rows"] < 780

    assert get_verdict(change(TABLE.assign(Kept=TABLE["Kept"] ^ (TABLE.index < 6)))) == ("within noise", True)
    assert "of the labels changed" in run_cli("diff")
    assert get_verdict(change(TABLE, "target: Kept", "target: Kept, ignore: [Fare]")) == ("worse", False)
    assert get_verdict(change(TABLE.drop(columns="Fare"))) == ("worse", False)
    assert get_verdict(change(TABLE, "f1", "auc", *CRIPPLED)) == ("worse", False)
    assert get_verdict(change(TABLE, ", folds: 3", "")) == ("within noise", True)
    assert get_verdict(change(TABLE.replace({"Kept": {True: "yes", False: "no"}}))) == ("within noise", True)


def test_another_target_needs_acceptance_and_other_rows_are_unpaired(change):
    shuffled = TABLE.assign(Kept=TABLE["Kept"].sample(frac=1, random_state=0).to_numpy())
    assert get_verdict(change(shuffled)) == ("not comparable", False)
    assert run_cli("diff", "--check", "--accept").startswith("Not comparable")
    assert get_verdict(change(make_passenger_table(900, 1).drop(columns="Ticket"))) == ("within noise", True)
    assert "the comparison is unpaired" in run_cli("diff")


def test_dataset_sets_the_tolerance_without_retraining(change, repository):
    shorter = ("max_steps: 60", "max_steps: 40")
    assert get_verdict(change(TABLE, *shorter)) == ("within noise", True)
    plans = repository.read_files("plans/*/*")
    strict = ("metric: f1", "metric: f1, tolerance: 0.0001")
    review = change(TABLE, *shorter, *strict)
    is_loss = review["submitted"][0]["difference"] < 0
    assert repository.read_files("plans/*/*") == plans
    if not is_loss:  # The same two models, in the other order.
        repository.commit()
        review = change(TABLE, *strict)
    assert get_verdict(review) == ("inconclusive", False)


def test_the_submitted_model_is_judged_under_any_name(change):
    assert get_verdict(change(TABLE, "good:", "renamed:")) == ("unchanged", True)
    assert get_verdict(change(TABLE, "good:", "renamed:", *CRIPPLED)) == ("worse", False)
    assert run_cli("diff").splitlines()[1].startswith("Submitted: renamed (in place of good), worse")


def test_blend_within_noise_is_submitted_unless_pinned(change):
    more = "60}}}\n", f"60}}}}, other: {{{TREES}, seed: 5}}}}\nblends: {{both: {{dataset: d, of: [good, other]}}}}"
    assert change(TABLE, *more)["submitted"][0]["experiment"] == "both"
    assert "both is submitted, since it is a blend" in Path("report.md").read_text()
    change(TABLE, *more, "metric: f1", "metric: f1, submit: other")
    assert Path("submission.csv").read_bytes() == Path("submissions/other.csv").read_bytes()


def test_another_metric_leaves_training_inputs_unchanged(change, repository):
    inputs = ("plans/train/*", "plans/code/train*", "data/d/train.arrow", "data/d/valid.arrow")
    before = repository.read_files(*inputs)
    (entry,) = change(TABLE, "f1", "auc")["submitted"]
    assert (repository.read_files(*inputs), entry["metric"], entry["difference"]) == (before, "auc", 0)


def test_format_1_study_is_notified_once_of_its_new_split(change, capsys):
    Path("data/d/summary.json").write_text('{"format": 1}')
    for is_notified in (True, False):
        change()
        assert ("split anew" in capsys.readouterr().out) == is_notified


@given(st.sampled_from(["<u4", "<f2", "|u1", "<f8"]), st.integers(1, 9), st.sampled_from([(), (1,), (3,)]))
def test_array_encoding_round_trips(dtype, rows, shape):
    array = (100 * np.random.default_rng(rows).random((rows, *shape))).astype(dtype)
    assert np.array_equal(decode_array(encode_array(array)), array)


def test_model_selection_does_not_follow_seeds(change):
    twins = (
        ("60}}}\n", f"60}}}}, twin: {{{TREES}, seed: {seed}, stopping: {{max_steps: 60}}}}}}\n") for seed in (3, 6, 9)
    )
    assert {change(TABLE, *edit)["submitted"][0]["experiment"] for edit in twins} == {"good"}
    assert "it is listed first" in Path("report.md").read_text()


def test_diff_agrees_with_the_sweep_verdict(change, monkeypatch):
    monkeypatch.setattr("stopwell.sweeps.command._update_split", lambda *_: None)
    change(
        TABLE, "60}}}\n", "60}}}\nsweeps: {good: {space: {network.l2: [0.5, 2, 3, 4]}, search: grid, prune: false}}\n"
    )
    verdict = re.search(r"settings: (.*)\. That is (within noise)", run_cli("sweep", "good", "--write"))
    run_stages()
    printed = run_cli("diff", "--check")
    assert all(words in printed for words in (verdict[1], f"good: {verdict[2]}", "the best of 5 trials"))
