"""Counting values against the evenly spaced thresholds `linspace(0, t_max, n_steps)`."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from torch_corrmetrics.correspondence._core.batch_ops import gather_values, get_constant


@lru_cache(maxsize=64)
def get_thresholds(t_max: float, n_steps: int, device: torch.device) -> Tensor:
    """Return NumPy's thresholds, as the papers' code uses. torch rounds some differently, which would decide ties."""
    return torch.from_numpy(np.linspace(0, t_max, n_steps)).to(device, non_blocking=True)


@lru_cache(maxsize=64)
def get_point_areas(n_steps: int, device: torch.device) -> Tensor:
    """Return `[1, n_steps + 1]`: the relative area under one point's curve, by its `find_first_thresholds`."""
    areas = np.clip((n_steps - 0.5 - np.arange(n_steps + 1)) / (n_steps - 1), 0, 1)
    return torch.from_numpy(areas[None]).to(device, non_blocking=True)


def find_first_thresholds(values: Tensor, t_max: float, n_steps: int) -> Tensor:
    """Return the index of the first threshold that each of the 2-D `values` does not exceed, or `n_steps`."""
    thresholds = get_thresholds(t_max, n_steps, values.device)
    if not values.is_cpu:
        return torch.bucketize(values.contiguous(), thresholds)
    # The result is the nearest threshold or the next one. On a CPU, that is several times faster than a binary search.
    last_index = n_steps - 1
    nearest = (values * (last_index / t_max)).add_(0.5).nan_to_num_().clamp_(0, last_index).long()
    return nearest.add_(values > gather_values(thresholds.unsqueeze(0), nearest, has_missing=False))


def count_within_thresholds(values: Tensor, is_counted: Tensor | None, t_max: float, n_steps: int) -> Tensor:
    """Return `[batch, n_steps]`: how many of each row's counted `values` do not exceed each threshold."""
    bins = find_first_thresholds(values, t_max, n_steps)
    if is_counted is not None:
        bins = bins.where(is_counted, n_steps)
    histogram = values.new_zeros(len(bins), n_steps + 1)
    histogram.scatter_add_(1, bins, get_constant(1, values.device).expand(bins.shape))
    return histogram[:, :-1].cumsum(1)
