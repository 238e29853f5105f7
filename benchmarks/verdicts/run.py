"""STOPWELL_DATA=... python -m benchmarks.verdicts.run CACHE_DIRECTORY [--tuning] [--workers N] [CASE...]

Trains each case with several seeds and with each planted fault, and judges the results with the function that
`stopwell diff` and `stopwell promote` call. Finished runs are kept in CACHE_DIRECTORY.
"""

import argparse
import json
import os
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import reduce
from itertools import permutations, product
from multiprocessing import get_context
from pathlib import Path

import numpy as np

from benchmarks.harness import print_table
from benchmarks.verdicts.cases import CASES, TUNING_CASES, StudyCase
from benchmarks.verdicts.training import CLEAN_ROWS, DIVERGENT_RATE, MNIST_WIDTHS, NO_FAULT, list_faults, run_case
from stopwell.comparison.verdicts import PASSING_VERDICTS, WORSE, compare_results
from stopwell.core.names import split_words
from stopwell.records.pairing import Pairing
from stopwell.tracking.script_results import merge_seeds

SEED_COUNT = 16
FAULT_SEED_COUNT = 8
RETRAIN_SEED_COUNT = 4
MNIST_SEED_COUNT = 10
TRIPLE_COUNT = 100
MIN_COLLAPSE = 0.25

type RunKey = tuple[str, str, int]


def get_cache_path(cache_directory: Path, key: RunKey) -> Path:
    return cache_directory / "{}, {}, {}.json".format(*key)


def train_run(cache_directory: Path, key: RunKey) -> None:
    get_cache_path(cache_directory, key).write_text(json.dumps(run_case(*key)))


def load_runs(cache_directory: Path, name: str, fault: str) -> list[Pairing | None]:
    """Return None for a run that Stopwell refused, which leaves no result to pass."""
    contents = [json.loads(path.read_text()) for path in sorted(cache_directory.glob(f"{name}, {fault}, *.json"))]
    return [Pairing.parse(content["pairing"]) if "pairing" in content else None for content in contents]


def is_collapse(cache_directory: Path, name: str, fault: str, index: int) -> bool:
    """Return whether the test rows confirm that a planted fault lost a quarter of the gain, overall or for a target."""
    baseline, candidate = (
        json.loads(sorted(cache_directory.glob(f"{name}, {kind}, *.json"))[index].read_text())
        for kind in (NO_FAULT, fault)
    )
    pairing = Pairing.parse(baseline["pairing"])
    evidence = {pairing.metric: pairing.metrics[pairing.metric]}
    evidence |= {f"rmse_{'_'.join(split_words(target))}": entry["rmse"] for target, entry in pairing.targets.items()}
    before, after = baseline["metrics"]["test"], candidate["metrics"]["test"]
    return any(
        (after[key] - before[key]) / (entry.constant_score - entry.seeds[0].score) > MIN_COLLAPSE
        for key, entry in evidence.items()
        if key == pairing.metric or entry.constant_score > entry.seeds[0].score
    )


def pool_seeds(runs: list[Pairing]) -> Pairing:
    return reduce(lambda pooled, run: merge_seeds(pooled, [*range(pooled.seed_count)], run, pooled.seed_count), runs)


def count_failures(pairs: list[tuple[Pairing, Pairing]]) -> int:
    return sum(compare_results(*pair).verdict not in PASSING_VERDICTS for pair in pairs)


