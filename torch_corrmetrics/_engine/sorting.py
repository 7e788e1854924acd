"""Sorting and permutations. On a CPU, NumPy's vectorized sort is up to ten times faster than torch's."""

import numpy as np
import torch
from torch import Tensor


def argsort(keys: Tensor) -> Tensor:
    """Return the indices that sort the `[n]` keys. The sort is not stable."""
    return torch.from_numpy(keys.numpy().argsort()) if keys.is_cpu else keys.argsort()


def sort_rows(values: Tensor) -> Tensor:
    """Return the values sorted along the last axis."""
    return torch.from_numpy(np.sort(values.numpy())) if values.is_cpu else values.sort().values


def invert_permutation(order: Tensor) -> Tensor:
    """Return the position of each index in the permutation `order`."""
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
