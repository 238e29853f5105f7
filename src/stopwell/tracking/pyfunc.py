"""The loader module of a logged model, which `mlflow.pyfunc.load_model` calls.

A copy of this file is stored beside the model's zipped Stopwell, so it may import Stopwell only after that is on
`sys.path`.
"""

import sys
from collections.abc import Mapping, Sized
from pathlib import Path

import numpy as np
import pandas as pd
from mlflow import MlflowException


class PyfuncModel:
    def __init__(self, model_directory: Path) -> None:
        code_directory = model_directory.parents[1] / "code"
        sys.path.insert(0, str(code_directory / "stopwell.zip"))
        from stopwell import Model

        custom_directory = code_directory / "custom"
        self.model = Model(model_directory, custom_directory if custom_directory.exists() else None)

    def predict(self, model_input: Sized, params: Mapping[str, object] | None = None) -> np.ndarray | pd.DataFrame:
        """Return the predictions for the rows of `model_input`, or their probabilities if `params` asks for them."""
        from stopwell import StopwellError

        try:
            if params and params.get("probabilities"):
                return pd.DataFrame(self.model.probabilities(model_input), columns=self.model.classes)
            predictions = self.model.predict(model_input)
        except StopwellError as error:
            raise MlflowException.invalid_parameter_value(str(error)) from None
        return predictions if predictions.ndim == 1 else pd.DataFrame(predictions, columns=self.model.schema.targets)


def _load_pyfunc(path: str) -> PyfuncModel:
    return PyfuncModel(Path(path))
