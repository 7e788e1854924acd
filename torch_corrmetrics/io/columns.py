"""Selection of a data frame's data columns, and of the columns that may name its rows."""

import re
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from torch_corrmetrics.io.errors import format_names

type Content = Literal["samples", "labels", "indices", "values"]

# The placeholders of pandas, R's readr and pyarrow for a column without a name.
UNNAMED_HEADING = re.compile(r"|Unnamed: [\d.]+|\.\.\.\d+|__index_level_\d+__")
ID_HEADING = re.compile(r"(?i)(.*[_. ])?(id|idx|index)|row([_. ]?names?)?")
# The first word ends at a non-letter or at a camel-case boundary.
TIME_HEADING = re.compile(r"[\W_]*(?i:timestamp|time|frame|step)(?:(?![A-Za-z])|(?<=[a-z])(?=[A-Z]))")
PLAIN_NUMBER_CELL = r"(?i)[+-]?\d*\.?\d+(e[+-]?\d+)?"
NUMBER_LIKE_CELL = (
    r"(?is)\W*\d[\d.,;'\s]*(e[+-]?\d+)?\W*"  # 1,234 or 12%
    r"|-?\d+[.,]\d+ ?\w{1,3}"  # 1.5 mm
    r"|[\w.]*[(\[] *-?\d+\.\d.*[)\]]"  # tensor(1.5) or [1.5 2.5]
)
MIN_ROWS_FOR_METADATA_CHECK = 8
STEP_TOLERANCE = 0.01


class ReadOptions(NamedTuple):
    """How the columns of a table are interpreted.

    Attributes:
        content: `"samples"` are coordinates, in which a column that may be an id or a time is an error. `"indices"`
            are checked only for a leading id column, and `"values"` (features, distances) only for one whose heading
            says so. `"labels"` may be text.
        with_row_names: also read the row names, in formats that store them separately.
        is_excluded: takes a column, and returns whether it is another input, such as the labels. Such a column is
            left out unless it is selected by name.
    """

    content: Content = "samples"
    with_row_names: bool = True
    is_excluded: Callable[[Any], bool] | None = None


class FileRows(NamedTuple):
    """The content of a file that has one row per sample."""

    values: Any  # a NumPy array or a SciPy sparse array
    row_name_columns: Sequence[Any] = ()  # the candidates for row names
    column_names: Sequence[str] = ()  # of the columns in `values`
    omitted_columns: Sequence[str] = ()


def select_data_columns(frame: Any, selection: str | None, selection_prefix: str, options: ReadOptions) -> FileRows:
    """Return the selected columns; by default, all numeric columns that have a name.

    Args:
        frame: a pandas data frame with text headings.
        selection: column names and ranges, as `parse_selection` takes them.
        selection_prefix: what precedes a selection on the command line, such as "cells.csv:", for error messages.
        options: how to interpret the columns.
    """
    if frame.empty:
        raise ValueError("the file contains no data rows")
    non_numeric_names = {
        name for name, dtype in zip(frame.columns, frame.dtypes, strict=True) if dtype.kind not in "biuf"
    }
    if selection is None:
        names = [name for name in frame.columns if not UNNAMED_HEADING.fullmatch(name)]
    else:
        names = parse_selection(selection, list(frame.columns))
    if options.content == "labels":
        # A text column of distinct values contains row names.
        repeating_names = [name for name in names if name not in non_numeric_names or not frame[name].is_unique]
        names = repeating_names or names or [frame.columns[-1]]
    else:
        explicit_names = [] if selection is None else [selection, *selection.split(",")]
        names = _select_numeric_columns(frame, names, non_numeric_names, explicit_names, options.is_excluded)
    if not names:
        raise ValueError(f"it has no numeric column, only {format_names(frame.columns)}")

    data = frame if names == list(frame.columns) else frame[names]  # indexing would copy
    if selection is None and min(data.shape) > 1 and options.content != "labels":
        _check_ambiguous_columns(data, selection_prefix, options.content)
    other_names = frame.columns.difference(names, sort=False)
    row_name_columns = [frame[name] for name in other_names if name in non_numeric_names]
    row_name_columns.append(frame.index)
    row_name_columns += [frame[name] for name in other_names if is_id_heading(name)]
    values = data.to_numpy() if options.content == "labels" else data.to_numpy(np.float64, na_value=np.nan)
    omitted_columns = [name for name in other_names if not UNNAMED_HEADING.fullmatch(name)]
    return FileRows(values, row_name_columns, names, omitted_columns)


def parse_selection(selection: str, names: list[str]) -> list[str]:
    """Expand a selection of names (`a,b,c`) and inclusive ranges (`a..c`)."""
    selected_names = []
    for item in [selection] if selection in names else selection.split(","):
        bounds = [item] if item in names else item.split("..")
        if not set(bounds) <= set(names) or names.index(bounds[0]) > names.index(bounds[-1]):
            raise ValueError(f"it has no column {item!r}, only {format_names(names)}")
        selected_names += names[names.index(bounds[0]) : names.index(bounds[-1]) + 1]
    return selected_names


def is_id_heading(name: str) -> bool:
    """Whether a heading is empty, or marks its column as an id."""
    return bool(UNNAMED_HEADING.fullmatch(name) or ID_HEADING.fullmatch(name))


