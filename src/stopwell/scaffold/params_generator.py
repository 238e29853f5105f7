"""Load the user's files as the pipeline will, and generate a params.yaml from the inferred settings."""

import textwrap
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import PurePosixPath

from stopwell.core.candidates import Candidate
from stopwell.core.errors import SettingError
from stopwell.core.files import JsonObject
from stopwell.core.text import format_list, replace_control_characters
from stopwell.core.yaml_locations import format_inline_yaml
from stopwell.data.columns import COLUMN_TYPES
from stopwell.data.loader import LoadedDataset, load_dataset
from stopwell.data.roles import ID_NAME
from stopwell.data.rows import Rows
from stopwell.data.selection import IGNORED
from stopwell.data.settings import Dataset, replace_file_settings
from stopwell.data.splitting.holdout import describe_purged_rows, find_most_balanced_seed, split_dataset
from stopwell.data.summary import find_leaking_columns, format_leak_warnings
from stopwell.scaffold.duration import (
    describe_duration,
    estimate_study_seconds,
    has_time_for_derived_features,
    has_time_for_folds,
    measure_workload,
    reduce_portfolio,
)
from stopwell.scaffold.portfolio import (
    FOLD_COUNT,
    SMALL_DATASET_ROWS,
    Portfolio,
    PortfolioOptions,
    build_portfolio,
    list_extensions,
)
from stopwell.stopping.rules import validate_positive

type KeyPath = tuple[str, ...]
"""The keys that lead from a dataset's section to one of its settings."""

MAX_COMMENT_WIDTH = 112
COMPLETED_SETTINGS = (("read", "missing"), ("join",))
"""The inferred value of these includes what the user stated, and replaces it."""
SETTING_DESCRIPTIONS = {
    "positive": "the class that precision, recall, F1 and a single probability refer to",
    "key": "these columns identify a row, so that the split and the diff are stable when other columns change",
    "seed": "of the split; chosen to balance the classes across the splits",
    "metric": "it ranks the experiments, and decides the verdict of `stopwell diff`",
    "valid": "the fraction of the training rows that is held out, unless an experiment has folds",
}


@dataclass(frozen=True)
class GeneratedParams:
    settings: JsonObject
    """The dataset's settings: the user's, and the inferred ones that the user should check."""
    comments: dict[KeyPath, str]
    """The evidence for each inferred setting, and the descriptions of some others."""
    ignored_columns: dict[str, str]
    """The columns under `ignore`, each with its reason, which is empty if the user named it."""
    findings: list[str]
    portfolio: Portfolio
    used_files: dict[str, list[PurePosixPath]]
    """For each setting that names a directory or archive, the files in it that were read."""
    time_limit: float | None
    estimated_seconds: float
    """The study's duration without a limit. It depends on the machine, so it is not written to params.yaml."""

    @property
    def duration_sentence(self) -> str:
        return describe_duration(self.estimated_seconds, self.time_limit)

    def render_yaml(self, dataset_name: str, file_settings: dict[str, str]) -> str:
        """Return the text of params.yaml. `file_settings` has the path of each data file, relative to the study."""
        lines = [
            "# Edit, then run `dvc repro`. Stopwell's docs/reference.md describes every key.",
            "",
            f"{format_time_limit(self.time_limit)}datasets:",
            *self._format_dataset(dataset_name, file_settings),
            "",
            "# Each stops early by default. For a result with lower variance, add `seeds: 5` to one.",
            "experiments:",
        ]
        for name, settings in self.portfolio.experiments.items():
            lines += _format_section(name, {"dataset": dataset_name, **settings})
        if self.portfolio.has_blend:
            lines += ["# A blend fits its weights on the validation rows, and drops parts that add nothing.", "blends:"]
            lines += _format_section("blend", {"dataset": dataset_name, "of": list(self.portfolio.experiments)})
        return "\n".join(lines)

    def _format_dataset(self, name: str, file_settings: dict[str, str]) -> list[str]:
        lines = []
        for finding in self.findings:
            wrapped = textwrap.wrap(replace_control_characters(finding), MAX_COMMENT_WIDTH, subsequent_indent="  ")
            lines += [f"  # {line}" for line in wrapped]
        lines.append(f"  {name}:")
        for key, value in replace_file_settings(self.settings, file_settings).items():
            lines += self._format_setting((key,), value)
        if self.ignored_columns:
            lines.append("    ignore:  # to make one a feature, move it to `types`")
        for column, reason in self.ignored_columns.items():
            comment = f"  # {reason}" if reason else ""
            lines.append(f"      - {format_inline_yaml(column)}{comment}")
        return lines

    def _format_setting(self, key_path: KeyPath, value: object) -> list[str]:
        """Return the lines of one setting. A mapping gets a line for each entry if any entry has a comment."""
        prefix = f"{'  ' * (len(key_path) + 1)}{format_inline_yaml(key_path[-1])}:"
        if isinstance(value, dict) and any((*key_path, key) in self.comments for key in value):
            return [prefix, *(line for key in value for line in self._format_setting((*key_path, key), value[key]))]
        comment = self.comments.get(key_path)
        suffix = f"  # {replace_control_characters(comment)}" if comment else ""
        if key_path == ("join",) and isinstance(value, list):
            return [f"{prefix}{suffix}", *(f"      - {format_inline_yaml(join)}" for join in value)]
        return [f"{prefix} {format_inline_yaml(value)}{suffix}"]


