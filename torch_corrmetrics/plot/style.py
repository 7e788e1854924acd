"""The colors and marker sizes that the plots share."""

import numpy as np

MISSING_COLOR = (0.75, 0.75, 0.75)  # of an unmatched vertex, or of a point without a score


def compute_marker_size(point_count: int) -> float:
    """Return the marker area, in square points, at which `point_count` markers fill the axes with little overlap."""
    return float(np.clip(25_000 / max(point_count, 1), 0.5, 24))
