"""The smoothness of a map. These metrics need no ground truth."""

import warnings
from typing import Literal, NamedTuple, Unpack

import torch
from torch import Tensor

from torch_corrmetrics._engine.context import split_range
from torch_corrmetrics._metric.inputs import Array, check_choice, get_choices
from torch_corrmetrics._metric.table import concatenate
from torch_corrmetrics.correspondence._core.base import CorrespondenceMetric, Sums, score_pairs
from torch_corrmetrics.correspondence._core.batch import Batch
from torch_corrmetrics.correspondence._core.batch_ops import (
    gather_values,
    get_pair,
    pad_arrays,
    select_pairs,
)
from torch_corrmetrics.correspondence._core.distance_metric import DistanceMetric
from torch_corrmetrics.correspondence._core.euclidean import convert_vertices
from torch_corrmetrics.correspondence._core.inputs import Shapes
from torch_corrmetrics.correspondence._core.options import (
    BatchInputs,
    DistanceClassOptions,
    DistanceOptions,
    PairClassOptions,
    PairOptions,
)
from torch_corrmetrics.geometry import Shape
from torch_corrmetrics.geometry.shape import Laplacian

type EnergyNormalize = Literal["area", None]

BLOCK_POINTS = 2**17  # maps from one shape B are scored together, up to this many points


class LaplacianOperators(NamedTuple):
    """B's Laplacian, in the form that the energy uses."""

    stiffness: Tensor  # in CSR layout, which multiplies ten times faster than COO
    area: float
    area_fractions: Tensor  # of each vertex
    largest_vertex: int  # the vertex with the largest area
    ones: Tensor


class DirichletEnergy(CorrespondenceMetric):
    """The Dirichlet energy on B of A's coordinates, pulled back through the map: `tr(XᵀWX) / tr(XᵀMX)`.

    X is `vertices_a[p2p21]`, or the positions of `barycentric_ba`. W and M are B's stiffness and lumped mass, without
    the faces that touch an unmatched vertex. A map to one point gives 0, so read this beside `Coverage`. `update` takes
    the map, `shape_a` (its vertices are enough) and `shape_b`.

    Args:
        invariant: centre X on its M-weighted mean and multiply the ratio by B's area, so that moving or scaling
            either shape changes nothing.
        normalize: `"area"` gives `tr(XᵀWX) / area(A)` instead, as papers on smooth maps report it. That needs A's
            faces, and is 2 for an isometry.
        laplacian: `"cotan"` or `"robust"`; overrides that of `shape_b`.
        kwargs: those of `CorrespondenceMetric`.

    Example:
        >>> square = [[0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0]], [[0, 1, 2], [0, 2, 3]]
        >>> DirichletEnergy()([0, 1, 2, 3], shape_a=square, shape_b=square)
        tensor(4., dtype=torch.float64)
    """

    higher_is_better = False
    plot_lower_bound = 0.0
    required_inputs = ("p2p21", "shape_a", "shape_b")
    optional_inputs = ()

    def __init__(
        self,
        invariant: bool = True,
        normalize: EnergyNormalize = None,
        laplacian: Laplacian | None = None,
        **kwargs: Unpack[PairClassOptions],
    ) -> None:
        super().__init__(**kwargs)
        check_choice("invariant", invariant, (True, False))
        check_choice("normalize", normalize, EnergyNormalize)
        check_choice("laplacian", laplacian, (*get_choices(Laplacian), None))
        if normalize == "area" and not invariant:
            raise ValueError("`invariant` is False, but is unused under normalize='area'.")
        self.invariant = invariant
        self.normalize = normalize
        self.laplacian = laplacian

    def update(
        self,
        p2p21: Array | None = None,
        *,
        barycentric_ba: Array | None = None,
        shape_a: Shapes = None,
        shape_b: Shapes = None,
        **inputs: Unpack[BatchInputs],
    ) -> None:
        """Add a pair or a batch of pairs. The metric's function describes the inputs."""
        self._store_batch(p2p21=p2p21, barycentric_ba=barycentric_ba, shape_a=shape_a, shape_b=shape_b, **inputs)

    def score_batch(self, batch: Batch) -> Sums:
        shapes_b = batch._get_meshes("shape_b")
        has_missing = "p2p21" in batch.names_with_missing
        shares_laplacian = len(shapes_b) == 1 and not has_missing
        max_pair_count = BLOCK_POINTS // shapes_b[0].n_vertices if shares_laplacian else 1
        group_energies = []
        has_area: list[bool] = []
        for pairs in split_range(slice(0, batch.size), max_pair_count):
            shape_b = get_pair(shapes_b, pairs.start)
            laplacian = self.laplacian or shape_b.laplacian
            if has_missing:
                is_matched = get_pair(batch.vectors["p2p21"], pairs.start)[: shape_b.n_vertices] >= 0
                operators = _create_operators(shape_b, laplacian, is_matched)
            else:
                operators = shape_b.get_or_compute(_create_operators, laplacian)
            points = select_pairs(batch._mapped_points, pairs)[:, : shape_b.n_vertices]
            pair_count = pairs.stop - pairs.start
            group_energies.append(self._compute_energies(points, operators).expand(pair_count))
            has_area += [operators.area > 0] * pair_count
        energies = concatenate(group_energies)
        if self.normalize == "area":
            energies = energies / batch._get_areas()[:, 0]
        return energies, 1 if all(has_area) else batch.move_to_device(torch.tensor(has_area))

    def _compute_energies(self, points: Tensor, operators: LaplacianOperators) -> Tensor:
        """Return the energy of each map from its X, given as `[maps, n_b, 3]`. It is not yet divided by A's area."""
        map_count = len(points)
        columns = points.transpose(0, 1).flatten(1)
        # Relative to one of the points, large coordinates lose no digits, and a map to one point gives exactly 0.
        offsets = columns - columns[operators.largest_vertex]
        energies = (operators.ones @ (operators.stiffness @ offsets).mul_(offsets)).view(map_count, -1).sum(1)
        if self.normalize == "area":
            return energies
        if self.invariant:
            mean_squares = operators.area_fractions @ offsets.sub_(operators.area_fractions @ offsets).square_()
        else:
            mean_squares = operators.area * (operators.area_fractions @ columns.square())
        return (energies / mean_squares.view(map_count, -1).sum(1)).nan_to_num_(nan=0, posinf=0)


