"""Comparing a kernel with the torch backend on a few rows, before the dispatcher trusts it on a device."""

import math
from types import ModuleType

import torch
from torch import Tensor

from torch_corrmetrics._engine.all_pairs import torch_backend
from torch_corrmetrics._engine.all_pairs.task import Block, PairTask
from torch_corrmetrics._engine.context import ExecutionContext
from torch_corrmetrics._engine.dispatch import check_close
from torch_corrmetrics._engine.space import Space

_ROW_COUNT = 8
_MOMENT_TOLERANCE = 1e-6  # float32 distances, which `PairTask.allows_float32` permits, stay within it
_MAX_MOVED_PAIRS = 4  # rounding can move a distance that lies on the edge of a bin into the next bin


def verify_reduction(module: ModuleType, block: Block, task: PairTask, context: ExecutionContext) -> None:
    """Raise `KernelMismatchError` unless `module.reduce_pairs` matches the torch backend on some rows of `block`."""
    first, second = (source[:_ROW_COUNT] if isinstance(source, Tensor) else source for source in block.distances)
    block = block._replace(rows=block.rows[:_ROW_COUNT], distances=(first, second))
    actual_sums, actual_counts = module.reduce_pairs([block], task, block.rows.device, context)
    expected_sums, expected_counts = torch_backend.reduce_pairs([block], task, block.rows.device, context)

    if task.is_ranking:
        # A product of two ranks is at most 1/4. The appended count sets the scale of the tolerance.
        pair_count = expected_sums.new_full((1,), len(block.rows) * block.n)
        tolerance = _MOMENT_TOLERANCE + _MAX_MOVED_PAIRS / 4 / float(pair_count)
        check_close(torch.cat([actual_sums[:1], pair_count]), torch.cat([expected_sums[:1], pair_count]), tolerance)
        return

    scales = _compute_moment_scales(expected_sums, task)
    check_close(actual_sums / scales, expected_sums / scales, _MOMENT_TOLERANCE)
    tolerance = _MOMENT_TOLERANCE + _MAX_MOVED_PAIRS / max(float(expected_sums[0]), 1)
    for actual, expected in zip(actual_counts, expected_counts, strict=True):
        check_close(actual.cumsum(0).double(), expected.cumsum(0).double(), tolerance)


def verify_matrix(space: Space, reduced_distances: Tensor) -> None:
    """Raise `KernelMismatchError` unless some rows of the `[n, n]` matrix equal the definition in every bit."""
    columns = torch.arange(space.n, device=space.device)
    rows = columns[:: math.ceil(space.n / _ROW_COUNT)]
    check_close(reduced_distances[rows], space.compute_exact_distances(rows[:, None], columns))


def _compute_moment_scales(sums: Tensor, task: PairTask) -> Tensor:
    """Return the magnitude of one term of each sum. A sum itself is no scale, because it may cancel to 0."""
    pair_count, _, _, xx, yy, *_ = sums.tolist()
    first = task.pivot.first + math.sqrt(xx / max(pair_count, 1)) or 1.0
    second = task.pivot.second + math.sqrt(yy / max(pair_count, 1)) or 1.0
    residual = first + task.pivot.slope * second
    return sums.new_tensor([1, first, second, first**2, second**2, first * second, residual**2, residual * second])