def format_time_limit(time_limit: float | None) -> str:
    """Return the paragraph of params.yaml that sets `time_limit`, which is empty for None."""
    if time_limit is None:
        return ""
    validate_positive("time_limit", time_limit)
    seconds = int(time_limit) if time_limit == int(time_limit) else float(time_limit)
    return f"time_limit: {format_inline_yaml(seconds)}  # the seconds that one `dvc repro` may take\n\n"


def _format_section(name: str, settings: JsonObject) -> list[str]:
    """Return the lines of the experiment or blend `name`, followed by an empty line."""
    lines = [f"  {name}:"]
    for key, value in settings.items():
        if key == "encoder":
            lines += _format_encoders(value)
        else:
            lines.append(f"    {key}: {format_inline_yaml(value)}")
    return [*lines, ""]


def _format_encoders(encoders: list[JsonObject]) -> list[str]:
    """Return `encoders` in block style, because a name and a revision are too long for one line."""
    lines = ["    encoder:"]
    for encoder in encoders:
        for index, (key, value) in enumerate(encoder.items()):
            marker = "-" if index == 0 else " "
            lines.append(f"      {marker} {key}: {format_inline_yaml(value)}")
    return lines


def _merge_inferred_settings(user_settings: JsonObject, loaded: LoadedDataset) -> tuple[JsonObject, dict[KeyPath, str]]:
    """Return `user_settings` with the inferred settings added, and the evidence for each inferred one."""
    train = loaded.parts["train"]
    schema = train.schema
    settings = dict(user_settings)
    settings["target"] = schema.target if len(schema.target_columns) == 1 else schema.targets
    comments = {}
    for key_path, candidate in loaded.inferred_settings.items():
        *section, key = key_path
        stated_keys = user_settings.get(section[0], {}) if section else user_settings
        if key in stated_keys and key_path not in COMPLETED_SETTINGS:
            continue
        if section:
            settings[section[0]] = settings.get(section[0], {}) | {key: candidate.value}
        else:
            settings[key] = candidate.value
        comments[key_path] = candidate.evidence
    # These take their spelling from the data, even if the user set them.
    if schema.positive:
        settings["positive"] = schema.positive
    if schema.id_column in schema.file_columns:
        settings["id"] = schema.id_column
    if train.modality.is_visual:
        settings["image_shape"] = schema.image_shape
    settings["task"] = schema.task.replace("regressions", "regression")
    return settings, comments


def _is_quantity(column: str, type_name: str) -> bool:
    return COLUMN_TYPES[type_name].encoding == "numbers" and not ID_NAME.fullmatch(column)


def _set_role_types(settings: JsonObject, comments: dict[KeyPath, str], loaded: LoadedDataset) -> None:
    """List the id and group columns under `types` only if they should be features too, which that entry causes."""
    type_names = loaded.parts["train"].schema.columns
    types = dict(settings.pop("types", {}))
    for role in ("id", "group"):
        column = settings.get(role, "")
        has_user_type = column in types and ("types", column) not in comments
        if column not in type_names or has_user_type:
            continue
        types.pop(column, None)
        # A model would only memorize the names of the groups, but a date or a number may generalize.
        if role == "id" or _is_quantity(column, type_names[column]):
            types[column] = type_names[column]
            comments["types", column] = f"naming the {role} here makes it a feature too"
    if types:
        settings["types"] = types


def _split_rows(source: dict[str, Rows], settings: JsonObject) -> tuple[dict[str, Rows], JsonObject]:
    """Return the splits of `source`, and `settings` with the seed that was chosen for a small dataset."""
    if len(source["train"]) < SMALL_DATASET_ROWS and "time" not in settings and "seed" not in settings:
        settings = settings | {"seed": find_most_balanced_seed(source, Dataset.model_validate(settings), FOLD_COUNT)}
    return split_dataset(source, Dataset.model_validate(settings)), settings


def _split_by_inferred_columns(
    loaded: LoadedDataset, settings: JsonObject, split_columns: dict[str, Candidate[str]]
) -> tuple[dict[str, Rows], JsonObject]:
    """Split by the largest subset of `split_columns` that leaves enough rows in each split; add it to `settings`."""
    for size in range(len(split_columns), 0, -1):
        for keys in combinations(split_columns, size):
            trial_settings = settings | {key: split_columns[key].value for key in keys}
            with suppress(SettingError):
                return _split_rows(load_dataset(Dataset.model_validate(trial_settings)).parts, trial_settings)
    return _split_rows(loaded.parts, settings)


def _describe_split_sizes(splits: dict[str, Rows], has_test_file: bool) -> str:
    sizes = ", ".join(f"{len(rows):,} {name}" for name, rows in splits.items())
    test_usage = "held out here"
    if has_test_file:
        test_usage = "scored" if splits["test"].labeled_mask.any() else "predicted"
    return f"Rows: {sizes}, which are {test_usage}."