def _select_numeric_columns(
    frame: Any,
    names: list[str],
    non_numeric_names: set[str],
    explicit_names: list[str],
    is_excluded: Callable[[Any], bool] | None,
) -> list[str]:
    if is_excluded is not None:
        remaining_names = [name for name in names if name in explicit_names or not is_excluded(frame[name])]
        if not non_numeric_names.issuperset(remaining_names):
            names = remaining_names
    for name in names:
        if name in non_numeric_names:
            _check_malformed_numbers(frame[name])
            if name in explicit_names:
                raise ValueError(f"its column {name} contains text, not numbers")
    return [name for name in names if name not in non_numeric_names]


def _check_malformed_numbers(column: Any) -> None:
    """Raise if a text column, which would be left out, contains numbers with a typo or in another notation."""
    cells = column.dropna().astype(str)
    is_number_like = cells.str.fullmatch(NUMBER_LIKE_CELL)
    if not is_number_like.any() or column.dtype == "category":
        return
    is_plain_number = cells.str.fullmatch(PLAIN_NUMBER_CELL)
    suspects = [*cells[~is_number_like], *cells[~is_plain_number], *cells]  # the most likely first
    row_number = column.astype(str).tolist().index(suspects[0]) + 1
    raise ValueError(
        f"row {row_number} of column {column.name} contains {suspects[0][:40]!r}, which is not a plain number. "
        "Save numbers with decimal points and no thousands separators, or select columns as FILE:a,b,c"
    )


def _check_ambiguous_columns(data: Any, selection_prefix: str, content: Content) -> None:
    """Raise if a numeric column may be metadata, with the selections that omit it and that keep it."""
    names = list(data.columns)
    reasons = _find_metadata_columns(data, content)
    if not reasons:
        return
    name, reason = next(iter(reasons.items()))
    message = f"its column {name} {reason}, so it may be metadata rather than data. "
    complete_selection = selection_prefix + _format_selection(names, set())
    if len(reasons) == len(names):
        raise ValueError(f"{message}Select the data columns, or pass {complete_selection} to keep all")
    raise ValueError(
        f"{message}Pass {selection_prefix}{_format_selection(names, set(reasons))} to omit "
        f"{format_names(list(reasons))}, or {complete_selection} to keep all columns"
    )


def _find_metadata_columns(data: Any, content: Content) -> dict[str, str]:
    """Return the columns that may be an id, a time or a flag, each with the reason."""
    names = list(data.columns)
    boolean_names = [name for name, dtype in zip(names, data.dtypes, strict=True) if dtype.kind == "b"]
    if boolean_names:
        return dict.fromkeys(boolean_names, "contains True and False") if len(boolean_names) < len(names) else {}

    reasons = {}
    # The first rows exclude nearly all data columns, so that few columns are scanned in full.
    head = data.head(MIN_ROWS_FOR_METADATA_CHECK).to_numpy(np.float64, na_value=np.nan)
    with np.errstate(invalid="ignore"):
        is_head_fraction = head % 1 > 0
        may_be_id = ~is_head_fraction.any(axis=0) & (np.diff(np.sort(head, axis=0), axis=0) != 0).all(axis=0)
        may_increase = ~(np.diff(head, axis=0) < 0).any(axis=0)
    checks_all_columns = content == "samples" and len(data) >= MIN_ROWS_FOR_METADATA_CHECK
    has_fractions = None
    for index, name in enumerate(names if checks_all_columns else names[:1]):
        if may_be_id[index] and data[name].is_unique and (data[name] % 1 == 0).all():
            if has_fractions is None:
                has_fractions = is_head_fraction.any() or (data.select_dtypes("floating") % 1 > 0).any(axis=None)
            counts_rows = len(data) > 3 and (data[name].diff().iloc[1:] == 1).all()
            if ID_HEADING.fullmatch(name) or (content != "values" and (counts_rows or has_fractions)):
                reasons[name] = "contains distinct integers"
                continue
        if checks_all_columns and TIME_HEADING.match(name):
            reasons[name] = "is named like a time"
        elif checks_all_columns and may_increase[index] and _is_time_axis(data[name]):
            reasons[name] = "increases like a time"
    return reasons


def _is_time_axis(column: Any) -> bool:
    """Whether a column increases in equal steps, or is named t and increases. Missing values are skipped."""
    values = column.to_numpy(np.float64, na_value=np.nan)
    rows = np.flatnonzero(np.isfinite(values))
    steps = np.diff(values[rows]) / np.diff(rows)
    if len(steps) < 2 or steps.min() < 0 or steps.max() == 0:
        return False
    median_step = np.median(steps)
    return column.name in ("t", "T") or bool(np.abs(steps - median_step).max() <= STEP_TOLERANCE * median_step)


def _format_selection(names: list[str], omitted_names: set[str]) -> str:
    """Return the selection of all but `omitted_names`, with a range for each run of more than four columns."""
    runs: list[list[str]] = [[]]
    for name in names:
        if name in omitted_names:
            runs.append([])
        else:
            runs[-1].append(name)
    return ",".join(",".join(run) if len(run) <= 4 else f"{run[0]}..{run[-1]}" for run in runs if run)
