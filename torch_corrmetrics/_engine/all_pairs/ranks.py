"""Mean ranks of distances. Distances are not negative, so their bit patterns sort in the same order."""

import numpy as np
import torch
from torch import Tensor

from torch_corrmetrics._engine.sorting import argsort

ROUNDING_BITS = 24  # an upper bound on the low bits that are wrong in a distance that is not computed exactly


def compute_sort_keys(distances: Tensor, noise_bits: int) -> Tensor:
    """Return int64 keys with the order and the ties of the distances: their bits, rounded to drop `noise_bits`."""
    bits = distances.view(torch.int64)
    return (bits + (1 << noise_bits) // 2) >> noise_bits if noise_bits else bits


def has_ties(sample: Tensor) -> bool:
    """Return whether four nonzero distances are equal up to rounding. Every method computes a zero exactly."""
    bits = np.sort(sample.cpu().numpy()).view(np.int64)
    is_tied = bits[3:] - bits[:-3] < 2**ROUNDING_BITS
    return bool((is_tied & (bits[:-3] > 0)).any())


def compute_group_ranks(counts: Tensor) -> Tensor:
    """Return the mean rank of each tie group, given their sizes in ascending order. Ranks are scaled to ±1/2."""
    cumulative_counts = counts.cumsum(0)
    total = cumulative_counts[-1]
    return (2 * cumulative_counts - counts - total).double().div_(2 * total)


def compute_mean_ranks(sort_keys: Tensor) -> Tensor:
    """Return the mean rank of each key, scaled to ±1/2."""
    order = argsort(sort_keys)
    _, tie_groups, counts = sort_keys.index_select(0, order).unique_consecutive(return_inverse=True, return_counts=True)
    sorted_ranks = compute_group_ranks(counts).index_select(0, tie_groups)
    return torch.empty_like(sorted_ranks).scatter_(0, order, sorted_ranks)
