"""The options of the reconstruction metrics, as types."""

from dataclasses import dataclass
from typing import Literal, TypedDict

from torch_corrmetrics._metric.inputs import check_choice
from torch_corrmetrics._metric.options import ClassOptions, Options

type Manifold = Literal["circular", "spatial"]
type Center = Literal["auto", "fit", "mean"]
type Unit = Literal["radians", "degrees"]
type NanPolicy = Literal["raise", "omit"]
type Decoder = Literal["linear", "knn"]
type SplitKind = Literal["blocked_folds", "random", "block"]


class Alignment(TypedDict, total=False):
    """How an embedding is aligned with its target. `ReconstructionError` describes these options."""

    center: Center
    allow_rotation: bool
    allow_reflection: bool
    allow_scaling: bool


class RecordingOptions(Options, total=False):
    """The options of every reconstruction function. `ReconstructionMetric` describes them."""

    nan_policy: NanPolicy
    unit: Unit | None
    embedding_unit: Unit | None


class AligningOptions(RecordingOptions, Alignment, total=False):
    """The options of every function that aligns."""


class RecordingClassOptions(RecordingOptions, ClassOptions, total=False):
    """The options of every reconstruction class."""


class AligningClassOptions(RecordingClassOptions, Alignment, total=False):
    """The options of every class that aligns."""


@dataclass
class AlignmentOptions:
    """A validated `Alignment`, with its defaults."""

    allow_rotation: bool = True
    allow_reflection: bool = True
    allow_scaling: bool = True
    center: Center = "auto"

    def __post_init__(self) -> None:
        check_choice("center", self.center, Center)
        check_choice("allow_rotation", self.allow_rotation, (True, False))
        check_choice("allow_reflection", self.allow_reflection, (True, False))
        check_choice("allow_scaling", self.allow_scaling, (True, False))
