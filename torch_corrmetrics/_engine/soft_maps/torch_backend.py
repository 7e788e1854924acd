"""The sums over the rows of soft maps in plain torch, one block of rows at a time, on any device."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from torch_corrmetrics._engine.context import ExecutionContext, split_range
from torch_corrmetrics._engine.memory import get_scratch_bytes

BYTES_PER_WEIGHT = 32  # four float64 temporaries
# On the CPU a block fits in the cache, but has enough rows for an efficient matrix product.
CPU_BLOCK_WEIGHTS = 2**19
MIN_CPU_BLOCK_ROWS = 128
MIN_UNSHIFTED_TAU = 1 / 300  # from here on, `exp(cosine / tau)` is well within the range of float64

type WeightsFunction = Callable[[Tensor], Tensor]  # from `[pairs, r]` rows of B to a new `[pairs, r, n_a]` tensor


def sum_matrix_rows(
    matrices: Tensor, rows_b: Tensor, distances: Tensor, rows_a: Tensor, context: ExecutionContext
) -> Tensor:
    """See `torch_corrmetrics._engine.soft_maps.sum_matrix_rows`."""

    def prepare_weights(pairs: slice) -> WeightsFunction:
        return lambda rows: _gather_rows(_select_pairs(matrices, pairs), rows)

    return _sum_in_blocks(prepare_weights, rows_b, distances, rows_a, context, row_width=matrices.shape[2])


def sum_feature_rows(
    feat_a: Tensor,
    feat_b: Tensor,
    rows_b: Tensor,
    distances: Tensor,
    rows_a: Tensor,
    context: ExecutionContext,
    *,
    tau: float,
    scale: Tensor | None,
    averaged_row_count: int,
) -> Tensor:
    """See `torch_corrmetrics._engine.soft_maps.sum_feature_rows`. This works in float64, whatever the `scale`."""

    def prepare_weights(pairs: slice) -> WeightsFunction:
        unit_a = normalize_rows(_select_pairs(feat_a, pairs)).squeeze(0).mT

        def compute_weights(rows: Tensor) -> Tensor:
            unit_b = normalize_rows(_gather_rows(_select_pairs(feat_b, pairs), rows))
            logits = unit_b.div_(tau) @ unit_a
            if tau < MIN_UNSHIFTED_TAU:
                logits -= logits.amax(2, keepdim=True)
            return logits.exp_()

        return compute_weights

    return _sum_in_blocks(prepare_weights, rows_b, distances, rows_a, context, row_width=max(feat_a.shape[1:]))


def normalize_rows(features: Tensor) -> Tensor:
    """Return a float64 copy of `features` whose rows have norm 1."""
    features = features.to(torch.float64, copy=True)
    return features.div_(torch.linalg.vector_norm(features, dim=-1, keepdim=True))


def get_block_row_count(row_width: int, device: torch.device) -> int:
    """Return how many rows of `row_width` weights to hold at a time."""
    row_count = get_scratch_bytes(device) // (BYTES_PER_WEIGHT * row_width)
    if device.type == "cpu":
        row_count = min(row_count, max(CPU_BLOCK_WEIGHTS // row_width, MIN_CPU_BLOCK_ROWS))
    return max(row_count, 1)


def _sum_in_blocks(
    prepare_weights: Callable[[slice], WeightsFunction],
    rows_b: Tensor,
    distances: Tensor,
    rows_a: Tensor,
    context: ExecutionContext,
    row_width: int,
) -> Tensor:
    pair_count, row_count = rows_b.shape
    block_row_count = get_block_row_count(row_width, rows_b.device)
    sums = rows_b.new_zeros(3, pair_count, row_count, dtype=torch.float64)
    # `row_width` also bounds the number of features of A that a pair converts to float64.
    for pairs in split_range(slice(0, pair_count), block_row_count // max(row_count, row_width)):
        compute_weights = prepare_weights(pairs)
        for rows in context.iterate_blocks(slice(0, row_count), block_row_count, "soft error"):
            block_distances = _gather_rows(_select_pairs(distances, pairs), rows_a[pairs, rows])
            _write_sums(sums[:, pairs, rows], compute_weights(rows_b[pairs, rows]), block_distances)
    return sums


def _write_sums(sums: Tensor, weights: Tensor, distances: Tensor) -> None:
    """Fill the zeros `sums` from one block. This overwrites `weights` and `distances`."""
    # No term is negative and torch adds them pairwise, so float32 inputs lose almost nothing in float32.
    is_single_precision = max(weights.itemsize, distances.itemsize) <= 4
    weights = (weights.float() if is_single_precision else weights.double()).clamp_(min=0)
    sums[1] = weights.sum(2)
    if not distances.is_cpu or not distances.max() < math.inf:  # on a GPU, this test would synchronize
        is_infinite = distances == math.inf
        sums[2] = weights.where(is_infinite, 0).sum(2)
        distances.masked_fill_(is_infinite, 0)
    sums[0] = weights.mul_(distances).sum(2)


def _select_pairs(stack: Tensor, pairs: slice) -> Tensor:
    return stack if len(stack) == 1 else stack[pairs]


def _gather_rows(stack: Tensor, rows: Tensor) -> Tensor:
    """Return a `[pairs, r, width]` copy of each pair's `rows`, on the device of `rows`."""
    pair_count, row_count, width = stack.shape
    indices = rows.to(stack.device)
    if pair_count > 1:
        indices = indices + torch.arange(0, pair_count * row_count, row_count, device=stack.device).unsqueeze(1)
    return stack.flatten(0, 1).index_select(0, indices.flatten()).view(*rows.shape, width).to(rows.device)
