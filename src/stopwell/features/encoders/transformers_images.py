"""An image encoder of transformers, behind the image processor that its settings describe."""

import inspect
from functools import partial
from pathlib import Path

from PIL import Image
from torch import Tensor, nn
from transformers import AutoImageProcessor, BaseImageProcessor

from stopwell.features.encoders.images import CenterCrop, ImageNetwork, LibraryPreprocessing
from stopwell.features.encoders.network import SAFE_LOAD_OPTIONS, load_transformers_model, translate_load_errors
from stopwell.features.encoders.settings import Encoder

PROBE_SIDE = 64


class VisionNetwork(ImageNetwork):
    def __init__(
        self, encoder: Encoder, model: nn.Module, preprocessing: CenterCrop | LibraryPreprocessing, uses_pooler: bool
    ) -> None:
        """With `uses_pooler` it gives the model's pooled output, projected if the model has a `visual_projection`."""
        super().__init__(encoder, getattr(model, "vision_model", model), preprocessing)
        self.uses_pooler = uses_pooler
        self.projection = getattr(model, "visual_projection", nn.Identity()) if uses_pooler else nn.Identity()
        can_interpolate = "interpolate_pos_encoding" in inspect.signature(self.model.forward).parameters
        self.options = {"interpolate_pos_encoding": True} if can_interpolate else {}

    def embed_images(self, images: Tensor) -> Tensor:
        """Without a pooler, return the mean over a convolution's positions, or a transformer's first token."""
        output = self.model(pixel_values=images, **self.options)
        if self.uses_pooler and output.get("pooler_output") is not None:
            return self.projection(output.pooler_output.flatten(1))
        states = output.last_hidden_state
        if states.ndim == 4:
            return states.mean(dim=(2, 3))
        return states[:, 0] if hasattr(getattr(self.model, "embeddings", None), "cls_token") else states.mean(dim=1)


def _process_image(processor: BaseImageProcessor, sizes: dict[str, dict[str, int]], image: Image.Image) -> Tensor:
    return processor(image, return_tensors="pt", **sizes)["pixel_values"][0]


def _scale_sizes(processor: BaseImageProcessor, side: int) -> dict[str, dict[str, int]]:
    """Return the size arguments under which `processor` gives a square image this `side`."""
    ratio = side / _process_image(processor, {}, Image.new("RGB", (PROBE_SIDE, PROBE_SIDE))).shape[-1]
    sizes = {name: dict(size) for name in ("size", "crop_size") if (size := getattr(processor, name, None))}
    return {
        name: {key: round(ratio * length) for key, length in size.items() if length} for name, size in sizes.items()
    }


def load_vision_network(encoder: Encoder, directory: Path) -> VisionNetwork:
    model, has_pooler_weights = load_transformers_model(encoder, directory)
    with translate_load_errors(encoder):
        processor = AutoImageProcessor.from_pretrained(directory, **SAFE_LOAD_OPTIONS)
        sizes = _scale_sizes(processor, encoder.size) if encoder.size else {}
    # A dense pooler, as ViT's, belongs to the head of pretraining. Its classifiers read the first token.
    uses_pooler = has_pooler_weights and not hasattr(getattr(model, "pooler", None), "dense")
    network = VisionNetwork(
        encoder, model, LibraryPreprocessing(partial(_process_image, processor, sizes)), uses_pooler
    )
    network.check_output(encoder)
    return network
