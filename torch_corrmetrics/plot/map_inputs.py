"""Validates the maps of one shape pair, in any form that the metrics take."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from torch_corrmetrics._engine.context import ExecutionContext
from torch_corrmetrics._metric.inputs import CPU, Array
from torch_corrmetrics._metric.plotting import as_numpy
from torch_corrmetrics.correspondence._core.batch import Batch
from torch_corrmetrics.correspondence._core.inputs import INPUTS, MAP_INPUTS
from torch_corrmetrics.geometry import Shape
from torch_corrmetrics.plot.render import pad_to_3d

type Map = Array | Mapping[str, Array | None]  # `p2p21`, or a dict with one of `MAP_INPUTS`


class ValidatedMap(NamedTuple):
    """A map from B to A.

    Attributes:
        form: the name of its input, one of `MAP_INPUTS`.
        array: that input, on the CPU.
        points: `[n_b, 3]`, the position on A of each vertex of B; NaN where it is unmatched.
    """

    form: str
    array: Tensor
    points: np.ndarray


def validate_maps(maps: Mapping[str, Map], shape_a: Shape, shape_b: Shape) -> dict[str, ValidatedMap]:
    """Validate each method's map against the shapes."""
    if not isinstance(maps, Mapping):
        raise TypeError(f"`maps` must be a dict of maps by method name, but got {type(maps).__name__}.")
    if not maps:
        raise ValueError("`maps` must hold at least one map, but is empty.")
    validated_maps = {}
    for name, value in maps.items():
        with prefix_errors(name):
            validated_maps[name] = _validate_map(value, shape_a, shape_b)
    return validated_maps


@contextmanager
def prefix_errors(method_name: str) -> Iterator[None]:
    """Add the method's name, unless it is empty, to the message of an input error."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if method_name != "":
            error.args = (f"In maps[{method_name!r}]: {error}",)
        raise


def _validate_map(value: Any, shape_a: Shape, shape_b: Shape) -> ValidatedMap:
    keywords = value if isinstance(value, Mapping) else {"p2p21": value}
    inputs = {name: array for name, array in keywords.items() if array is not None}
    form = next(iter(inputs), None)
    if len(inputs) != 1 or form not in MAP_INPUTS:
        raise TypeError(f"A map must be exactly one of {list(MAP_INPUTS)}, but got {list(inputs)}.")
    inputs |= {"shape_a": shape_a, "shape_b": shape_b}
    batch = Batch(inputs, INPUTS, CPU, validate=True, context=ExecutionContext())
    if batch.size != 1:
        raise ValueError(f"`{form}` must be the map of one pair, but is a batch of {batch.size}.")
    points = pad_to_3d(as_numpy("points", batch._mapped_points[0]))
    if "p2p21" in batch:
        points[batch.vectors["p2p21"][0].numpy() < 0] = np.nan
    return ValidatedMap(form, batch.item(form, 0), points)
