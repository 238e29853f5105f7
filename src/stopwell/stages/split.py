"""Split a dataset into train, valid and test, and write its summary."""

from dataclasses import replace
from pathlib import Path

from stopwell.core.files import JsonObject, hash_files, read_json, write_json
from stopwell.core.hashing import compute_digest
from stopwell.core.yaml_locations import locate_setting_errors
from stopwell.data.rows import Rows
from stopwell.data.settings import Dataset
from stopwell.data.splitting.holdout import describe_purged_rows, split_dataset
from stopwell.data.summary import find_leaking_columns, format_leak_warnings, summarize_rows
from stopwell.records.formats import add_format_version
from stopwell.records.study_paths import StudyPaths


def run(name: str, paths: StudyPaths) -> None:
    plan = read_json(paths.get_plan_file("split", name))
    plan.pop("data_pointers", None)
    dataset = Dataset.model_validate(plan)
    source_files = {split: paths.get_source_file(name, split) for split in ("train", "test")}
    source_files = {split: path for split, path in source_files.items() if path.exists()}
    with locate_setting_errors(paths.params_file, "datasets", name):
        source_rows = {split: Rows.load(path) for split, path in source_files.items()}
        splits = split_dataset(source_rows, dataset)
    notes = describe_purged_rows(source_rows, splits, dataset)
    del source_rows  # The splits are copies, so this frees memory.
    for split, rows in splits.items():
        # Train and valid store only the training metric, so that a change of the reported metric may retrain nothing.
        metric = rows.schema.metric if split == "test" else rows.task.training_metric
        replace(rows, schema=replace(rows.schema, metric=metric)).save(paths.get_split_file(name, split))

    summary = _build_summary(dataset, source_files, splits)
    write_json(paths.get_summary_file(name), add_format_version("summary", summary))
    sizes = ", ".join(f"{len(rows):,} {split}" for split, rows in splits.items())
    missing_count = sum(summary[split]["missing_values"] for split in splits)
    print(f"{name}: {sizes} rows; {splits['train'].task.description}; {missing_count:,} missing values")
    for line in (*notes, *format_leak_warnings(summary["giveaways"])):
        print(line)


def _build_summary(dataset: Dataset, source_files: dict[str, Path], splits: dict[str, Rows]) -> JsonObject:
    train = splits["train"]
    schema = train.schema
    summary = {
        "source": dataset.source or dataset.train,
        "source_hash": hash_files(source_files.values()),
        "order": compute_digest(Rows.load(source_files["train"], inputs=False).labels),
        "kind": schema.modality_name,
        "target": schema.target,
        "classes": len(schema.classes),
        "metric": schema.metric,
        "features": train.modality.get_feature_types(schema),
        "giveaways": find_leaking_columns(train),
        "test_split": "the source's" if "test" in source_files else "held out here",
    }
    return summary | {split: summarize_rows(rows) for split, rows in splits.items()}
