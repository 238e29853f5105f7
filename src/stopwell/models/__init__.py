"""One module per model family. Nothing outside it asks which family an experiment has."""

FAMILIES = {
    "mlp": "stopwell.models.mlp:Mlp",
    "cnn": "stopwell.models.cnn:Cnn",
    "rnn": "stopwell.models.rnn:Rnn",
    "boosting": "stopwell.models.boosting:Boosting",
    "xgboost": "stopwell.models.xgboost:XgBoost",
    "catboost": "stopwell.models.catboost:CatBoost",
    "linear": "stopwell.models.linear:Linear",
    "pretrained": "stopwell.models.pretrained:Pretrained",
    "seasonal-naive": "stopwell.models.seasonal_naive:SeasonalNaive",
    "chronos": "stopwell.models.chronos:Chronos",
}
USER_NETWORK_FAMILY = "stopwell.models.user_network:UserNetwork"
ESTIMATOR_FAMILY = "stopwell.models.estimators.family:Estimator"
"""With `USER_NETWORK_FAMILY`, the families of a `model` that is given as ``module:Name``."""
ESTIMATOR_LIBRARIES = ("sklearn", "lightgbm", "xgboost", "catboost", "imblearn")
"""The top-level modules whose classes are estimators, so that a `model` from one needs no `framework`."""
BACKENDS = {
    "torch": "stopwell.models.backends.torch:TorchBackend",
    "tensorflow": "stopwell.models.backends.tensorflow:TensorFlowBackend",
    "lightgbm": "stopwell.models.backends.lightgbm:LightGbmBackend",
    "xgboost": "stopwell.models.backends.xgboost:XgBoostBackend",
    "catboost": "stopwell.models.backends.catboost:CatBoostBackend",
    "sklearn": "stopwell.models.backends.sklearn:LinearBackend",
}


def get_family_path(model: str, framework: str | None = None) -> str:
    """Return the import path of the family of `model`. `framework` is None where an experiment does not set it."""
    if model.lower() in FAMILIES:
        return FAMILIES[model.lower()]
    library = model.partition(":")[0].partition(".")[0]
    return ESTIMATOR_FAMILY if framework == "sklearn" or library in ESTIMATOR_LIBRARIES else USER_NETWORK_FAMILY
