"""The base classes of the metrics that are means over distances on A."""

from collections.abc import Sequence
from typing import Any, Unpack

from torch import Tensor

from torch_corrmetrics._metric.inputs import Array, check_choice, get_choices
from torch_corrmetrics.correspondence._core.base import CorrespondenceMetric, Sums
from torch_corrmetrics.correspondence._core.batch import Batch
from torch_corrmetrics.correspondence._core.batch_errors import Errors, apply_scale
from torch_corrmetrics.correspondence._core.inputs import Shapes, Truth
from torch_corrmetrics.correspondence._core.names import Distance, Missing, Normalize, Symmetry
from torch_corrmetrics.correspondence._core.options import BatchInputs
from torch_corrmetrics.geometry import Geodesics


class DistanceMetric(CorrespondenceMetric):
    """A mean over points of a function of distances on A. The inputs that those need are added to `required_inputs`."""

    higher_is_better = False
    plot_lower_bound = 0.0
    optional_inputs: Sequence[str] = ()
    pools_points = True

    def __init__(
        self,
        normalize: Normalize,
        distance: Distance = "geodesic",
        *,
        missing: Missing = "penalize",
        geodesics: Geodesics | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_choice("normalize", normalize, Normalize)
        check_choice("distance", distance, Distance)
        check_choice("missing", missing, Missing)
        check_choice("geodesics", geodesics, (*get_choices(Geodesics), None))
        if geodesics is not None and distance == "euclidean":
            raise ValueError(f"`geodesics` is {geodesics!r}, but is unused, since the distances are Euclidean.")
        self.normalize = normalize
        self.distance = distance
        self.missing = missing
        self.geodesics = geodesics
        needs_shape = distance == "euclidean" or normalize == "sqrt_area"
        self.required_inputs = (*self.required_inputs, "shape_a" if needs_shape else "dist_a | shape_a")
        if normalize == "given":
            self.required_inputs = (*self.required_inputs, "scale_a")
        if distance == "geodesic":
            self.optional_inputs = (*self.optional_inputs, "dist_a")

    @property
    def _distance_method(self) -> Distance | Geodesics:
        return self.geodesics or self.distance

    def _get_scale(self, batch: Batch) -> Tensor | None:
        return batch.scale(self.normalize, self._distance_method)

    def _create_batch(self, inputs: dict[str, Any]) -> Batch:
        if "mask_a" in inputs and "mask_a" not in self._input_requirements.used:  # ignoring it would mislead
            raise TypeError(
                f"{type(self).__name__} takes no `mask_a`: it scores the whole ground truth. "
                "PartialGeodesicError and the PCK metrics score inside a mask."
            )
        return super()._create_batch(inputs)

    def _select_update_inputs(self, **kwargs: Any) -> dict[str, Any]:
        inputs = super()._select_update_inputs(**kwargs)
        return inputs if "mask_a" in self._input_requirements.used else inputs | {"mask_a": None}


class PointMetric(DistanceMetric):
    """A mean over the rows of the ground truth of a function of the map's errors; by default, of the errors themselves.

    Attributes:
        masked: whether only the rows whose true vertex is inside `mask_a` count.
        required_inputs: here, those besides the map and the ground truth.
    """

    masked = False
    _snaps_to_vertices = False  # whether a barycentric map is scored by its vertices of largest weight

    def __init__(
        self, normalize: Normalize, distance: Distance = "geodesic", *, symmetry: Symmetry | None = None, **kwargs: Any
    ) -> None:
        super().__init__(normalize, distance, **kwargs)
        check_choice("symmetry", symmetry, (*get_choices(Symmetry), None))
        self.symmetry = symmetry
        map_inputs = "p2p21 | points_ba" if distance == "euclidean" else "p2p21"
        self.required_inputs = (map_inputs, "corr_a", *self.required_inputs)
        if symmetry:
            self.required_inputs = (*self.required_inputs, "corr_a_sym")

    def update(
        self,
        p2p21: Array | None = None,
        *,
        barycentric_ba: Array | None = None,
        points_ba: Array | None = None,
        shape_a: Shapes = None,
        dist_a: Array | None = None,
        corr_a: Truth | None = None,
        corr_b: Array | None = None,
        corr_a_sym: Array | None = None,
        scale_a: Array | float | None = None,
        mask_a: Array | None = None,
        **inputs: Unpack[BatchInputs],
    ) -> None:
        """Add a pair or a batch of pairs. The metric's function describes the inputs that it takes."""
        self._store_batch(
            p2p21=p2p21,
            barycentric_ba=barycentric_ba,
            points_ba=points_ba,
            shape_a=shape_a,
            dist_a=dist_a,
            corr_a=corr_a,
            corr_b=corr_b,
            corr_a_sym=corr_a_sym,
            scale_a=scale_a,
            mask_a=mask_a,
            **inputs,
        )

    def score_batch(self, batch: Batch) -> Sums:
        scale = self._get_scale(batch)
        errors = self._get_errors(batch)
        return apply_scale(errors.total(errors.charged), scale), errors.count

    def _get_errors(self, batch: Batch) -> Errors:
        return batch.errors(
            self._distance_method,
            missing=self.missing,
            masked=self.masked,
            symmetry=self.symmetry,
            snap=self._snaps_to_vertices,
        )
