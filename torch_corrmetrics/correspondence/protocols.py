"""The settings of published benchmarks."""

import inspect
from typing import Any, NamedTuple, Unpack, get_args

from torch_corrmetrics._metric.inputs import check_choice
from torch_corrmetrics.correspondence._core.base import CorrespondenceMetric
from torch_corrmetrics.correspondence._core.distance_metric import DistanceMetric
from torch_corrmetrics.correspondence._core.names import ProtocolName
from torch_corrmetrics.correspondence._core.options import Overrides
from torch_corrmetrics.correspondence.coverage import Coverage, CoverageCount
from torch_corrmetrics.correspondence.errors import EuclideanError, GeodesicError, PartialGeodesicError
from torch_corrmetrics.correspondence.overlap import OverlapIoU, OverlapPCKAUC
from torch_corrmetrics.correspondence.pck import PCK, PCKAUC, PCKCurve
from torch_corrmetrics.correspondence.smoothness import DirichletEnergy
from torch_corrmetrics.correspondence.soft import SoftGeodesicError


class Protocol(NamedTuple):
    """The metrics that a group of papers reports."""

    members: dict[str, type[CorrespondenceMetric]]
    settings: dict[str, Any]  # passed to each member that has the option, unless the user overrides it
    fixed: dict[str, dict[str, Any]]  # by member, the options that define its score and cannot be overridden


DEFAULT_MEMBERS: dict[str, type[CorrespondenceMetric]] = {
    "geodesic_error": GeodesicError,
    "euclidean_error": EuclideanError,
    "partial_geodesic_error": PartialGeodesicError,
    "soft_geodesic_error": SoftGeodesicError,
    "pck_auc": PCKAUC,
    "overlap_iou": OverlapIoU,
    "coverage": Coverage,
    "coverage_count": CoverageCount,
    "dirichlet_energy": DirichletEnergy,
    "pck_curve": PCKCurve,
}
PROTOCOLS: dict[ProtocolName, Protocol] = {
    "default": Protocol(DEFAULT_MEMBERS, settings={}, fixed={"dirichlet_energy": {"normalize": None}}),
    "geomfum": Protocol(
        DEFAULT_MEMBERS,
        settings={},
        fixed={"dirichlet_energy": {"normalize": None, "invariant": False, "laplacian": "robust"}},
    ),
    "ulrssm": Protocol(
        {"geodesic_error": GeodesicError, "pck_auc": PCKAUC, "pck_curve": PCKCurve},
        settings={
            "geodesics": "dijkstra",
            "normalize": "sqrt_area",
            "average": "point",
            "t_max": 0.1,
            "n_steps": 40,
            "masked": False,
        },
        fixed={},
    ),
    "diffusionnet": Protocol(
        {"geodesic_error": GeodesicError, "pck_curve": PCKCurve},
        settings={"geodesics": "exact", "normalize": "sqrt_area", "masked": False},
        fixed={},
    ),
    "dpc": Protocol(
        {"pck": PCK, "squared_error": EuclideanError, "pck_curve": PCKCurve},
        settings={"distance": "euclidean", "threshold": 0.01, "masked": False},
        fixed={"squared_error": {"squared": True, "normalize": None}},
    ),
    "echomatch": Protocol(
        {
            "geodesic_error": GeodesicError,
            "pck_auc": PCKAUC,
            "overlap_pck_auc": OverlapPCKAUC,
            "overlap_iou_a": OverlapIoU,
            "overlap_iou_b": OverlapIoU,
            "pck_curve": PCKCurve,
        },
        settings={
            "geodesics": "dijkstra",
            "normalize": None,
            "average": "point",
            "t_max": 0.25,
            "n_steps": 40,
            "masked": False,
        },
        fixed={
            "overlap_pck_auc": {"t_max": 0.99, "n_steps": 100, "relative": False},
            "overlap_iou_b": {"side": "b"},
        },
    ),
}
# A state of format 1 has no sums for these. They need only inputs that the protocol's other scores need too.
NEWER_THAN_FORMAT_1 = ("pck_curve", "squared_error")


def create_protocol_metrics(name: ProtocolName, **overrides: Unpack[Overrides]) -> dict[str, CorrespondenceMetric]:
    """Return a protocol's metrics by key. An override goes to all that have the option, and at least one must."""
    check_choice("name", name, ProtocolName)
    protocol = PROTOCOLS[name]
    settings: dict[str, Any] = {**protocol.settings, **overrides}
    unused_options = {option for option, value in overrides.items() if not _is_default(option, value)}
    members = {}
    for key, metric_class in protocol.members.items():
        fixed_options = protocol.fixed.get(key, {})
        accepted_options = get_protocol_options(metric_class) - fixed_options.keys()
        if "distance" in accepted_options and settings.get("distance") == "euclidean":
            accepted_options.discard("geodesics")
        if settings.get("average") == "point" and not metric_class.pools_points:
            accepted_options.discard("average")
        options = {option: value for option, value in settings.items() if option in accepted_options}
        members[key] = metric_class(**options, **fixed_options)
        unused_options -= accepted_options
    if unused_options:
        raise ValueError(f"No metric of the protocol {name!r} uses the option `{min(unused_options)}`.")
    return members


def get_protocol_options(metric_class: type[CorrespondenceMetric]) -> set[str]:
    """Return the constructor's parameters, and those that the type of its `**kwargs` lists."""
    annotations = metric_class.__init__.__annotations__
    (keyword_type,) = get_args(annotations["kwargs"])
    return {*annotations, *keyword_type.__annotations__}


def _is_default(option: str, value: Any) -> bool:
    """Return whether `value` is the option's default in the first of the family's constructors that names it."""
    for metric_class in (PCK, PCKCurve, SoftGeodesicError, DistanceMetric):
        if parameter := inspect.signature(metric_class.__init__).parameters.get(option):
            return value == parameter.default
    return False
