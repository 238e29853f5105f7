"""The version of each stored format, and every migration. docs/reference.md describes them."""

import base64
import math
from collections.abc import Callable
from pathlib import Path
from typing import ClassVar, Self

import numpy as np
from pydantic import BaseModel, ConfigDict

from stopwell.core.files import JsonObject, check_version, encode_array, read_json, translate_read_errors, write_json


def _migrate_record_1(record: JsonObject) -> JsonObject:
    """Add `kind`, which format 1 implied by its keys, and keep its hash of the user code's bytes apart."""
    record["model_code_bytes_hash"] = record.pop("model_code_hash", None)
    return record | {"kind": "blend" if "weights" in record else "experiment"}


def _migrate_schema_1(schema: JsonObject, shape: list[int]) -> JsonObject:
    """Turn an image dataset into an image column, and add `task`, which format 1 implied by `classes`."""
    if schema.pop("kind") == "image":
        schema |= {"pixel_columns": list(schema["columns"]), "columns": {"pixels": "image"}, "image_shape": shape}
    if notation := schema.get("notation"):  # Format 1 assumed a decimal point, and a century for two-digit years.
        notation |= {"decimal": notation["decimal"] or ".", "first_year": 1977}
    return schema | {"task": "classification" if schema["classes"] else "regression"}


def _migrate_rows_1(details: JsonObject) -> JsonObject:
    return {"schema": _migrate_schema_1(details["schema"], details["shape"]), "renamed": {"pixels": "inputs.pixels"}}


def _migrate_features_1(details: JsonObject) -> JsonObject:
    target = details.pop("target")
    schema = _migrate_schema_1(target.pop("schema"), details["shape"])
    task_keys = ["counts"] if schema["classes"] else ["centre", "spread"]
    # In format 1, a token was a run of two or more letters or digits, in text that was not normalized.
    token_patterns = [r"[\p{L}\p{N}_]{2,}"]
    details["vocabularies"] = [[*vocabulary, token_patterns, None] for vocabulary in details.get("vocabularies", ())]
    return details | {
        "shifts": {},
        "statistics": [],
        "embedded": [],
        "schema": schema,
        "task": {key: target[key] for key in task_keys},
    }


def _migrate_pairing_1(pairing: JsonObject) -> JsonObject:
    """Convert each row's class and correctness bit into `sample`. Format 1 stored no row keys."""
    if labels := base64.b64decode(pairing.pop("labels", "")):
        classes = np.frombuffer(labels, "u1" if len(pairing["classes"]) <= 256 else "<u2")
        packed_bits = np.frombuffer(base64.b64decode(pairing.pop("right")), np.uint8)
        is_correct = np.unpackbits(packed_bits, count=len(classes)) > 0
        pairing["sample"] = {"labels": encode_array(classes), "right": encode_array(is_correct)}
    return pairing


def _convert_jackknives(jackknives: list[list[float | None]], metric: str, check_deviation: float) -> list[JsonObject]:
    """Return each seed's evidence from its score and its leave-one-block-out scores, in blocks of equal size."""
    power = 2 if metric in ("rmse", "rmsle") else 1
    seeds = []
    for jackknife in np.array(jackknives, float):
        score = jackknife[0]
        left_out = jackknife[1:]
        if len(left_out) < 2 or not np.isfinite(jackknife).all():
            return []
        influences = (np.mean(left_out**power) - left_out**power) * (1 - 1 / len(left_out))
        standard_error = math.sqrt((len(left_out) - 1) * left_out.var())
        seed = {"score": score, "standard_error": standard_error, "influences": influences.tolist()}
        seeds.append(seed | {"check_deviation": check_deviation})
    return seeds


def _migrate_pairing_2(pairing: JsonObject) -> JsonObject:
    """Convert the jackknife of the main metric into block evidence. The other metrics come from `sample`."""
    metric = pairing["metric"]
    jackknives = pairing.pop("members")
    seeds = _convert_jackknives(jackknives, metric, pairing.pop("jitter", {}).get(metric, 0))
    block_count = len(jackknives[0]) - 1
    row_counts = np.bincount(np.arange(pairing["rows"]) % block_count).tolist()
    pairing["blocks"] = {"by": "jackknife", "edges": list(range(block_count + 1)), "row_counts": row_counts}
    pairing["metrics"] = {metric: {"mode": pairing["mode"], "seeds": seeds}} if seeds else {}
    return pairing


def _add_defaulted_fields(content: JsonObject) -> JsonObject:
    """Return `content` unchanged: the next version only adds fields, whose defaults are correct for this one."""
    return content


def _migrate_summary_1(summary: JsonObject) -> JsonObject:
    """Add an empty `order`: format 1 split the rows by position, and stored no hash of their order."""
    return summary | {"order": ""}


MIGRATIONS: dict[str, list[Callable[[JsonObject], JsonObject]]] = {
    "record": [_migrate_record_1],
    "rows": [_migrate_rows_1, _add_defaulted_fields],
    "features": [_migrate_features_1, _add_defaulted_fields],
    "pairing": [_migrate_pairing_1, _migrate_pairing_2],
    "summary": [_migrate_summary_1],
    **{name: [] for name in ("metrics", "source", "sweep", "trial", "diff", "script", "search", "encoders", "code")},
}
"""For each format, the steps from version 1 to the latest. Adding a step raises its version."""


def get_format_version(name: str) -> int:
    return len(MIGRATIONS[name]) + 1


def add_format_version(name: str, content: JsonObject) -> JsonObject:
    return {"format": get_format_version(name), **content}


def migrate_record(name: str, content: JsonObject) -> JsonObject:
    """Return `content`, which is in any version of the format `name`, in the latest version."""
    version = content.pop("format", 1)
    check_version(version, get_format_version(name))
    for migrate in MIGRATIONS[name][version - 1 :]:
        content = migrate(content)
    return content


def replace_non_finite(value: object) -> object:
    """Return `value` with None in place of each NaN and infinity, which JSON cannot hold."""
    if isinstance(value, dict):
        return {key: replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(replace_non_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


class VersionedRecord(BaseModel):
    """A JSON file in the format `FORMAT`. A field that holds its default is omitted."""

    model_config = ConfigDict(defer_build=True)

    FORMAT: ClassVar[str]

    @classmethod
    def parse(cls, content: JsonObject) -> Self:
        return cls.model_validate(migrate_record(cls.FORMAT, content))

    @classmethod
    def read(cls, path: Path) -> Self:
        content = read_json(path)
        with translate_read_errors(path):
            return cls.parse(content)

    def to_content(self) -> JsonObject:
        return {key: replace_non_finite(value) for key, value in self.model_dump(exclude_defaults=True).items()}

    def write(self, path: Path) -> None:
        write_json(path, add_format_version(self.FORMAT, self.to_content()))
