"""STOPWELL_DATA=... python -m benchmarks.stopping.tune DIRECTORY [TASK...]

Record each tuning task once into DIRECTORY: its curve, and the error that a cooldown from every other check leads to.
The plateau rule is then replayed on those, so that a change to it is judged in a second. Rows that were set aside
from the training file stand in for the test split.
"""

import json
import math
import sys
from pathlib import Path
from typing import NotRequired, TypedDict

import numpy as np
from scipy import stats

from benchmarks.harness import print_table
from benchmarks.stopping.tasks import TASKS, encode_rows, evaluate_backend
from stopwell.models.backends.base import Backend, Resumable
from stopwell.stopping.auto import COOLDOWN_FRACTION, MIN_FULL_RATE_STEPS
from stopwell.stopping.plateau import Plateau, PlateauState
from stopwell.training.data import PreparedSplit
from stopwell.training.loop import Loop
from stopwell.training.members import make_loop

SEEDS = range(2)
EFFORTS = (0.1, 0.15, 0.5, 1, 2)
RECORDING_LENGTH = 1.8
"""As a multiple of the steps that patience 10 takes."""


class Check(TypedDict):
    step: int
    value: float
    """The validation loss."""
    noise: float
    """Its standard error."""
    error: NotRequired[float]
    """The test error after a cooldown from this step."""


class Recording(TypedDict):
    error: float
    """The test error under patience 10."""
    steps: int
    """The steps that patience 10 takes."""
    per_epoch: int
    checks: list[Check]


def run_cooldown(loop: Loop, branch: Backend, data: PreparedSplit) -> None:
    """Copy the present state of `loop` into `branch`, and train that through a cooldown on train and valid."""
    if isinstance(loop.backend, Resumable) and isinstance(branch, Resumable):
        branch.set_state({key: array.copy() for key, array in loop.backend.get_state().items()})
    else:
        branch.load_weights(loop.backend.export_weights())
    step = loop.stopper.step
    step_count = math.ceil(COOLDOWN_FRACTION * step)
    rates = loop.batches.experiment.training.learning_rate * np.arange(step_count, 0, -1) / step_count
    batches = loop.batches.extend_with_valid(data.valid, step)
    branch.train(batches.build_steps(step, rates, np.zeros(step_count)))
    branch.update_batch_norm(loop.batches.sample_batches())


def record_task(name: str, seed: int) -> Recording:
    task = TASKS[name]
    splits = task.make_splits(seed, for_tuning=True)
    data = task.prepare_data(splits)
    test = encode_rows(data, splits["test"])
    baseline = make_loop(task.build_experiment(seed, patience=10), data)
    list(baseline.run())

    loop = make_loop(task.build_experiment(seed, min_epochs=10**6), data)
    stopper = loop.stopper
    checks: list[Check] = []
    for point in filter(None, loop.run()):
        noise = stopper.assess(stopper.validate(), calibrate=True).standard_errors["valid_loss"]
        checks.append({"step": stopper.step, "value": point["valid_loss"], "noise": noise})
        if len(checks) % 2:
            branch = make_loop(task.build_experiment(seed), data).backend
            run_cooldown(loop, branch, data)
            checks[-1]["error"] = evaluate_backend(branch, data, test)["error"]
        if stopper.step > max(RECORDING_LENGTH * baseline.stopper.step, MIN_FULL_RATE_STEPS):
            break
    return {
        "error": evaluate_backend(baseline.backend, data, test)["error"],
        "steps": baseline.stopper.step,
        "per_epoch": loop.batches.steps_per_epoch,
        "checks": checks,
    }


def load_or_record(directory: Path, name: str, seed: int) -> Recording:
    file = directory / f"{name}-{seed}.json"
    if not file.exists():
        file.write_text(json.dumps(record_task(name, seed)))
    return json.loads(file.read_text())


def replay_recording(recording: Recording, plateau: Plateau) -> tuple[float, float]:
    """Return the error and the steps under `plateau`, as ratios to those of patience 10."""
    state: PlateauState = {}
    for check in recording["checks"]:
        step = check["step"]
        state = plateau.update(state, step, check["value"])
        if step >= MIN_FULL_RATE_STEPS and plateau.is_reached(state, 1, check["noise"], recording["per_epoch"]):
            break
    cooldowns = [check for check in recording["checks"] if "error" in check]
    log_steps = [math.log(check["step"]) for check in cooldowns]
    error = np.interp(math.log(step), log_steps, [check["error"] for check in cooldowns])
    return error / recording["error"], (1 + COOLDOWN_FRACTION) * step / recording["steps"]


def main() -> None:
    directory = Path(sys.argv[1])
    directory.mkdir(exist_ok=True)
    ratios = {}
    for name in sys.argv[2:] or [name for name, task in TASKS.items() if not task.is_held_out]:
        recordings = [load_or_record(directory, name, seed) for seed in SEEDS]
        replays = [[replay_recording(recording, Plateau(effort)) for effort in EFFORTS] for recording in recordings]
        ratios[name] = np.mean(replays, axis=0)
    ratios["All"] = stats.gmean(list(ratios.values()))
    rows = [[name, *(f"{error:.3f} in {steps:.2f}" for error, steps in ratios[name])] for name in ratios]
    print_table(rows, "Error, in steps", *(f"Effort {effort}" for effort in EFFORTS))


if __name__ == "__main__":
    main()
