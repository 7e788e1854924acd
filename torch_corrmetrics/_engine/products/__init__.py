"""Gram matrices in float64, for inputs of any dtype, without a float64 copy of the input.

The results are symmetric, so only their entries on and above the diagonal are defined. BLAS does the work on every
backend.
"""

import math

import torch
from torch import Tensor

from torch_corrmetrics._engine.context import ExecutionContext, split_range
from torch_corrmetrics._engine.fallback import check_backend_available
from torch_corrmetrics._engine.memory import empty, get_scratch_bytes

__all__ = ["compute_column_gram", "compute_row_gram"]

_CPU_BLOCK_SIZE = 2**18  # values; such a block stays in the cache between its conversion and its product
_MIN_CPU_DEPTH = 512  # terms per block and entry; with fewer, updating the result takes much of the time
_MIN_PANEL_HEIGHT = {"cpu": 64, "cuda": 1024}  # rows of the result per product; BLAS is slow for fewer
_MAX_PANEL_COUNT = 8


def compute_column_gram(first: Tensor, second: Tensor, origin: Tensor, context: ExecutionContext) -> Tensor:
    """Return `MᵀM` for `M = [[first, second] − origin, 1]`. Its last column holds the column sums of M.

    Args:
        first: `[n, a]`.
        second: `[n, b]`, where b may be 0.
        origin: `[a + b]` float64.
        context: the progress bar. The communicator is not used.
    """
    check_backend_available(context.backend, origin.device)
    row_count, first_width = first.shape
    width = len(origin) + 1
    buffer = empty((_get_depth(row_count, width, origin.device), width), torch.float64, origin.device)
    buffer[:, -1] = 1
    gram = origin.new_zeros(width, width)
    for rows in context.iterate_blocks(slice(0, row_count), len(buffer), "products"):
        block = buffer[: rows.stop - rows.start]
        block[:, :first_width] = first[rows]
        block[:, first_width:-1] = second[rows]
        block[:, :-1].sub_(origin)
        _add_upper_triangle(gram, block.T)
    return gram


def compute_row_gram(points: Tensor, height: int, origin: Tensor, context: ExecutionContext) -> Tensor:
    """Return the first `height` rows of `MMᵀ` for `M = points − origin`, where `origin` is a float64 row."""
    check_backend_available(context.backend, origin.device)
    row_count, width = points.shape
    buffer = empty((row_count, _get_depth(width, row_count, origin.device)), torch.float64, origin.device)
    gram = origin.new_zeros(height, row_count)
    for columns in context.iterate_blocks(slice(0, width), buffer.shape[1], "products"):
        block = buffer[:, : columns.stop - columns.start]
        block.copy_(points[:, columns]).sub_(origin[columns])
        _add_upper_triangle(gram, block)
    return gram


def _add_upper_triangle(gram: Tensor, vectors: Tensor) -> None:
    """Add the first rows of `vectors @ vectors.T` to `gram`. Skipping the panels below the diagonal halves the work."""
    min_height = _MIN_PANEL_HEIGHT["cpu" if gram.is_cpu else "cuda"]
    panel_height = math.ceil(len(vectors) / _MAX_PANEL_COUNT / min_height) * min_height
    for rows in split_range(slice(0, len(gram)), panel_height):
        gram[rows, rows.start :].addmm_(vectors[rows], vectors[rows.start :].T)


def _get_depth(term_count: int, vector_count: int, device: torch.device) -> int:
    """Return how many of the `term_count` terms of each inner product one block holds."""
    depth = get_scratch_bytes(device) // (16 * vector_count)
    if device.type == "cpu":
        depth = min(depth, max(_CPU_BLOCK_SIZE // vector_count, _MIN_CPU_DEPTH))
    return max(min(depth, term_count), 1)
