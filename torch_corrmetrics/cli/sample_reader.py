"""Reading and validating the files that have one row per sample."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse

from torch_corrmetrics._extras import import_optional
from torch_corrmetrics._metric.row_names import is_named_index
from torch_corrmetrics.cli.row_alignment import SampleFile
from torch_corrmetrics.io.arrays import read_rows
from torch_corrmetrics.io.columns import FileRows, ReadOptions
from torch_corrmetrics.io.errors import check_memory, format_names, translate_read_errors
from torch_corrmetrics.io.paths import split_file_key

# Relative to the largest entry. Distances from a float32 matrix product are this far from exact.
DISTANCE_MATRIX_TOLERANCE = 2e-3
SYMMETRY_BLOCK_ROWS = 256


class SampleReader:
    """Reads the inputs of one command.

    Args:
        arguments: all inputs, as `FILE` or `FILE:KEY`. Row names are read only if they are in several files.
        match_by_name: read the row names. Otherwise the rows are paired by position.
        allow_nan: accept missing values.
        nan_hint: the advice in the error for a missing value.
    """

    def __init__(
        self, arguments: Sequence[str], match_by_name: bool, allow_nan: bool = False, nan_hint: str = ""
    ) -> None:
        self._allow_nan = allow_nan
        self._nan_hint = nan_hint
        self._with_row_names = match_by_name and len({split_file_key(argument)[0] for argument in arguments}) > 1
        self._excluded_columns: set[tuple[Any, str]] = set()  # the resolved path and the heading
        self._label_columns: dict[str, np.ndarray] = {}  # by heading

    def read_matrix(
        self, argument: str, keep_sparse: bool = False, transpose: bool = False, is_distance_matrix: bool = False
    ) -> SampleFile:
        """Read `[n, d]` finite numbers, without the columns that were already read as labels or as a target."""
        file = split_file_key(argument)[0].resolve()
        options = ReadOptions(
            "values" if is_distance_matrix else "samples",
            self._with_row_names,
            is_excluded=lambda column: (file, column.name) in self._excluded_columns or self._is_label_copy(column),
        )
        rows = read_rows(argument, options)
        values = _reshape_to_matrix(argument, rows.values)
        if transpose:
            values = values.T.tocsr() if scipy.sparse.issparse(values) else values.T
            rows = FileRows(values, [rows.column_names] if rows.column_names else [])
        if scipy.sparse.issparse(values) and not keep_sparse:
            with translate_read_errors(argument):
                check_memory(math.prod(values.shape) * values.dtype.itemsize)
                values = values.toarray()
        self._check_finite(argument, values, rows.column_names)
        if is_distance_matrix:
            values = _align_distance_columns(argument, values, rows)
        description = "a distance matrix" if is_distance_matrix else _describe_columns(values, rows)
        return SampleFile(
            argument, values, self._get_row_names(rows), description, rows.column_names, is_distance_matrix
        )

    def read_target(self, argument: str) -> SampleFile:
        """Read like `read_matrix`, and leave these columns out of later inputs from the same file."""
        target = self.read_matrix(argument)
        self._exclude_columns(argument, target.column_names)
        return target

    def read_labels(self, argument: str, flag: str) -> SampleFile:
        """Read one class per sample, as integer codes, and leave that column out of later inputs."""
        rows = read_rows(argument, ReadOptions("labels", self._with_row_names))
        values = _reshape_to_matrix(argument, rows.values)
        if values.shape[1] != 1 or scipy.sparse.issparse(values):
            file, _ = split_file_key(argument)
            hint = f" Select one as {file}:NAME, among: {format_names(rows.column_names)}." if rows.column_names else ""
            raise ValueError(f"{flag} needs one dense column, but {argument} has {values.shape[1]}.{hint}")
        labels = _normalize_labels(argument, values[:, 0])
        if labels.dtype.kind == "f" and (labels % 1).any():
            raise ValueError(f"{flag} takes classes, but {argument} contains fractions: {labels[labels % 1 != 0][0]}.")
        classes, codes = np.unique(labels, return_inverse=True)
        if len(classes) == len(labels):
            raise ValueError(f"{flag} takes classes, but all {len(labels)} labels in {argument} are distinct.")
        description = f"{len(classes):,} classes"
        if rows.column_names:
            heading = rows.column_names[0]
            description += f" in column {heading}"
            self._exclude_columns(argument, [heading])
            if not heading.isdigit():  # a table without a header has the headings 1, 2, 3
                self._label_columns[heading] = values[:, 0]
        return SampleFile(argument, codes, self._get_row_names(rows), description, rows.column_names)

    def _exclude_columns(self, argument: str, headings: Sequence[str]) -> None:
        file = split_file_key(argument)[0].resolve()
        self._excluded_columns.update((file, heading) for heading in headings)

    def _is_label_copy(self, column: Any) -> bool:
        """Whether a column has the heading and the class sizes of labels that were read from another file."""
        if column.name not in self._label_columns:
            return False
        labels = import_optional("pandas", "cli").Series(self._label_columns[column.name])
        return sorted(column.value_counts()) == sorted(labels.value_counts())

    def _get_row_names(self, rows: FileRows) -> list[Any]:
        if not (self._with_row_names and rows.row_name_columns):
            return []
        indexes = map(import_optional("pandas", "cli").Index, rows.row_name_columns)
        return [index.astype(str) for index in indexes if is_named_index(index)]

    def _check_finite(self, argument: str, values: Any, column_names: Sequence[str]) -> None:
        position = _find_non_finite(values, self._allow_nan)
        if position is None:
            return
        row, column = position
        location = f"row {row + 1}, column {column_names[column] if column_names else column + 1}"
        if np.isinf(values[row, column]):
            raise ValueError(f"{argument} has an infinite value in {location}.")
        raise ValueError(f"{argument} has a missing value or NaN in {location}. {self._nan_hint}")


def is_distance_matrix(values: Any) -> bool:
    """Whether a dense or sparse matrix is square, non-negative and symmetric, with a zero diagonal."""
    row_count, column_count = values.shape
    if row_count != column_count or row_count < 2:
        return False
    tolerance = DISTANCE_MATRIX_TOLERANCE * float(values.max())
    if tolerance <= 0 or float(values.min()) < -tolerance or float(values.diagonal().max()) > tolerance:
        return False
    if scipy.sparse.issparse(values):
        matrix = values.astype(np.float64)
        return bool(abs(matrix - matrix.T).max() <= tolerance)
    blocks = (slice(start, start + SYMMETRY_BLOCK_ROWS) for start in range(0, row_count, SYMMETRY_BLOCK_ROWS))
    return all(np.abs(values[rows].astype(np.float64) - values[:, rows].T).max() <= tolerance for rows in blocks)


def _align_distance_columns(argument: str, values: Any, rows: FileRows) -> Any:
    """Check that the matrix is square. If its headings are the row names, put its columns in the order of the rows."""
    if values.shape[0] != values.shape[1]:
        raise ValueError(f"A precomputed distance matrix must be square, but {argument} is {list(values.shape)}.")
    column_indices = {name: index for index, name in enumerate(rows.column_names)}
    for names in rows.row_name_columns:
        row_names = [str(name) for name in names]
        if row_names != list(column_indices) and set(row_names) == column_indices.keys():
            return values[:, [column_indices[name] for name in row_names]]
    return values


def _reshape_to_matrix(argument: str, array: Any) -> Any:
    if not array.ndim or 0 in array.shape:
        raise ValueError(f"{argument} must have one row per sample, but has the shape {list(array.shape)}.")
    entry_count = math.prod(array.shape)
    row_count = entry_count if entry_count == array.shape[-1] else array.shape[0]  # MATLAB stores a vector as one row
    matrix = array.reshape((row_count, entry_count // row_count))
    return matrix.tocsr() if scipy.sparse.issparse(matrix) else matrix


def _normalize_labels(argument: str, labels: Any) -> np.ndarray:
    """Return numbers, or text with normalized whitespace. Raises for a missing label."""
    if labels.dtype.kind in "biuf":
        is_missing = np.isnan(labels)
    else:
        if isinstance(labels[0], np.ndarray):  # a MATLAB cell array
            labels = [" ".join(map(str, cell.flat)) for cell in labels]
        codes, distinct_labels = import_optional("pandas", "cli").Series(labels).factorize()
        texts = [" ".join(str(label).split()) for label in distinct_labels]
        labels = np.array([*texts, ""])[codes]  # the code of a missing value is −1
        is_missing = labels == ""
    if is_missing.any():
        raise ValueError(f"{argument} has no label in row {is_missing.argmax() + 1}. Give such rows a class.")
    return labels


def _find_non_finite(values: Any, allow_nan: bool) -> tuple[int, int] | None:
    """Return the row and column of the first value that is infinite, or is NaN unless `allow_nan`."""
    stored_values = values.data if scipy.sparse.issparse(values) else values
    with np.errstate(all="ignore"):
        if stored_values.dtype.kind != "f" or np.isfinite(stored_values.sum()):  # the sum needs no mask
            return None
    is_invalid = np.isinf(stored_values) if allow_nan else ~np.isfinite(stored_values)
    if not is_invalid.any():
        return None
    offset = int(is_invalid.argmax())
    if scipy.sparse.issparse(values):
        return int(np.searchsorted(values.indptr, offset, "right")) - 1, int(values.indices[offset])
    return divmod(offset, values.shape[1])


def _describe_columns(values: Any, rows: FileRows) -> str:
    description = "1 column" if values.shape[1] == 1 else f"{values.shape[1]:,} columns"
    if scipy.sparse.issparse(values):
        description += " (sparse)"
    if rows.column_names:
        omitted = f"; not {format_names(rows.omitted_columns)}" if rows.omitted_columns else ""
        description += f" ({format_names(rows.column_names)}{omitted})"
    return description
