"""STOPWELL_DATA=... python -m benchmarks.stopping.run

Train every held-out task under every policy and seed, one single-threaded run per core, and append each
result to a file. Run it again to resume after an interruption; delete the file to start over.
"""

import argparse
import json
import math
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import lru_cache
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.stopping.tasks import TASKS, encode_rows, evaluate_backend
from stopwell import Patience
from stopwell.core.files import write_text
from stopwell.stopping.monitor import Monitor
from stopwell.training.data import PreparedSplit
from stopwell.training.loop import Loop
from stopwell.training.members import make_loop

RESULTS_FILE = Path(__file__).with_name("results.jsonl")
EFFORTS = {"default": 1.0, "low-effort": 0.15}
COSINE_LENGTHS = (0.5, 1, 2)
"""As multiples of the best epoch under patience 10."""

type Result = dict[str, Any]
"""A line of `RESULTS_FILE`. Under patience 10 it has `kept`, the best epoch."""
type PolicyResults = Iterator[tuple[str, Result]]


class Trial:
    """A task under one seed."""

    def __init__(self, name: str, seed: int) -> None:
        self.task = TASKS[name]
        self.seed = seed
        self.splits = self.task.make_splits(seed)
        self.data = self.task.prepare_data(self.splits)
        list(self.build_loop(max_steps=4).run())  # a warm-up, so that no policy's time includes set-up

    def build_loop(self, schedule: str = "constant", **stopping: object) -> Loop:
        return make_loop(self.task.build_experiment(self.seed, schedule, **stopping), self.data)

    def evaluate_loop(self, loop: Loop, seconds: float, epochs: float, data: PreparedSplit | None = None) -> Result:
        data = data or self.data
        test = encode_rows(data, self.splits["test"])
        metrics = evaluate_backend(loop.backend, data, test, loop.stopper.temperature)
        return {"seconds": round(seconds, 3), "epochs": epochs} | {key: round(metrics[key], 6) for key in metrics}

    def run_loop(
        self, loop: Loop, on_check: Callable[[Result], object] | None = None, data: PreparedSplit | None = None
    ) -> Result:
        start = time.process_time()
        for point in loop.run():
            if point and on_check:
                on_check(point)
        return self.evaluate_loop(loop, time.process_time() - start, loop.outcome.stopped_epoch, data)

    def run_patience_policies(self) -> PolicyResults:
        """Run patience 10, replay patience 3 on its curve, and refit on all rows for its best number of epochs."""
        loop = self.build_loop(patience=10)
        short_monitor = Monitor([Patience(3)])
        short_stop = None
        start = time.process_time()

        def replay_point(point: Result) -> None:
            nonlocal short_stop
            short_monitor.record_check(point)
            if short_monitor.stopped and short_stop is None:
                short_stop = (loop.stopper.best, time.process_time() - start, point["epoch"])

        result = self.run_loop(loop, replay_point)
        best_epoch = loop.outcome.best_epoch
        yield "patience-10", result | {"kept": best_epoch}

        assert short_stop
        weights, seconds, epochs = short_stop
        assert weights is not None
        loop.backend.weights.set(weights)
        yield "patience-3", self.evaluate_loop(loop, seconds, epochs)

        all_data = self.task.prepare_data(self.splits, "all")
        refit_loop = make_loop(self.task.build_experiment(self.seed, patience=10), all_data, epochs=best_epoch)
        refit_result = self.run_loop(refit_loop, data=all_data)
        yield "refit", refit_result | {key: result[key] + refit_result[key] for key in ("seconds", "epochs")}

    def run_stopwell_policies(self) -> PolicyResults:
        for name, effort in EFFORTS.items():
            yield name, self.run_loop(self.build_loop(effort=effort))

    def run_schedule_policies(self, best_epoch: float) -> PolicyResults:
        loop = self.build_loop(patience=10)
        dummy_optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)  # its rate is the factor for the loop's
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(dummy_optimizer, factor=0.1, patience=3)

        def get_rate_factors(step_count: int) -> np.ndarray:
            return np.full(step_count, dummy_optimizer.param_groups[0]["lr"])

        loop.stopper.get_rate_factors = get_rate_factors  # type: ignore[method-assign]
        yield "reduce", self.run_loop(loop, lambda point: scheduler.step(point["valid_loss"]))

        cosine_results = [
            self.run_loop(self.build_loop("cosine", policy="classic", max_epochs=math.ceil(length * best_epoch)))
            for length in COSINE_LENGTHS
        ]
        yield "cosine", min(cosine_results, key=lambda result: result["error"])


POLICY_GROUPS: dict[str, Callable[..., PolicyResults]] = {
    "patience": Trial.run_patience_policies,
    "stopwell": Trial.run_stopwell_policies,
    "schedules": Trial.run_schedule_policies,
}
_get_trial = lru_cache(maxsize=1)(Trial)


def run_group(task: str, seed: int, group: str, *arguments: float) -> list[Result]:
    results = POLICY_GROUPS[group](_get_trial(task, seed), *arguments)
    return [{"task": task, "seed": seed, "group": group, "policy": policy} | result for policy, result in results]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    held_out_tasks = [name for name, task in TASKS.items() if task.is_held_out]
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=held_out_tasks)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--schedule-seeds", type=int, default=1, help="for the slow policies, which have a schedule")
    parser.add_argument("--results", type=Path, default=RESULTS_FILE)
    options = parser.parse_args()
    results = list(map(json.loads, options.results.read_text().splitlines())) if options.results.exists() else []
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
    pool = ProcessPoolExecutor(os.cpu_count(), get_context("spawn"))

    def run_missing_jobs(jobs: list[tuple]) -> None:
        """Run those of `jobs` that `results` lacks. A job is the arguments of `run_group`."""
        finished = {(result["task"], result["seed"], result["group"]) for result in results}
        for future in as_completed([pool.submit(run_group, *job) for job in jobs if job[:3] not in finished]):
            results.extend(future.result())
            write_text(options.results, "".join(json.dumps(result) + "\n" for result in results))
            print(*(results[-1][key] for key in ("task", "seed", "group")), flush=True)

    try:
        trials = [(task, seed) for seed in range(options.seeds) for task in options.tasks]
        run_missing_jobs([(task, seed, group) for task, seed in trials for group in ("patience", "stopwell")])
        best_epochs = {(result["task"], result["seed"]): result["kept"] for result in results if "kept" in result}
        schedule_trials = [(task, seed) for task, seed in trials if seed < options.schedule_seeds]
        run_missing_jobs([(task, seed, "schedules", best_epochs[task, seed]) for task, seed in schedule_trials])
    finally:
        pool.shutdown(cancel_futures=True)


if __name__ == "__main__":
    main()
