"""The params and results of a study or of a project's tracked scripts, in the working tree or at a git commit."""

import csv
import io
import json
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Self

from stopwell.comparison.model_selection import Ranking, rank_results
from stopwell.core import git, layout
from stopwell.core.errors import StopwellError
from stopwell.core.files import JsonObject, translate_read_errors
from stopwell.core.nested_keys import flatten_keys
from stopwell.core.secrets import redact_arguments, redact_params
from stopwell.records.formats import migrate_record
from stopwell.records.pairing import Pairing
from stopwell.records.placeholders import JSON_PLACEHOLDER
from stopwell.records.results import (
    CURVES_FILE,
    METRICS_FILE,
    PAIRING_FILE,
    SCRIPT_FILE,
    SEARCH_FILE,
    ExperimentResult,
    Metrics,
    ScriptSummary,
    SearchSummary,
)
from stopwell.records.study_paths import RELATIVE_PATHS
from stopwell.study.discovery import TEMPLATE_MARKER
from stopwell.study.raw_params import parse_params

RESULT_FILES = (METRICS_FILE, CURVES_FILE, PAIRING_FILE, SCRIPT_FILE, SEARCH_FILE)
FILE_PATTERNS = [
    layout.PARAMS,
    layout.LOCK,
    layout.PIPELINE,
    RELATIVE_PATHS.get_summary_file("*"),
    *(RELATIVE_PATHS.get_results_directory("*") / name for name in RESULT_FILES),
]


def _list_blobs(root: Path, commit: str, directory: str) -> dict[Path, str]:
    """Return the blob id of each file at `commit` that matches `FILE_PATTERNS`, by its path relative to `directory`."""
    pathspecs = sorted({Path(directory, pattern.parts[0]).as_posix() for pattern in FILE_PATTERNS})
    listing = git.run_command(root, "--literal-pathspecs", "ls-tree", "-rz", commit, "--", *pathspecs)
    file_names = {pattern.name for pattern in FILE_PATTERNS}
    blob_ids = {}
    for line in listing.decode(errors="surrogateescape").split("\0")[:-1]:
        attributes, _, name = line.partition("\t")
        if Path(name).name in file_names:
            path = Path(name).relative_to(directory)
            if any(map(path.full_match, FILE_PATTERNS)):
                blob_ids[path] = attributes.split()[2]
    return blob_ids


