"""The fraction of shape A that is in the image of a map."""

from typing import Unpack

import torch
from torch import Tensor

from torch_corrmetrics._metric.inputs import Array
from torch_corrmetrics.correspondence._core.base import CorrespondenceMetric, Sums, score_pairs
from torch_corrmetrics.correspondence._core.batch import Batch
from torch_corrmetrics.correspondence._core.batch_ops import (
    count_true,
    get_pair,
    mark_indices,
    pad_arrays,
)
from torch_corrmetrics.correspondence._core.inputs import Shapes
from torch_corrmetrics.correspondence._core.options import (
    BatchInputs,
    PairClassOptions,
    PairOptions,
)
from torch_corrmetrics.geometry import Shape


class CoverageMetric(CorrespondenceMetric):
    """The signatures and bounds that both coverages share."""

    higher_is_better = True
    plot_lower_bound = 0.0
    plot_upper_bound = 1.0
    optional_inputs = ()

    def __init__(self, **kwargs: Unpack[PairClassOptions]) -> None:
        super().__init__(**kwargs)

    def update(
        self,
        p2p21: Array | None = None,
        *,
        barycentric_ba: Array | None = None,
        shape_a: Shapes = None,
        dist_a: Array | None = None,
        **inputs: Unpack[BatchInputs],
    ) -> None:
        """Add a pair or a batch of pairs. The metric's function describes the inputs."""
        self._store_batch(p2p21=p2p21, barycentric_ba=barycentric_ba, shape_a=shape_a, dist_a=dist_a, **inputs)

    def _mark_image(self, batch: Batch) -> Tensor:
        """Return which vertices of A the map reaches, as `[batch or 1, n_a]`."""
        return mark_indices(batch.vectors["p2p21"], max(batch.sizes["n_a"]), "p2p21" in batch.names_with_missing)


class Coverage(CoverageMetric):
    """The fraction of A's area at the vertices that the map reaches: `Σ_{j ∈ p2p21} area_j / Σ_j area_j`.

    A vertex has a third of the area of each incident face. In an unwelded mesh, all copies of a reached vertex count.
    `update` takes `p2p21` and `shape_a`; the options are those of `CorrespondenceMetric`.

    Example:
        >>> square = [[0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0]], [[0, 1, 2], [0, 2, 3]]
        >>> Coverage()([0, 2, 2], shape_a=square)
        tensor(0.6667, dtype=torch.float64)
    """

    required_inputs = ("p2p21", "shape_a")

    def score_batch(self, batch: Batch) -> Sums:
        shapes = batch._get_meshes("shape_a")
        is_reached = self._mark_image(batch).view(torch.uint8).double()
        if any(shape.welded is not None for shape in shapes):
            is_reached = _mark_duplicate_vertices(is_reached, shapes)
        areas = pad_arrays([shape.vertex_areas for shape in shapes])
        return (is_reached * areas).sum(1) / areas.sum(1), 1


def _mark_duplicate_vertices(is_reached: Tensor, shapes: list[Shape]) -> Tensor:
    """Mark all copies of each marked vertex."""
    rows = is_reached.expand(max(len(is_reached), len(shapes)), -1).clone()
    for pair_index, row in enumerate(rows):
        originals = get_pair(shapes, pair_index).welded
        if originals is not None:
            reached_copy_counts = torch.zeros_like(row).index_add_(0, originals, row[: len(originals)])
            row[: len(originals)] = reached_copy_counts[originals] > 0
    return rows


def coverage(
    p2p21: Array | None = None,
    *,
    barycentric_ba: Array | None = None,
    shape_a: Shapes = None,
    **options: Unpack[PairOptions],
) -> Tensor:
    """The fraction of A's area at the vertices that a map reaches: `Coverage` of one pair or batch.

    Args:
        p2p21: `[n_b]`, the predicted vertex of A for each vertex of B, or −1. Any input may be a batch.
        barycentric_ba: in place of `p2p21`, `[n_b, 4]` rows of a face of A and three weights; or sparse `[n_b, n_a]`.
        shape_a: a `Shape`, `(vertices, faces)`, `[n_a, 3]` vertices or a mesh object.
        options: the other options of `Coverage`, and a padded batch's `n_a` and `n_b`.

    Returns:
        A float64 scalar; `[batch]` under `average="none"`.
    """
    return score_pairs(Coverage, p2p21=p2p21, barycentric_ba=barycentric_ba, shape_a=shape_a, **options)


class CoverageCount(CoverageMetric):
    """The fraction of A's vertices that the map reaches: `|{p2p21}| / n_a`.

    `update` takes `p2p21`, and `shape_a` or `dist_a` for their size; the options are those of `CorrespondenceMetric`.

    Example:
        >>> CoverageCount()([0, 2, 2], shape_a=[[0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0]])
        tensor(0.5000, dtype=torch.float64)
    """

    required_inputs = ("p2p21", "shape_a | dist_a")

    def score_batch(self, batch: Batch) -> Sums:
        n_a = batch.sizes["n_a"][0] if len(batch.sizes["n_a"]) == 1 else batch.get_lengths("n_a")[:, 0]
        return count_true(self._mark_image(batch)).double() / n_a, 1


def coverage_count(
    p2p21: Array | None = None,
    *,
    barycentric_ba: Array | None = None,
    shape_a: Shapes = None,
    dist_a: Array | None = None,
    **options: Unpack[PairOptions],
) -> Tensor:
    """The fraction of A's vertices that a map reaches: `CoverageCount` of one pair or batch.

    Args:
        p2p21: `[n_b]`, the predicted vertex of A for each vertex of B, or −1. Any input may be a batch.
        barycentric_ba: in place of `p2p21`, `[n_b, 4]` rows of a face of A and three weights; or sparse `[n_b, n_a]`.
        shape_a: a `Shape`, `(vertices, faces)`, `[n_a, 3]` vertices or a mesh object.
        dist_a: `[n_a, n_a]`, in place of the shape. Only its size matters.
        options: the other options of `CoverageCount`, and a padded batch's `n_a` and `n_b`.

    Returns:
        A float64 scalar; `[batch]` under `average="none"`.
    """
    return score_pairs(
        CoverageCount, p2p21=p2p21, barycentric_ba=barycentric_ba, shape_a=shape_a, dist_a=dist_a, **options
    )
