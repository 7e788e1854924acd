"""Detects, from a sample of its rows, a distance matrix in which 0 or inf stands for missing entries."""

import math

import torch
from torch import Tensor

_SAMPLED_ROW_COUNT = 16


def check_complete(name: str, matrices: Tensor, is_finite: bool = False) -> None:
    """Raise if a matrix holds only one triangle, or only a neighbor graph. Waits for the device.

    Duplicate points, separate components, rounding and mild asymmetry are accepted.

    Args:
        name: the argument, for the error message.
        matrices: `[n, n]`, dense or sparse, or a dense `[batch, n, n]`.
        is_finite: whether they are known to hold no inf.
    """
    step = max(matrices.shape[-1] // _SAMPLED_ROW_COUNT, 1)
    if matrices.layout != torch.strided:
        _check_sampled_rows(name, matrices.to_sparse_coo(), step)
        return
    sample = matrices[..., ::step, ::step]
    finite_sample = sample if is_finite else sample.nan_to_num(posinf=0)
    off_diagonal_count = math.prod(sample.shape[:-1]) * (sample.shape[-1] - 1)
    if int(finite_sample.count_nonzero()) < off_diagonal_count:
        for matrix in matrices.unsqueeze(0) if matrices.ndim == 2 else matrices:
            _check_sampled_rows(name, matrix, step)


def _check_sampled_rows(name: str, matrix: Tensor, step: int) -> None:
    def select_rows(indices: Tensor) -> Tensor:
        return matrix.index_select(0, indices.to(matrix.device)).to_dense().cpu().double()

    rows = select_rows(torch.arange(0, len(matrix), step))
    is_infinite = rows.isinf()
    finite_rows = rows.nan_to_num(posinf=0)

    # Points at distance 0 are duplicates, so their rows must be similar.
    row_maxima = finite_rows.amax(1)
    row_differences = torch.cdist(finite_rows, finite_rows, p=torch.inf)
    is_dissimilar = row_differences > 0.5 * torch.maximum(row_maxima, row_maxima.unsqueeze(1))
    is_missing = (rows[:, ::step] == 0) & is_dissimilar
    if is_missing.sum() > 0.02 * is_missing.numel():
        raise _create_incomplete_error(name, is_missing, "0")

    # Points at a finite distance are in one component, so their rows must be infinite in the same columns.
    if step > 1 and is_infinite.any():
        is_inconsistent = select_rows(finite_rows.argmax(1)).isinf() != is_infinite
        if is_inconsistent[row_maxima > 0].sum() > 0.25 * (~is_infinite).sum():
            raise _create_incomplete_error(name, is_infinite[:, ::step], "inf")


def _create_incomplete_error(name: str, is_missing: Tensor, fill_value: str) -> ValueError:
    if is_missing.triu(1).any() and is_missing.tril(-1).any():
        return ValueError(
            f"`{name}` must hold the distances between all points, but has {fill_value} for many pairs, as a neighbour "
            "graph or a padded matrix does. Pass the full matrix (of a graph, its shortest paths), or the points."
        )
    function_name = "maximum" if fill_value == "0" else "minimum"
    return ValueError(
        f"`{name}` must hold the distances between all points, but is half a matrix: one triangle is {fill_value}. "
        f"Pass `{function_name}({name}, {name}.T)`."
    )