def judge_case(cache_directory: Path, name: str, faults: list[str]) -> tuple[list[object], Counter[str]]:
    """Return the case's row of the table, and its counts."""
    runs = [run for run in load_runs(cache_directory, name, NO_FAULT) if run]
    lone_pairs = list(permutations(runs, 2))
    draws = (np.random.default_rng(seed).permutation(len(runs))[:6].reshape(2, 3) for seed in range(TRIPLE_COUNT))
    triple_pairs = [(pool_seeds([runs[i] for i in one]), pool_seeds([runs[i] for i in other])) for one, other in draws]
    counts = Counter(lone=len(lone_pairs), lone_failed=count_failures(lone_pairs))
    counts.update(triple=len(triple_pairs), triple_failed=count_failures(triple_pairs))
    retrain_pairs = list(product(runs, filter(None, load_runs(cache_directory, name, CLEAN_ROWS))))
    counts.update(retrain=len(retrain_pairs), retrain_failed=count_failures(retrain_pairs))
    for fault in faults:
        for index, candidate in enumerate(load_runs(cache_directory, name, fault)):
            if candidate is None:
                counts["refused"] += 1
                continue
            baseline = runs[index]
            if fault == DIVERGENT_RATE:  # One or two of three seeds diverge.
                baseline = pool_seeds(runs[index : index + 3])
                candidate = pool_seeds([runs[index + 3], candidate if index % 2 else runs[index + 4], candidate])
            comparison = compare_results(baseline, candidate)
            kind = "collapses" if is_collapse(cache_directory, name, fault, index) else "milder"
            counts.update([kind, f"{kind}: {comparison.verdict}"])
            if comparison.verdict in PASSING_VERDICTS:
                counts[f"{kind}_passed"] += 1
                print(f"{name}, {fault}, run {index} ({kind}) passes: {comparison.metric} {comparison.scores}")
    return [name, (CASES | TUNING_CASES)[name].description, *format_counts(counts)], counts


def format_counts(counts: Counter[str]) -> list[str]:
    rates = [
        f"{counts[f'{key}_failed'] / counts[key]:.1%} of {counts[key]:,}" if counts[key] else ""
        for key in ("lone", "triple", "retrain")
    ]
    return [*(f"{counts[f'{kind}_passed']} of {counts[kind]}" for kind in ("collapses", "milder")), *rates]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cache_directory", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--tuning", action="store_true")
    parser.add_argument("--workers", type=int, default=os.process_cpu_count())
    options = parser.parse_args()
    cache_directory = options.cache_directory.resolve()
    cache_directory.mkdir(parents=True, exist_ok=True)
    cases = TUNING_CASES if options.tuning else CASES
    faults = {name: list_faults(case) for name, case in cases.items() if name in (options.names or cases)}
    has_mnist = "mnist" in options.names or not (options.names or options.tuning)

    keys = [(name, NO_FAULT, seed) for name in faults for seed in range(SEED_COUNT)]
    fault_seeds = range(100, 100 + (2 if options.tuning else FAULT_SEED_COUNT))
    keys += [(name, fault, seed) for name in faults for fault in faults[name] for seed in fault_seeds]
    studies = [name for name in faults if isinstance(cases[name], StudyCase)]
    keys += [(name, CLEAN_ROWS, seed) for name in studies for seed in range(200, 200 + RETRAIN_SEED_COUNT)]
    if has_mnist:
        for offset, name in enumerate(MNIST_WIDTHS):
            keys += [(name, NO_FAULT, offset * MNIST_SEED_COUNT + seed) for seed in range(MNIST_SEED_COUNT)]
    keys = [key for key in keys if not get_cache_path(cache_directory, key).exists()]
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    with ProcessPoolExecutor(options.workers, get_context("spawn")) as pool:
        list(pool.map(train_run, [cache_directory] * len(keys), keys))

    if faults:
        rows, counts = zip(*(judge_case(cache_directory, name, faults[name]) for name in faults), strict=True)
        total = sum(counts, Counter[str]())
        headers = [
            "Data",
            "Kind",
            "Collapses passed",
            "Milder faults passed",
            "Seed changes failed, one a side",
            "Three a side",
            "With clean new rows",
        ]
        print_table([*rows, ["All", "", *format_counts(total)]], *headers)
        print("Verdicts on the collapses:", {key: count for key, count in total.items() if "_" not in key})
    if has_mnist:
        wide, narrow = (load_runs(cache_directory, name, NO_FAULT) for name in MNIST_WIDTHS)
        comparisons = [compare_results(*pair) for pair in product(wide, narrow)]
        drop = 100 * np.mean([comparison.scores[0] - comparison.scores[1] for comparison in comparisons])
        failed_count = sum(comparison.verdict not in PASSING_VERDICTS for comparison in comparisons)
        worse_count = sum(comparison.verdict == WORSE for comparison in comparisons)
        print(f"MNIST, a drop of {drop:.2f} points: {failed_count} of {len(comparisons)} fail, {worse_count} as worse")


if __name__ == "__main__":
    main()
