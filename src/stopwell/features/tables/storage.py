"""The stored form of a `TablePreprocessor`. Its keys are a released format."""

from dataclasses import asdict
from pathlib import Path

from stopwell.core.files import Arrays
from stopwell.features.base import Metadata
from stopwell.features.derived.features import DerivedFeatures
from stopwell.features.embedding_projection import EmbeddingProjection
from stopwell.features.encoders import EMBEDDING_VERSION
from stopwell.features.encoders.embeddings import Embeddings
from stopwell.features.encoders.settings import ENCODERS_DIRECTORY, Encoder
from stopwell.features.encodings import (
    NumericScaler,
)
from stopwell.features.settings import FeatureConfig
from stopwell.features.tables.preprocessor import TablePreprocessor
from stopwell.features.target_encoding import TargetEncoder
from stopwell.features.texts import Vocabulary
from stopwell.features.transformer import (
    TRANSFORMER_FILE,
    load_transformer,
    serialize_transformer,
)


def serialize_preprocessor(preprocessor: TablePreprocessor) -> tuple[Arrays, Metadata, dict[str, bytes]]:
    """Return the arrays and the metadata for `FEATURES_FILE`, and the content of any other file by its name."""
    arrays = {}
    for index, vocabulary in enumerate(preprocessor.vocabularies):
        arrays[f"idf.{index}"] = vocabulary.idf
    for index, target_encoder in enumerate(preprocessor.target_encoders):
        arrays[f"means.{index}"] = target_encoder.means
    for index, (_, projection) in enumerate(preprocessor.projections):
        arrays[f"centre.{index}"] = projection.centre
        arrays[f"axes.{index}"] = projection.axes
    metadata: dict[str, object] = {
        "preparation": preprocessor.config.model_dump(),
        "columns": preprocessor.columns,
        "scales": [asdict(scaler) for scaler in preprocessor.scalers],
        "categories": preprocessor.categories,
        "shifts": preprocessor.tree_shifts,
        "embedded": [
            [preprocessor.config.encoders.index(encoder), projection.column]
            for encoder, projection in preprocessor.projections
        ],
        "embedding_version": EMBEDDING_VERSION,
        "statistics": [[encoder.column, encoder.categories] for encoder in preprocessor.target_encoders],
        "vocabularies": [
            [vocabulary.column, vocabulary.unit, vocabulary.terms, vocabulary.patterns, vocabulary.unicode_form]
            for vocabulary in preprocessor.vocabularies
        ],
    }
    if preprocessor.derived:
        derived_arrays, metadata["derived"] = preprocessor.derived.serialize()
        arrays |= derived_arrays
    files = {}
    if spec := preprocessor.config.transformer:
        files[TRANSFORMER_FILE] = serialize_transformer(spec, preprocessor.transformer)
    return arrays, metadata, files


def load_preprocessor(directory: Path, arrays: Arrays, metadata: Metadata) -> TablePreprocessor:
    config = FeatureConfig(**metadata["preparation"])
    preprocessor = TablePreprocessor(
        config=config,
        columns=metadata["columns"],
        scalers=[NumericScaler(**fields) for fields in metadata["scales"]],
        tree_shifts=metadata["shifts"],
        categories=metadata["categories"],
        target_encoders=[
            TargetEncoder(column, categories, arrays[f"means.{index}"])
            for index, (column, categories) in enumerate(metadata["statistics"])
        ],
        vocabularies=[
            Vocabulary(column, unit, terms, arrays[f"idf.{index}"], patterns, unicode_form)
            for index, (column, unit, terms, patterns, unicode_form) in enumerate(metadata["vocabularies"])
        ],
        projections=_load_projections(directory, config.encoders, arrays, metadata),
    )
    if "derived" in metadata:
        preprocessor.derived = DerivedFeatures.load(arrays, metadata["derived"])
    if config.transformer:
        preprocessor.transformer = load_transformer(config.transformer, (directory / TRANSFORMER_FILE).read_bytes())
    return preprocessor


def _load_projections(
    directory: Path, encoders: list[Encoder], arrays: Arrays, metadata: Metadata
) -> list[tuple[Encoder, EmbeddingProjection]]:
    # A fold's features lie in a subdirectory, and share the model's one copy of each encoder.
    model_directory = directory if (directory / ENCODERS_DIRECTORY).is_dir() else directory.parent
    version = metadata.get("embedding_version", 1)
    projections = []
    for index, (encoder_index, column) in enumerate(metadata["embedded"]):
        encoder = encoders[encoder_index]
        embeddings = Embeddings.get_shared(encoder, model_directory / ENCODERS_DIRECTORY / encoder.files_key, version)
        projection = EmbeddingProjection(column, embeddings, arrays[f"centre.{index}"], arrays[f"axes.{index}"])
        projections.append((encoder, projection))
    return projections
