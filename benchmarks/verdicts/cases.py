"""The data sets of the verdict benchmark, and the faults that are planted in them."""

import io
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from benchmarks.harness import get_data_path

BOOSTING = {"model": "boosting", "stopping": {"effort": 0.3}}
MLP = {"model": "mlp", "defaults": "plain", "network": {"hidden": [128, 64]}, "training": {"learning_rate": 0.003}}
TEXT_MLP = MLP | {"network": {"hidden": [64]}, "text": {"max_words": 3000}}
PATIENCE = {"stopping": {"patience": 5}}
NEW_ROW_FRACTION = 0.15
"""The last rows of each table are left out, and appended only as the corrupt new rows."""


@dataclass(frozen=True)
class StudyCase:
    description: str
    load_table: Callable[[], pd.DataFrame]
    dataset: dict[str, Any]
    experiment: dict[str, Any]
    main_features: list[str] = field(default_factory=list)
    """What most of the model's gain rests on."""

    @property
    def targets(self) -> list[str]:
        target = self.dataset.get("target", "target")
        return target if isinstance(target, list) else [target]


@dataclass(frozen=True)
class ScriptCase:
    description: str
    load_arrays: Callable[[], tuple[np.ndarray, np.ndarray]]
    is_convolutional: bool


def read_table(name: str, row_count: int | None = None) -> Callable[[], pd.DataFrame]:
    return lambda: pd.read_csv(get_data_path(name), nrows=row_count)


def load_parkinsons() -> pd.DataFrame:
    """The file names no patient, so age and sex stand for one."""
    table = pd.read_csv(get_data_path("suite/parkinsons-train.csv.gz"))
    table = table.assign(patient="p" + table["age"].astype(str) + "-" + table["sex"].astype(str))
    return table.drop(columns=["age", "sex", "motor_UPDRS", "total_UPDRS", "test_time"])


def load_panel(name: str, time_column: str, query: str) -> Callable[[], pd.DataFrame]:
    return lambda: (
        pd.read_csv(get_data_path(name)).query(query).sort_values(time_column, kind="stable", ignore_index=True)
    )


@cache
def load_cifar() -> tuple[np.ndarray, np.ndarray]:
    with zipfile.ZipFile(get_data_path("images/cifar10-part.zip")) as archive:
        names = sorted(name for name in archive.namelist() if "train/" in name and name.endswith("jpg"))
        images = [Image.open(io.BytesIO(archive.read(name))).convert("RGB").resize((16, 16)) for name in names]
    labels = np.unique([name.split("/")[-2] for name in names], return_inverse=True)[1]
    order = np.random.default_rng(0).permutation(len(names))[:6000]
    return (np.stack(images).transpose(0, 3, 1, 2).astype(np.float32) / 128 - 1)[order], labels[order]


def load_standardized(name: str) -> Callable[[], tuple[np.ndarray, np.ndarray]]:
    def load_arrays() -> tuple[np.ndarray, np.ndarray]:
        table = pd.read_csv(get_data_path(name))
        inputs = pd.get_dummies(table.drop(columns="target")).to_numpy(np.float32)
        return (inputs - inputs.mean(axis=0)) / (inputs.std(axis=0) + 1e-6), pd.factorize(table["target"])[0]

    return load_arrays


TUNING_CASES: dict[str, StudyCase | ScriptCase] = {
    "concrete": StudyCase("table, 600 rows", read_table("suite/concrete-train.csv.gz"), {}, MLP),
    "churn": StudyCase("table", read_table("suite/churn-train.csv.gz"), {}, BOOSTING),
    "titanic": StudyCase(
        "table, five folds",
        read_table("kaggle/titanic/train.csv"),
        {"target": "Survived", "id": "PassengerId"},
        MLP | {"folds": 5},
        ["Sex", "Name"],
    ),
    "energy": StudyCase(
        "two targets",
        lambda: pd.read_csv(get_data_path("tables/energy.csv")).sample(frac=1, random_state=0),
        {"target": ["Heating Load", "Cooling Load"]},
        MLP,
    ),
    "tourism": StudyCase(
        "by time",
        load_panel("forecasting/tourism-train.csv.gz", "date_time", "State == 'Victoria'"),
        {"target": "Trips", "time": "date_time", "metric": "rmse"},
        MLP,
        ["Region"],
    ),
    "grid": StudyCase("table, classic patience", read_table("suite/grid-train.csv.gz", 5000), {}, MLP | PATIENCE),
    "spaceship": StudyCase(
        "table of 500 rows, boosting",
        read_table("suite/spaceship-train.csv.gz", 600),
        {"id": "PassengerId", "ignore": ["Name"]},
        BOOSTING,
        ["CryoSleep", "RoomService", "FoodCourt", "ShoppingMall", "Spa", "VRDeck"],
    ),
    "parkinsons": StudyCase(
        "table, MLP, by group",
        load_parkinsons,
        {"group": "patient", "target": ["target", "HNR"], "metric": "rmse"},
        MLP,
    ),
    "satellite": ScriptCase("table, script", load_standardized("suite/satellite-train.csv.gz"), False),
}
"""The constants in `stopwell.comparison` were chosen on these."""

CASES: dict[str, StudyCase | ScriptCase] = {
    "telescope": StudyCase(
        "table of 500 rows, boosting", read_table("suite/telescope-train.csv.gz", 600), {}, BOOSTING, ["fAlpha"]
    ),
    "diamonds": StudyCase(
        "table of 500 rows, MLP",
        read_table("suite/diamonds-train.csv.gz", 600),
        {"metric": "rmse"},
        MLP,
        ["carat", "x", "y", "z"],
    ),
    "hpc": StudyCase(
        "table, boosting, three folds",
        read_table("suite/hpc-train.csv.gz"),
        {},
        BOOSTING | {"folds": 3},
        ["protocol", "compounds", "input_fields"],
    ),
    "bank": StudyCase(
        "table, MLP, patience 5", read_table("suite/bank-train.csv.gz"), {"metric": "auc"}, MLP | PATIENCE, ["duration"]
    ),
    "deliveries": StudyCase(
        "table, MLP, two targets",
        read_table("suite/deliveries-train.csv.gz", 4000),
        {"target": ["target", "distance"], "metric": "rmse"},
        MLP,
        ["hour"],
    ),
    "weekdays": StudyCase(
        "table, MLP, in seven groups",
        read_table("suite/deliveries-train.csv.gz", 3000),
        {"group": "day", "metric": "rmse", "valid": 0.4},
        MLP,
        ["hour"],
    ),
    "walmart": StudyCase(
        "table, boosting, by time, refit",
        load_panel("forecasting/walmart-train.csv.gz", "Date", "Store == 1 and Dept < 40"),
        {"target": "Weekly_Sales", "time": "Date", "metric": "mae", "types": {"Dept": "category"}},
        BOOSTING | {"refit": True},
        ["Dept"],
    ),
    "spooky": StudyCase(
        "text, MLP", read_table("kaggle/spooky-author/train.csv", 5000), {"target": "author", "id": "id"}, TEXT_MLP
    ),
    "cells": ScriptCase("table, script", load_standardized("suite/cells-train.csv.gz"), False),
    "cifar": ScriptCase("images, script", load_cifar, True),
}
