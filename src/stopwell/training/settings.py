"""An experiment's section of params.yaml."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Literal, Self

from pydantic import Field, SerializeAsAny, ValidationInfo, field_validator, model_validator

from stopwell.core.code_hash import import_object
from stopwell.core.errors import SettingError, format_unknown_choice
from stopwell.core.settings import Seed, Settings, validate_choice
from stopwell.core.user_code import ImportSpec, split_import_path
from stopwell.features.encoders.settings import Encoder
from stopwell.features.settings import FeatureConfig, TableSettings, TextSettings
from stopwell.metrics.registry import get_reported_name
from stopwell.models import BACKENDS, FAMILIES, get_family_path
from stopwell.models.family import Family
from stopwell.models.settings import Training
from stopwell.stopping.settings import Stopping
from stopwell.tasks import Task
from stopwell.training.augmentation import Augment
from stopwell.training.callbacks import CallbackSettings

if TYPE_CHECKING:
    from stopwell.data.rows import Rows

MAX_MEMBERS = 100
USER_LOSS_METRIC = "valid_own_loss"
SECTION_MODALITIES = {
    "augment": ("images", ("image",)),
    "test_augment": ("images", ("image",)),
    "text": ("texts", ("text", "table")),
    "table": ("tables", ("text", "table")),
    "transformer": ("tables and texts", ("text", "table")),
}
"""For each key that suits only some data: that data in words, and the modalities that accept the key."""
MODALITY_AFTER_ENCODER = {"image": "table"}
"""The modality that a model reads if an encoder comes first."""


def _import_families() -> dict[str, type[Family]]:
    return {name: import_object(import_path) for name, import_path in FAMILIES.items()}


class Blend(Settings):
    dataset: str
    of: list[str]
    """The experiments to blend."""


class Experiment(Settings):
    dataset: str
    framework: str
    model: str
    """A key of `FAMILIES`, or `module:Name`."""
    seed: Seed = 0
    seeds: int = Field(default=1, ge=1, le=MAX_MEMBERS)
    """The number of seeds to train, from `seed` upward."""
    folds: int | None = Field(default=None, ge=2, le=MAX_MEMBERS)
    """The number of cross-validation folds of train + validation. Each seed has a member for each fold."""
    refit: bool = False
    """Train each seed again on train + validation, for the length that early stopping found."""
    defaults: Literal["tuned", "plain"] = "tuned"
    network: SerializeAsAny[Family] = Field(default=None, validate_default=True)
    training: Training = Field(default=None, validate_default=True)
    stopping: Stopping = Field(default=None, validate_default=True)
    augment: Augment = Augment()
    test_augment: int = Field(default=0, ge=0, le=64)
    """The number of augmented views of each image whose scores are averaged with those of the image itself."""
    text: TextSettings = TextSettings()
    table: TableSettings = TableSettings()
    encoder: list[Encoder] = []
    """Pretrained networks, each of which reads all text columns or all image columns."""
    transformer: ImportSpec | None = None
    callbacks: list[CallbackSettings] = []

    @model_validator(mode="before")
    @classmethod
    def _reject_blend_and_sweep_keys(cls, values: object) -> object:
        for key, section in (("blend", "blends"), ("of", "blends"), ("sweep", "sweeps")):
            if isinstance(values, dict) and key in values:
                raise SettingError(f"this belongs under `{section}`, a section beside `experiments`.", key)
        return values

    @model_validator(mode="before")
    @classmethod
    def _infer_framework(cls, values: object) -> object:
        """Default `framework` to the first that the model runs on."""
        if not isinstance(values, dict) or "framework" in values:
            return values
        import_path = get_family_path(str(values.get("model")))
        return {"framework": import_object(import_path).FRAMEWORKS[0], **values}

    @field_validator("framework")
    @classmethod
    def _validate_framework(cls, framework: str) -> str:
        choices = list(BACKENDS)
        if framework.lower() not in BACKENDS:  # a family may build its own backend
            choices += [name for family in _import_families().values() for name in family.FRAMEWORKS]
        return validate_choice("framework", framework, dict.fromkeys(choices))

    @field_validator("encoder", mode="before")
    @classmethod
    def _normalize_encoders(cls, value: object) -> list[object]:
        """Accept one encoder or a list, each as a name or as a mapping."""
        encoders = value if isinstance(value, list) else [value]
        return [{"name": encoder} if isinstance(encoder, str) else encoder for encoder in encoders]

    @field_validator("model")
    @classmethod
    def _validate_model_name(cls, model: str) -> str:
        if ":" in model or "." in model:
            return ":".join(split_import_path(model))
        return validate_choice("model", model, [*FAMILIES, "module:Class"])

    @field_validator("network", mode="before")
    @classmethod
    def _parse_network(cls, value: object, info: ValidationInfo) -> Family:
        if "model" not in info.data:
            return Family()  # `model` is invalid, and that is the error to report
        model = info.data["model"]
        if model in FAMILIES:
            return import_object(FAMILIES[model]).from_settings(value)
        network = {**value, "use": model} if isinstance(value, dict) else value or model
        return import_object(get_family_path(model, info.data.get("framework"))).model_validate(network)

    @field_validator("training", "stopping", mode="before")
    @classmethod
    def _apply_family_defaults(cls, value: object, info: ValidationInfo) -> object:
        if value is not None and not isinstance(value, dict):
            return value
        family = info.data.get("network", Family)
        defaults = family.TRAINING_DEFAULTS if info.field_name == "training" else family.STOPPING_DEFAULTS
        return defaults | (value or {})

    @model_validator(mode="after")
    def _check_family_keys(self) -> Self:
        family = self.network
        if self.framework not in family.FRAMEWORKS:
            raise SettingError(f"the model {self.model} runs on {' or '.join(family.FRAMEWORKS)}.", "framework")
        if family.TRAINING_KEYS is not None:
            for key in self.training.model_dump(exclude_defaults=True):
                if key not in family.TRAINING_KEYS:
                    valid_keys = ", ".join(family.TRAINING_KEYS) or "no key here"
                    raise SettingError(f"{self.model} takes {valid_keys}.", "training", key)
        if family.NEEDS_ENCODER and not self.encoder:
            raise SettingError("name its `encoder`: one on the Hugging Face hub, or a directory.", "model")
        if family.STOPPING_DEFAULTS and self.stopping.policy == "auto":
            raise SettingError(
                f"{self.model} has no learning rate to cool, so it stops by patience.", "stopping", "policy"
            )
        stopping = self.stopping
        has_give_back = stopping.policy == "auto" and stopping.give_back and "give_back" in stopping.model_fields_set
        if has_give_back and not family.TRAINS_ON_VALID:
            raise SettingError(
                f"{self.model} cannot continue on further rows. Set `refit: true` instead.", "stopping", "give_back"
            )
        if family.FOR_TREES and self.table.bins:
            raise SettingError("this is for networks. Trees find their own thresholds.", "table", "bins")
        return self

    @model_validator(mode="after")
    def _check_schedule(self) -> Self:
        schedule = self.training.schedule
        stopping = self.stopping
        if schedule != "constant" and stopping.policy == "auto":
            raise SettingError(
                "the auto stopping policy cools the learning rate itself. "
                "Remove the schedule, or set patience or `policy: classic` under stopping.",
                "training",
                "schedule",
            )
        has_length = stopping.max_steps or (stopping.max_epochs and "max_epochs" in stopping.model_fields_set)
        if schedule in ("cosine", "linear") and not has_length:
            raise SettingError(
                f"a {schedule} schedule needs its length. Set max_epochs or max_steps under stopping.",
                "training",
                "schedule",
            )
        return self

    @model_validator(mode="after")
    def _check_member_count(self) -> Self:
        if self.member_count > MAX_MEMBERS:
            raise SettingError(
                f"with {self.seeds} seeds that is {self.member_count} members; the limit is {MAX_MEMBERS}.", "folds"
            )
        return self

    @property
    def member_count(self) -> int:
        return self.seeds * (self.folds or 1)

    def group_by_seed[Item](self, items: list[Item]) -> list[list[Item]]:
        """Return a list for each seed, from `items`, which has an item for each member or for each refit."""
        group_size = len(items) // self.seeds
        return [items[start : start + group_size] for start in range(0, len(items), group_size)]

    @property
    def feature_config(self) -> FeatureConfig:
        return FeatureConfig(
            text=self.text.model_copy(update={"weighting": "none"}) if self.network.FOR_TUNING else self.text,
            table=self.table,
            transformer=self.transformer,
            encoders=self.encoder,
            for_trees=self.network.FOR_TREES,
            for_tuning=self.network.FOR_TUNING,
            as_frame=self.network.reads_frame,
        )

    @property
    def model_code(self) -> list[ImportSpec]:
        """The user's code that prediction needs."""
        return [*self.network.code_specs, self.transformer] if self.transformer else self.network.code_specs

    def check_modality(self, modality_name: str) -> None:
        """Raise unless the model and every key that is set accept data of this modality."""
        reason = f"but {self.dataset} is {modality_name} data."
        if self.encoder and modality_name in MODALITY_AFTER_ENCODER:
            reason = f"but an encoder turns {modality_name}s into numbers first."
            modality_name = MODALITY_AFTER_ENCODER[modality_name]
        if modality_name not in self.network.MODALITIES:
            accepted = " and ".join(f"{name}s" for name in self.network.MODALITIES)
            choices = [name for name, family in _import_families().items() if modality_name in family.MODALITIES]
            raise SettingError(f"{self.model} reads {accepted}, {reason} Choose from: {', '.join(choices)}.", "model")
        for key, (description, modality_names) in SECTION_MODALITIES.items():
            if modality_name not in modality_names and getattr(self, key) != Experiment.model_fields[key].default:
                raise SettingError(f"this is for {description}, {reason}", key)

    def check_monitor(self, tasks: Collection[type[Task]], metric: str | None) -> None:
        """Raise unless `stopping.monitor` exists for one of the dataset's possible `tasks`, or is its `metric`."""
        choices = [f"valid_{name}" for task in tasks for name in (*task.METRICS, get_reported_name(metric or "loss"))]
        choices += [f"train_{name}" for task in tasks for name in ("loss", *task.TRAIN_METRICS)]
        if self.training.has_user_loss:
            choices.append(USER_LOSS_METRIC)
        if self.stopping.monitor not in choices:
            raise SettingError(
                format_unknown_choice("metric", self.stopping.monitor, dict.fromkeys(choices)), "stopping", "monitor"
            )

    def resolve_defaults(self, train: Rows) -> Self:
        """Validate the experiment against the rows `train`, and return it with the defaults that depend on them."""
        self._check_data(train)
        values = self.model_dump(exclude_unset=True)
        if self.defaults == "tuned":
            for section, tuned_values in self.network.get_tuned_defaults(self, train).items():
                # The user's augmentation replaces the whole default, so that an empty section switches it off.
                if section != "augment" or section not in values:
                    values[section] = tuned_values | values.get(section, {})
        if self.folds and train.times is not None:  # no expanding-window fold trains on the latest rows
            values.setdefault("refit", True)
        if train.schema.forecast:
            values.setdefault("refit", True)
            values.setdefault("table", {}).setdefault("history", not self.network.reads_frame)
        if self.training.has_user_loss:
            values.setdefault("stopping", {}).setdefault("monitor", USER_LOSS_METRIC)
        if self.training.loss:
            values["training"].pop("label_smoothing", None)
        if not self.network.TRAINS_ON_VALID and self.stopping.policy == "auto":
            values.setdefault("stopping", {})["give_back"] = False
        if self.network.STEPS:
            values.setdefault("stopping", {})["max_steps"] = self.network.STEPS
        schema = train.schema
        if self.stopping.monitor == f"valid_{schema.metric_name}" and schema.metric_mode:
            values["stopping"]["mode"] = schema.metric_mode
        resolved = self.model_validate(values)
        if resolved.test_augment and resolved.augment == Augment():
            raise SettingError("the views come from `augment`, which is empty here.", "test_augment")
        return resolved

    def _check_history_keys(self, is_forecast: bool) -> None:
        if self.table.history and (not is_forecast or self.network.reads_frame):
            reason = "a model that reads encoded rows" if is_forecast else "a dataset with a `horizon`"
            raise SettingError(f"this is for {reason}.", "table", "history")
        if is_forecast and not self.refit and "refit" in self.model_fields_set:
            raise SettingError("a forecast needs a refit, or its model would lack the latest steps.", "refit")

    def _check_data(self, train: Rows) -> None:
        schema = train.schema
        task = train.task
        self.check_modality(schema.modality_name)
        self.check_monitor([type(task)], schema.metric)
        self.network.validate_experiment(self, train)
        self._check_history_keys(bool(schema.forecast))
        if not self.encoder and set(schema.columns.values()) == {"photo"}:
            raise SettingError(f"{self.dataset} holds only photographs, which need an `encoder`.", "model")
        if self.training.label_smoothing and "label_smoothing" not in task.TRAINING_DEFAULTS:
            raise SettingError(
                f"this is for classes, but {schema.target} is {task.description}.", "training", "label_smoothing"
            )
        if self.training.class_weights:
            task.resolve_class_weights(self.training.class_weights)  # raises for an unknown class
