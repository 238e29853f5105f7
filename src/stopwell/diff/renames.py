"""Match each tracked script that is gone with the one that replaces it, so that a new name escapes no verdict."""

from collections import defaultdict
from collections.abc import Callable, Hashable

from stopwell.records.results import ExperimentResult


def match_renamed_scripts(
    before: dict[str, ExperimentResult], after: dict[str, ExperimentResult]
) -> list[tuple[str, str]]:
    """Return pairs of a removed script's name and a new one's, on the strongest evidence that they solve one problem.

    Among several that match alike, the best removed one goes with the best new one, and so on down.
    """
    removed = [result for name, result in before.items() if result.script and name not in after]
    added = [result for name, result in after.items() if result.script and name not in before]
    pairs = []
    describers: tuple[Callable[[ExperimentResult], Hashable], ...] = (_describe_rows, _describe_task, lambda _: "any")
    for describe in describers:
        groups = defaultdict[Hashable, tuple[list[ExperimentResult], list[ExperimentResult]]](lambda: ([], []))
        for side, results in enumerate((removed, added)):
            for result in sorted(results, key=_get_rank_key):
                groups[describe(result)][side].append(result)
        for old_results, new_results in groups.values():
            for old, new in zip(old_results, new_results, strict=False):
                pairs.append((old.name, new.name))
                removed.remove(old)
                added.remove(new)
    return pairs


def _describe_rows(result: ExperimentResult) -> Hashable:
    return result.pairing and (result.pairing.rows, *result.pairing.fingerprints.items())


def _describe_task(result: ExperimentResult) -> Hashable:
    return result.pairing and (result.pairing.meaning.get("task"), *result.pairing.classes)


def _get_rank_key(result: ExperimentResult) -> tuple[str, float]:
    return result.metric, result.sign * result.metrics.valid.get(result.metric, result.sign * float("inf"))
