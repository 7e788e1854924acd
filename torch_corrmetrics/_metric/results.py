"""The form of a metric's result, and how a metric reports an undefined score."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

_reported_causes: ContextVar[set[str] | None] = ContextVar("reported_causes", default=None)


class UndefinedMetricWarning(UserWarning):
    """A score is NaN, for the cause that the message names."""


class UndefinedScoreError(Exception):
    """Raise this while scoring, with the cause, to make the result NaN with an `UndefinedMetricWarning`."""


class TooFewSamplesError(UndefinedScoreError, ValueError):
    """A class returns NaN for this, so that a short batch does not end a run. A function raises it."""


@contextmanager
def warn_once_per_cause() -> Iterator[None]:
    """Enclose one computation, in which `warn_undefined` reports each cause once."""
    token = _reported_causes.set(set())
    try:
        yield
    finally:
        _reported_causes.reset(token)


def warn_undefined(cause: str, device: torch.device | None = None) -> Tensor:
    """Warn that a score is undefined because of `cause`, and return NaN."""
    reported_causes = _reported_causes.get()
    if reported_causes is None or cause not in reported_causes:
        warnings.warn(f"The score is undefined (NaN): {cause}.", UndefinedMetricWarning, stacklevel=2)
    if reported_causes is not None:
        reported_causes.add(cause)
    return torch.full((), math.nan, dtype=torch.float64, device=device)


def call_or_nan(score: Callable[..., Any], *arguments: Any) -> Any:
    """Return `score(*arguments)`, or NaN if it is undefined. For one entry of a dict whose others may be defined."""
    try:
        return score(*arguments)
    except UndefinedScoreError as error:
        return warn_undefined(str(error))


def is_curve(result: Any) -> bool:
    """Return whether `result` is a curve, which is a named tuple."""
    return isinstance(result, tuple) and hasattr(result, "_fields")


def convert_result(result: Any, device: torch.device) -> Any:
    """Return `result` as new float64 tensors on `device`, or float32 on MPS. A curve's integer fields stay integers."""
    if isinstance(result, dict):
        return {key: convert_result(value, device) for key, value in result.items()}
    if is_curve(result):
        return type(result)(*(_convert_value(field, device, keep_integers=True) for field in result))
    return _convert_value(result, device, keep_integers=False)


def _convert_value(value: Any, device: torch.device, keep_integers: bool) -> Tensor:
    dtype = torch.float32 if device.type == "mps" else torch.float64
    if isinstance(value, float):
        return torch.scalar_tensor(value, dtype=dtype, device=device)  # fills on the device, without waiting for it
    if not isinstance(value, Tensor):
        return torch.tensor(value, dtype=dtype, device=device)
    if keep_integers and not value.is_floating_point():
        dtype = value.dtype
    return value.to(dtype, copy=True).to(device)
