"""What the reports and `stopwell explain` state, against the results and the rows behind them."""

import html
import re
import runpy
import shutil
from contextlib import chdir
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import fisher_exact

from helpers import PATHS, run_cli, run_stages
from stopwell import track
from stopwell.comparison.verdicts import INCONCLUSIVE
from stopwell.core.files import read_json
from stopwell.explainability.context import ExplanationContext
from stopwell.explainability.slices import Partition, find_error_slices
from stopwell.explainability.token_ablation import measure_word_effects, remove_word
from stopwell.metrics.formatting import format_metric
from stopwell.records.run import Record
from stopwell.reporting.history import describe_stop, read_record_history
from stopwell.reporting.leaderboard import build_leaderboards
from stopwell.stages import template
from stopwell.study.revisions import Revision

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("report statements")]

PARAMS = """\
datasets:
  d: {train: raw/t.csv, target: [Small load, Large load], id: Id, types: {Note: text}}
experiments:
  trees: {dataset: d, framework: lightgbm, model: boosting, training: {learning_rate: 0.3}}
  linear: {dataset: d, framework: sklearn, model: linear}
  weak: {dataset: d, framework: lightgbm, model: boosting, stopping: {max_steps: 2}}
"""


def read_page_text():
    page = re.sub(r"(?s)<style>.*?</style>|</?(span|code)[^>]*>", "", Path("report.html").read_text())
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", page)).split())


@pytest.fixture(scope="module")
def trained_study(tmp_path_factory):
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(500, 4)).round(3), columns=list("abcd"))
    words = random.choice([f"word{index}" for index in range(30)], (500, 4))
    is_urgent = random.random(500) < 0.3
    words[is_urgent, 0] = "urgent"
    table["Id"] = [f"row{index}" for index in range(500)]
    table["Note"] = list(map(" ".join, words))
    table["Small load"] = table["a"] - 3 * is_urgent + random.normal(size=500)
    table["Large load"] = 1000 * (table["b"] + random.normal(size=500))
    directory = tmp_path_factory.mktemp("study")
    with chdir(directory), mock.patch.dict("os.environ", STOPWELL_WORKERS="1"):
        Path("raw").mkdir()
        table.to_csv("raw/t.csv", index=False)
        Path("requirements.txt").touch()
        template.write_pipeline(directory)
        run_stages(PARAMS)
    return directory


@pytest.fixture
def study(trained_study, repository):
    shutil.copytree(trained_study, repository.path, dirs_exist_ok=True)
    return repository


def submit_and_report(study, name):
    study.edit("params.yaml", "id: Id,", f"id: Id, submit: {name},")
    return run_cli("report")


def test_rollback_is_described_and_drawn(study):
    (outcome,) = Record.load(Path("models/trees")).outcomes
    start = outcome.cooldown.start_epoch
    restored = outcome.cooldown.rollback_epoch
    assert restored < start
    markdown = submit_and_report(study, "trees")
    assert f"What ships is the {outcome.tree_count} trees from training up to boosting round {restored}" in markdown
    for legend in (
        f"discarded: round {restored} to {start}",
        f"at round {start}, training went back to round {restored}",
        f"ships: the {outcome.tree_count} trees after the cooldown",
        "its linear decay, which no check logs",
    ):
        assert legend in read_page_text()


def test_the_rollback_of_a_release_02_record_is_inferred(study):
    record = Record.load(Path("models/trees"))
    (member,) = record.members
    cooldown = member.outcome.cooldown
    member.outcome = replace(member.outcome, selection=None, cooldown=None, explanation="It levelled off.")
    history = read_record_history(record)
    assert f"went back to round {cooldown.rollback_epoch} " in describe_stop(history.outcomes[0], history.unit)


def test_step_unit_follows_the_model_family(study):
    text = read_page_text()
    assert "Stopped at regularisation step" in text and "L2 penalty" in text
    assert "epoch" not in text + Path("report.md").read_text()


