"""Count fixed and broken rows, where both results' predictions are at hand. Git does not hold them."""

from pathlib import Path

from stopwell.core import layout
from stopwell.core.files import Arrays, read_arrays
from stopwell.evaluation.correctness import PredictionFlips, count_flips
from stopwell.records.results import ExperimentResult
from stopwell.records.scripts import PREDICTIONS_FILE, find_seed_runs
from stopwell.records.study_paths import StudyPaths
from stopwell.study.locks import parse_locked_stages
from stopwell.study.revisions import Revision

DVC_CACHE = Path(".dvc/cache/files/md5")


def find_flips(
    study: Path, before: tuple[Revision, ExperimentResult], after: tuple[Revision, ExperimentResult]
) -> PredictionFlips | None:
    pairing = after[1].pairing
    if not pairing or not pairing.classes:
        return None
    return count_flips(_load_predictions(study, *before), _load_predictions(study, *after), pairing.classes)


def _load_predictions(study: Path, revision: Revision, result: ExperimentResult) -> list[Arrays]:
    """Return the predictions of each of a script's seeds, or the file that dvc.lock names; none if any is missing."""
    if result.script:
        paths = [
            directory / PREDICTIONS_FILE
            for directory in find_seed_runs(result.name, result.script, StudyPaths(study)).values()
        ]
        expected_count = len(result.script.seeds)
    else:
        stages = parse_locked_stages(revision.files.get(layout.LOCK, b""), study)
        stage = stages.get(f"{'blend' if 'of' in result.settings else 'evaluate'}@{result.name}", {})
        hashes = [output["md5"] for output in stage.get("outs", ()) if output["path"].endswith(".safetensors")]
        roots = [directory for directory in (study, *study.parents) if (directory / ".dvc").is_dir()]
        paths = [root / DVC_CACHE / md5[:2] / md5[2:] for md5 in hashes for root in roots[:1]]
        expected_count = 1
    if len(paths) != expected_count or not all(path.is_file() for path in paths):
        return []
    return [read_arrays(path)[0] for path in paths]
