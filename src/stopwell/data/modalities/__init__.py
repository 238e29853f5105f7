"""What differs between datasets of tables, texts and images.

Settings that belong to a higher layer, such as a model family's defaults, are a dict there, keyed by `Modality.name`.
"""

from stopwell.data.modalities.base import Modality
from stopwell.data.modalities.images import ImageModality
from stopwell.data.modalities.tables import TableModality
from stopwell.data.modalities.texts import TextModality
from stopwell.records.schema import Schema

MODALITIES: dict[str, Modality] = {
    modality.name: modality for modality in (TableModality(), TextModality(), ImageModality())
}


def get_modality(schema: Schema) -> Modality:
    return MODALITIES[schema.modality_name]
