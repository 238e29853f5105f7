"""Fit or load the features that suit a dataset, and prepare the pretrained encoders that they use."""

import shutil
from pathlib import Path

from stopwell.core.files import read_arrays, write_atomically
from stopwell.data.rows import Rows
from stopwell.features.base import FEATURES_FILE, Features, Inputs
from stopwell.features.embedding_projection import iterate_embedded_columns
from stopwell.features.encoders.hub import fetch_encoder, list_encoder_files
from stopwell.features.encoders.settings import ENCODERS_DIRECTORY, Encoder
from stopwell.features.forecasting.features import ForecastFeatures
from stopwell.features.frames import FrameFeatures
from stopwell.features.images import EmbeddedImageFeatures, ImageFeatures, to_image_table
from stopwell.features.raw_inputs import RawInputFeatures
from stopwell.features.settings import FeatureConfig
from stopwell.features.tables.features import TableFeatures
from stopwell.records.formats import get_format_version, migrate_record
from stopwell.records.schema import Schema
from stopwell.tasks import create_task

FEATURE_CLASSES: dict[str, type[Features]] = {"table": TableFeatures, "text": TableFeatures, "image": ImageFeatures}
"""The features of each modality."""
ENCODER_FEATURE_CLASSES = FEATURE_CLASSES | {"image": EmbeddedImageFeatures}
"""The features of each modality in an experiment that has an `encoder`."""


def _get_feature_class(schema: Schema, has_encoder: bool) -> type[Features]:
    classes = ENCODER_FEATURE_CLASSES if has_encoder else FEATURE_CLASSES
    return classes[schema.modality_name]


def fit_features(train: Rows, config: FeatureConfig) -> tuple[Features, Inputs]:
    """Return the features fitted to `train`, and the encoded rows of `train`."""
    if config.as_frame:
        return FrameFeatures.fit(train, config)
    if config.table.history:
        return ForecastFeatures.fit(train, config)
    features, inputs = _get_feature_class(train.schema, bool(config.encoders)).fit(train, config)
    if config.for_tuning:
        features = RawInputFeatures.from_frozen(features)
        inputs = features.transform(train.inputs)
    return features, inputs


def load_features(directory: Path) -> Features:
    arrays, metadata = read_arrays(directory / FEATURES_FILE, get_format_version("features"))
    metadata = migrate_record("features", metadata)
    schema = Schema(**metadata["schema"])
    task = create_task(schema, **metadata["task"])
    if metadata.get("preparation", {}).get("as_frame"):
        return FrameFeatures.load(directory, task, arrays, metadata)
    if "history.values" in arrays:
        return ForecastFeatures.load(directory, task, arrays, metadata)
    features = _get_feature_class(schema, bool(metadata.get("embedded"))).load(directory, task, arrays, metadata)
    if metadata.get("preparation", {}).get("for_tuning"):
        return RawInputFeatures.from_frozen(features)
    return features


def precompute_embeddings(encoders: list[Encoder], split_files: list[Path]) -> None:
    """Cache the embeddings of the rows in `split_files`, so that no fold, seed, trial or other head computes any.

    This runs before any features are fitted. `Features.cache_embeddings` uses a trained model's copy of its encoders.
    """
    if not encoders:
        return
    rows = Rows.load(*split_files)
    table = to_image_table(rows.inputs, rows.task) if rows.modality.is_visual else rows.inputs
    for encoder in encoders:
        for name, embeddings in iterate_embedded_columns(encoder, rows.schema.columns):
            embeddings.precompute(table[name].dropna().tolist())


def copy_encoders(encoders: list[Encoder], model_directory: Path) -> None:
    """Copy the files of `encoders` into `model_directory`, so that the model predicts offline."""
    for encoder in encoders:
        source = fetch_encoder(encoder)
        destination = model_directory / ENCODERS_DIRECTORY / encoder.files_key
        for file in list_encoder_files(source):
            with write_atomically(destination / file.relative_to(source)) as temporary:
                shutil.copyfile(file, temporary)
