"""The family's keywords, as types that an editor can show. `CorrespondenceMetric` and `GeodesicError` describe them."""

from collections.abc import Sequence
from typing import Any, Literal, TypedDict

from torch_corrmetrics._metric.inputs import Array
from torch_corrmetrics._metric.options import ClassOptions, Options
from torch_corrmetrics.correspondence._core.inputs import Shapes, Truth
from torch_corrmetrics.correspondence._core.names import Average, Distance, MapSource, Missing, Normalize, Symmetry
from torch_corrmetrics.geometry import Geodesics


class BatchInputs(TypedDict, total=False):
    """The inputs of every metric, `[batch]` each: the vertex counts of a padded batch, and the pairs' ids."""

    n_a: Array | int | None
    n_b: Array | int | None
    index: Array | int | None


class Inputs(BatchInputs, total=False):
    """Every input of the family."""

    p2p21: Array | None
    p2p12: Array | None
    barycentric_ba: Array | None
    points_ba: Array | None
    corr_a: Truth | None
    corr_b: Array | None
    corr_a_sym: Array | None
    scale_a: Array | float | None
    dist_a: Array | None
    shape_a: Shapes
    shape_b: Shapes
    mask_a: Array | None
    mask_b: Array | None
    overlap_ab: Array | None
    overlap_ba: Array | None
    soft_perm_ba: Any
    feat_a: Array | None
    feat_b: Array | None
    fmap12: Array | None
    fmap21: Array | None
    evals_a: Array | None
    evals_b: Array | None
    evecs_a: Array | None
    evecs_b: Array | None


class EvaluatorInputs(Inputs, total=False):
    """The inputs of the evaluator."""

    category: Any


class _PerPairOptions(Options, total=False):
    average: Literal["pair", "none"] | None


class _MeanOptions(Options, total=False):
    average: Average | None
    missing: Missing


class _GeodesicOptions(_MeanOptions, total=False):
    geodesics: Geodesics | None


class _EuclideanOptions(_MeanOptions, total=False):
    symmetry: Symmetry | None


class _PointOptions(_GeodesicOptions, total=False):
    symmetry: Symmetry | None


class _PCKOptions(_PointOptions, total=False):
    masked: bool


class _OverlapPCKOptions(_PointOptions, total=False):
    distance: Distance
    normalize: Normalize
    relative: bool


class _EvaluatorOptions(Options, total=False):
    map_from: MapSource | None
    categories: Sequence[str | int] | None


class PairOptions(_PerPairOptions, BatchInputs):
    """The keywords of a function with one value for each pair."""


class PairClassOptions(_PerPairOptions, ClassOptions):
    """The options of the corresponding class."""


class DistanceOptions(_GeodesicOptions, BatchInputs):
    """The keywords of a function that is a mean over geodesic distances on A."""


class DistanceClassOptions(_GeodesicOptions, ClassOptions):
    """The options of the corresponding class."""


class EuclideanOptions(_EuclideanOptions, BatchInputs):
    """The keywords of `euclidean_error`."""


class EuclideanClassOptions(_EuclideanOptions, ClassOptions):
    """The options of the corresponding class."""


class PointOptions(_PointOptions, BatchInputs):
    """The keywords of a function of the errors at the ground truth."""


class PointClassOptions(_PointOptions, ClassOptions):
    """The options of the corresponding class."""


class PCKOptions(_PCKOptions, BatchInputs):
    """The keywords of the PCK functions."""


class PCKClassOptions(_PCKOptions, ClassOptions):
    """The options of the corresponding class."""


class OverlapPCKOptions(_OverlapPCKOptions, BatchInputs):
    """The keywords of `overlap_pck_auc`."""


class OverlapPCKClassOptions(_OverlapPCKOptions, ClassOptions):
    """The options of the corresponding class."""


class EvaluatorOptions(_EvaluatorOptions, EvaluatorInputs):
    """The keywords of `evaluate_correspondence`."""


class MetricClassOptions(Options, ClassOptions):
    """The options of every class."""


class Overrides(TypedDict, total=False):
    """The settings of a protocol that can be changed."""

    average: Average | None
    distance: Distance
    geodesics: Geodesics | None
    masked: bool
    missing: Missing
    n_steps: int
    normalize: Normalize
    symmetry: Symmetry | None
    t_max: float
    tau: float
    threshold: float


class ProtocolOptions(Overrides, _EvaluatorOptions, ClassOptions):
    """The keywords of `from_protocol`."""
