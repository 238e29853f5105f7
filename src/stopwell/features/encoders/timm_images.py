"""An image encoder that timm builds from its settings."""

from pathlib import Path

import timm
import torch
from PIL import Image
from torch import Tensor, nn

from stopwell.core.files import read_json
from stopwell.features.encoders.images import CenterCrop, ImageNetwork, LibraryPreprocessing
from stopwell.features.encoders.network import translate_load_errors
from stopwell.features.encoders.settings import Encoder


class TimmNetwork(ImageNetwork):
    def __init__(self, encoder: Encoder, model: nn.Module, preprocessing: CenterCrop | LibraryPreprocessing) -> None:
        super().__init__(encoder, model.to(memory_format=torch.channels_last), preprocessing)

    def embed_images(self, images: Tensor) -> Tensor:
        return self.model(images)

    def group_parameters(self) -> list[list[nn.Parameter]]:
        groups = timm.models.group_parameters(self.model, self.model.group_matcher(coarse=False), return_values=True)
        return [groups[index] for index in sorted(groups)]


def _build_preprocessing(model: nn.Module, side: int | None) -> CenterCrop | LibraryPreprocessing:
    """Return timm's own transform, or its faster equivalent where that is a central square of a colour image."""
    config = timm.data.resolve_model_data_config(model)
    channel_count, height, width = config["input_size"]
    if side:
        height = width = side
    is_center_crop = config["crop_mode"] == "center" and config["crop_pct"] <= 1
    if is_center_crop and channel_count == 3 and height == width:
        resampling = Image.Resampling[config["interpolation"].upper()]
        return CenterCrop(height, config["crop_pct"], resampling, config["mean"], config["std"])
    transform = timm.data.create_transform(**config | {"input_size": (channel_count, height, width)})
    mode = "L" if channel_count == 1 else "RGB"
    return LibraryPreprocessing(lambda image: transform(image.convert(mode)))


def load_timm_network(encoder: Encoder, directory: Path) -> TimmNetwork:
    config = read_json(directory / "config.json")
    has_fixed_size = config.get("pretrained_cfg", config).get("fixed_input_size")
    with translate_load_errors(encoder):
        model = timm.create_model(
            f"local-dir:{directory}", pretrained=True, num_classes=0, img_size=encoder.size if has_fixed_size else None
        )
        preprocessing = _build_preprocessing(model, encoder.size)
    network = TimmNetwork(encoder, model, preprocessing)
    network.check_output(encoder)
    return network
