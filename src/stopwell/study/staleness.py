"""Detect committed results that no longer follow from the params, the data and the code, from dvc.lock alone."""

from functools import cached_property
from pathlib import Path

from stopwell.core import layout
from stopwell.core.errors import StopwellError
from stopwell.core.files import format_json
from stopwell.records.pairing import Pairing
from stopwell.records.placeholders import is_placeholder
from stopwell.records.results import PAIRING_FILE, ScriptSummary, hash_results
from stopwell.records.study_paths import RELATIVE_PATHS, StudyPaths
from stopwell.study.locks import compute_md5, read_locked_stages
from stopwell.study.params import StudySettings, load_study
from stopwell.study.plans import Plan, build_code_plans, build_fetch_plan, build_settings_plans
from stopwell.study.scripts import hash_source_file

UNCOMMITTED_DIRECTORIES = (
    RELATIVE_PATHS.plans_directory.name,
    RELATIVE_PATHS.models_directory.name,
    RELATIVE_PATHS.predictions_directory.name,
)
CODE_PLANS_DIRECTORY = RELATIVE_PATHS.get_code_plan_file("split").parent


def _hash_plan(plan: Plan) -> str:
    return compute_md5(format_json(plan).encode())


def _hash_plans(plans: dict[Path, Plan]) -> dict[str, str]:
    return {path.as_posix(): _hash_plan(plan) for path, plan in plans.items()}


def _format_plan_path(stage: str, name: str) -> str:
    return RELATIVE_PATHS.get_plan_file(stage, name).as_posix()


class _LockComparison:
    """Compares the hashes in dvc.lock with those of the study as it is now. Files go by their POSIX paths there."""

    def __init__(self, study: StudySettings, paths: StudyPaths, repository_root: Path) -> None:
        self._study = study
        self._paths = paths
        self._stages = read_locked_stages(paths.directory)
        self._repository_root = repository_root
        self._plan_hashes = _hash_plans(build_settings_plans(study, paths))
        self._output_hashes = {
            output["path"]: output.get("md5") for stage in self._stages.values() for output in stage.get("outs", ())
        }
        self._file_hashes: dict[str, str | None] = {}
        self._fetch_plan_hashes: dict[str, str | None] = {}

    @cached_property
    def _code_plan_hashes(self) -> dict[str, str]:
        return _hash_plans(build_code_plans(self._study, self._paths, self._repository_root)[0])

    def _hash_file(self, path: str) -> str | None:
        if path not in self._file_hashes:
            file = self._paths.directory / path
            self._file_hashes[path] = compute_md5(file.read_bytes()) if file.is_file() else None
        return self._file_hashes[path]

    def _hash_fetch_plan(self, dataset: str) -> str | None:
        """Return None if the data is absent, as in CI. The split plan then covers its .dvc files."""
        if dataset not in self._fetch_plan_hashes:
            try:
                plan_hash = _hash_plan(build_fetch_plan(self._study.datasets[dataset], self._paths))
            except StopwellError, FileNotFoundError:
                plan_hash = None
            self._fetch_plan_hashes[dataset] = plan_hash
        return self._fetch_plan_hashes[dataset]

    def find_stale_reason(self, name: str, dataset: str, stages: list[str]) -> str | None:
        """Return why the results of `name` are stale, if they are. The first of its `stages` reads its settings."""
        stage_names = [f"fetch@{dataset}", f"split@{dataset}", *(f"{stage}@{name}" for stage in stages)]
        if any(stage_name not in self._stages for stage_name in stage_names):
            return "it has not been run"
        dependencies = [
            (dependency["path"], dependency.get("md5"))
            for stage_name in stage_names
            for dependency in self._stages[stage_name].get("deps", ())
        ]
        plan_paths = (_format_plan_path(stages[0], name), _format_plan_path("split", dataset))
        if any((path, self._plan_hashes[path]) not in dependencies for path in plan_paths):
            return f"its params, its code in {layout.CUSTOM}/ or its data's .dvc files changed after it ran"
        fetch_hash = self._hash_fetch_plan(dataset)
        if fetch_hash and (_format_plan_path("fetch", dataset), fetch_hash) not in dependencies:
            return "its data changed after it ran"
        for path, locked_hash in dependencies:
            if change := self._find_dependency_change(path, locked_hash):
                return f"{change} changed after it ran"
        results_prefix = f"{RELATIVE_PATHS.get_results_directory(name).as_posix()}/"
        for path, locked_hash in self._output_hashes.items():
            if path.startswith(results_prefix) and self._hash_file(path) != locked_hash:
                return f"{path} is not what the run wrote"
        return None

    def _find_dependency_change(self, path: str, locked_hash: str | None) -> str | None:
        """Return a description of the dependency at `path` if its hash is no longer `locked_hash`."""
        if Path(path).parent == CODE_PLANS_DIRECTORY and self._code_plan_hashes.get(path) != locked_hash:
            return f"the code or the libraries of its {Path(path).stem.partition('-')[0]} stage"
        if path in self._output_hashes:
            return path if self._output_hashes[path] != locked_hash else None
        if Path(path).parts[0] not in UNCOMMITTED_DIRECTORIES and self._hash_file(path) != locked_hash:
            return path.replace("../", "")
        return None


def find_stale_experiments(paths: StudyPaths, repository_root: Path) -> dict[str, str]:
    """Return the reason for each experiment or blend whose results are stale, by its name."""
    study = load_study(paths.params_file)
    comparison = _LockComparison(study, paths, repository_root)
    reasons = {
        name: comparison.find_stale_reason(name, experiment.dataset, ["train", "evaluate"])
        for name, experiment in study.experiments.items()
    }
    for name, blend in study.blends.items():
        reason = comparison.find_stale_reason(name, blend.dataset, ["blend"])
        reasons[name] = reason or _find_changed_part(name, reasons, paths)
    return {name: reason for name, reason in reasons.items() if reason}


def _find_changed_part(blend: str, stale_reasons: dict[str, str | None], paths: StudyPaths) -> str | None:
    pairing_file = paths.get_results_directory(blend) / PAIRING_FILE
    if is_placeholder(pairing_file):
        return None
    for part, blended_hash in Pairing.read(pairing_file).sources.items():
        if stale_reasons[part] or hash_results(paths.get_results_directory(part)) != blended_hash:
            return f"its part {part} changed after it ran"
    return None


def find_stale_scripts(directory: Path, scripts: dict[str, ScriptSummary]) -> dict[str, str]:
    """Return the reason for each of `scripts` whose code in `directory` has changed, by its name."""
    reasons = {}
    for name, script in scripts.items():
        for path, stored_hash in script.files.items():
            if hash_source_file(directory / path) != stored_hash:
                reasons[name] = f"{path} changed after it ran"
                break
    return reasons
