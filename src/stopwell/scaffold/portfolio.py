"""The experiments that `stopwell init` writes: several model families, sized to the data, and their blend."""

import math
from dataclasses import dataclass, field, replace

from stopwell.core.errors import SettingError
from stopwell.core.files import JsonObject
from stopwell.core.text import format_list
from stopwell.data.columns import COLUMN_TYPES
from stopwell.data.forecasting.panel import Panel
from stopwell.data.rows import Rows
from stopwell.data.splitting.folds import assign_folds
from stopwell.features.encoders.hub import resolve_revision
from stopwell.features.encoders.settings import Encoder
from stopwell.models import chronos, frameworks
from stopwell.scaffold.encoders import select_encoders

type Experiments = dict[str, JsonObject]

SMALL_DATASET_ROWS = 5000
"""With fewer rows, the score of a single validation split is too noisy."""
FOLD_COUNT = 5
TIME_FOLD_COUNT = 3
MAX_CROSS_VALIDATION_CELLS = 2_500_000
"""A larger table gets a single validation split, because folds would not justify their training time."""
MAX_FULL_PORTFOLIO_CELLS = 10_000_000
"""A larger dataset gets only the two strongest families."""
MIN_CELLS_PER_ROW = 50
MIN_DERIVED_FEATURE_ROWS = 1000
"""On a smaller table, the search for derived features selects mostly noise."""
QUICK_EFFORT = 0.15
BASELINE_PIXEL_BUDGET = 4 * 10**7
"""The total pixels that a CNN trains on when it is only a baseline, which is unlikely to beat a pretrained encoder."""

BOOSTING: JsonObject = {"framework": "lightgbm", "model": "boosting"}
LINEAR: JsonObject = {"framework": "sklearn", "model": "linear"}
MLP: JsonObject = {"framework": "torch", "model": "mlp"}
CNN: JsonObject = {"framework": "torch", "model": "cnn"}
PRETRAINED: JsonObject = {"framework": "torch", "model": "pretrained"}
RANDOM_BOOSTING: JsonObject = BOOSTING | {"network": {"random_splits": True}}
DERIVED_FEATURES: JsonObject = {"table": {"derived": ["crosses", "aggregates", "arithmetic", "linear"]}}
"""Without `kernel` and `neighbors`, which would put training rows into every logged model."""

DERIVED_FEATURE_EXPERIMENTS: Experiments = {
    # Derived features are strongly correlated, so each tree takes fewer columns.
    "boosting": BOOSTING | DERIVED_FEATURES | {"network": {"column_share": 0.4}},
    "mlp": MLP,
    "random-boosting": RANDOM_BOOSTING,
    # Periodic embeddings of 32 more numbers would double its time.
    "derived-mlp": MLP
    | DERIVED_FEATURES
    | {
        "network": {"waves": 0, "hidden": [64, 64, 64]},
        "training": {"optimizer": "muon", "learning_rate": 0.015},
        "stopping": {"effort": 0.7},
    },
}
"""The experiments without an encoder for a table that is large enough to derive features from."""
SPARE_TIME_EXPERIMENTS: Experiments = {
    "derived-random-boosting": BOOSTING | DERIVED_FEATURES | {"network": {"random_splits": True, "column_share": 0.5}},
    "plain-boosting": BOOSTING,
    "periodic-mlp": MLP | DERIVED_FEATURES,
    "shallow-boosting": BOOSTING | {"network": {"leaves": 4, "column_share": 0.5}, "training": {"learning_rate": 0.1}},
}
"""What such a table also gets, in this order, if a time limit has room for it."""
SPARE_TIME_FOLD_COUNT = 10

SEASONAL_NAIVE: JsonObject = {"model": "seasonal-naive"}
CHRONOS: JsonObject = {"model": "chronos"}
FORECAST_EXPERIMENTS: Experiments = {
    "boosting": BOOSTING,
    "seasonal-naive": SEASONAL_NAIVE,
    "mlp": MLP | {"seeds": 3},
    "date-boosting": BOOSTING
    | {"table": {"history": False}, "training": {"learning_rate": 0.15}, "stopping": {"effort": 0.5}},
}


@dataclass(frozen=True)
class ModalityDefaults:
    from_scratch: Experiments
    """The experiments without an encoder. A quick or a large study has only the first two."""
    on_embeddings: Experiments = field(default_factory=dict)
    """The experiments that train on an encoder's embeddings, in addition to `pretrained`."""
    refits_linear_models: bool = True
    """Whether a linear model without folds is refitted on train + validation."""


