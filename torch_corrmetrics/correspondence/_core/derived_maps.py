"""Deriving `p2p21` from features or from a functional map, by an exact nearest-neighbour search."""

import math
from typing import Literal

import torch
from torch import Tensor

from torch_corrmetrics._engine.context import ExecutionContext, split_range
from torch_corrmetrics._engine.memory import get_scratch_bytes
from torch_corrmetrics._engine.neighbors import search_neighbors
from torch_corrmetrics._engine.space import Space
from torch_corrmetrics._metric.inputs import check_finite
from torch_corrmetrics._metric.table import concatenate
from torch_corrmetrics.correspondence._core.batch_ops import get_pair
from torch_corrmetrics.correspondence._core.names import MapSource
from torch_corrmetrics.correspondence._core.validated_inputs import ValidatedInputs

type FeatureMetric = Literal["euclidean", "cosine"]

SOURCE_INPUTS: dict[MapSource, tuple[str, ...]] = {
    "features": ("feat_a", "feat_b"),
    "fmap": ("fmap12", "evecs_a", "evecs_b"),
    "fmap_adjoint": ("fmap12", "evecs_a", "evecs_b"),
}
MAX_CPU_MATRIX_ENTRIES = 512**2  # for a larger pair, the engine's search is faster than a float64 matrix product
MAX_RECHECKS_PER_ROW = 8  # with more ties than this, the engine's search is faster than a recheck of each


def derive_map(inputs: ValidatedInputs, source: MapSource, feature_metric: FeatureMetric = "cosine") -> Tensor:
    """Return `p2p21` as `[batch, n_b]`, padded with −1. The lowest index wins a tie.

    Pairs whose distance matrices fit in the scratch memory are matched together, with a number of operations that does
    not depend on the batch size. Larger pairs go to the engine's search one at a time.
    """
    metric = feature_metric if source == "features" else "euclidean"
    n_a = max(inputs.sizes["n_a"])
    n_b = max(inputs.sizes["n_b"])
    width_sizes = [inputs.sizes[axis] for axis in (("c",) if source == "features" else ("k_a", "k_b"))]
    pair_bytes = 8 * (n_a * n_b + (n_a + n_b) * max(map(max, width_sizes)))
    max_pair_count = get_scratch_bytes(inputs.device) // pair_bytes
    is_slow_on_cpu = inputs.device.type == "cpu" and n_a * n_b > MAX_CPU_MATRIX_ENTRIES
    if inputs.context.backend not in ("auto", "torch") or (inputs.context.backend == "auto" and is_slow_on_cpu):
        max_pair_count = 0
    has_equal_widths = all(len(sizes) == 1 for sizes in width_sizes)

    maps = torch.full((inputs.size, n_b), -1, device=inputs.device)
    for pairs in split_range(slice(0, inputs.size), max_pair_count if has_equal_widths else 1):
        feat_a, feat_b = _compute_features(inputs, source, pairs)
        nearest = None
        if max_pair_count:
            is_padding_a = _find_padding(inputs, "n_a", pairs, feat_a.shape[1])
            is_padding_b = _find_padding(inputs, "n_b", pairs, feat_b.shape[1])
            nearest = _try_matmul_nearest(feat_a, feat_b, is_padding_a, is_padding_b, metric)
        if nearest is not None:
            maps[pairs, : nearest.shape[1]] = nearest
            continue
        for offset, pair_index in enumerate(range(pairs.start, pairs.stop)):
            references = get_pair(feat_a, offset)[: inputs.get_length("n_a", pair_index)]
            queries = get_pair(feat_b, offset)[: inputs.get_length("n_b", pair_index)]
            maps[pair_index, : len(queries)] = _search_nearest(references, queries, metric, inputs.context)
    return maps


def _compute_features(inputs: ValidatedInputs, source: MapSource, pairs: slice) -> tuple[Tensor, Tensor]:
    """Return the rows on A and on B that are compared, as `[pairs or 1, n, width]` each."""
    stacks = {name: inputs.get_stack(name, pairs) for name in SOURCE_INPUTS[source]}
    if inputs.validate:
        for name, stack in stacks.items():
            check_finite(name, stack.squeeze(0))
    if source == "features":
        return stacks["feat_a"], stacks["feat_b"]
    fmap12 = stacks["fmap12"].double()
    if source == "fmap":
        return stacks["evecs_a"].double() @ fmap12.mT, stacks["evecs_b"]
    return stacks["evecs_a"], stacks["evecs_b"].double() @ fmap12


