"""Validating and converting an embedding and its target, which may have gaps in the tracking."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_corrmetrics._engine.space import compute_max_abs
from torch_corrmetrics._metric.inputs import as_dense, as_tensor, check_choice, find_device, get_work_device
from torch_corrmetrics._metric.results import convert_result
from torch_corrmetrics._metric.row_names import check_same_order
from torch_corrmetrics._metric.table import Table
from torch_corrmetrics.reconstruction._core.options import Manifold, NanPolicy, Unit
from torch_corrmetrics.reconstruction._core.points import compute_finite_max_abs

_WIDE_RING_ADVICE = (
    " Project it to 2 dimensions first, such as by PCA, or use `decoding_accuracy`, which takes any width."
    ' For a target of positions, pass manifold="spatial".'
)


@dataclass
class InputFormat:
    """The options that say what the inputs mean.

    Its methods take `[n, d]` columns by name. One may be `"target"`, and any other is the embedding.
    """

    manifold: Manifold = "circular"
    nan_policy: NanPolicy = "raise"
    unit: Unit | None = None
    embedding_unit: Unit | None = None
    takes_features: bool = False  # to a decoder, a single column is a feature unless `embedding_unit` is set

    def __post_init__(self) -> None:
        check_choice("manifold", self.manifold, Manifold)
        check_choice("nan_policy", self.nan_policy, NanPolicy)
        check_unit("unit", self.unit)
        check_unit("embedding_unit", self.embedding_unit)
        if self.manifold == "spatial" and self.unit:
            raise ValueError("`unit` is for angles, but `manifold` is 'spatial'.")
        if self.manifold == "spatial" and self.embedding_unit and not self.takes_features:
            raise ValueError("`embedding_unit` is for angles, but `manifold` is 'spatial'.")

    def is_angles(self, embedding: Tensor) -> bool:
        """Return whether an embedding holds angles, rather than points or features."""
        if self.takes_features:
            return self.embedding_unit is not None
        return self.manifold == "circular" and embedding.shape[1] == 1

    def check_shapes(self, columns: Table) -> None:
        """Raise if the row counts differ, or if `embedding_unit` is set for points."""
        if len({len(column) for column in columns.values()}) > 1:
            row_counts = " and ".join(f"`{name}` has {len(column)}" for name, column in columns.items())
            raise ValueError(f"The inputs must have one row per sample, but {row_counts}.")
        if self.embedding_unit and "embedding" in columns and not self.is_angles(columns["embedding"]):
            shape = list(columns["embedding"].shape)
            raise ValueError(f"`embedding_unit` is for an embedding of angles, but `embedding` holds {shape} points.")

    def check_values(self, columns: Table) -> None:
        """Raise on inf, on NaN unless it marks a gap, and on angles of unknown unit. This waits for the device."""
        for name, column in columns.items():
            max_abs = compute_max_abs(column)
            if not math.isfinite(max_abs):
                self._check_only_gaps(name, column)
                max_abs = compute_finite_max_abs(column)
            if name == "target" and self.manifold == "circular" and self.unit is None:
                check_radian_range(name, column, "unit", max_abs, ' For positions, pass manifold="spatial".')
            if name != "target" and self.embedding_unit is None and self.is_angles(column):
                check_radian_range(name, column, "embedding_unit", max_abs)

    def prepare_inputs(self, **columns: Tensor) -> tuple[list[Tensor], Tensor | None]:
        """Validate a helper function's inputs. Return them in radians, and the rows without a gap (None for all)."""
        self.check_shapes(columns)
        self.check_values(columns)
        rows = find_complete_rows(*columns.values()) if self.nan_policy == "omit" else None
        row_count = len(next(iter(columns.values())) if rows is None else rows)
        if row_count == 0:
            raise ValueError(f"There are no data: `{'` and `'.join(columns)}` must have at least one complete row.")
        converted = [
            convert_to_radians(column, self.unit if name == "target" else self.embedding_unit)
            for name, column in columns.items()
        ]
        return converted, rows

    def _check_only_gaps(self, name: str, column: Tensor) -> None:
        is_invalid = column.isinf() if self.nan_policy == "omit" else ~column.isfinite()
        if is_invalid.any():
            row, axis = is_invalid.nonzero()[0].tolist()
            value = column[row, axis].item()
            advice = ' If these are gaps in the tracking, pass nan_policy="omit".' if math.isnan(value) else ""
            raise ValueError(f"`{name}` must be finite, but holds {value} in row {row}.{advice}")