def test_target_scores_match_the_metrics(study):
    text = read_page_text()
    for name in ("trees", "linear", "weak"):
        metrics = read_json(Path("results", name, "metrics.json"))
        small, large = (format_metric("rmse", metrics["valid"][f"rmse_{size}_load"]) for size in ("small", "large"))
        assert f"{name} is: Small load {small}; Large load {large}." in Path("report.md").read_text()
        assert re.search(
            rf"Small load \d+ {small} \S+ \S+ {format_metric('rmse', metrics['test']['rmse_small_load'])}", text
        )
    assert len(re.findall(r"row\d+ (?:Small|Large) load ", text)) == 12
    assert re.search(r"answers Small load \S+, Large load \S+\.", run_cli("explain", "linear", "--row", "row3"))


def test_interval_has_the_corrected_level(study):
    (leaderboard,) = build_leaderboards(Revision.from_directory(Path()))
    assert {comparison.estimate.level for comparison in leaderboard.comparisons.values()} == {0.025}
    assert [row[3].detail[:14] for row in leaderboard.build_table().cells if row[3].text] == ["97.5% interval"] * 2


@pytest.mark.parametrize("name", ["weak", "trees", "linear"])
def test_reports_and_submission_follow_submit(study, name):
    submit_and_report(study, name)
    assert Path("submission.csv").read_bytes() == Path(f"submissions/{name}.csv").read_bytes()
    assert f"{name} is submitted, in submission.csv" in read_page_text()
    assert f"{name} is submitted, since `submit` names it" in Path("report.md").read_text()


def test_edited_submission_is_not_overwritten(study):
    Path("submission.csv").write_text("edited")
    assert "submitted" not in submit_and_report(study, "weak")
    assert Path("submission.csv").read_text() == "edited"
    assert "weak is chosen, in submissions/weak.csv" in read_page_text()


def test_mismatched_predictions_are_rejected(study):
    shutil.copy("predictions/trees.safetensors", "predictions/weak.safetensors")
    assert "submitted" not in submit_and_report(study, "weak")
    assert "are not those of its results" in read_page_text()


def test_a_clone_of_a_study_shows_its_committed_results(study):
    for path in [*Path().glob("data/d/*.arrow"), Path("submission.csv")]:
        path.unlink()
    for directory in ("models", "predictions", "submissions"):
        shutil.rmtree(directory)
    run_cli("report")
    for phrase in ("training went back to round", "Valid rmse by target", "deciles", "dvc pull"):
        assert phrase in read_page_text()


@pytest.mark.parametrize("character_budget", [10_000, 10_000_000])
def test_word_effect_is_the_mean_over_measured_texts(study, character_budget):
    context = ExplanationContext.load("linear", PATHS)
    word = measure_word_effects(context, "Note", character_budget).words[0]
    assert (word.word, word.outcome) == ("urgent", "Small load")
    rows = np.flatnonzero(context.rows.inputs["Note"].str.contains("urgent"))
    inputs = context.rows.inputs.iloc[rows]
    ablated = inputs.assign(Note=[remove_word(text, "urgent") for text in inputs["Note"]])
    effects = (context.predict_scores(inputs, rows) - context.predict_scores(ablated, rows))[:, 0]
    assert word.text_count == len(rows)
    if character_budget == 10_000:
        assert word.measured_count == 3
    else:
        assert (word.measured_count, word.effect) == (len(rows), pytest.approx(effects.mean()))


@given(st.integers(15, 60), st.integers(1, 15), st.integers(0, 10))
def test_slice_p_value_matches_fisher_exact(size, inside_count, outside_count):
    errors = np.zeros(size + 400)
    errors[:inside_count] = errors[len(errors) - outside_count :] = 1
    analysis = find_error_slices(errors, [Partition((np.arange(len(errors)) < size).astype(int), str, min_code=1)])
    table = [[inside_count, size - inside_count], [outside_count, 400 - outside_count]]
    is_worse = inside_count / size > outside_count / 400
    expected = [pytest.approx(fisher_exact(table, "greater").pvalue)] if is_worse else []
    assert [error_slice.p_value for error_slice in analysis.slices] == expected


