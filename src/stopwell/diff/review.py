"""Compare every experiment of a repository, and what each dataset submits, with what it was at a base revision."""

from dataclasses import dataclass, field
from pathlib import Path

from stopwell.comparison.verdicts import (
    INCONCLUSIVE,
    NOT_COMPARABLE,
    WORSE,
    Comparison,
    ComparisonOptions,
    compare_results,
)
from stopwell.core import git
from stopwell.core.errors import StopwellError
from stopwell.diff.base_revision import resolve_base
from stopwell.diff.flips import find_flips
from stopwell.diff.renames import match_renamed_scripts
from stopwell.evaluation.correctness import PredictionFlips
from stopwell.records.results import ExperimentResult, SearchSummary
from stopwell.records.study_paths import StudyPaths
from stopwell.study.discovery import find_result_directories, find_result_directories_at, is_study
from stopwell.study.revisions import Revision
from stopwell.study.staleness import find_stale_experiments, find_stale_scripts

NEW = "new"
REMOVED = "removed"
UNCHANGED = "unchanged"
NOT_RERUN = "not rerun"


@dataclass
class Change:
    study: str
    experiment: str
    verdict: str
    before: ExperimentResult | None
    after: ExperimentResult | None
    params: dict[str, tuple[object, object]] = field(default_factory=dict)
    stale: str | None = None
    comparison: Comparison = field(default_factory=Comparison)
    search: SearchSummary | None = None
    """The sweep that chose the new settings."""
    submits: str | None = None
    """The dataset for which the two are the submitted models."""
    flips: PredictionFlips | None = None

    @property
    def is_renamed(self) -> bool:
        return bool(self.before and self.before.name != self.experiment)

    @property
    def name(self) -> str:
        name = (
            f"{self.experiment} (in place of {self.before.name})"
            if self.before and self.is_renamed
            else self.experiment
        )
        return name if self.study == "." else f"{self.study}: {name}"


@dataclass(frozen=True)
class Review:
    commit: str
    base: str
    changes: list[Change]
    gated: list[str]
    """The studies that `--check` covers."""
    watched: list[str]
    """Those of them whose stale results fail it too."""
    accepted: bool = False
    """Whether a change that is inconclusive or not comparable may pass."""

    @property
    def comparison_count(self) -> int:
        return sum(change.comparison.estimate is not None for change in self.changes)

    @property
    def failures(self) -> list[Change]:
        failing = (WORSE,) if self.accepted else (WORSE, INCONCLUSIVE, NOT_COMPARABLE)
        return [
            change
            for change in self.changes
            if (change.study in self.gated and change.verdict in failing)
            or (change.study in self.watched and change.stale)
        ]


def review_changes(
    base: str | None, study_directories: list[Path], paths: StudyPaths, accepted: bool = False
) -> Review:
    root = git.find_repository_root(paths.directory.resolve())
    if root is None:
        raise StopwellError("this is not in a git repository, so there is nothing to compare with.")
    commit, label = resolve_base(root, base)
    present = [directory.relative_to(root).as_posix() for directory in find_result_directories(root)]
    if not (studies := list(dict.fromkeys([*present, *find_result_directories_at(root, commit)]))):
        raise StopwellError(
            "this repository holds no study, and no results of a script. `stopwell init` writes a study, and "
            "`stopwell.track` gives a script its results."
        )
    changes = []
    for study in studies:
        prefix = "" if study == "." else f"{study}/"
        before, after = (
            Revision.from_commit(root, commit, study, f"{commit[:7]}:{prefix}"),
            Revision.from_directory(root / study, prefix),
        )
        stale = find_stale_experiments(StudyPaths(root / study), root) if is_study(root / study) else {}
        stale |= find_stale_scripts(root / study, after.scripts)
        changes += _StudyReview(study, root / study, before, after).list_changes(stale)
    gated = _resolve_study_paths(root, present, study_directories)
    return Review(
        commit,
        label,
        changes,
        gated or studies,
        gated or _select_watched_studies(root, commit, present, paths),
        accepted,
    )


