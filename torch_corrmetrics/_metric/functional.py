"""The functional form: each function scores one batch with a stateless instance of its class."""

from collections.abc import Mapping
from functools import lru_cache
from types import NoneType
from typing import Any

import torch

from torch_corrmetrics._distributed.communicator import LOCAL_COMMUNICATOR
from torch_corrmetrics._metric.base import TableMetric
from torch_corrmetrics._metric.gathering import gather_rows
from torch_corrmetrics._metric.inputs import find_device
from torch_corrmetrics._metric.torch_modes import disable_torch_modes

_IMMUTABLE_TYPES = frozenset((str, bool, int, float, NoneType))


@disable_torch_modes
def compute_stateless(metric_class: type[TableMetric], options: Mapping[str, Any], /, **inputs: Any) -> Any:
    """Score one batch on the device of its inputs, in this process only, without storing it.

    Args:
        metric_class: the class that implements the metric.
        options: the arguments of its constructor.
        inputs: the arguments of its `update`.
    """
    metric = get_stateless_metric(metric_class, options, find_device(*inputs.values()))
    columns, _ = gather_rows(metric, metric._convert_indexed_batch(inputs), LOCAL_COMMUNICATOR)
    return metric._compute_result(metric._compute_or_nan, columns, LOCAL_COMMUNICATOR)


def get_stateless_metric[M: TableMetric](metric_class: type[M], options: Mapping[str, Any], device: torch.device) -> M:
    """Return a metric on `device` for the functional form. It may be shared between calls, so never update it."""
    if _IMMUTABLE_TYPES.issuperset(map(type, options.values())):
        return _get_cached_metric(metric_class, device, **options)
    return _create_metric(metric_class, device, **options)


def _create_metric(metric_class: type[TableMetric], device: torch.device, /, **options: Any) -> Any:
    metric = metric_class(**options, _is_function=True)
    metric._device = device
    return metric


_get_cached_metric = lru_cache(maxsize=128, typed=True)(_create_metric)
