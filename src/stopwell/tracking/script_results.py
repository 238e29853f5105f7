"""Write `results/<name>/` for a run of a user's own script, beside the other seeds that it already holds."""

import csv
from contextlib import suppress
from pathlib import Path

from stopwell.comparison.format2_rows import upgrade_to_rows
from stopwell.core.errors import StopwellError
from stopwell.core.text import format_count
from stopwell.evaluation.evidence import RunDetails, build_pairing
from stopwell.evaluation.results import (
    compute_metric_deviations,
    summarize_metrics,
    summarize_stops,
    write_confusion,
    write_curves,
)
from stopwell.evaluation.user_predictions import UserPredictions
from stopwell.records.pairing import Pairing
from stopwell.records.results import (
    CONFUSION_FILE,
    CURVES_FILE,
    METRICS_FILE,
    PAIRING_FILE,
    SCRIPT_FILE,
    Metrics,
    MetricValues,
    ScriptSummary,
)
from stopwell.records.run import Member


def _load_other_seeds(
    directory: Path, script: ScriptSummary, pairing: Pairing | None, valid: UserPredictions | None
) -> tuple[ScriptSummary, Pairing | None] | None:
    """Return the results that this run is another seed of, or None after saying why it replaces them."""
    try:
        old_script = ScriptSummary.read(directory / SCRIPT_FILE)
        old_pairing = upgrade_to_rows(Pairing.read(directory / PAIRING_FILE), valid.validation) if valid else None
    except StopwellError:  # There are none, they are half merged, or DVC has removed a file.
        return None
    other_seeds = old_script.seeds.keys() - script.seeds.keys()
    if not other_seeds:
        return None
    compared_fields = ("fingerprints", "blocks", "classes", "metric", "has_probabilities")
    has_same_rows = all(getattr(old_pairing, name, None) == getattr(pairing, name, None) for name in compared_fields)
    if old_script.params != script.params:
        difference = "other params"
    elif old_script.code_hash != script.code_hash:
        difference = "other code"
    elif not has_same_rows or (old_pairing and old_pairing.seed_count != len(old_script.seeds)):
        difference = "other validation rows"
    else:
        return old_script, old_pairing
    replaced = format_count(len(other_seeds), "other seed")
    print(f"{directory.name}: This run has {difference}, so it replaces the results of {replaced}.")
    return None


def merge_seeds(old: Pairing, old_seeds: list[int], new: Pairing, seed: int) -> Pairing:
    """Return `new`, which holds `seed` alone, with the other seeds of `old`."""
    metrics = {}
    for name in new.metrics:
        if name not in old.metrics:
            continue
        by_seed = dict(zip(old_seeds, old.metrics[name].seeds, strict=True)) | {seed: new.metrics[name].seeds[0]}
        metrics[name] = new.metrics[name].model_copy(update={"seeds": [by_seed[key] for key in sorted(by_seed)]})
    return new.model_copy(update={"metrics": metrics})


def _read_members(directory: Path, seeds: list[int]) -> dict[int, Member]:
    """Return a member for each of `seeds`, with its curve from the results in `directory`."""
    members = {seed: Member(seed=seed) for seed in seeds}
    with suppress(FileNotFoundError), (directory / CURVES_FILE).open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            seed = int(row.pop("seed", seeds[0]))
            point = {name: int(cell) if name == "step" else float(cell) for name, cell in row.items() if cell}
            members[seed].curve.append(point)
    return members


def _pool_metrics(seed_metrics: list[Metrics]) -> Metrics:
    """Return the mean and the deviation over `seed_metrics`, for each split that all of them have scored."""
    if len(seed_metrics) == 1:
        return seed_metrics[0]
    means: dict[str, MetricValues] = {"valid": {}}
    deviations = {}
    for split in ("valid", "test"):
        scores = [getattr(metrics, split) for metrics in seed_metrics]
        if all(scores):
            means[split] = summarize_metrics(scores)
            deviations[split] = compute_metric_deviations(scores)
    stops = dict(summarize_stops(seed_metrics)) if all(metrics.stop_reason for metrics in seed_metrics) else {}
    return Metrics.model_validate(means | stops | {"seeds": len(seed_metrics), "spread": deviations})


def write_results(
    directory: Path, script: ScriptSummary, member: Member, valid: UserPredictions | None, details: RunDetails
) -> Metrics:
    """Write the one seed of `script` into `directory`, and return the metrics over all the seeds that are there."""
    pairing = build_pairing(valid.validation, [details], valid.has_probabilities) if valid else None
    members = {member.seed: member}
    if other_seeds := _load_other_seeds(directory, script, pairing, valid):
        old_script, old_pairing = other_seeds
        old_seeds = sorted(old_script.seeds)
        pairing = merge_seeds(old_pairing, old_seeds, pairing, member.seed) if old_pairing and pairing else None
        script = script.model_copy(update={"seeds": dict(sorted((old_script.seeds | script.seeds).items()))})
        members = _read_members(directory, old_seeds) | members
    metrics = _pool_metrics(list(script.seeds.values()))

    script.write(directory / SCRIPT_FILE)
    metrics.write(directory / METRICS_FILE)
    if pairing:
        pairing.write(directory / PAIRING_FILE)
    else:
        (directory / PAIRING_FILE).unlink(missing_ok=True)
    write_curves(directory, [members[seed] for seed in sorted(members)])
    if valid and valid.validation.task.CHARTS:
        validation = valid.validation
        _, predictions = validation.members[0]
        write_confusion(directory, *validation.task.get_confusion_indices(predictions, validation.labels))
    else:
        (directory / CONFUSION_FILE).unlink(missing_ok=True)
    return metrics