MODALITY_DEFAULTS = {
    "table": ModalityDefaults(
        from_scratch={
            "boosting": BOOSTING,
            "mlp": MLP,
            "random-boosting": RANDOM_BOOSTING,
            "linear": LINEAR,
        },
        on_embeddings={"pretrained-boosting": BOOSTING},
        refits_linear_models=False,
    ),
    "text": ModalityDefaults(from_scratch={"mlp": MLP, "linear": LINEAR}, on_embeddings={"pretrained-mlp": MLP}),
    "image": ModalityDefaults(from_scratch={"cnn": CNN, "mlp": MLP}),
}


@dataclass(frozen=True)
class PortfolioOptions:
    seed: int = 0
    """That of the split."""
    quick: bool = False
    """Whether to select two low-effort experiments without folds."""
    allow_folds: bool = True
    allow_derived: bool = True
    fold_count: int = FOLD_COUNT
    spare_count: int = 0
    """How many of `SPARE_TIME_EXPERIMENTS` to add."""


@dataclass
class Portfolio:
    experiments: Experiments
    findings: list[str] = field(default_factory=list)
    """Sentences that explain the choices to the user."""
    has_blend: bool = True


def _can_cross_validate(splits: dict[str, Rows], fold_count: int, seed: int) -> bool:
    try:
        assign_folds(Rows.concatenate([splits["train"], splits["valid"]]), fold_count, seed, len(splits["valid"]))
    except SettingError:
        return False
    return True


def _has_only_photo_columns(rows: Rows) -> bool:
    """Return whether only a pretrained encoder can read `rows`."""
    return set(rows.schema.columns.values()) == {"photo"}


def _can_derive_features(train: Rows, row_count: int) -> bool:
    """Return whether `train` has columns to combine, and `row_count` suffices to select among the combinations."""
    encodings = [COLUMN_TYPES[type_name].encoding for type_name in train.schema.columns.values()]
    column_count = encodings.count("numbers") + encodings.count("categories")
    return train.modality.is_tabular and column_count > 1 and row_count >= MIN_DERIVED_FEATURE_ROWS


def _describe_first_run(names: list[str], download_bytes: int) -> str:
    download = "has nothing left to download"
    if download_bytes:
        download = f"will download {max(1, download_bytes / 1e6):,.0f} MB"
    return f"Pretrained: {' and '.join(names)}. The first run {download}."


