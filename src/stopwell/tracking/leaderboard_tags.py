"""Show a study's current results in MLflow: which runs are current, their ranks, and how the others differ."""

import json
from collections import defaultdict

from stopwell.core.text import format_list
from stopwell.records.run import RECORD_FILE, hash_record
from stopwell.records.scripts import compute_fingerprint
from stopwell.records.study_paths import StudyPaths
from stopwell.study.discovery import is_study
from stopwell.study.revisions import Revision
from stopwell.tracking.leaderboard_view import CURRENT, DIFFERS, LEADERBOARD_TAGS, RANK, SUBMITTED, format_view
from stopwell.tracking.model_state import copy_leaderboard_tags_to_model
from stopwell.tracking.runs import TrackedRun
from stopwell.tracking.store import Store
from stopwell.tracking.tags import KEY_TAG, MODEL_TAG, NAME_TAG, PARTS_TAG, RECORD_TAG, STUDY_TAG, VIEW_TAG

COMPARED_TAGS = {"data_hash": "data", "code_hash": "code", "custom_code_hash": "custom code", "libraries": "libraries"}

type ResultId = tuple[str, str | None]
"""A name, and the fingerprint of its record if that is at hand."""


def update_leaderboard(store: Store, paths: StudyPaths) -> None:
    """Tag the runs of the study at `paths`. The copy that `dvc exp run` trains in changes nothing."""
    if paths.workspace_root != store.root:
        return
    revision = Revision.from_directory(paths.directory)
    rankings = [*revision.rankings.values(), *revision.script_rankings]
    ranks = {result.name: rank for ranking in rankings for rank, result in enumerate(ranking.ranked, start=1)}
    submitted_names = {ranking.chosen.name for ranking in revision.rankings.values()}
    result_ids = _list_result_ids(revision, paths)
    runs = [run for run in _find_study_runs(store, result_ids, paths) if (run.tags[NAME_TAG], None) not in result_ids]
    # Runs come newest first, and of equal ones the newest is current.
    current_runs = {_get_result_id(run): run for run in reversed(runs) if _get_result_id(run) in result_ids}

    experiment_metrics = defaultdict[str, set[str]](set)
    for run in runs:
        name = run.tags[NAME_TAG]
        if run in current_runs.values():
            run.update(metrics={RANK: ranks.get(name)})
            _set_tags(run, {CURRENT: "true", SUBMITTED: "true"} if name in submitted_names else {CURRENT: "true"})
            experiment_metrics[run.experiment_id].add(revision.results[name].metric)
        else:
            successors = [other for other in current_runs.values() if other.tags[NAME_TAG] == name]
            run.clear_metric(RANK)
            _set_tags(run, {CURRENT: "false", DIFFERS: _describe_difference(run, successors)})
    runs_by_model_uri = {run.tags[MODEL_TAG]: run for run in runs if MODEL_TAG in run.tags}
    models = store.list_models() if runs_by_model_uri else []
    for model in models:
        if model.model_uri in runs_by_model_uri:
            copy_leaderboard_tags_to_model(runs_by_model_uri[model.model_uri], model)
    for experiment in store.list_experiments():
        if metrics := experiment_metrics.get(experiment.experiment_id):
            view = format_view(sorted(metrics))
            if experiment.tags.get(VIEW_TAG) != view:
                store.client.set_experiment_tag(experiment.experiment_id, VIEW_TAG, view)


def _list_result_ids(revision: Revision, paths: StudyPaths) -> set[ResultId]:
    result_ids: set[ResultId] = set()
    for name, result in revision.results.items():
        if script := result.script:
            result_ids |= {
                (name, compute_fingerprint(script.params, script.code_hash, *seed)) for seed in script.seeds.items()
            }
        else:
            directory = paths.find_model_directory(name)
            result_ids.add((name, hash_record(directory) if (directory / RECORD_FILE).exists() else None))
    return result_ids


def _get_result_id(run: TrackedRun) -> ResultId:
    return run.tags[NAME_TAG], run.tags[RECORD_TAG]


def _find_study_runs(store: Store, result_ids: set[ResultId], paths: StudyPaths) -> list[TrackedRun]:
    """Return the finished runs of the study at `paths`, and move those of its former directory to it."""
    study = paths.path_in_project
    condition = f"tags.`{RECORD_TAG}` != '' and tags.`{NAME_TAG}` != '' and tags.`{STUDY_TAG}` != ''"
    runs = [TrackedRun(store.client, run) for run in store.find_runs(condition)]
    studies = {run.tags[STUDY_TAG] for run in runs if _get_result_id(run) in result_ids} - {study}
    former_studies = {path for path in studies if not is_study(store.root / path)}
    for run in runs:
        is_script = "data_hash" not in run.tags  # A script's results stay in the project's root.
        if run.tags[STUDY_TAG] in former_studies and not is_script:
            run.update(tags={STUDY_TAG: study})
    return [run for run in runs if run.tags[STUDY_TAG] == study]


def _set_tags(run: TrackedRun, tags: dict[str, str]) -> None:
    """Replace the leaderboard tags of `run` with `tags`."""
    for key in LEADERBOARD_TAGS - tags.keys():
        run.delete_tag(key)
    run.update(tags=tags)


def _describe_difference(run: TrackedRun, successors: list[TrackedRun]) -> str:
    """Return how `run` differs from the current run of its name; for a script, preferably that of its seed."""
    if not successors:
        return "no current result has this name"
    current = max(successors, key=lambda other: other.params.get("seed") == run.params.get("seed"))
    differences = [
        f"{key} {run.params.get(key, 'unset')} (now {current.params.get(key, 'unset')})"
        for key in sorted(run.params | current.params)
        if run.params.get(key) != current.params.get(key)
    ]
    differences += [
        f"other {label}"
        for key, label in COMPARED_TAGS.items()
        if key in run.tags and key in current.tags and run.tags[key] != current.tags[key]
    ]
    parts, current_parts = (json.loads(other.tags.get(PARTS_TAG, "{}")) for other in (run, current))
    differences += [f"another model of {name}" for name in parts if current_parts.get(name, parts[name]) != parts[name]]
    if differences:
        return format_list(differences)[:1000]
    if "data_hash" in run.tags and run.tags[KEY_TAG] != current.tags[KEY_TAG]:
        return "other parts" if "of" in run.params else "other custom code or libraries"
    return "another run with the same params and code"
