"""The base class of image encoders. Each image is cropped, resized and normalised as in the encoder's training."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from stopwell.core.errors import SettingError
from stopwell.data.readers.images import load_image
from stopwell.features.encoders.network import EncoderNetwork, translate_load_errors
from stopwell.features.encoders.settings import Encoder

BATCH_PIXELS = {"cpu": 150_000, "cuda": 10**7}
"""The pixels in a batch, by device type. On a CPU, about as many as fit in its cache."""
FULL_SIZE = 2**16
"""A side that no JPEG exceeds, so that it is decoded at its own scale."""

type ImageCell = bytes | np.ndarray


def decode_image(cell: ImageCell, min_side: int = FULL_SIZE) -> Image.Image:
    """Return `cell` in RGB. A JPEG is decoded at the smallest scale that keeps `min_side`."""
    if isinstance(cell, bytes):
        return load_image(cell, min_side).convert("RGB")
    return Image.fromarray(cell[..., 0] if cell.shape[2] == 1 else cell).convert("RGB")


@dataclass(frozen=True)
class CenterCrop:
    """The usual preprocessing, with one resampling of each image, and normalisation a batch at a time."""

    side: int
    crop_fraction: float | None
    """The fraction of the shorter side that the central square takes. None to stretch the whole image."""
    resampling: int
    mean: Sequence[float]
    std: Sequence[float]

    def _crop_image(self, cell: ImageCell) -> np.ndarray:
        image = decode_image(cell, round(self.side / (self.crop_fraction or 1)))
        width: float = image.width
        height: float = image.height
        if self.crop_fraction:
            width = height = min(image.size) * min(1, self.crop_fraction)
        left = (image.width - width) / 2
        top = (image.height - height) / 2
        return np.asarray(image.resize((self.side,) * 2, self.resampling, (left, top, left + width, top + height)))

    def iterate_batches(self, cells: Sequence[ImageCell], device: torch.device) -> Iterator[Tensor]:
        pixels = torch.from_numpy(np.stack(list(map(self._crop_image, cells)))).to(device)
        mean = 255 * torch.tensor(self.mean, device=device)
        std = 255 * torch.tensor(self.std, device=device)
        for batch in pixels.split(max(1, BATCH_PIXELS[device.type] // self.side**2)):
            yield ((batch - mean) / std).permute(0, 3, 1, 2)


@dataclass(frozen=True)
class LibraryPreprocessing:
    """The preprocessing that an encoder's library builds from its settings. Its output may vary in shape."""

    transform: Callable[[Image.Image], Tensor]

    def iterate_batches(self, cells: Sequence[ImageCell], device: torch.device) -> Iterator[Tensor]:
        tensors = (self.transform(decode_image(cell)) for cell in cells)
        for shape, group in groupby(tensors, key=lambda tensor: tensor.shape):
            batch_size = max(1, BATCH_PIXELS[device.type] // (shape[-2] * shape[-1]))
            yield from torch.stack(list(group)).to(device).split(batch_size)


class ImageNetwork(EncoderNetwork[ImageCell]):
    MAX_CHUNK_SIZE = 64

    def __init__(self, encoder: Encoder, model: nn.Module, preprocessing: CenterCrop | LibraryPreprocessing) -> None:
        super().__init__()
        if encoder.tokens:
            raise SettingError(f"`tokens` is for texts, and {encoder.name} reads images.", "encoder")
        self.model = model
        self.preprocessing = preprocessing

    def embed_images(self, images: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, cells: Sequence[ImageCell]) -> Tensor:
        return torch.cat(list(map(self.embed_images, self.preprocessing.iterate_batches(cells, self.device))))

    @torch.no_grad()
    def check_output(self, encoder: Encoder) -> None:
        """Raise unless an image gives one vector, and the same one each time."""
        image = np.random.default_rng(0).integers(256, size=(40, 48, 3), dtype=np.uint8)
        with translate_load_errors(encoder):
            embeddings = self.eval()([image, image])
        if embeddings.ndim != 2:
            shape = tuple(embeddings.shape[1:])
            raise SettingError(f"{encoder.name} gives an output of shape {shape}, not a pooled vector.", "encoder")
        if (embeddings[0] - embeddings[1]).norm() > 1e-2 * embeddings[0].norm():
            raise SettingError(f"{encoder.name} gives a different output each time for one image.", "encoder")