def _create_operators(shape: Shape, laplacian: Laplacian, is_matched: Tensor | None = None) -> LaplacianOperators:
    if laplacian != shape.laplacian:
        shape = Shape(shape, laplacian=laplacian)
    stiffness, mass = shape.stiffness_and_mass(is_matched)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse ")  # torch says that the CSR layout is in beta
        stiffness = stiffness.to_sparse_csr()
    area = mass.sum().item()
    return LaplacianOperators(stiffness, area, mass / area, int(mass.argmax()), torch.ones_like(mass))


def dirichlet_energy(
    p2p21: Array | None = None,
    *,
    barycentric_ba: Array | None = None,
    shape_a: Shapes = None,
    shape_b: Shapes = None,
    invariant: bool = True,
    normalize: EnergyNormalize = None,
    laplacian: Laplacian | None = None,
    **options: Unpack[PairOptions],
) -> Tensor:
    """The roughness of a map: `DirichletEnergy` of one pair or batch.

    Args:
        p2p21: `[n_b]`, the predicted vertex of A for each vertex of B, or −1. Any input may be a batch.
        barycentric_ba: in place of `p2p21`, `[n_b, 4]` rows of a face of A and three weights; or sparse `[n_b, n_a]`.
        shape_a: a `Shape`, `(vertices, faces)`, `[n_a, 3]` vertices or a mesh object.
        shape_b: B, in any form that a shape can take.
        invariant: as for `DirichletEnergy`.
        normalize: as for `DirichletEnergy`.
        laplacian: as for `DirichletEnergy`.
        options: the other options of `DirichletEnergy`, and a padded batch's `n_a` and `n_b`.

    Returns:
        A float64 scalar; `[batch]` under `average="none"`.
    """
    return score_pairs(
        DirichletEnergy,
        p2p21=p2p21,
        barycentric_ba=barycentric_ba,
        shape_a=shape_a,
        shape_b=shape_b,
        invariant=invariant,
        normalize=normalize,
        laplacian=laplacian,
        **options,
    )


