"""Train one run of a case, as a study or as a tracked script, and return the results that git would hold."""

import io
import json
import os
import tempfile
from contextlib import chdir, redirect_stderr, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import stopwell
from benchmarks.verdicts.cases import CASES, NEW_ROW_FRACTION, TUNING_CASES, ScriptCase, StudyCase
from stopwell.data.rows import Rows
from stopwell.records.study_paths import StudyPaths
from stopwell.stages import check, evaluate, fetch, split, train

NO_FAULT = "none"
SHUFFLED_LABELS = "shuffled labels"
DROPPED_FEATURE = "main feature dropped"
DIVERGENT_RATE = "divergent rate"
CORRUPT_ROWS = "corrupt new rows"
ONE_TARGET = "one target of several"
CLEAN_ROWS = "clean new rows"
"""Not a fault: an ordinary retrain."""
MNIST_WIDTHS = {"mnist-wide": 128, "mnist-narrow": 32}


def list_faults(case: StudyCase | ScriptCase) -> list[str]:
    faults = [SHUFFLED_LABELS, DIVERGENT_RATE, CORRUPT_ROWS]
    if isinstance(case, StudyCase) and case.main_features:
        faults.append(DROPPED_FEATURE)
    if isinstance(case, StudyCase) and len(case.targets) > 1:
        faults.append(ONE_TARGET)
    return faults


def run_case(name: str, fault: str, seed: int) -> dict[str, Any]:
    """Return the content of pairing.json and metrics.json, or the error with which the run was refused."""
    os.environ.update(STOPWELL_TRACKING="off", STOPWELL_WORKERS="1")
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        Path(".stopwell").mkdir()
        try:
            with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
                if name in MNIST_WIDTHS:
                    experiment = {"model": "mlp", "defaults": "plain", "network": {"hidden": [MNIST_WIDTHS[name]]}}
                    run_study({"source": "mnist"}, experiment | {"seed": seed})
                elif isinstance(case := (CASES | TUNING_CASES)[name], StudyCase):
                    run_study(*plant_study_fault(case, fault, seed), fault)
                else:
                    run_script(case, fault, seed)
        except stopwell.StopwellError as error:
            return {"error": str(error)}
        return {key: json.loads(Path(f"results/run/{key}.json").read_text()) for key in ("pairing", "metrics")}


def plant_study_fault(case: StudyCase, fault: str, seed: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """Write the training and test files, and return the settings of the dataset and of the experiment."""
    random = np.random.default_rng(seed)
    table = case.load_table().reset_index(drop=True)
    dataset = {"train": "raw/train.csv", "test": "raw/test.csv", "target": "target", "valid": 0.2} | case.dataset
    if "id" not in dataset:
        table = table.assign(id=table.index)
        dataset["id"] = "id"
    experiment = case.experiment | {"seed": 10 * seed}
    new_count = round(NEW_ROW_FRACTION * len(table))
    rows, new_rows = table[:-new_count].copy(), table[-new_count:].copy()
    test_rows = new_rows
    if fault == DROPPED_FEATURE:
        dataset["ignore"] = [*dataset.get("ignore", ()), *case.main_features]
    elif fault == DIVERGENT_RATE:
        experiment["training"] = {"learning_rate": 30.0}
    elif fault == CLEAN_ROWS:
        rows = pd.concat([rows, new_rows[: new_count // 2]])
        test_rows = new_rows[new_count // 2 :]
    elif fault == CORRUPT_ROWS:
        # A faulty export: numbers are tripled in the newest rows, or as many rows again arrive with random classes.
        is_numeric = table[case.targets[0]].nunique() > 20
        corrupt_rows = (
            new_rows[: new_count // 2].copy() if "time" in dataset else rows.sample(frac=1, random_state=seed)
        )
        if is_numeric:
            corrupt_rows[case.targets] *= 3
        else:
            corrupt_rows[case.targets] = corrupt_rows[case.targets].to_numpy()[random.permutation(len(corrupt_rows))]
        if "time" in dataset:
            test_rows = new_rows[new_count // 2 :]
        else:
            corrupt_rows[dataset["id"]] = [f"new{index}" for index in range(len(corrupt_rows))]
        rows = pd.concat([rows, corrupt_rows])
    Path("raw").mkdir()
    rows.to_csv(dataset["train"], index=False)
    test_rows.to_csv(dataset["test"], index=False)
    return dataset, experiment


def run_study(dataset: dict[str, Any], experiment: dict[str, Any], fault: str = NO_FAULT) -> None:
    params = {"datasets": {"data": dataset}, "experiments": {"run": {"dataset": "data", **experiment}}}
    paths = StudyPaths.from_current_directory()
    paths.params_file.write_text(json.dumps(params))
    check.run(paths)
    fetch.run("data", paths)
    split.run("data", paths)
    if fault in (SHUFFLED_LABELS, ONE_TARGET):  # In the train split only, since other validation labels always fail.
        rows = Rows.load(paths.get_split_file("data", "train"))
        labels = rows.labels.copy()
        np.random.default_rng(experiment["seed"]).shuffle(labels[:, 0] if fault == ONE_TARGET else labels)
        replace(rows, labels=labels).save(paths.get_split_file("data", "train"))
    train.run("run", paths)
    evaluate.run("run", paths)


def run_script(case: ScriptCase, fault: str, seed: int) -> None:
    """Train as a user's loop would, with a stopper and no ids. Rows 0 and 1 of every ten validate, and row 2 tests."""
    import torch
    from torch import nn

    inputs, labels = map(torch.tensor, case.load_arrays())
    residues = torch.arange(len(labels)) % 10
    test_inputs, test_labels = inputs[residues == 2], labels[residues == 2]
    torch.manual_seed(seed)
    if fault == SHUFFLED_LABELS:
        labels = torch.where(residues > 2, labels[torch.randperm(len(labels))], labels)
    elif fault == CORRUPT_ROWS:
        inputs = torch.cat([inputs, inputs + 0.01 * torch.randn_like(inputs)])
        labels = torch.cat([labels, labels[torch.randperm(len(labels))]])
        residues = residues.repeat(2)
    valid_inputs, valid_labels = inputs[residues < 2], labels[residues < 2]
    dataset = torch.utils.data.TensorDataset(inputs[residues > 2], labels[residues > 2])
    layers = [nn.Conv2d(3, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()] if case.is_convolutional else []
    width = nn.Sequential(*layers)(inputs[:1]).shape[1]
    model = nn.Sequential(*layers, nn.Linear(width, 64), nn.ReLU(), nn.Linear(64, int(labels.max()) + 1))
    optimizer = torch.optim.AdamW(model.parameters(), 100.0 if fault == DIVERGENT_RATE else 0.003)
    with stopwell.track("run", seed=seed) as run:
        stopper = stopwell.TorchAutoStopping(model, optimizer, lambda: (model(valid_inputs), valid_labels))
        for batch_inputs, batch_labels in stopper.batches(torch.utils.data.DataLoader(dataset, 128, shuffle=True)):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch_inputs), batch_labels).backward()
            optimizer.step()
        run.score("test", labels=test_labels, logits=model.eval()(test_inputs))