def as_rows(
    name: str, tensor: Tensor, widths: tuple[int, ...] = (), expected: str = "[n] or [n, d]", advice: str = ""
) -> Tensor:
    """View `[n]` or `[n, d]` as `[n, d]`. If `widths` is not empty, `d` must be one of them."""
    width = tensor.shape[1] if tensor.ndim == 2 else 1
    has_wrong_width = width == 0 or (bool(widths) and width not in widths and tensor.shape != (0,))
    if tensor.ndim not in (1, 2) or has_wrong_width:
        raise ValueError(f"`{name}` must be {expected}, but has shape {list(tensor.shape)}.{advice}")
    tensor = as_dense(name, tensor)
    return tensor if tensor.ndim == 2 else tensor.unsqueeze(1)


def as_angles(name: str, tensor: Tensor) -> Tensor:
    """View angles as `[n, 1]`."""
    return as_rows(name, tensor, (1,), "angles of shape [n] or [n, 1]")


def as_ring(embedding: Tensor, allow_angles: bool = True) -> Tensor:
    """View an embedding of a circle as `[n, 2]` points or `[n, 1]` angles."""
    advice = _WIDE_RING_ADVICE if embedding.ndim == 2 and embedding.shape[1] > 2 else ""
    if allow_angles:
        return as_rows("embedding", embedding, (1, 2), "[n, 2] points on a ring, or [n] or [n, 1] angles", advice)
    return as_rows("embedding", embedding, (2,), "[n, 2] points on a ring", advice)


def as_target(tensor: Tensor, manifold: str) -> Tensor:
    """View a target as `[n, d]`."""
    if manifold == "circular":
        return as_rows("target", tensor, (1,), 'angles of shape [n] or [n, 1] (positions need manifold="spatial")')
    return as_rows("target", tensor)


def check_unit(option: str, unit: Unit | None) -> None:
    """Raise unless the option names a unit, or is None."""
    if unit is not None:
        check_choice(option, unit, Unit)


def check_radian_range(name: str, angles: Tensor, option: str, max_abs: float, advice: str = "") -> None:
    """Raise if angles with no stated unit exceed ±4π, which suggests degrees or positions."""
    epsilon = torch.finfo(angles.dtype).eps if angles.is_floating_point() else 0.0
    if max_abs > 4 * math.pi * (1 + epsilon):
        raise ValueError(
            f"`{name}` has a value of magnitude {max_abs:g}, beyond ±4π, so it may not be in radians. "
            f'Pass {option}="degrees" or {option}="radians".{advice}'
        )


def convert_to_radians(angles: Tensor, unit: Unit | None) -> Tensor:
    """Convert degrees to float64 radians. Any other input is returned unchanged."""
    return angles.double().deg2rad() if unit == "degrees" else angles


def find_complete_rows(*columns: Tensor) -> Tensor:
    """Return the indices of the rows that have no NaN in any column."""
    has_nan = torch.stack([column.isnan().any(1) for column in columns]).any(0)
    return (~has_nan).nonzero()[:, 0]


def convert_inputs(**inputs: Any) -> tuple[list[Tensor], torch.device]:
    """Return a helper function's inputs as tensors on the work device, and the device for its results."""
    check_same_order(inputs)
    device = find_device(*inputs.values())
    return [as_tensor(name, value).to(get_work_device(device)) for name, value in inputs.items()], device


def move_result(result: Tensor, device: torch.device) -> Tensor:
    """Move a helper function's result to `device`, without the copy that `convert_result` makes."""
    return result if result.device == device else convert_result(result, device)