class EdgeDistortion(DistanceMetric):
    """The stretch of B's edges: the mean over them of `d_A(p2p21[i], p2p21[j]) / |v_b[i] − v_b[j]|`.

    An isometry gives 1. Edges of length 0 and edges that touch an unmatched vertex are left out. `update` takes
    `p2p21`, `shape_b`, and `dist_a` or `shape_a`.

    Args:
        kwargs: as for `GeodesicError`. `missing` applies to an edge whose ends land on two components, and
            `missing="error"` to unmatched vertices too.

    Example:
        >>> triangle = [[0, 0, 0], [4, 0, 0], [4, 3, 0]], [[0, 1, 2]]
        >>> EdgeDistortion()([0, 1, 2], shape_b=triangle, dist_a=[[0, 8, 10], [8, 0, 6], [10, 6, 0]])
        tensor(2., dtype=torch.float64)
    """

    required_inputs = ("p2p21", "shape_b")

    def __init__(self, **kwargs: Unpack[DistanceClassOptions]) -> None:
        super().__init__(None, **kwargs)

    def update(
        self,
        p2p21: Array | None = None,
        *,
        barycentric_ba: Array | None = None,
        shape_a: Shapes = None,
        dist_a: Array | None = None,
        shape_b: Shapes = None,
        **inputs: Unpack[BatchInputs],
    ) -> None:
        """Add a pair or a batch of pairs. The metric's function describes the inputs."""
        self._store_batch(
            p2p21=p2p21, barycentric_ba=barycentric_ba, shape_a=shape_a, dist_a=dist_a, shape_b=shape_b, **inputs
        )

    def score_batch(self, batch: Batch) -> Sums:
        edge_lists = [shape.get_or_compute(_measure_edges) for shape in batch._get_meshes("shape_b")]
        tails, heads, edge_lengths = (pad_arrays(list(arrays)) for arrays in zip(*edge_lists, strict=True))
        sources = gather_values(batch.vectors["p2p21"], tails, has_missing=False)
        targets = gather_values(batch.vectors["p2p21"], heads, has_missing=False)
        is_counted = edge_lengths > 0 if len(edge_lists) > 1 else None  # excludes the padding
        has_missing = "p2p21" in batch.names_with_missing
        if has_missing:
            targets = targets.where(sources >= 0, -1)
            if self.missing != "error":
                is_counted = targets >= 0 if is_counted is None else is_counted & (targets >= 0)
        distances = batch._get_distances(self._distance_method)
        errors = batch._compare_vertices(distances, sources, targets, is_counted, has_missing)
        errors = errors.apply_missing(self.missing)
        return errors.total(errors.charged / edge_lengths), errors.count


def _measure_edges(shape: Shape) -> tuple[Tensor, Tensor, Tensor]:
    """Return both endpoints and the length of each edge whose length is positive."""
    tails, heads = shape.edges.T
    vertices = shape.get_or_compute(convert_vertices)
    edge_lengths = torch.linalg.vector_norm(torch.embedding(vertices, tails) - torch.embedding(vertices, heads), dim=1)
    has_length = edge_lengths > 0
    return tails[has_length], heads[has_length], edge_lengths[has_length]


def edge_distortion(
    p2p21: Array | None = None,
    *,
    barycentric_ba: Array | None = None,
    shape_a: Shapes = None,
    dist_a: Array | None = None,
    shape_b: Shapes = None,
    **options: Unpack[DistanceOptions],
) -> Tensor:
    """The stretch of B's edges under a map: `EdgeDistortion` of one pair or batch.

    Args:
        p2p21: `[n_b]`, the predicted vertex of A for each vertex of B, or −1. Any input may be a batch.
        barycentric_ba: in place of `p2p21`, `[n_b, 4]` rows of a face of A and three weights; or sparse `[n_b, n_a]`.
        shape_a: a `Shape`, `(vertices, faces)`, `[n_a, 3]` vertices or a mesh object.
        dist_a: `[n_a, n_a]` distances, in place of the shape's geodesics.
        shape_b: B, in any form that a shape can take.
        options: the other options of `EdgeDistortion`, and a padded batch's `n_a` and `n_b`.

    Returns:
        A float64 scalar; `[batch]` under `average="none"`.
    """
    return score_pairs(
        EdgeDistortion,
        p2p21=p2p21,
        barycentric_ba=barycentric_ba,
        shape_a=shape_a,
        dist_a=dist_a,
        shape_b=shape_b,
        **options,
    )
