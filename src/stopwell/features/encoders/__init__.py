"""Pretrained networks that embed a text or an image."""

EMBEDDING_VERSION = 2
"""The version of how an encoder's settings are interpreted. A model keeps the version that it was trained under."""
NETWORKS = {
    "text": "stopwell.features.encoders.texts:load_text_network",
    "timm": "stopwell.features.encoders.timm_images:load_timm_network",
    "image": "stopwell.features.encoders.transformers_images:load_vision_network",
}
"""The loader of each encoder type, by name, so that an experiment without an encoder does not depend on its library."""
