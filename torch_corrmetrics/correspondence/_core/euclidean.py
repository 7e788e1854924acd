"""Euclidean distances on the shapes A of a batch, computed for all pairs at once on the batch's device."""

from functools import cached_property

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.functional import pad

from torch_corrmetrics._engine.context import split_range
from torch_corrmetrics._metric.inputs import check_finite
from torch_corrmetrics.correspondence._core.batch_ops import gather_rows, pad_arrays
from torch_corrmetrics.correspondence._core.validated_inputs import ValidatedInputs
from torch_corrmetrics.geometry import Shape

# The number of point pairs whose distances are held at a time. Below it, pruning costs more than it saves.
CPU_BLOCK_ENTRIES = 2**20
GPU_BLOCK_ENTRIES = 2**25
# With more candidate points than this, as on a large sphere, the tree search of `Shape` is faster.
MAX_CPU_CANDIDATES = 2**10
MAX_GPU_CANDIDATES = 2**14


class EuclideanDistances:
    """The `Distances` in straight lines.

    Attributes:
        vertices: float64 `[batch or 1, n_a, 2 or 3]`. Padding repeats a shape's first vertex.
    """

    is_finite = True
    has_positive_diameter = False

    def __init__(self, inputs: ValidatedInputs) -> None:
        inputs.require_any("shape_a")
        self._inputs = inputs
        self._are_shapes = all(isinstance(entry, Shape) for entry in inputs.entries["shape_a"])
        if self._are_shapes:
            arrays = [shape.get_or_compute(convert_vertices) for shape in inputs.shapes("shape_a")]
        else:
            arrays = [entry.vertices for entry in inputs.entries["shape_a"]]
        self.vertices = self._stack_vertices(arrays)

    @cached_property
    def diameter(self) -> Tensor:
        # A `Shape` caches its diameter, and so does a single shape on the CPU, by its content.
        is_cached = self._are_shapes or (self.vertices.is_cpu and len(self.vertices) == 1)
        diameters = None if is_cached else _try_compute_diameters(self.vertices)
        if diameters is None:
            diameters = torch.stack([shape.euclidean_diameter for shape in self._inputs.shapes("shape_a")])
        return diameters.unsqueeze(1)

    def measure(self, sources: Tensor, targets: Tensor, has_missing: bool) -> Tensor:
        return self.measure_to_points(sources, gather_rows(self.vertices, targets, has_missing), has_missing)

    def measure_to_points(self, sources: Tensor, points: Tensor, has_missing: bool) -> Tensor:
        """Return the distances from `[batch or 1, m]` vertices to `[batch or 1, m, 2 or 3]` positions."""
        offsets = gather_rows(self.vertices, sources, has_missing) - points
        if not offsets.is_cpu:
            return vector_norm(offsets, dim=2)
        return (offsets.square_() @ offsets.new_ones(offsets.shape[2])).sqrt_()  # `vector_norm` is slow on short rows

    def _stack_vertices(self, arrays: list[Tensor]) -> Tensor:
        inputs = self._inputs
        for array in arrays:
            if array.ndim != 2 or array.shape[1] not in (2, 3):
                raise ValueError(f"`shape_a` must have [n, 3] or [n, 2] vertices, but has {list(array.shape)}.")
        if len({array.shape[1] for array in arrays}) > 1:
            arrays = [pad(array, (0, 3 - array.shape[1])) for array in arrays]
        if len({array.device for array in arrays}) > 1:
            arrays = list(map(inputs.move_to_device, arrays))
        vertices = inputs.move_to_device(pad_arrays(arrays))[:, : max(inputs.sizes["n_a"])].double()
        if len(inputs.sizes["n_a"]) > 1:
            vertices = vertices.where(inputs.get_identity("n_a").unsqueeze(2) >= 0, vertices[:, :1])
        if inputs.validate and not self._are_shapes:
            check_finite("shape_a", vertices.squeeze(0))
        return vertices


def convert_vertices(shape: Shape) -> Tensor:
    """Return the vertices in float64. This is a key for `Shape.get_or_compute`."""
    return shape.vertices.double()


def _try_compute_diameters(points: Tensor) -> Tensor | None:
    """Return the largest distance within each of `[batch, n, width]` points, or None if that would be too slow."""
    block_entries = CPU_BLOCK_ENTRIES if points.is_cpu else GPU_BLOCK_ENTRIES
    offsets = points - (points.amin(1, keepdim=True) + points.amax(1, keepdim=True)) / 2
    if len(points) * points.shape[1] ** 2 > block_entries or points.is_cpu:
        # By the triangle inequality, both ends of a pair that is longer than a known one lie far from the center.
        radii = vector_norm(offsets, dim=2)
        max_radii, outermost = radii.max(1, keepdim=True)
        lower_bounds = _find_max_distances(offsets, outermost).unsqueeze(1)
        candidate_count = int((radii + max_radii >= lower_bounds * (1 - 1e-12)).sum(1).max())
        if candidate_count > (MAX_CPU_CANDIDATES if points.is_cpu else MAX_GPU_CANDIDATES):
            return None
        candidates = radii.topk(max(candidate_count, 1), sorted=False).indices
        points = gather_rows(points, candidates, has_missing=False)
        offsets = gather_rows(offsets, candidates, has_missing=False)

    # The product of (x, |x|²/2, 1) and (−y, 1, |y|²/2) is half the squared distance from x to y.
    half_squares = offsets.square().sum(2, keepdim=True) / 2
    ones = torch.ones_like(half_squares)
    left_operand = torch.cat([offsets, half_squares, ones], 2)
    right_operand = torch.cat([-offsets, ones, half_squares], 2).mT
    pair_count, point_count, _ = points.shape
    row_blocks = split_range(slice(0, point_count), block_entries // (pair_count * point_count))
    row_maxima = torch.cat([torch.bmm(left_operand[:, rows], right_operand).amax(2) for rows in row_blocks], 1)
    return _find_max_distances(points, row_maxima.argmax(1, keepdim=True))


def _find_max_distances(points: Tensor, sources: Tensor) -> Tensor:
    """Return the largest distance from each pair's one point `sources`, from coordinate differences."""
    return vector_norm(points - points.take_along_dim(sources.unsqueeze(2), 1), dim=2).amax(1)