def _resolve_study_paths(root: Path, studies: list[str], directories: list[Path]) -> list[str]:
    studies_by_directory = {(root / study).resolve(): study for study in studies}
    for directory in directories:
        if directory.resolve() not in studies_by_directory:
            raise StopwellError(
                f"{directory} is not a study. From the repository's root, they are: {', '.join(studies)}."
            )
    return [studies_by_directory[directory.resolve()] for directory in directories]


def _select_watched_studies(root: Path, commit: str, studies: list[str], paths: StudyPaths) -> list[str]:
    """Return the study at `paths` and any that the change touches, so that an old stale one blocks no other."""
    enclosing = [study for study in studies if paths.directory.resolve().is_relative_to((root / study).resolve())]
    if not enclosing:
        return studies

    def is_touched(study: str) -> bool:
        differs = not git.is_successful(root, "--literal-pathspecs", "diff", "--quiet", commit, "--", study)
        return differs or not git.is_successful(root, "cat-file", "-e", f"{commit}:{'' if study == '.' else study}")

    return [study for study in studies if study == enclosing[-1] or is_touched(study)]


@dataclass(frozen=True)
class _StudyReview:
    study: str
    directory: Path
    base: Revision
    work: Revision

    def list_changes(self, stale: dict[str, str]) -> list[Change]:
        """Return a change for each experiment, and one for each that takes the place of another."""
        names = self.work.experiments | self.base.experiments
        submissions = self._match_submissions()
        renamed_scripts = match_renamed_scripts(self.base.results, self.work.results)
        # The correction counts what could have changed, so that no result can loosen it for another by changing.
        primary_names = {before for before, _ in submissions.values()}
        secondary_count = sum(name in self.work.results for name in self.base.results.keys() - primary_names)
        secondary_count = max(1, secondary_count + len(renamed_scripts))
        changes = {
            (name, name): self._compare(name, name, 1 if name in primary_names else secondary_count)
            for name in names
            if not any(name in pair for pair in renamed_scripts)
        }
        changes |= {pair: self._compare(*pair, secondary_count) for pair in renamed_scripts}
        for change in changes.values():
            change.stale = stale.get(change.experiment)
        for dataset, pair in submissions.items():
            if pair not in changes:
                changes[pair] = self._compare(*pair, comparison_count=1)
            changes[pair].submits = dataset
        return list(changes.values())

    def _match_submissions(self) -> dict[str, tuple[str, str]]:
        """Return, by dataset, the name that was submitted and the name that is now."""
        before, after = dict(self.base.rankings), self.work.rankings
        removed = [name for name in before if name not in after]
        added = [name for name in after if name not in before]
        if len(removed) == len(added) == 1:  # The dataset was renamed.
            before[added[0]] = before[removed[0]]
        return {name: (before[name].chosen.name, after[name].chosen.name) for name in after if name in before}

    def _compare(self, base_name: str, name: str, comparison_count: int) -> Change:
        before, after = self.base.results.get(base_name), self.work.results.get(name)
        if name not in self.work.experiments or before is None:
            return Change(self.study, name, NEW if name in self.work.experiments else REMOVED, before, after)
        old, new = self.base.get_flat_params(base_name), self.work.get_flat_params(name)
        params = {key: (old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)}
        change = Change(self.study, name, NOT_RERUN if after is None else UNCHANGED, before, after, params)
        if name in self.work.skipped_names:
            change.comparison = Comparison(remarks=[f"The time limit left too little time for {name}."])
            change.verdict = change.comparison.verdict
        if after is None or (before.metrics, before.pairing) == (after.metrics, after.pairing):
            return change
        if after.search and after.is_search_winner and after.search != self.base.results.get(name, before).search:
            change.search = after.search
        trial_count = change.search.trials - 1 if change.search else 1
        options = ComparisonOptions(after.tolerance, comparison_count, trial_count)
        change.comparison = compare_results(before.pairing, after.pairing, options)
        change.verdict = change.comparison.verdict
        alignment = change.comparison.alignment
        if alignment and alignment.has_same_rows and not alignment.relabeled_fraction:
            change.flips = find_flips(self.directory, (self.base, before), (self.work, after))
        return change
