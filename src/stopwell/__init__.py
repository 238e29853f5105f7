"""Stopwell: early stopping that costs no accuracy.

Names load on first use, so ``import stopwell`` imports no framework.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stopwell.api.fit import fit as fit
    from stopwell.api.study import Study as Study
    from stopwell.core.errors import StopwellError as StopwellError
    from stopwell.inference.model import Model as Model
    from stopwell.integrations.boosting.catboost import CatBoostStopping as CatBoostStopping
    from stopwell.integrations.boosting.lightgbm import LightGBMStopping as LightGBMStopping
    from stopwell.integrations.boosting.xgboost import XGBoostStopping as XGBoostStopping
    from stopwell.integrations.keras.callbacks import KerasAutoStopping as KerasAutoStopping
    from stopwell.integrations.keras.callbacks import KerasStopping as KerasStopping
    from stopwell.integrations.torch.lightning import LightningAutoStopping as LightningAutoStopping
    from stopwell.integrations.torch.lightning import LightningStopping as LightningStopping
    from stopwell.integrations.torch.loop import TorchAutoStopping as TorchAutoStopping
    from stopwell.integrations.torch.loop import TorchStopping as TorchStopping
    from stopwell.integrations.torch.trainer import TrainerAutoStopping as TrainerAutoStopping
    from stopwell.integrations.torch.trainer import TrainerStopping as TrainerStopping
    from stopwell.stopping.monitor import Outcome as Outcome
    from stopwell.stopping.replay import replay as replay
    from stopwell.stopping.rules import GL as GL
    from stopwell.stopping.rules import PQ as PQ
    from stopwell.stopping.rules import UP as UP
    from stopwell.stopping.rules import Divergence as Divergence
    from stopwell.stopping.rules import Patience as Patience
    from stopwell.stopping.rules import Target as Target
    from stopwell.stopping.rules import TimeLimit as TimeLimit
    from stopwell.tracking.track import track as track
    from stopwell.training.callbacks import Callback as Callback

_HOMES = {
    "api.fit": ["fit"],
    "api.study": ["Study"],
    "core.errors": ["StopwellError"],
    "stopping.rules": ["Patience", "Target", "Divergence", "TimeLimit", "GL", "PQ", "UP"],
    "stopping.monitor": ["Outcome"],
    "stopping.replay": ["replay"],
    "integrations.boosting.lightgbm": ["LightGBMStopping"],
    "integrations.boosting.xgboost": ["XGBoostStopping"],
    "integrations.boosting.catboost": ["CatBoostStopping"],
    "integrations.keras.callbacks": ["KerasStopping", "KerasAutoStopping"],
    "integrations.torch.lightning": ["LightningStopping", "LightningAutoStopping"],
    "integrations.torch.trainer": ["TrainerStopping", "TrainerAutoStopping"],
    "integrations.torch.loop": ["TorchStopping", "TorchAutoStopping"],
    "tracking.track": ["track"],
    "training.callbacks": ["Callback"],
    "inference.model": ["Model"],
}


def __getattr__(name: str) -> Any:
    if name == "layout":  # which the loader inside every MLflow model of format 1 imports
        return import_module("stopwell.core.layout")
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"stopwell.{module}"), name)
    raise AttributeError(f"module 'stopwell' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(name for names in _HOMES.values() for name in names)
