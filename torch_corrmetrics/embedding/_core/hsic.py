"""The Hilbert-Schmidt independence criterion (HSIC) of the Gram matrices K and L of two inputs, without storing either.

Each result is a `[2, 2]` matrix that holds the values for (K, K) and (K, L), then (L, K) and (L, L). K and L are each
defined up to a positive factor, and are taken about an origin that is a typical row. HSIC does not depend on the
origin, but about the mean, one very large row would shift all the others and cause cancellation.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_corrmetrics._engine.all_pairs import get_pair_shard
from torch_corrmetrics._engine.context import ExecutionContext
from torch_corrmetrics._engine.memory import get_scratch_bytes
from torch_corrmetrics._engine.row_sums import compute_reduced_distance_rows
from torch_corrmetrics._engine.space import Space
from torch_corrmetrics._engine.sparse.space import SparseSpace
from torch_corrmetrics.embedding._core.grams import (
    Coordinates,
    choose_unit,
    compute_feature_gram,
    compute_scatter_matrix,
    iterate_row_blocks,
)

MAX_FEATURE_COUNT = 4096  # a wider feature Gram matrix is used only if it takes no more memory than the data
_MAX_CANCELLATION = 1e3  # the accepted ratio of ΣK² over the diagonal to ΣK² over the other entries


class Hsic(NamedTuple):
    """The HSIC of each pair of Gram matrices, up to a common factor."""

    values: Tensor  # [2, 2]
    diagonals: Tensor  # [2]: ΣK² over the diagonal, which is 0 only for a constant input
    rounding_errors: Tensor  # [2]: a bound on the error of `values[0, 0]` and `values[1, 1]`


class _GramSums(NamedTuple):
    products: Tensor  # [2, 2]: the sum of K_ij·L_ij over i ≠ j
    row_sums: Tensor  # [2, n]: the sum of K_ij over j ≠ i
    diagonals: Tensor  # [2, n]


class DistanceGram:
    """The Gram matrix of a sparse or precomputed space, from its squared distances by the law of cosines."""

    def __init__(self, space: Space) -> None:
        self.space = space
        self.n = space.n
        self.device = space.device
        self._unit = choose_unit(space.values if isinstance(space, SparseSpace) else space.points)
        candidates = torch.arange(3, device=self.device) * ((self.n - 1) // 2)
        squared_distances = self._compute_squared_distances(candidates, 0)
        self._squared_norms = squared_distances[squared_distances.sum(1).argmin()]  # the most central is the origin

    def compute_gram_rows(self, rows: slice, context: ExecutionContext) -> Tensor:
        """Return `G[rows, rows.start:]` of the Gram matrix G, times 2."""
        indices = torch.arange(rows.start, rows.stop, device=self.device)
        gram = self._compute_squared_distances(indices, rows.start).neg_()
        return gram.add_(self._squared_norms[rows, None]).add_(self._squared_norms[rows.start :])

    def _compute_squared_distances(self, indices: Tensor, start: int) -> Tensor:
        values = compute_reduced_distance_rows(self.space, indices, start)
        values.scatter_(1, indices[:, None] - start, 0.0)
        if self.space.metric == "precomputed":
            return values.div_(self._unit).square_()
        return values.div_(self._unit**2)


type GramSource = Coordinates | DistanceGram


def compute_hsic(first: GramSource, second: GramSource, is_debiased: bool, context: ExecutionContext) -> Hsic:
    """Return the HSIC, in O(n·d²) time if both inputs have few features and else in O(n²·d). The processes share it."""
    n = first.n
    if isinstance(first, Coordinates) and isinstance(second, Coordinates) and _is_tall(first) and _is_tall(second):
        if not is_debiased:  # for centred X and Y, ΣK∘L = ‖XᵀY‖²
            values = _sum_blocks(compute_scatter_matrix([first, second], context).square_(), first.width)
            return Hsic(values, values.diagonal(), values.new_zeros(2))
        products, row_sums, diagonals = _sum_by_features(first, second, context)
    else:
        products, row_sums, diagonals = _sum_by_rows(first, second, context)

    diagonal_products = diagonals @ diagonals.T
    if not is_debiased:
        row_sums = row_sums + diagonals
        totals = row_sums.sum(1)
        values = products + diagonal_products - 2 / n * row_sums @ row_sums.T + totals.outer(totals) / n**2
        return Hsic(values, diagonal_products.diagonal(), values.new_zeros(2))
    totals = row_sums.sum(1)
    values = products - 2 / (n - 2) * row_sums @ row_sums.T + totals.outer(totals) / ((n - 1) * (n - 2))
    # The three terms can cancel. Each entry of K also has an error of about 1e-16 times its row's diagonal entry.
    rounding_errors = 1e-10 * products.diagonal().abs() + 1e-26 * n * diagonal_products.diagonal()
    return Hsic(values, diagonal_products.diagonal(), rounding_errors)


def _is_tall(coordinates: Coordinates) -> bool:
    return coordinates.points.shape[1] <= min(coordinates.n, max(MAX_FEATURE_COUNT, coordinates.n // 4))


def _sum_blocks(matrix: Tensor, first_width: int) -> Tensor:
    """Return the `[2, 2]` sums of the blocks of a symmetric matrix that is split at row and column `first_width`.

    Only the upper triangle is read, and `matrix` is overwritten.
    """
    matrix.triu_().diagonal().mul_(0.5)
    first_sum = 2 * matrix[:first_width, :first_width].sum()
    cross_sum = matrix[:first_width, first_width:].sum()
    second_sum = 2 * matrix[first_width:, first_width:].sum()
    return torch.stack([first_sum, cross_sum, cross_sum, second_sum]).view(2, 2)


def _sum_by_features(first: Coordinates, second: Coordinates, context: ExecutionContext) -> _GramSums:
    """Use `ΣK∘L = ‖XᵀY‖²`, and subtract the terms of the diagonal."""
    inputs = (first, second)
    gram, column_sums = compute_feature_gram(inputs, context)
    row_statistics = gram.new_zeros(2, 2, first.n)
    diagonals, row_sums = row_statistics
    for i, sums in enumerate(column_sums.split([first.width, second.width])):
        for rows, points in iterate_row_blocks(inputs[i], context.communicator.get_shard(first.n)):
            row_sums[i, rows] = points @ sums
            diagonals[i, rows] = torch.linalg.vector_norm(points, dim=1).square_()
    diagonals, row_sums = context.communicator.sum(row_statistics)
    diagonal_products = diagonals @ diagonals.T
    products = _sum_blocks(gram.square_(), first.width) - diagonal_products
    if (diagonal_products.diagonal() > _MAX_CANCELLATION * products.diagonal()).any():
        products = _sum_products_with_outliers(first, second, diagonals, context)
    return _GramSums(products, row_sums - diagonals, diagonals)


def _sum_products_with_outliers(
    first: Coordinates, second: Coordinates, diagonals: Tensor, context: ExecutionContext
) -> Tensor:
    """Return `_GramSums.products` if a few long rows dominate the diagonal, by summing their pairs separately.

    Rows dominate only if they are nearly orthogonal, so an input has at most as many as it has features.
    """
    is_outlier = torch.zeros(first.n, dtype=torch.bool, device=first.device)
    for coordinates, diagonal in zip((first, second), diagonals, strict=True):
        is_outlier[diagonal.topk(min(coordinates.width, first.n)).indices] = True
    gram, _ = compute_feature_gram((first, second), context, is_included=~is_outlier)
    indices = is_outlier.nonzero()[:, 0]
    outliers = [coordinates.get_rows(indices).double() - coordinates.origin for coordinates in (first, second)]
    joined_outliers = torch.cat(outliers, 1)

    ordinary_diagonals = diagonals[:, ~is_outlier]
    ordinary_pairs = _sum_blocks(gram.square(), first.width) - ordinary_diagonals @ ordinary_diagonals.T
    mixed_pairs = 2 * _sum_blocks(gram * (joined_outliers.T @ joined_outliers), first.width)
    outlier_grams = torch.stack([(points @ points.T).fill_diagonal_(0).flatten() for points in outliers])
    return ordinary_pairs + mixed_pairs + outlier_grams @ outlier_grams.T


def _sum_by_rows(first: GramSource, second: GramSource, context: ExecutionContext) -> _GramSums:
    """Sum over the upper triangles of K and L, one block of rows at a time."""
    n = first.n
    products = torch.zeros(2, 2, dtype=torch.float64, device=first.device)
    row_sums = products.new_zeros(2, n)
    diagonals = products.new_zeros(2, n)
    block_size = get_scratch_bytes(first.device) // (16 * n)
    for rows in context.iterate_blocks(get_pair_shard(n, context.communicator), block_size, "CKA"):
        tiles = [source.compute_gram_rows(rows, context) for source in (first, second)]
        for i, tile in enumerate(tiles):
            diagonals[i, rows] = tile.diagonal()
            tile.triu_(1)
            row_sums[i, rows] += tile.sum(1)
            row_sums[i, rows.start :] += tile.sum(0)
        first_entries, second_entries = (tile.flatten() for tile in tiles)
        cross_product = first_entries @ second_entries
        block_products = [first_entries @ first_entries, cross_product, cross_product, second_entries @ second_entries]
        products += 2 * torch.stack(block_products).view(2, 2)
    return _GramSums(*map(context.communicator.sum, (products, row_sums, diagonals)))