@dataclass(frozen=True)
class Revision:
    files: dict[Path, bytes]
    """The content of each file, by its path relative to the study."""
    path_prefix: str = ""
    """The text before a file's path in an error message."""

    @classmethod
    def from_directory(cls, directory: Path, path_prefix: str = "") -> Self:
        files = (file for pattern in FILE_PATTERNS for file in directory.glob(pattern.as_posix()))
        return cls({file.relative_to(directory): file.read_bytes() for file in files if file.is_file()}, path_prefix)

    @classmethod
    def from_commit(cls, root: Path, commit: str, directory: str, path_prefix: str) -> Self:
        """Read `directory`, which is relative to the repository's `root`, at `commit`."""
        blob_ids = _list_blobs(root, commit, directory)
        request = "".join(f"{blob_id}\n" for blob_id in blob_ids.values()).encode()
        stream = io.BytesIO(git.run_command(root, "cat-file", "--batch", stdin=request))
        files = {}
        for path in blob_ids:  # Each reply is "<id> blob <size>\n<content>\n".
            size = int(stream.readline().split()[2])
            files[path] = stream.read(size + 1)[:-1]
        return cls(files, path_prefix)

    @cached_property
    def _raw_params(self) -> JsonObject:
        """They are empty if dvc.yaml is the user's own pipeline, since params.yaml is then theirs too."""
        if TEMPLATE_MARKER not in self.files.get(layout.PIPELINE, TEMPLATE_MARKER):
            return {}
        params = parse_params(self.files.get(layout.PARAMS, b""), f"{self.path_prefix}{layout.PARAMS}")
        return params if isinstance(params, dict) and "datasets" in params else {}

    def get_section(self, name: str) -> dict[str, JsonObject]:
        """Return the entries of a section of params.yaml. They are not validated, since a commit may be of any age."""
        entries = self._raw_params.get(name)
        if not isinstance(entries, dict):
            return {}
        return {str(key): value for key, value in entries.items() if isinstance(value, dict)}

    @cached_property
    def scripts(self) -> dict[str, ScriptSummary]:
        script_files = sorted(path for path in self.files if path.name == SCRIPT_FILE)
        scripts = {path.parent.name: self._parse_json(path, ScriptSummary.parse) for path in script_files}
        return {name: script for name, script in scripts.items() if script}

    @cached_property
    def experiments(self) -> dict[str, JsonObject]:
        """The settings of each experiment, blend and tracked script, by name."""
        scripts = {name: script.params | {"seeds": sorted(script.seeds)} for name, script in self.scripts.items()}
        return self.get_section("experiments") | self.get_section("blends") | scripts

    def _get_dataset_settings(self, settings: JsonObject) -> JsonObject:
        return self.get_section("datasets").get(str(settings.get("dataset")), {})

    def get_flat_params(self, experiment: str) -> JsonObject:
        """Return the settings of `experiment` as written, by dotted key, with those of its dataset under ``data``."""
        settings = self.experiments.get(experiment, {})
        # Results of earlier releases may hold a credential.
        if experiment in self.scripts:
            return flatten_keys(redact_params(settings, ()))
        settings = redact_arguments(settings)
        if dataset_settings := self._get_dataset_settings(settings):
            settings = settings | {"data": dataset_settings}
        if time_limit := self._raw_params.get("time_limit"):
            settings = settings | {"time_limit": time_limit}
        return flatten_keys(settings)

    def _parse_json[Parsed](self, path: Path, parse: Callable[[JsonObject], Parsed]) -> Parsed | None:
        content = self.files.get(path)
        if not content or content == JSON_PLACEHOLDER:
            return None
        with translate_read_errors(Path(f"{self.path_prefix}{path}")):
            return parse(json.loads(content))

    @cached_property
    def results(self) -> dict[str, ExperimentResult]:
        """The result of each of `experiments` that has one, by name."""
        results = {name: self._parse_result(name) for name in self.experiments}
        return {name: result for name, result in results.items() if result}

    @cached_property
    def skipped_names(self) -> list[str]:
        """The experiments and blends that `time_limit` skipped, which have no results."""
        return [
            name
            for name in self.experiments
            if self.files.get(RELATIVE_PATHS.get_results_directory(name) / METRICS_FILE) == JSON_PLACEHOLDER
        ]

    def _parse_result(self, name: str) -> ExperimentResult | None:
        directory = RELATIVE_PATHS.get_results_directory(name)
        settings = self.experiments[name]
        script = self.scripts.get(name)
        metrics = self._parse_json(directory / METRICS_FILE, Metrics.parse)
        pairing = self._parse_json(directory / PAIRING_FILE, Pairing.parse)
        if not metrics or not (pairing or script):
            return None
        with translate_read_errors(Path(f"{self.path_prefix}{directory / CURVES_FILE}")):
            curves = list(csv.DictReader(self.files.get(directory / CURVES_FILE, b"").decode().splitlines()))
        if script:
            source_hash = None
            tolerance = script.tolerance
        else:
            summary_file = RELATIVE_PATHS.get_summary_file(str(settings.get("dataset")))
            summary = self._parse_json(summary_file, partial(migrate_record, "summary")) or {}
            source_hash = summary.get("source_hash")
            tolerance = self._get_dataset_settings(settings).get("tolerance")
        search = self._parse_json(directory / SEARCH_FILE, SearchSummary.parse)
        return ExperimentResult(name, settings, metrics, pairing, curves, source_hash, script, search, tolerance)

    def get_submitted_name(self) -> str:
        """Return the name of the model that the study submits, or raise unless there is exactly one."""
        names = [ranking.chosen.name for ranking in self.rankings.values()]
        if not names:
            raise StopwellError(
                "no study here has a submitted model. Name a model, or run `dvc repro` in a study's directory."
            )
        if len(names) > 1:
            raise StopwellError(f"each dataset submits its own model, so name one: {', '.join(names)}.")
        return names[0]

    @cached_property
    def script_rankings(self) -> list[Ranking]:
        """One ranking for each group of scripts that scored the same rows by the same metric."""
        groups = defaultdict[Hashable, list[ExperimentResult]](list)
        for result in self.results.values():
            if result.script and result.pairing:
                groups[result.metric, result.pairing.rows, *result.pairing.fingerprints.values()].append(result)
            elif result.script:
                groups[result.name].append(result)
        return list(map(rank_results, groups.values()))

    @cached_property
    def rankings(self) -> dict[str, Ranking]:
        """The ranking of the experiments and blends on each dataset that has results, by the dataset's name."""
        study_results = [result for result in self.results.values() if not result.script]
        rankings = {}
        for name, dataset in self.get_section("datasets").items():
            if results := [result for result in study_results if result.settings.get("dataset") == name]:
                rankings[name] = rank_results(results, dataset.get("submit"))
        return rankings
