"""Colors as functions of a position on A. A map transfers them to B: each vertex takes the color of its image."""

import numpy as np

from torch_corrmetrics._metric.inputs import validate_integer
from torch_corrmetrics.plot.style import MISSING_COLOR

DEFAULT_SQUARE_COUNT = 16
MAX_SQUARE_COUNT = 128
TEXTURE_SIZE = 1024  # the largest side of the texture image, in pixels
# The colors of the dark squares at the corners of the texture, as `[v, u, RGB]`.
CORNER_COLORS = np.array([[[0.0, 0.2, 0.85], [0.0, 0.65, 0.2]], [[0.85, 0.0, 0.45], [1.0, 0.55, 0.0]]])
LIGHT_SQUARE_SATURATION = 0.15


def compute_position_colors(points: np.ndarray, vertices_a: np.ndarray) -> np.ndarray:
    """Return RGB colors that increase with x, y and z over the bounding box of A. A point with NaN is unmatched."""
    extents = np.ptp(vertices_a, axis=0)
    # An extent that is only rounding error, as across a flat shape, must not span the color range.
    extents = np.maximum(extents, 1e-9 * extents.max() or 1)
    colors = 0.2 + 0.8 * ((points - vertices_a.min(axis=0)) / extents).clip(0, 1)
    return np.where(np.isnan(colors), MISSING_COLOR, colors)


class Checkerboard:
    """A checkerboard that covers the bounding box of A, projected on the two axes along which A is widest.

    The hue changes across the board, since a black and white board looks correct under a map that swaps left and right.

    Args:
        vertices_a: `[n_a, 3]`.
        n_squares: the number of squares along the widest axis.

    Attributes:
        square_counts: the number of squares along the texture coordinates u and v.
    """

    def __init__(self, vertices_a: np.ndarray, n_squares: int) -> None:
        n_squares = validate_integer("n_squares", n_squares)
        if n_squares > MAX_SQUARE_COUNT:
            raise ValueError(f"`n_squares` must be at most {MAX_SQUARE_COUNT}, but got {n_squares}.")
        extents = np.ptp(vertices_a, axis=0)
        max_extent = extents.max() or 1
        self._axes = np.sort(np.argsort(-extents, kind="stable")[:2])
        self._origin = vertices_a.min(axis=0)[self._axes]
        self.square_counts = np.ceil(extents[self._axes] / max_extent * n_squares).clip(min=1).astype(np.int64)
        self._size = self.square_counts * max_extent / n_squares

    def project_points(self, points: np.ndarray) -> np.ndarray:
        """Return the `[n, 2]` texture coordinates of `[n, 3]` points, clamped to the board. NaN stays NaN."""
        return ((points[:, self._axes] - self._origin) / self._size).clip(0, 1)

    def sample_colors(self, uv: np.ndarray) -> np.ndarray:
        """Return the `[..., 3]` RGB colors at `[..., 2]` texture coordinates. A point with NaN is unmatched."""
        u = uv[..., :1]
        v = uv[..., 1:]
        bottom_colors = (1 - u) * CORNER_COLORS[0, 0] + u * CORNER_COLORS[0, 1]
        top_colors = (1 - u) * CORNER_COLORS[1, 0] + u * CORNER_COLORS[1, 1]
        dark_colors = (1 - v) * bottom_colors + v * top_colors
        squares = np.floor(uv * self.square_counts).clip(0, self.square_counts - 1)
        is_dark = squares.sum(axis=-1, keepdims=True) % 2 == 0
        colors = np.where(is_dark, dark_colors, 1 - LIGHT_SQUARE_SATURATION * (1 - dark_colors))
        return np.where(np.isnan(colors), MISSING_COLOR, colors.clip(0, 1))

    def create_image(self) -> np.ndarray:
        """Return the texture as a uint8 RGB image. Its last row is at v = 0, as OBJ files require."""
        width, height = self.square_counts * (TEXTURE_SIZE // self.square_counts.max())
        u = (np.arange(width) + 0.5) / width
        image = np.empty((height, width, 3), np.uint8)
        for row in range(height):
            v = np.full(width, 1 - (row + 0.5) / height)
            image[row] = (255 * self.sample_colors(np.column_stack([u, v]))).round()
        return image
