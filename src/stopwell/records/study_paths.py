"""Where a study keeps its files."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from stopwell.core import layout


@dataclass(frozen=True)
class StudyPaths:
    """The paths of the study in `directory`, or of a project whose tracked scripts keep their results there.

    Each path is `directory` joined with a fixed relative path. So with `Path()` all paths stay relative, which is how
    commands print them and how dvc.yaml, plans and records store them.
    """

    directory: Path

    @classmethod
    def from_current_directory(cls) -> Self:
        """Only entry points call this: the command line, the stage launcher and `track`."""
        return cls(Path())

    def shorten_paths(self, text: str) -> str:
        """Return `text` with each path that begins with `directory` made relative to it."""
        return text if self.directory == Path() else text.replace(f"{self.directory}{os.sep}", "")

    @property
    def params_file(self) -> Path:
        return self.directory / layout.PARAMS

    @property
    def pipeline_file(self) -> Path:
        return self.directory / layout.PIPELINE

    @property
    def lock_file(self) -> Path:
        return self.directory / layout.LOCK

    @property
    def encoders_lock_file(self) -> Path:
        return self.directory / layout.ENCODERS

    @property
    def code_lock_file(self) -> Path:
        return self.directory / layout.CODE_LOCK

    @property
    def requirements_file(self) -> Path:
        return self.directory / layout.REQUIREMENTS

    @property
    def markdown_report_file(self) -> Path:
        return self.directory / layout.REPORT

    @property
    def html_report_file(self) -> Path:
        return self.directory / layout.HTML_REPORT

    @property
    def best_submission_file(self) -> Path:
        return self.directory / layout.BEST_SUBMISSION

    @property
    def custom_directory(self) -> Path:
        return self.directory / layout.CUSTOM

    @property
    def raw_directory(self) -> Path:
        return self.directory / layout.RAW

    @property
    def plans_directory(self) -> Path:
        return self.directory / layout.PLANS

    @property
    def models_directory(self) -> Path:
        return self.directory / "models"

    @property
    def predictions_directory(self) -> Path:
        return self.directory / "predictions"

    @property
    def blends_directory(self) -> Path:
        """It is outside `models/` and `predictions/`, because a blend stage depends on both as a whole."""
        return self.directory / "blends"

    @property
    def results_directory(self) -> Path:
        return self.directory / "results"

    @property
    def submissions_directory(self) -> Path:
        return self.directory / "submissions"

    def get_plan_file(self, stage: str, name: str) -> Path:
        return self.plans_directory / stage / f"{name}.json"

    def get_code_plan_file(self, stage: str, experiment: str = "") -> Path:
        """Only the train stage has one for each `experiment`."""
        return self.get_plan_file("code", f"{stage}-{experiment}" if stage == "train" else stage)

    def get_source_file(self, dataset: str, split: str) -> Path:
        return self.directory / "data" / dataset / "source" / f"{split}.arrow"

    def get_source_details_file(self, dataset: str) -> Path:
        return self.directory / "data" / dataset / "source" / "details.json"

    def get_split_file(self, dataset: str, split: str) -> Path:
        return self.directory / "data" / dataset / f"{split}.arrow"

    def get_train_valid_files(self, dataset: str) -> list[Path]:
        """Return the only splits that training, early stopping and sweeps may read."""
        return [self.get_split_file(dataset, "train"), self.get_split_file(dataset, "valid")]

    def get_summary_file(self, dataset: str) -> Path:
        return self.directory / "data" / dataset / "summary.json"

    def get_model_directory(self, experiment: str) -> Path:
        return self.models_directory / experiment

    def get_predictions_file(self, experiment: str) -> Path:
        return self.predictions_directory / f"{experiment}.safetensors"

    def get_blend_directory(self, blend: str) -> Path:
        return self.blends_directory / blend

    def get_blend_predictions_file(self, blend: str) -> Path:
        return self.blends_directory / f"{blend}.safetensors"

    def get_results_directory(self, name: str) -> Path:
        return self.results_directory / name

    def get_submission_file(self, name: str) -> Path:
        return self.submissions_directory / f"{name}.csv"

    def _is_blend(self, name: str) -> bool:
        return self.get_blend_directory(name).is_dir() and not self.get_plan_file("train", name).exists()

    def find_model_directory(self, name: str) -> Path:
        """Return the model of `name`, which is an experiment or a blend."""
        return self.get_blend_directory(name) if self._is_blend(name) else self.get_model_directory(name)

    def find_predictions_file(self, name: str) -> Path:
        """Return the predictions of `name`, which is an experiment or a blend."""
        return self.get_blend_predictions_file(name) if self._is_blend(name) else self.get_predictions_file(name)

    @property
    def workspace_root(self) -> Path:
        """The nearest directory, from the study upwards, that holds `.dvc` or `.git`; else the study itself."""
        directory = self.directory.resolve()
        for candidate in (directory, *directory.parents):
            if (candidate / ".dvc").is_dir() or (candidate / ".git").exists():
                return candidate
        return directory

    @property
    def project_root(self) -> Path:
        """`workspace_root` or, under `dvc exp run --temp`, the project that the workspace is a copy of."""
        return Path(os.environ.get("DVC_ROOT") or self.workspace_root)

    @property
    def path_in_project(self) -> str:
        """The POSIX path from `workspace_root` to the study."""
        return self.directory.resolve().relative_to(self.workspace_root).as_posix()

    @property
    def scratch_directory(self) -> Path:
        """It holds checkpoints, sweeps, script runs and locks. Git ignores it, and it outlives `dvc exp run --temp`."""
        return self.project_root / ".stopwell"

    @property
    def locks_directory(self) -> Path:
        return self.scratch_directory / "locks"

    @property
    def checkpoints_directory(self) -> Path:
        return self.scratch_directory / "checkpoints"

    @property
    def explanations_directory(self) -> Path:
        return self.scratch_directory / "explanations"

    @property
    def sweeps_directory(self) -> Path:
        return self.scratch_directory / "sweeps"

    @property
    def script_runs_directory(self) -> Path:
        """It holds `<name>/<run>/` for each run of a tracked script."""
        return self.scratch_directory / "runs"


RELATIVE_PATHS = StudyPaths(Path())
"""The paths relative to any study, as dvc.yaml, dvc.lock, git and messages name them."""