@pytest.mark.parametrize("distribution", ["rare mistakes", "mostly zero", "heavy tail", "groups"])
def test_slices_of_pure_noise_are_seldom_significant(distribution):
    random = np.random.default_rng(0)
    groups = np.arange(400) // (20 if distribution == "groups" else 1)
    significant_count = 0
    for _ in range(60):
        errors = random.pareto(1, 400) if distribution == "heavy tail" else random.random(400) < 0.01
        if distribution == "mostly zero":
            errors = errors * random.integers(1, 5, 400)
        if distribution == "groups":
            errors = random.random(400) < 0.3
        partitions = [Partition(random.integers(20, size=400)[groups], str) for _ in range(4)]
        analysis = find_error_slices(errors[groups].astype(float), partitions, groups)
        significant_count += any(error_slice.is_significant for error_slice in analysis.slices)
    assert significant_count <= 5


LABELS = np.arange(300) % 3


def track_classifier(name="net", seed=0, wrong_rows=range(0, 60, 3)):
    logits = 3 * np.eye(3)[LABELS]
    logits[list(wrong_rows)] = 3 * np.eye(3)[(LABELS[list(wrong_rows)] + 1) % 3]
    with track(name, seed=seed) as run:
        run.score("valid", ids=[f"id{index}" for index in range(300)], labels=LABELS, logits=logits)


def test_script_report_falls_back_to_committed_results(repository):
    track_classifier()
    run_cli("report")
    text = read_page_text()
    assert len(re.findall(r"id\d+ 0 1 \(91%\)", text)) == 12
    assert "the label is 0 100 20.0% (20) 0.0% < 0.001 yes" in text
    assert "Nothing was found that needs attention" in text
    shutil.rmtree(".stopwell")
    run_cli("report")
    text = read_page_text()
    assert "20 of 0 taken for 1" in text and "0 100 1.00 0.80 0.89 1 (20)" in text
    assert "its mistakes, slices and calibration are not shown" in text
    assert not Path("report.md").exists()


def test_predicted_classes_get_no_probabilities(repository):
    with track("tree") as run:
        run.score("valid", labels=LABELS, predictions=np.where(np.arange(300) == 7, 0, LABELS))
    run_cli("report")
    assert "Id or index Actual Predicted 7 1 0 " in read_page_text()
    assert "Calibration" not in read_page_text()


@pytest.mark.parametrize(
    "outputs",
    [
        {"logits": np.tile([0.0, 1, 0], (300, 1))},
        {"predictions": np.ones(300, int)},
        {"predictions": np.full(300, 1.5)},
    ],
)
def test_constant_predictions_raise_a_warning(repository, outputs):
    with track("flat") as run:
        run.score("valid", labels=LABELS, **outputs)
    assert "flat makes the same prediction for all 300 validation rows" in run_cli("report")
    shutil.rmtree(".stopwell")
    assert "flat is not significantly better than a constant prediction" in run_cli("report")


def test_a_stale_script_and_a_failed_run_need_attention(repository):
    source = "import stopwell\nwith stopwell.track('net') as run:\n    run.score('valid', losses=[1.0, 2.0])\n"
    Path("train.py").write_text(source)
    runpy.run_path(str(Path("train.py").resolve()))
    assert "Needs attention" not in run_cli("report")
    Path("train.py").write_text(source.replace("2.0", "1 / 0"))
    with pytest.raises(ZeroDivisionError):
        runpy.run_path(str(Path("train.py").resolve()))
    run_cli("report")
    assert "The results of net are stale: train.py changed after it ran" in read_page_text()
    assert "The latest run of net here failed" in read_page_text()


def test_inconclusive_verdict_is_explained(repository):
    for seed in range(3):
        track_classifier("sound", seed)
        track_classifier("unstable", seed, range(200) if seed == 0 else range(0, 60, 3))
    run_cli("report")
    (leaderboard,) = build_leaderboards(Revision.from_directory(Path()))
    assert leaderboard.comparisons["unstable"].verdict == INCONCLUSIVE
    text = read_page_text()
    assert "Its lead over unstable is not significant" in text
    assert re.search(r"From sound to unstable \(inconclusive\): .* To settle it", text)
