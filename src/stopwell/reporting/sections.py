"""The content of a report: a section for each leaderboard, which report.md and report.html only lay out."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path

from stopwell.core import layout
from stopwell.core.files import JsonObject
from stopwell.core.text import format_list
from stopwell.records.study_paths import RELATIVE_PATHS, StudyPaths
from stopwell.reporting import submission_file
from stopwell.reporting.leaderboard import Leaderboard, build_leaderboards
from stopwell.reporting.run_data import DatasetRows, RunData, load_experiment, load_script, read_summary
from stopwell.reporting.warnings import TIME_LIMIT_HINT, list_warnings
from stopwell.study.revisions import Revision


@dataclass(frozen=True)
class Section:
    paths: StudyPaths
    leaderboard: Leaderboard
    runs: dict[str, RunData]
    """By name, in the order of the leaderboard."""
    dataset: DatasetRows | None = None
    summary: JsonObject | None = None
    submission: Path | None = None
    """The file that holds the chosen model's test predictions, relative to the study."""
    warnings: list[str] = field(default_factory=list)
    explanation_deadline: float = math.inf
    """The Unix time at which `time_limit` ends the measurement of importances."""

    @property
    def chosen(self) -> RunData:
        return self.runs[self.leaderboard.chosen.name]


def _load_section(leaderboard: Leaderboard, paths: StudyPaths) -> Section:
    results = leaderboard.ranking.ranked
    if leaderboard.dataset is None:
        return Section(paths, leaderboard, {result.name: load_script(result, paths) for result in results})
    summary = read_summary(leaderboard.dataset, paths)
    dataset = DatasetRows.load(leaderboard.dataset, leaderboard.ranking.out_of_fold, paths) if summary else None
    runs = {
        result.name: load_experiment(result, leaderboard.ranking.get_valid_metrics(result), dataset, paths)
        for result in results
    }
    return Section(paths, leaderboard, runs, dataset, summary)


def _attach_submission(section: Section, is_only_dataset: bool) -> Section:
    """Return `section` with its submission. With one dataset, that is submission.csv, which is brought up to date."""
    name = section.leaderboard.chosen.name
    path = RELATIVE_PATHS.get_submission_file(name)
    # Beside predictions that are not those of the results, the submission is not either.
    if not (section.paths.directory / path).exists() or section.chosen.rows is None:
        warning = f"The submission of {name} is missing here, or is not known to be that of its results."
        return replace(section, warnings=[warning])
    if is_only_dataset:
        if not submission_file.is_published(name, section.paths):
            if not submission_file.is_replaceable(section.paths):
                warning = (
                    f"{layout.BEST_SUBMISSION} holds no current model's predictions, and was left as it is. "
                    f"Delete it and run `stopwell report` to submit {name}."
                )
                return replace(section, submission=path, warnings=[warning])
            submission_file.publish_submission(name, section.paths)
        path = layout.BEST_SUBMISSION
    return replace(section, leaderboard=replace(section.leaderboard, is_submitted=True), submission=path)


def _warn_of_stale_results(section: Section, stale_reasons: dict[str, str]) -> list[str]:
    names_by_reason: dict[str, list[str]] = {}
    for name in section.runs.keys() & stale_reasons.keys():
        names_by_reason.setdefault(stale_reasons[name], []).append(name)
    hint = "Run `dvc repro`." if section.leaderboard.dataset else "Run the script again."
    return [
        f"The results of {format_list(sorted(names))} are stale: {reason}. {hint}"
        for reason, names in sorted(names_by_reason.items())
    ]


def _warn_of_absent_results(section: Section, revision: Revision) -> list[str]:
    dataset = section.leaderboard.dataset
    if dataset is None:
        return []
    warnings = []
    absent = [
        name
        for name, settings in (revision.get_section("experiments") | revision.get_section("blends")).items()
        if settings.get("dataset") == dataset and name not in section.runs
    ]
    if skipped := [name for name in absent if name in revision.skipped_names]:
        warnings.append(f"The time limit left too little time for {format_list(skipped)}. {TIME_LIMIT_HINT}")
    if absent := [name for name in absent if name not in skipped]:
        warnings.append(f"There are no results yet for {format_list(absent)}. Run `dvc repro`.")
    pinned = revision.get_section("datasets")[dataset].get("submit")
    if pinned and pinned != section.leaderboard.chosen.name:
        warnings.append(f"`submit` names {pinned}, which has no results on this dataset.")
    return warnings


def _warn_of_missing_files(section: Section) -> list[str]:
    names = [name for name, run in section.runs.items() if run.missing]
    if not names:
        return []
    return [f"This machine lacks local files of {format_list(names)}, so report.html is incomplete and says where."]


def build_sections(revision: Revision, stale_reasons: dict[str, str], paths: StudyPaths) -> list[Section]:
    """Load what the report shows of `revision`, and bring submission.csv up to date."""
    sections = []
    for leaderboard in build_leaderboards(revision):
        section = _load_section(leaderboard, paths)
        if leaderboard.dataset:
            section = _attach_submission(section, is_only_dataset=len(revision.rankings) == 1)
        leaks = [
            f"The column {name} alone predicts the target almost perfectly, which suggests target leakage. "
            "If it is not known before the target is, these scores mean nothing."
            for name in (section.summary or {}).get("giveaways", ())
        ]
        warnings = [
            *_warn_of_stale_results(section, stale_reasons),
            *section.warnings,
            *_warn_of_absent_results(section, revision),
            *leaks,
            *list_warnings(section.leaderboard, section.runs, section.dataset, paths),
            *_warn_of_missing_files(section),
        ]
        sections.append(replace(section, warnings=warnings))
    return sections