def _describe_split_column(column: Candidate[str], is_used: bool) -> str:
    if is_used:
        return f"Split by {column.value}, since {column.evidence}."
    return (
        f"Warning: the rows cannot be split by {column.value} as well, although {column.evidence}. "
        "Validation may therefore be easier than the test file."
    )


def _describe_task(train: Rows, loaded: LoadedDataset) -> list[str]:
    """Return sentences on the target, the features and the submission format."""
    schema = train.schema
    sentences = [f"Target: {schema.target}, {train.task.description}. Metric: {schema.metric}."]
    if schema.balance:
        sentences.append("The classes are imbalanced, so they are weighted and the decision is tuned on validation.")
    sentences += train.modality.describe_inputs(schema)
    if sample := loaded.sample:
        content = f"a {sample.answer}"
        if sample.answer == "probability":
            content = f"the probability of {format_list(sample.classes)}"
        sentences.append(f"Submission: {format_list(sample.columns)}, with {content} for each row.")
    return sentences


def _choose_portfolio(
    splits: dict[str, Rows], options: PortfolioOptions, time_limit: float | None
) -> tuple[Portfolio, float]:
    """Return the portfolio that fits `time_limit`, and the seconds that it would take without a limit."""
    portfolio = build_portfolio(splits, options)
    workload = measure_workload(splits, portfolio)
    if time_limit is not None:
        findings = []
        has_folds = any("folds" in settings for settings in portfolio.experiments.values())
        if has_folds and not has_time_for_folds(portfolio, workload, time_limit):
            options = replace(options, allow_folds=False)
            portfolio = build_portfolio(splits, options)
            findings.append("The time limit is too short for folds, so there is one validation split.")
        if not has_time_for_derived_features(portfolio, workload, time_limit):
            options = replace(options, allow_derived=False)
            portfolio = build_portfolio(splits, options)
            findings.append("The time limit is too short to derive features.")
        for extension in list_extensions(splits, options, portfolio):
            if estimate_study_seconds(extension, workload) <= time_limit:
                portfolio = extension
        portfolio = reduce_portfolio(replace(portfolio, findings=portfolio.findings + findings), workload, time_limit)
    return portfolio, estimate_study_seconds(portfolio, workload)


def infer_params(user_settings: JsonObject, quick: bool = False, time_limit: float | None = None) -> GeneratedParams:
    """Load the dataset that `user_settings` describes, and infer its other settings and its experiments."""
    if time_limit is not None:
        validate_positive("time_limit", time_limit)
    dataset = Dataset.model_validate(user_settings)
    loaded = load_dataset(dataset, inferring=True)
    settings, comments = _merge_inferred_settings(user_settings, loaded)
    inferred_metric = loaded.inferred_settings["metric",]
    if dataset.metric == "f1" and inferred_metric.value == "macro_f1":
        settings["metric"] = inferred_metric.value
        comments["metric",] = inferred_metric.evidence
    elif dataset.metric:
        settings["metric"] = dataset.metric
    if not loaded.parts["train"].schema.forecast:
        settings.setdefault("valid", 0.2 if len(loaded.parts["train"]) < SMALL_DATASET_ROWS else dataset.valid)

    split_columns = loaded.infer_split_settings()
    splits, settings = _split_by_inferred_columns(loaded, settings, split_columns)
    comments |= {(key,): column.evidence for key, column in split_columns.items()}
    for key, description in SETTING_DESCRIPTIONS.items():
        evidence = comments.get((key,))
        comments[key,] = f"{evidence}; {description}" if evidence else description
    if "seed" in user_settings:
        comments["seed",] = "of the split"
    _set_role_types(settings, comments, loaded)
    purge_notes = describe_purged_rows(loaded.parts, splits, Dataset.model_validate(settings))

    roles = {settings[role]: role for role in ("id", "group", "weight") if role in settings}
    settings.pop("ignore", None)
    ignored_columns = {}
    for column, reason in loaded.dropped_columns.items():
        if reason == IGNORED:
            ignored_columns[column] = ""
        elif column in roles:
            comments.setdefault((roles[column],), reason)
        else:
            ignored_columns[column] = reason

    options = PortfolioOptions(settings.get("seed", 0), quick, allow_folds="valid" not in user_settings)
    portfolio, estimated_seconds = _choose_portfolio(splits, options, time_limit)
    findings = [
        _describe_split_sizes(splits, has_test_file="test" in loaded.parts),
        *(_describe_split_column(column, is_used=key in settings) for key, column in split_columns.items()),
        *portfolio.findings,
        *_describe_task(splits["train"], loaded),
        *loaded.notes,
        *purge_notes,
    ]
    findings = [replace_control_characters(finding) for finding in findings]
    findings += format_leak_warnings(find_leaking_columns(splits["train"]))
    return GeneratedParams(
        settings, comments, ignored_columns, findings, portfolio, loaded.used_files, time_limit, estimated_seconds
    )
