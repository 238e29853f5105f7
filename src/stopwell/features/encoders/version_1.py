"""Load an encoder as a stored model of embedding version 1 was trained with it.

That version read a few of an encoder's settings and ignored the rest. A head that was fitted on its embeddings needs
the same ones, even where the encoder's library gives others.
"""

from pathlib import Path

from PIL import Image

from stopwell.core.files import read_json
from stopwell.features.encoders.images import CenterCrop
from stopwell.features.encoders.network import EncoderNetwork, load_transformers_model, translate_load_errors
from stopwell.features.encoders.settings import Encoder


def _read_optional_json(file: Path) -> dict:
    return read_json(file) if file.exists() else {}


def _load_text_network(encoder: Encoder, directory: Path) -> EncoderNetwork:
    from stopwell.features.encoders.texts import DEFAULT_TOKEN_COUNT, load_plain_network

    settings = _read_optional_json(directory / "sentence_bert_config.json")
    network = load_plain_network(encoder, directory, settings.get("max_seq_length", DEFAULT_TOKEN_COUNT))
    if _read_optional_json(directory / "1_Pooling/config.json").get("pooling_mode_cls_token"):
        network.pool = lambda states, mask: states[:, 0]
    return network


def _load_timm_network(encoder: Encoder, directory: Path) -> EncoderNetwork:
    import timm

    from stopwell.features.encoders.timm_images import TimmNetwork

    config = read_json(directory / "config.json")
    settings = config["pretrained_cfg"]
    side = encoder.size or settings["input_size"][1]
    crop_fraction = None if settings.get("crop_mode") == "squash" else settings.get("crop_pct", 1)
    resampling = Image.Resampling[settings.get("interpolation", "bicubic").upper()]
    source = {key: settings[key] for key in ("classifier", "first_conv") if key in settings}
    source["file"] = str(directory / "model.safetensors")
    source["custom_load"] = False
    source["num_classes"] = config.get("num_classes", 0)
    arguments = {"img_size": side} if settings.get("fixed_input_size") else {}
    with translate_load_errors(encoder):
        model = timm.create_model(config["architecture"], True, source, num_classes=0, **arguments)
    return TimmNetwork(encoder, model, CenterCrop(side, crop_fraction, resampling, settings["mean"], settings["std"]))


def _get_side(size: int | dict[str, int]) -> int:
    return size if isinstance(size, int) else size.get("shortest_edge") or size["height"]


def _load_vision_network(encoder: Encoder, directory: Path) -> EncoderNetwork:
    from stopwell.features.encoders.transformers_images import VisionNetwork

    settings = read_json(directory / "preprocessor_config.json")
    side = _get_side(settings["size"])
    crop_fraction = settings.get("crop_pct")
    if settings.get("do_center_crop") and "crop_size" in settings:
        crop_fraction = _get_side(settings["crop_size"]) / side
        side = _get_side(settings["crop_size"])
    resampling = settings.get("resample", Image.Resampling.BILINEAR)
    preprocessing = CenterCrop(
        encoder.size or side, crop_fraction, resampling, settings["image_mean"], settings["image_std"]
    )
    model, _ = load_transformers_model(encoder, directory)
    return VisionNetwork(encoder, model, preprocessing, uses_pooler=False)


LOADERS = {"text": _load_text_network, "timm": _load_timm_network, "image": _load_vision_network}
