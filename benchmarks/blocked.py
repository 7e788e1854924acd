"""The strongest peers on a CPU: what a competent user writes in NumPy, with one float32 matmul per block of rows."""

from collections.abc import Iterator

import numpy as np
from scipy.spatial import cKDTree

BLOCK_SIZE = 512


def find_neighbors(points: np.ndarray, k: int = 10) -> np.ndarray:
    """Return each row's `k` nearest other rows, nearest first."""
    if points.shape[1] <= 8:
        return cKDTree(points).query(points, k + 1, workers=-1)[1][:, 1:]
    blocks = []
    for _, distances in _iterate_blocks_without_self(points):
        nearest = distances.argpartition(k, axis=1)[:, :k]
        order = np.take_along_axis(distances, nearest, 1).argsort(1)
        blocks.append(np.take_along_axis(nearest, order, 1))
    return np.concatenate(blocks)


def compute_trustworthiness(x_high: np.ndarray, x_low: np.ndarray, k: int = 10) -> float:
    """Return the trustworthiness. Swap the arguments for the continuity."""
    row_count = len(x_high)
    neighbors = find_neighbors(x_low, k)
    penalty = 0
    for rows, distances in _iterate_blocks_without_self(x_high):
        for row, targets in zip(distances, neighbors[rows], strict=True):  # with an axis, `count_nonzero` is far slower
            penalty += sum(max(np.count_nonzero(row < threshold) + 1 - k, 0) for threshold in row[targets])
    return 1 - 2 * penalty / (row_count * k * (2 * row_count - 3 * k - 1))


def compute_nearest_map(feat_a: np.ndarray, feat_b: np.ndarray) -> np.ndarray:
    """Return the nearest row of `feat_a` for each row of `feat_b`."""
    return np.concatenate([distances.argmin(1) for _, distances in _iterate_blocks(feat_b, feat_a)])


def compute_stress(x_high: np.ndarray, x_low: np.ndarray, upper_triangle: bool) -> float:
    """Return the stress. With `upper_triangle`, each pair is computed once."""
    high_norms = np.einsum("ij,ij->i", x_high, x_high)
    low_norms = np.einsum("ij,ij->i", x_low, x_low)

    def compute_distances(points: np.ndarray, squared_norms: np.ndarray, rows: slice) -> np.ndarray:
        column_start = rows.start if upper_triangle else 0
        squared = (-2 * points[rows]) @ points[column_start:].T
        squared += squared_norms[column_start:]
        squared += squared_norms[rows, None]
        diagonal_block = squared[:, rows.start - column_start : rows.stop - column_start]
        make_mask = np.tri if upper_triangle else np.eye
        diagonal_block[make_mask(len(diagonal_block), dtype=bool)] = 0
        return np.sqrt(np.maximum(squared, 0, out=squared), out=squared)

    residual_sum = 0.0
    distance_sum = 0.0
    for start in range(0, len(x_high), BLOCK_SIZE):
        rows = slice(start, start + BLOCK_SIZE)
        high_distances = compute_distances(x_high, high_norms, rows)
        residuals = compute_distances(x_low, low_norms, rows)
        residuals -= high_distances
        residual_sum += np.einsum("ij,ij->i", residuals, residuals).sum(dtype=float)
        distance_sum += np.einsum("ij,ij->i", high_distances, high_distances).sum(dtype=float)
    return residual_sum / distance_sum


def compute_soft_error(
    feat_a: np.ndarray, feat_b: np.ndarray, dist_a: np.ndarray, corr_a: np.ndarray, corr_b: np.ndarray
) -> float:
    """Return the soft geodesic error of cosine features at a temperature of 0.07."""
    unit_a = _normalize_rows(feat_a)
    unit_b = _normalize_rows(feat_b[corr_b]) / np.float32(0.07)
    total = 0.0
    for start in range(0, len(corr_a), BLOCK_SIZE):
        rows = slice(start, start + BLOCK_SIZE)
        weights = unit_b[rows] @ unit_a.T
        np.exp(weights, out=weights)
        expected_distances = np.einsum("ij,ij->i", weights, dist_a[corr_a[rows]]) / weights.sum(1)
        total += expected_distances.sum(dtype=float)
    return total / len(corr_a) / dist_a.max()


def search_with_faiss(references: np.ndarray, queries: np.ndarray, k: int) -> np.ndarray:
    """Return the rows that faiss's flat index finds."""
    import faiss

    index = faiss.IndexFlatL2(references.shape[1])
    index.add(references)
    return index.search(queries, k)[1]


def _normalize_rows(points: np.ndarray) -> np.ndarray:
    return points / np.sqrt(np.einsum("ij,ij->i", points, points))[:, None]


def _iterate_blocks(queries: np.ndarray, references: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield each block's row indices, and its squared distances minus each query's squared norm."""
    squared_norms = np.einsum("ij,ij->i", references, references)
    for start in range(0, len(queries), BLOCK_SIZE):
        distances = (-2 * queries[start : start + BLOCK_SIZE]) @ references.T
        distances += squared_norms
        yield np.arange(start, start + len(distances)), distances


def _iterate_blocks_without_self(points: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for rows, distances in _iterate_blocks(points, points):
        distances[rows - rows[0], rows] = np.inf
        yield rows, distances
