"""Random affine augmentation of images. Transforms are drawn here for whole batches, and the backend applies them."""

import numpy as np
from pydantic import Field

from stopwell.core.settings import Fraction, Settings

TEST_VIEW_STRENGTH = 0.5
"""The fraction of the training range that test-time views use, since a network is least accurate at its extremes."""
PARAMETER_COUNT = 5
"""The rotation, and the zoom and shift on each axis."""


class Augment(Settings):
    rotate: float = Field(default=0.0, ge=0, le=180)
    """The maximum rotation in either direction, in degrees."""
    zoom: Fraction = 0.0
    shift: Fraction = 0.0
    """The maximum shift, as a fraction of the width and of the height."""
    flip: bool = False
    """Mirror half of the images from left to right."""

    def draw_warps(self, random: np.random.Generator, image_count: int, aspect_ratio: float) -> np.ndarray:
        """Return a random matrix for each image, in the form of `Steps.warps`. `aspect_ratio` is width / height."""
        parameters = random.uniform(-1, 1, (PARAMETER_COUNT, image_count))
        flip_signs = random.choice([-1, 1], image_count) if self.flip else 1
        return self._build_matrices(parameters, flip_signs, aspect_ratio)

    def get_test_warps(self, view_count: int, image_shape: tuple[int, ...]) -> list[np.ndarray]:
        """Return the matrices for test-time augmentation. They are the same for every image, in opposite pairs."""
        if not view_count:
            return []
        random = np.random.default_rng(0)
        samples = random.uniform(-TEST_VIEW_STRENGTH, TEST_VIEW_STRENGTH, (view_count, PARAMETER_COUNT))
        parameters = np.stack([samples, -samples], axis=1).reshape(-1, PARAMETER_COUNT)[:view_count].T
        flip_signs = np.resize([-1, 1], view_count) if self.flip else 1
        return list(self._build_matrices(parameters, flip_signs, image_shape[1] / image_shape[0]))

    def _build_matrices(self, parameters: np.ndarray, flip_signs: np.ndarray | int, aspect_ratio: float) -> np.ndarray:
        """Return a 2×3 matrix for each column of `parameters`, whose values are in -1..1."""
        angle, zoom_x, zoom_y, shift_x, shift_y = parameters
        radians = angle * np.radians(self.rotate)
        cos = np.cos(radians)
        sin = np.sin(radians)
        scale_x = (1 + zoom_x * self.zoom) * flip_signs
        scale_y = 1 + zoom_y * self.zoom
        first_row = [cos * scale_x, -sin * scale_y / aspect_ratio, 2 * self.shift * shift_x]
        second_row = [sin * scale_x * aspect_ratio, cos * scale_y, 2 * self.shift * shift_y]
        return np.stack(first_row + second_row, axis=1).reshape(-1, 2, 3).astype(np.float32)
