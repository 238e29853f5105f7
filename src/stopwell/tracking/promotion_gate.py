"""The gate of `stopwell promote`: compare a candidate with the model version that holds the alias."""

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from stopwell.comparison.messages import describe_findings, describe_rows
from stopwell.comparison.verdicts import PASSING_VERDICTS, ComparisonOptions, compare_results
from stopwell.core.errors import StopwellError
from stopwell.evaluation.results import format_estimate
from stopwell.records.pairing import Pairing
from stopwell.records.run import VALID_SENTENCES
from stopwell.records.study_paths import StudyPaths
from stopwell.study.revisions import Revision
from stopwell.tracking.tags import PAIRING_TAG

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities.model_registry import ModelVersion


def check_promotion(
    client: MlflowClient, current_version: ModelVersion, experiment: str, force: bool, paths: StudyPaths
) -> str:
    """Return the verdict on `experiment` against `current_version`; raise if it fails the gate and `force` is false."""
    baseline = None
    if artifact_path := current_version.tags.get(PAIRING_TAG):
        with tempfile.TemporaryDirectory() as directory:
            baseline = Pairing.read(Path(client.download_artifacts(current_version.run_id, artifact_path, directory)))
    candidate = Revision.from_directory(paths.directory).results[experiment]
    comparison = compare_results(baseline, candidate.pairing, ComparisonOptions(candidate.tolerance))
    sentences = comparison.remarks if baseline else ["Stopwell did not promote that one, so it has no scores."]
    if comparison.estimate and baseline and candidate.pairing:
        sentences.append(
            f"Its {comparison.metric} differs by {format_estimate(comparison.metric, comparison.estimate)}."
        )
        sentences += describe_findings(comparison, candidate.pairing)
        sentences += describe_rows(comparison, baseline, candidate.pairing)
        if candidate.metrics.valid_is_of:
            sentences.append(VALID_SENTENCES[candidate.metrics.valid_is_of])
    verdict = f"it is {comparison.verdict}. {' '.join(sentences)}"
    if comparison.verdict not in PASSING_VERDICTS and not force:
        raise StopwellError(
            f"nothing was promoted. Against version {current_version.version}, which holds the alias, {verdict} "
            "--force promotes it anyway."
        )
    return f"Against version {current_version.version}, which held the alias, {verdict}"