def _find_padding(inputs: ValidatedInputs, axis: str, pairs: slice, row_count: int) -> Tensor | None:
    return inputs.get_identity(axis)[pairs, :row_count] < 0 if len(inputs.sizes[axis]) > 1 else None


def _search_nearest(references: Tensor, queries: Tensor, metric: FeatureMetric, context: ExecutionContext) -> Tensor:
    space = Space(concatenate([references, queries]), metric, reference_count=len(references))
    query_rows = slice(len(references), len(references) + len(queries))
    neighbors, _ = search_neighbors(space, query_rows, 1, None, context)
    return neighbors[:, 0]


def _try_matmul_nearest(
    feat_a: Tensor, feat_b: Tensor, is_padding_a: Tensor | None, is_padding_b: Tensor | None, metric: FeatureMetric
) -> Tensor | None:
    """Return what `_search_nearest` would for each pair, from one float64 matrix product. None if ties are too many.

    The score `|a|²/2 − a·b` orders the rows of A as their distance to b does. Rows whose score is within the rounding
    error of the best are compared again by the engine's definition of the distance.
    """
    pair_count = max(len(feat_a), len(feat_b))
    _, n_a, width = feat_a.shape
    operand_a, squared_norms_a = _prepare_operand(feat_a, metric)
    operand_b, squared_norms_b = _prepare_operand(feat_b, metric)
    offsets = squared_norms_a / 2
    if is_padding_a is not None:
        offsets = offsets.masked_fill(is_padding_a, math.inf)
    operand_a = operand_a.expand(pair_count, -1, -1)
    scores = torch.baddbmm(offsets.unsqueeze(1), operand_b.expand(pair_count, -1, -1), operand_a.mT, alpha=-1)
    best_scores, nearest = scores.min(2)
    second_scores = scores.scatter_(2, nearest.unsqueeze(2), math.inf).amin(2)

    # This bounds the rounding of two scores and of two exact distances. Cosine distances ignore their last 16 bits.
    relative_error = (width + 4) * 2.0**-49 + (2.0**-34 if metric == "cosine" else 0)
    magnitudes = squared_norms_b + squared_norms_a.amax(1, keepdim=True) + 1e-280
    thresholds = best_scores.add(magnitudes, alpha=relative_error)
    is_ambiguous = ~(second_scores > thresholds)  # NaN from an overflow is ambiguous too
    if is_padding_b is not None:
        is_ambiguous &= ~is_padding_b
        nearest.masked_fill_(is_padding_b, -1)
    pair_indices, row_indices = is_ambiguous.nonzero(as_tuple=True)
    if not len(pair_indices):
        return nearest

    is_candidate = ~(scores[pair_indices, row_indices] > thresholds[pair_indices, row_indices].unsqueeze(1))
    is_candidate.scatter_(1, nearest[pair_indices, row_indices].unsqueeze(1), True)
    if is_padding_a is not None:
        is_candidate &= ~is_padding_a[pair_indices]
    if is_candidate.count_nonzero() > MAX_RECHECKS_PER_ROW * nearest.numel():
        return None
    query_indices, columns = is_candidate.nonzero(as_tuple=True)
    references = feat_a.flatten(0, 1)
    space = Space(concatenate([references, feat_b[pair_indices % len(feat_b), row_indices]]), metric)
    reference_indices = pair_indices[query_indices] % len(feat_a) * n_a + columns
    sort_keys = space.compute_sort_keys(len(references) + query_indices, reference_indices)
    min_keys = sort_keys.new_full(pair_indices.shape, math.inf).scatter_reduce_(0, query_indices, sort_keys, "amin")
    nearest_columns = columns.masked_fill(sort_keys > min_keys[query_indices], n_a)
    winners = torch.full_like(pair_indices, n_a).scatter_reduce_(0, query_indices, nearest_columns, "amin")
    return nearest.index_put_((pair_indices, row_indices), winners)


def _prepare_operand(features: Tensor, metric: FeatureMetric) -> tuple[Tensor, Tensor]:
    """Return the rows in float64 and their squared norms. For the cosine, a zero row stays 0 but counts as norm 1."""
    operand = features.double()
    if metric == "cosine" and features.dtype == torch.float64:  # its squares could overflow or underflow
        operand = operand / operand.abs().amax(2, keepdim=True).clamp_(min=torch.finfo(torch.float64).tiny)
    norms = torch.linalg.vector_norm(operand, dim=2)
    if metric == "cosine":
        return operand / norms.clamp_(min=1e-300).unsqueeze(2), torch.ones_like(norms)
    return operand, norms.square_()
