"""Converts the errors at the rows of a ground truth to one value per vertex of B."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from torch_corrmetrics._metric.plotting import as_numpy
from torch_corrmetrics.correspondence.errors import point_errors
from torch_corrmetrics.geometry import Shape
from torch_corrmetrics.plot.map_inputs import ValidatedMap


def compute_vertex_errors(
    prediction: ValidatedMap, shape_a: Any, shape_b: Shape, options: Mapping[str, Any]
) -> np.ndarray:
    """Return the `[n_b]` errors, with NaN where there is none. `options` are the other keywords of `point_errors`.

    A matched vertex without ground truth takes the mean of its neighbors. A vertex that is unmatched, or whose ground
    truth is excluded from the score, never does: its neighbors say nothing about its error.
    """
    array = prediction.array if prediction.array.layout == torch.strided else prediction.array.to_sparse_coo()
    # A stack of maps gives an error for every row of the ground truth, with NaN where the row is not scored.
    inputs: dict[str, Any] = {prediction.form: array.unsqueeze(0), "shape_a": shape_a, "shape_b": shape_b}
    stacked_errors = point_errors(**inputs, **options)
    if len(stacked_errors) != 1:
        raise ValueError(f"The ground truth must be that of one pair, but is a batch of {len(stacked_errors)}.")
    row_errors = as_numpy("errors", stacked_errors[0])

    vertex_count = shape_b.n_vertices
    corr_a = options["corr_a"]
    corr_b = options.get("corr_b")
    row_vertices = np.arange(vertex_count) if corr_b is None else as_numpy("corr_b", corr_b).ravel().astype(np.int64)
    if not len(row_vertices):
        return np.full(vertex_count, np.nan)
    errors = _average_by_vertex(row_vertices, row_errors, vertex_count)

    is_true_match = row_vertices >= 0
    if not isinstance(corr_a, str):
        is_true_match &= as_numpy("corr_a", corr_a).ravel() >= 0
    should_fill = np.isfinite(prediction.points[:, 0])
    should_fill[row_vertices[is_true_match]] = False
    if should_fill.any():
        edges = shape_b.edges.numpy()
        neighbor_means = _average_by_vertex(edges.ravel(), errors[edges[:, ::-1].ravel()], vertex_count)
        errors[should_fill] = neighbor_means[should_fill]
    return errors


def _average_by_vertex(vertices: np.ndarray, values: np.ndarray, vertex_count: int) -> np.ndarray:
    """Return the mean of the finite values at each vertex, or NaN where there is none."""
    is_finite = np.isfinite(values)
    counts = np.bincount(vertices[is_finite], minlength=vertex_count)
    sums = np.bincount(vertices[is_finite], values[is_finite], minlength=vertex_count)
    return sums / np.where(counts > 0, counts, np.nan)
