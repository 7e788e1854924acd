"""The parsed options of the map commands. This imports nothing heavy, because `commands` needs it for `--help`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from torch_corrmetrics.cli.metric_specs import MetricSpec
from torch_corrmetrics.correspondence._core.names import ProtocolName, Symmetry

# Plain assignments, because Typer cannot read a `type` alias.
IndexBase = Literal["auto", "0", "1"]
MapForm = Literal["auto", "indices", "barycentric", "points", "soft", "fmap", "fmap_adjoint"]


class ScoringOptions(NamedTuple):
    """The options that `map` and `dataset` share."""

    protocol: ProtocolName
    metrics: Sequence[MetricSpec]
    geodesics: Any
    symmetry: Symmetry | None
    t_max: float | None
    corr_base: str | None


class MethodFormat(NamedTuple):
    """How one method's maps are stored."""

    form: str  # a `MapForm`
    base: str  # an `IndexBase`


class DatasetPaths(NamedTuple):
    """The locations of a dataset's files, as the options of `dataset` give them."""

    shapes: Path
    shapes_b: Path | None
    corr: Path | None
    pairs: Path | None
    maps: Sequence[str]  # each is [NAME=]PATH
    map_patterns: Sequence[str]  # each is [NAME=]PATTERN
    shape_arrays: Mapping[str, Sequence[str]]  # the [NAME=]PATH values of "features", "evecs" and "evals"
    input_patterns: Mapping[str, str]  # of the ground truth and the overlaps, by the names that `update` takes
