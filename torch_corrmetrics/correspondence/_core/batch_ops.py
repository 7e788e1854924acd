"""Operations on tensors whose leading axis runs over the pairs of a batch, or has length 1 if all pairs share them."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from torch_corrmetrics._metric.table import get_common_dtype


@lru_cache(maxsize=256)
def get_constant(value: float, device: torch.device) -> Tensor:
    """Return a shared, read-only float64 `[1, 1]` tensor. A Python number would cost a GPU one launch per use."""
    return torch.full((1, 1), value, dtype=torch.float64, device=device)


def count_true(flags: Tensor) -> Tensor:
    """Return the number of true values in each row."""
    return flags.view(torch.uint8).sum(1, dtype=torch.int32)


def mark_indices(indices: Tensor, vertex_count: int, has_missing: bool) -> Tensor:
    """Return `[batch or 1, vertex_count]` booleans: the vertices in each row. With `has_missing`, −1 is skipped."""
    is_present = torch.zeros(len(indices), vertex_count + has_missing, dtype=torch.bool, device=indices.device)
    if has_missing:
        return is_present.scatter_(1, indices + 1, True)[:, 1:]
    return is_present.scatter_(1, indices, True)


def pad_arrays(arrays: list[Tensor], fill_value: float = 0) -> Tensor:
    """Stack arrays that may differ in their first axis. The result may share their memory."""
    if len(arrays) == 1:
        return arrays[0].unsqueeze(0)
    dtype = get_common_dtype(array.dtype for array in arrays)
    arrays = [array if array.dtype == dtype else array.to(dtype) for array in arrays]
    if len({array.shape for array in arrays}) == 1:
        return torch.stack(arrays)
    return pad_sequence(arrays, batch_first=True, padding_value=fill_value)


def get_pair(entries: Any, pair_index: int) -> Any:
    """Return one pair's entry of a tensor or sequence that has one entry per pair, or one for all."""
    return entries[pair_index % len(entries)]


def select_pairs(entries: Any, pairs: slice) -> Any:
    """Return some pairs' entries of a tensor or sequence that has one entry per pair, or one for all."""
    return entries if len(entries) == 1 else entries[pairs]


def gather_values(values: Tensor, indices: Tensor, has_missing: bool) -> Tensor:
    """Return each pair's `values[indices]`; both are 2-D. With `has_missing`, an index of −1 gives any value."""
    if values.shape[0] == 1 and not values.is_cpu and values.shape[1] > 1:
        return values.take(indices)  # one launch, since `take` accepts negative indices
    if has_missing:
        indices = indices.clamp(min=0)
    if values.shape[0] != indices.shape[0]:
        pair_count = max(values.shape[0], indices.shape[0])
        values = values.expand(pair_count, -1)
        indices = indices.expand(pair_count, -1)
    return values.gather(1, indices)


def gather_rows(stack: Tensor, indices: Tensor, has_missing: bool) -> Tensor:
    """Return each pair's rows `indices` of a `[batch or 1, n, width]` stack, as `gather_values` does for values."""
    pair_count, row_count, _ = stack.shape
    if has_missing:
        indices = indices.clamp(min=0)
    if pair_count > 1:
        indices = indices + torch.arange(0, pair_count * row_count, row_count, device=stack.device).unsqueeze(1)
    return torch.embedding(stack.flatten(0, 1), indices)
