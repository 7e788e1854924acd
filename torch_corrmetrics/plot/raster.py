"""A z-buffer rasterizer. Matplotlib interpolates only colors across a triangle, and a texture needs coordinates."""

from collections.abc import Iterator

import numpy as np

MAX_BLOCK_SIZE = 2**17  # scanlines or fragments that are processed at once


def rasterize(points: np.ndarray, faces: np.ndarray, attributes: np.ndarray, height: int, width: int) -> np.ndarray:
    """Interpolate vertex attributes over the triangle that is nearest to the viewer at each pixel.

    Args:
        points: `[n, 3]`: x from 0 to `width`, y from 0 to `height`, and z, which increases towards the viewer.
        faces: `[m, 3]` vertex indices.
        attributes: `[n, c]`.
        height: the number of pixel rows.
        width: the number of pixel columns.

    Returns:
        `[height, width, c]`, sampled at the pixel centers. It is NaN where no triangle covers the center.
    """
    vertex_values = np.column_stack([points, attributes])
    faces = np.take_along_axis(faces, points[faces, 1].argsort(axis=1), axis=1)  # corners by increasing y
    depths = np.full(height * width, -np.inf)
    image = np.full((height * width, attributes.shape[1]), np.nan, np.float32)
    for face_indices, rows in _iterate_pixel_centers(points[faces[:, 0], 1], points[faces[:, 2], 1]):
        left, right = _intersect_scanlines(vertex_values[faces[face_indices]], rows + 0.5)
        for scanlines, columns in _iterate_pixel_centers(left[:, 0], right[:, 0]):
            fragments = _interpolate(left[scanlines], right[scanlines], axis=0, positions=columns + 0.5)
            pixels = rows[scanlines] * width + columns
            np.maximum.at(depths, pixels, fragments[:, 2])
            is_visible = fragments[:, 2] == depths[pixels]
            image[pixels[is_visible]] = fragments[is_visible, 3:]
    return image.reshape(height, width, -1)


def _iterate_pixel_centers(starts: np.ndarray, stops: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield blocks of the pairs `(i, pixel)` for which `starts[i] <= pixel + 0.5 < stops[i]`, as two arrays."""
    first_pixels = np.ceil(starts - 0.5).astype(np.int64)
    pixel_counts = np.ceil(stops - 0.5).astype(np.int64) - first_pixels
    offsets = np.concatenate([[0], pixel_counts.cumsum()])
    for block_start in range(0, offsets[-1], MAX_BLOCK_SIZE):
        positions = np.arange(block_start, min(block_start + MAX_BLOCK_SIZE, offsets[-1]))
        intervals = offsets.searchsorted(positions, side="right") - 1
        yield intervals, first_pixels[intervals] + positions - offsets[intervals]


def _intersect_scanlines(corners: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the values at the left and right ends of each triangle's scanline. The corners are sorted by y."""
    bottom, middle, top = corners.swapaxes(0, 1)
    is_below_middle = (y < middle[:, 1])[:, None]
    short_edge_start = np.where(is_below_middle, bottom, middle)
    short_edge_stop = np.where(is_below_middle, middle, top)
    on_short_edge = _interpolate(short_edge_start, short_edge_stop, axis=1, positions=y)
    on_long_edge = _interpolate(bottom, top, axis=1, positions=y)
    is_short_edge_left = on_short_edge[:, :1] < on_long_edge[:, :1]
    left = np.where(is_short_edge_left, on_short_edge, on_long_edge)
    right = np.where(is_short_edge_left, on_long_edge, on_short_edge)
    return left, right


def _interpolate(starts: np.ndarray, stops: np.ndarray, axis: int, positions: np.ndarray) -> np.ndarray:
    """Return the values on the segments from `starts` to `stops` at which the column `axis` equals `positions`."""
    differences = stops - starts
    fractions = (positions - starts[:, axis]) / differences[:, axis]
    return starts + fractions[:, None] * differences
