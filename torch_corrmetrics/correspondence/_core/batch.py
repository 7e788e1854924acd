"""The argument of `score_batch`."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from torch_corrmetrics._engine.context import ExecutionContext
from torch_corrmetrics._metric.inputs import check_choice, check_finite
from torch_corrmetrics.correspondence._core.barycentric import BarycentricMap, read_barycentric_map
from torch_corrmetrics.correspondence._core.batch_errors import Errors
from torch_corrmetrics.correspondence._core.batch_ops import (
    gather_rows,
    gather_values,
    get_pair,
    pad_arrays,
    select_pairs,
)
from torch_corrmetrics.correspondence._core.derived_maps import derive_map
from torch_corrmetrics.correspondence._core.distances import Distances, MatrixDistances, SurfaceDistances
from torch_corrmetrics.correspondence._core.euclidean import EuclideanDistances
from torch_corrmetrics.correspondence._core.inputs import MAP_INPUTS, Input
from torch_corrmetrics.correspondence._core.names import Distance, MapSource, Missing, Normalize, Symmetry
from torch_corrmetrics.correspondence._core.validated_inputs import ValidatedInputs
from torch_corrmetrics.geometry import Geodesics, Shape

MAX_STRAY_FRACTION = 0.1  # of the ground truth, on vertices that are in no face


class Batch(ValidatedInputs):
    """The pairs of one `update`: their inputs, and the quantities that metrics derive from them, each computed once.

    Whichever form the map was passed in, except `points_ba`, `vectors["p2p21"]` holds it as vertex indices.
    """

    def __init__(
        self,
        inputs: Mapping[str, Any],
        descriptions: Mapping[str, Input],
        device: torch.device,
        validate: bool,
        context: ExecutionContext,
        map_source: MapSource | None = None,
    ) -> None:
        superseded_maps = [name for name in MAP_INPUTS if name in inputs][1:]
        if superseded_maps:
            inputs = {name: value for name, value in inputs.items() if name not in superseded_maps}
        super().__init__(inputs, descriptions, device, validate, context)
        self._barycentric_map: BarycentricMap | None = None
        if not self.size:
            return
        if "barycentric_ba" in self:
            self._barycentric_map = read_barycentric_map(self)
            self.vectors["p2p21"] = self._barycentric_map.snap_to_vertices()
            if not self.may_synchronize or self.vectors["p2p21"].amin() < 0:
                self.names_with_missing.add("p2p21")
        elif map_source is not None:
            self.vectors["p2p21"] = derive_map(self, map_source)
            if len(self.sizes["n_b"]) > 1:
                self.names_with_missing.add("p2p21")

    @cached_property
    def truth(self) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """`corr_a`; `corr_b`, or None if that is the identity; and which rows count, or None if all do."""
        self.require_any("corr_a")
        corr_a = self.vectors["corr_a"]
        corr_b = self.vectors.get("corr_b")
        if self.names_with_missing.isdisjoint(("corr_a", "corr_b")):
            return corr_a, corr_b, None
        return corr_a, corr_b, (corr_a if corr_b is None else corr_a | corr_b) >= 0

    def at_truth(self, on_b: Tensor) -> Tensor:
        """Return the entries of a vector on B at each row of the ground truth."""
        _, corr_b, is_counted = self.truth
        if corr_b is None:
            return on_b
        gather = gather_values if on_b.ndim == 2 else gather_rows
        return gather(on_b, corr_b, has_missing=is_counted is not None)

    def scale(self, normalize: Normalize = "diameter", distance: Distance | Geodesics = "geodesic") -> Tensor | None:
        """Return the divisor of the errors as `[batch or 1, 1]`, or None if `normalize` is None."""
        if normalize == "diameter":
            return self._get_distances(distance).diameter
        if normalize == "sqrt_area":
            return self._get_areas().sqrt()
        if normalize == "given":
            return self._given_scale
        check_choice("normalize", normalize, Normalize)
        return None

    def errors(
        self,
        distance: Distance | Geodesics = "geodesic",
        *,
        missing: Missing = "penalize",
        masked: bool = False,
        symmetry: Symmetry | None = None,
        snap: bool = False,
    ) -> Errors:
        """Return the errors of the map at the rows of the ground truth.

        With `masked`, only the rows inside `mask_a` count, if that is given. With `snap`, a barycentric map is scored
        by its vertices of largest weight.
        """
        distances = self._get_distances(distance)
        is_interpolated = self._barycentric_map is not None and not snap
        errors = self.get_or_compute(Batch._compute_errors, distances, "corr_a", is_interpolated)
        if masked and "mask_a" in self:
            has_missing = "corr_a" in self.names_with_missing
            errors = errors.restrict_to(gather_values(self.get_true_overlap("mask_a"), self.truth[0], has_missing))
        if symmetry:
            mirrored = self.get_or_compute(Batch._compute_errors, distances, "corr_a_sym", is_interpolated)
            errors = errors.apply_symmetry(mirrored, symmetry)
        return errors.apply_missing(missing)

    def _validate_indices(self) -> set[str]:
        dist_a = self.entries.get("dist_a")
        if self.validate and isinstance(dist_a, Tensor) and not dist_a.is_cpu:
            self._unchecked_matrix_distances.start_scan()  # the device reads the matrix while the host checks indices
        return super()._validate_indices()

    # For the built-in metrics

    def _get_meshes(self, name: str) -> list[Shape]:
        """Return `shapes(name)` for a use that depends on their faces. Reject a shape that has lost too many."""
        return self.get_or_compute(Batch._validate_meshes, name)

    def _get_areas(self) -> Tensor:
        """Return A's area as `[batch or 1, 1]`, with NaN for 0."""
        areas = torch.stack([shape.area for shape in self._get_meshes("shape_a")]).unsqueeze(1)
        return areas.where(areas > 0, math.nan)

    def _get_truth(self, pairs: slice) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return `corr_a` and `corr_b` of some pairs as `[pairs, m]`, and which rows count, or None if all do."""
        corr_a, corr_b, is_counted = self.truth
        shape = (pairs.stop - pairs.start, corr_a.shape[1])
        corr_b = torch.arange(shape[1], device=self.device) if corr_b is None else select_pairs(corr_b, pairs)
        if is_counted is not None:
            is_counted = select_pairs(is_counted, pairs)
        return select_pairs(corr_a, pairs).expand(shape), corr_b.expand(shape), is_counted

    def _get_distances(self, distance: Distance | Geodesics) -> Distances:
        return self._euclidean_distances if distance == "euclidean" else self._get_geodesics(distance)

    def _get_geodesics(self, method: Distance | Geodesics = "geodesic") -> MatrixDistances | SurfaceDistances:
        """Return `dist_a` if it is given, else the geodesics of `shape_a` by `method`, or by the shape's own."""
        if "dist_a" in self:
            return self._matrix_distances
        self.require_any("dist_a", "shape_a")
        methods = [shape.geodesics if method == "geodesic" else method for shape in self.shapes("shape_a")]
        return self.get_or_compute(Batch._create_surface_distances, *methods)

    @cached_property
    def _mapped_points(self) -> Tensor:
        """The image of each vertex of B as float64 `[batch or 1, n_b, 2 or 3]`; arbitrary where it is unmatched."""
        vertices = self._euclidean_distances.vertices
        if "points_ba" in self:
            return self._read_points(width=vertices.shape[2])
        has_missing = "p2p21" in self.names_with_missing
        if self._barycentric_map is None:
            return gather_rows(vertices, self.vectors["p2p21"], has_missing)
        corners, weights = self._barycentric_map
        positions = gather_rows(vertices, corners.flatten(1), has_missing).unflatten(1, (-1, 3))
        return (positions * weights.unsqueeze(3)).sum(2)

    def _compare_vertices(
        self, distances: Distances, sources: Tensor, targets: Tensor, is_counted: Tensor | None, has_missing: bool
    ) -> Errors:
        """Return the errors between two `[batch or 1, m]` vertices. With `has_missing`, a target of −1 is unmatched."""
        values = distances.measure(sources, targets, has_missing or is_counted is not None)
        return self._create_errors(values, distances, is_counted, targets < 0 if has_missing else None)

    def _check_stray_vertices(self, name: str, vertices: Tensor, description: str) -> None:
        """Raise if too many of a pair's `vertices`, ignoring −1, are in no face of its shape."""
        shapes = self.shapes(name)
        for pair_index in range(max(len(shapes), len(vertices))):
            is_stray = get_pair(shapes, pair_index).stray_vertices
            if is_stray is None:
                continue
            pair_vertices = get_pair(vertices, pair_index)
            stray_fraction = is_stray[pair_vertices[pair_vertices >= 0]].double().mean().item()
            if stray_fraction > MAX_STRAY_FRACTION:
                pair_note = f" of pair {pair_index}" if self.size > 1 else ""
                raise ValueError(
                    f"{stray_fraction:.0%} of {description}{pair_note} lies on vertices that are in no face of "
                    f"`{name}`. The mesh seems to have lost faces, as when its file is truncated."
                )

    # The cached quantities

    @cached_property
    def _euclidean_distances(self) -> EuclideanDistances:
        return EuclideanDistances(self)

    @cached_property
    def _matrix_distances(self) -> MatrixDistances:
        self._unchecked_matrix_distances.check_values()
        return self._unchecked_matrix_distances

    @cached_property
    def _unchecked_matrix_distances(self) -> MatrixDistances:
        return MatrixDistances(self.entries["dist_a"], self.sizes["n_a"], self.device, self.validate)

    @cached_property
    def _given_scale(self) -> Tensor:
        self.require_any("scale_a")
        entry = self.entries["scale_a"]
        scale = self.move_to_device(entry if isinstance(entry, Tensor) else pad_arrays(entry)).double().view(-1, 1)
        if self.validate and not 0 < scale.min() <= scale.max() < math.inf:
            raise ValueError(f"`scale_a` must be positive and finite, but is {scale.flatten().tolist()}.")
        return scale

    def _create_surface_distances(self, *methods: Geodesics) -> SurfaceDistances:
        meshes = zip(self._get_meshes("shape_a"), methods, strict=True)
        return SurfaceDistances([shape.surface(method, self.context) for shape, method in meshes])

    def _validate_meshes(self, name: str) -> list[Shape]:
        shapes = self.shapes(name)
        if self.validate and "corr_a" in self and any(shape.stray_vertices is not None for shape in shapes):
            corr_a, corr_b, is_counted = self._get_truth(slice(0, self.size))
            vertices = corr_a if name == "shape_a" else corr_b
            if is_counted is not None:
                vertices = vertices.where(is_counted, -1)
            self._check_stray_vertices(name, vertices, "the ground truth")
        return shapes

    def _read_points(self, width: int) -> Tensor:
        if self.sizes["3"] != (width,):
            actual_width = next(size for size in self.sizes["3"] if size != width)
            raise ValueError(f"`points_ba` must have {width} columns, as `shape_a` has, but has {actual_width}.")
        points = self.get_stack("points_ba", slice(0, self.size)).double()
        if self.validate:
            check_finite("points_ba", points.squeeze(0))
        return points

    def _compute_errors(self, distances: Distances, truth_name: str, is_interpolated: bool) -> Errors:
        self.require_any(truth_name)
        corr_a, _, is_counted = self.truth
        sources = self.vectors[truth_name]
        if truth_name == "corr_a_sym" and truth_name in self.names_with_missing:
            sources = sources.where(sources >= 0, corr_a)  # a point without a mirror image keeps its direct truth
        if "points_ba" in self and isinstance(distances, EuclideanDistances):
            values = distances.measure_to_points(sources, self.at_truth(self._mapped_points), is_counted is not None)
            return Errors(values, is_counted, False, distances)

        self.require_any("p2p21")
        targets = self.at_truth(self.vectors["p2p21"])
        has_missing = "p2p21" in self.names_with_missing
        if not is_interpolated:
            return self._compare_vertices(distances, sources, targets, is_counted, has_missing)
        if isinstance(distances, EuclideanDistances):
            values = distances.measure_to_points(sources, self.at_truth(self._mapped_points), is_counted is not None)
        else:
            values = self._interpolate_distances(distances, sources, has_missing or is_counted is not None)
        return self._create_errors(values, distances, is_counted, targets < 0 if has_missing else None)

    def _interpolate_distances(self, distances: Distances, sources: Tensor, has_missing: bool) -> Tensor:
        """Return the weighted mean of the distances from `sources` to the corners of the barycentric map."""
        assert self._barycentric_map is not None
        corners, weights = map(self.at_truth, self._barycentric_map)
        corner_distances = distances.measure(sources.repeat_interleave(3, dim=1), corners.flatten(1), has_missing)
        return (corner_distances.unflatten(1, (-1, 3)) * weights).where(weights > 0, 0).sum(2)  # inf · 0 is NaN

    def _create_errors(
        self, values: Tensor, distances: Distances, is_counted: Tensor | None, is_unmatched: Tensor | None
    ) -> Errors:
        if is_unmatched is not None:
            values.masked_fill_(is_unmatched, math.inf)
        errors = Errors(values, is_counted, is_unmatched is not None or not distances.is_finite, distances)
        if errors.may_have_missing and self.may_synchronize and math.isfinite(errors.total(values).sum().item()):
            return errors._replace(may_have_missing=False)  # so the diameter need not be computed
        return errors
