"""Matching the rows of several files by their names."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from torch_corrmetrics.io.errors import format_names


@dataclass
class SampleFile:
    """One input of a command, with one row per sample."""

    argument: str  # as typed
    values: Any  # a NumPy array or a SciPy CSR array
    row_names: list[Any]  # a pandas index of text for each column that names the rows
    description: str  # of the columns, for the report
    column_names: Sequence[str] = ()
    is_distance_matrix: bool = False


def align_rows(files: Sequence[SampleFile]) -> str:
    """Reorder the values of all files to the row order of the first, and describe how the rows were matched."""
    first_file = files[0]
    for file in files[1:]:
        _check_row_counts(first_file, file)
    named_files = [file for file in files if file.row_names]
    if not named_files:
        return "in the files' order"
    reference = named_files[0]
    if reference is not first_file:
        _check_not_shuffled(reference, first_file)
    if len(named_files) == 1:
        return f"in the files' order; only {reference.argument} names its rows"
    for file in named_files[1:]:
        permutation = _find_permutation(reference, file)
        if permutation is None:
            continue
        if reference is not first_file:
            raise ValueError(
                f"{reference.argument} and {file.argument} list their rows in different orders, and "
                f"{first_file.argument} has no row names to determine its order. Save them in the same order."
            )
        file.values = file.values[permutation]
        if file.is_distance_matrix:
            file.values = file.values[:, permutation]
    unnamed_arguments = [file.argument for file in files if not file.row_names]
    if unnamed_arguments:
        return f"matched by name; {format_names(unnamed_arguments)} in the file's order"
    return "matched by name"


def _check_row_counts(first_file: SampleFile, file: SampleFile) -> None:
    first_row_count, *first_width = first_file.values.shape  # labels have no width
    row_count, *width = file.values.shape
    if first_row_count == row_count:
        return
    hint = ""
    if first_width == [row_count] or width == [first_row_count] or first_width == width > [first_row_count]:
        hint = "The samples seem to be in columns: transpose them, as --transpose does for an embedding's HIGH."
    elif abs(first_row_count - row_count) == 1:
        hint = "A header may have been read as a row, or a row as a header: give each table a header of names."
    raise ValueError(
        f"The files need one row per sample, but {first_file.argument} has {first_row_count} rows and "
        f"{file.argument} has {row_count}. {hint}"
    )


def _check_not_shuffled(file: SampleFile, first_file: SampleFile) -> None:
    """Permuted row numbers are ambiguous: either this file alone was sorted, or the data were shuffled beforehand."""
    names = file.row_names[0]
    if str(names[0]).isdigit() and names.isin(np.arange(len(names) + 1).astype(str)).all():
        raise ValueError(
            f"The row numbers of {file.argument} are out of order, and {first_file.argument} has no row names. If only "
            "that file was sorted or shuffled, restore its order; if both are in one order, pass --match-rows position."
        )


def _find_permutation(reference: SampleFile, file: SampleFile) -> np.ndarray | None:
    """Return the row of `file` for each row of `reference`, or None if their orders are equal."""
    candidates = list(product(reference.row_names, file.row_names))
    for reference_names, names in candidates:
        if reference_names.is_unique and names.is_unique:
            permutation = names.get_indexer(reference_names)
            if permutation.min() >= 0:
                return None if names.equals(reference_names) else permutation
    if any(names.equals(reference_names) for reference_names, names in candidates):
        return None
    for reference_names, names in candidates:
        if reference_names.isin(names).all():
            repeated_name = reference_names[reference_names.duplicated()][0]
            raise ValueError(
                f"{reference.argument} and {file.argument} list their rows in different orders, but cannot be matched "
                f"because the name {repeated_name!r} repeats. Make the names unique, or save both in the same order."
            )
    reference_names, names = candidates[0]
    absent_names = reference_names[~reference_names.isin(names)]
    raise ValueError(
        f"{reference.argument} and {file.argument} both name their rows, but {len(absent_names):,} names of the first, "
        f"such as {absent_names[0]!r}, are not in the second, which begins with {names[0]!r}. If the rows are in the "
        "same order, pass --match-rows position."
    )