def _add_pretrained_experiments(portfolio: Portfolio, splits: dict[str, Rows], fold_count: int) -> None:
    """Add the experiments that use a pretrained encoder to `portfolio`, if one suits the data."""
    train = splits["train"]
    defaults = MODALITY_DEFAULTS[train.modality.name]
    row_count = sum(map(len, splits.values()))
    candidates = select_encoders(train, row_count)
    if not candidates:
        return
    encoders = []
    download_bytes = 0
    for candidate in candidates:
        try:
            revision, missing_bytes = resolve_revision(Encoder(**candidate.settings))
        except SettingError as error:
            if _has_only_photo_columns(train):
                raise
            portfolio.findings.append(f"There is no pretrained experiment, since {error}")
            return
        encoders.append(candidate.settings | {"revision": revision})
        download_bytes += missing_bytes

    if _has_only_photo_columns(train):
        portfolio.experiments = {"pretrained": PRETRAINED | {"encoder": encoders}}
    else:
        if train.modality.is_visual:
            pixels_per_epoch = len(train) * math.prod(train.schema.image_shape[:2]) * fold_count
            max_epochs = max(2, BASELINE_PIXEL_BUDGET // pixels_per_epoch)
            portfolio.experiments = {"cnn": CNN | {"stopping": {"max_epochs": max_epochs}}}
        portfolio.experiments["pretrained"] = PRETRAINED | {"encoder": encoders}
        # Reduce the embeddings to 4-64 principal components: boosting overfits hundreds of weak features.
        reduced_encoders = [encoder | {"components": min(64, max(4, len(train) // 50))} for encoder in encoders]
        for name, settings in defaults.on_embeddings.items():
            is_boosting = settings["model"] == "boosting"
            portfolio.experiments[name] = settings | {"encoder": reduced_encoders if is_boosting else encoders}
    portfolio.has_blend = len(portfolio.experiments) > 1
    portfolio.findings.append(_describe_first_run([encoder["name"] for encoder in encoders], download_bytes))


def list_extensions(splits: dict[str, Rows], options: PortfolioOptions, portfolio: Portfolio) -> list[Portfolio]:
    """Return the larger portfolios that spare time can go to. `portfolio` is that of `options`."""
    if list(portfolio.experiments) != list(DERIVED_FEATURE_EXPERIMENTS):
        return []
    extensions = []
    has_random_folds = portfolio.experiments["mlp"].get("folds") == FOLD_COUNT
    if has_random_folds and _can_cross_validate(splits, SPARE_TIME_FOLD_COUNT, options.seed):
        options = replace(options, fold_count=SPARE_TIME_FOLD_COUNT)
        extensions.append(options)
    extensions += [replace(options, spare_count=count + 1) for count in range(len(SPARE_TIME_EXPERIMENTS))]
    return [build_portfolio(splits, extension) for extension in extensions]


def _build_forecast_portfolio(panel: Panel, options: PortfolioOptions) -> Portfolio:
    experiments = dict(FORECAST_EXPERIMENTS)
    findings = ["Each experiment is scored on backtests, and then refitted on the whole history."]
    if options.quick:
        experiments = {"boosting": BOOSTING | {"stopping": {"effort": QUICK_EFFORT}}, "seasonal-naive": SEASONAL_NAIVE}
    elif not frameworks.is_installed("chronos"):
        findings.append("A pretrained forecaster would join the blend after: pip install 'stopwell[chronos]'")
    else:
        try:
            revision, download_bytes = resolve_revision(Encoder(name=chronos.DEFAULT_NAME))
        except SettingError as error:
            findings.append(f"There is no pretrained experiment, since {error}")
        else:
            experiments["chronos"] = CHRONOS | {"network": {"name": chronos.DEFAULT_NAME, "revision": revision}}
            findings.append(_describe_first_run([chronos.DEFAULT_NAME], download_bytes))
    shared_settings: JsonObject = {"seed": 0, "refit": True}
    if options.allow_folds and not options.quick and panel.window_count > 1:
        shared_settings["folds"] = panel.window_count
    experiments = {name: settings | shared_settings for name, settings in experiments.items()}
    return Portfolio(experiments, findings, has_blend=not options.quick)


def build_portfolio(splits: dict[str, Rows], options: PortfolioOptions) -> Portfolio:
    """Return the default experiments for `splits`."""
    train = splits["train"]
    if panel := Panel.from_schema(train.schema):
        return _build_forecast_portfolio(panel, options)
    quick = options.quick
    defaults = MODALITY_DEFAULTS[train.modality.name]
    row_count = len(train) + len(splits["valid"])
    # Boosting builds separate trees for each class or target, so many outputs multiply the cost.
    cell_count = row_count * max(MIN_CELLS_PER_ROW, len(train.schema.columns)) * max(1, train.task.outputs / 8)
    experiments = defaults.from_scratch
    if quick or cell_count > MAX_FULL_PORTFOLIO_CELLS:
        experiments = dict(list(experiments.items())[:2])
    elif options.allow_derived and _can_derive_features(train, row_count):
        experiments = DERIVED_FEATURE_EXPERIMENTS
    spare_experiments = dict(list(SPARE_TIME_EXPERIMENTS.items())[: options.spare_count])
    portfolio = Portfolio(experiments | spare_experiments, has_blend=not quick)
    if spare_experiments:
        portfolio.findings.append(f"The time limit has room for {format_list(spare_experiments)}.")

    shared_settings: JsonObject = {"seed": 0}
    is_time_split = train.times is not None
    fold_count = TIME_FOLD_COUNT if is_time_split else options.fold_count
    is_small = cell_count <= MAX_CROSS_VALIDATION_CELLS if train.modality.is_tabular else row_count < SMALL_DATASET_ROWS
    has_folds = options.allow_folds and is_small and not quick and _can_cross_validate(splits, fold_count, options.seed)
    if has_folds:
        shared_settings["folds"] = fold_count
        description = "folds of train + validation"
        if is_time_split:
            description = "expanding-window folds, each trained on the earlier rows"
        portfolio.findings.append(f"Each experiment is scored over {fold_count} {description}.")
    if is_time_split:
        shared_settings["refit"] = True
        portfolio.findings.append("Each experiment is refitted, so that the submitted model trains on the latest rows.")
    if not quick or _has_only_photo_columns(train):
        _add_pretrained_experiments(portfolio, splits, fold_count if has_folds else 1)

    for name, family_settings in portfolio.experiments.items():
        settings = family_settings | shared_settings
        if settings["model"] in ("linear", "pretrained"):
            # A linear model has no cooldown in which to train on the validation rows, and a refit is cheap.
            if defaults.refits_linear_models and not has_folds and not quick:
                settings["refit"] = True
        elif quick:
            settings["stopping"] = {"effort": QUICK_EFFORT}
        portfolio.experiments[name] = settings
    return portfolio
