"""Check params.yaml, and write each stage its own part of it, with a hash of each file that it names.

Later stages depend on these plans and not on params.yaml, so an edit reruns only what it changes.
"""

import shutil
from pathlib import Path

from platformdirs import user_cache_path

from stopwell.core import layout
from stopwell.core.code_hash import PACKAGE_DIRECTORY
from stopwell.core.files import read_json, write_json
from stopwell.records.study_paths import RELATIVE_PATHS, StudyPaths
from stopwell.stages.template import update_always_changed, update_external_dependencies
from stopwell.study.encoders import pin_encoders
from stopwell.study.params import check_files, list_external_files, load_study
from stopwell.study.plans import Plan, build_code_plans, build_fetch_plan, build_settings_plans
from stopwell.study.secrets import check_no_secrets


def run(paths: StudyPaths) -> None:
    check_no_secrets(paths.params_file)
    study = load_study(paths.params_file)
    check_files(study, paths)
    for name, experiment in study.experiments.items():
        pin_encoders(name, experiment, paths)
    plans: dict[Path, Plan] = {
        RELATIVE_PATHS.get_plan_file("fetch", name): build_fetch_plan(dataset, paths)
        for name, dataset in study.datasets.items()
    }
    cache_file = user_cache_path("stopwell") / layout.CODE_LOCK
    code_plans, code_lock = build_code_plans(study, paths, PACKAGE_DIRECTORY.parents[1], cache_file)
    plans |= build_settings_plans(study, paths) | code_plans
    for name in study.datasets:
        if _has_format_1_split(name, paths):
            print(
                f"{name}: Its rows are split anew, in a way that outlasts changes to the data. So scores move a "
                "little, and cannot be paired with earlier ones. `stopwell diff --check --accept` lets this one change "
                "pass."
            )
    shutil.rmtree(paths.plans_directory, ignore_errors=True)
    for path, plan in plans.items():
        write_json(paths.directory / path, plan)
    data_files = [path for dataset in study.datasets.values() for path in dataset.files.values()]
    update_external_dependencies(list_external_files(data_files, paths.directory), paths)
    update_always_changed(paths)
    code_lock.save()


def _has_format_1_split(dataset: str, paths: StudyPaths) -> bool:
    summary_file = paths.get_summary_file(dataset)
    return summary_file.exists() and read_json(summary_file).get("format", 1) == 1
