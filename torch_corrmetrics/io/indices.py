"""Index files (maps and ground truth), and detection of whether they are 0-based or 1-based."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from torch_corrmetrics._metric.inputs import validate_integer
from torch_corrmetrics.io.arrays import read_rows
from torch_corrmetrics.io.columns import ID_HEADING, UNNAMED_HEADING, ReadOptions, is_id_heading, parse_selection
from torch_corrmetrics.io.errors import translate_read_errors
from torch_corrmetrics.io.paths import ARRAY_FORMATS, PathLike, get_format, split_file_key
from torch_corrmetrics.io.text import MISSING_VALUES, is_text_cell, read_text, split_rows

type Column = tuple[str, Sequence[str]]  # the heading and the cells

BARYCENTRIC_COLUMN_COUNT = 4  # a face index and three weights
PANDAS_HEADER_HINT = "Its first line may be the header that pandas writes: if so remove it, or else put a name above it"


def load_indices(
    path: PathLike, base: Literal["auto", 0, 1] = "auto", n_vertices: int | tuple[int, int] | None = None
) -> Tensor:
    """Read a map or ground truth as 0-based int64 indices, with −1 for "unmatched".

    A wrong base gives plausible but wrong scores, so `"auto"` requires conclusive evidence: a 0 implies 0-based, and
    the value `n_vertices` implies 1-based. With neither or both it raises. A 0 that is over twice as frequent as any
    other value is not evidence, because 1-based files use it for "unmatched". Nor is a 0 on the first line of a CSV
    file, which pandas writes as a header.

    Args:
        path: a `.npy`, `.npz`, `.mat` or `.pt` file (`file.mat:key` selects a variable), or text such as `.vts`,
            `.map`, `.txt` or `.csv`, with one column or one row; or with two columns, of landmarks. `file.txt:2`
            selects a column.
        base: 0, 1 or `"auto"`. With 1, both 0 and −1 mean "unmatched". NaN always does.
        n_vertices: the vertex count of the shape that the indices refer to. If given, their range is checked.
            For two columns, one count for each.

    Returns:
        The `[n]` indices, or `[n, 2]` from two columns.

    Example:
        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     _ = pathlib.Path(directory, "truth.vts").write_text("3\\n1\\n2\\n")
        ...     load_indices(f"{directory}/truth.vts", n_vertices=3)
        tensor([2, 0, 1])
    """
    if isinstance(base, bool) or base not in ("auto", 0, 1):
        raise ValueError(f"`base` must be 'auto', 0 or 1, but got {base!r}.")
    array = read_indices(path)
    raw_columns = list(array.T) if has_two_columns(array) else [array]
    raw_counts = n_vertices if isinstance(n_vertices, tuple | list) else [n_vertices] * len(raw_columns)
    vertex_counts = [None if count is None else validate_integer("n_vertices", count) for count in raw_counts]
    has_ambiguous_zero = base == "auto" and may_have_pandas_header(path)
    with translate_read_errors(path):
        columns = [convert_to_integers(column) for column in raw_columns]
        if len(vertex_counts) != len(columns):
            raise ValueError(f"`n_vertices` has {len(vertex_counts)} counts, but the file has {len(columns)} columns")
        index_base = _require_base(columns, vertex_counts, has_ambiguous_zero) if base == "auto" else int(base)
        indices = [
            convert_to_zero_based(column, index_base, vertex_count)
            for column, vertex_count in zip(columns, vertex_counts, strict=True)
        ]
    return torch.stack(indices, 1) if len(indices) == 2 else indices[0]


def read_indices(path: PathLike) -> Any:
    """Return the numbers of an index file as they are stored, without its header and row names."""
    file, key = split_file_key(path)
    if get_format(file) in ARRAY_FORMATS:
        return read_rows(path, ReadOptions("indices", with_row_names=False)).values
    with translate_read_errors(file):
        return _read_index_text(file, key)


def has_two_columns(array: Any) -> bool:
    """Whether the array contains landmarks on A and on B. A single row of two values is a map."""
    return array.ndim == 2 and array.shape[1] == 2 and array.shape[0] > 1


def may_have_pandas_header(path: PathLike) -> bool:
    """Whether the file is a CSV whose first line is 0, which is also pandas' header for an unnamed column."""
    file, _ = split_file_key(path)
    if get_format(file) not in (".csv", ".tsv"):
        return False
    text, _ = read_text(file)
    return text.partition(b"\n")[0].strip(b' "') == b"0"


def convert_to_integers(array: Any) -> np.ndarray:
    """Return one row or column of indices as int64, in the file's base. NaN means unmatched, and becomes −1."""
    if not isinstance(array, np.ndarray):
        raise ValueError("expected one column or one row of indices, but got a sparse matrix")
    if not array.size or array.size != max(array.shape, default=1):
        raise ValueError(f"expected one column or one row of indices, but got the shape {list(array.shape)}")
    if array.dtype in (np.bool_, np.float16):
        raise ValueError(f"its dtype {array.dtype} cannot represent every index")
    values = array.ravel()
    if values.dtype.kind == "f":
        values = np.where(np.isnan(values), -1, values)
    with np.errstate(invalid="ignore"):
        indices = values.astype(np.int64)
    is_invalid = (indices != values) | (indices < -1)
    if is_invalid.any():
        position = is_invalid.argmax()
        raise ValueError(f"entry {position + 1} is {values[position]}, but must be an integer of at least −1")
    return indices


def convert_to_zero_based(
    indices: np.ndarray, base: int, count: int | None, base_option: str = "base=1", unit: str = "vertices"
) -> Tensor:
    """Subtract `base`, or raise if an index is out of range.

    Args:
        indices: as `convert_to_integers` returns them.
        base: 0 or 1.
        count: the number of elements that the indices refer to, if it is known.
        base_option: how the user sets the base to 1, for the error message.
        unit: what the indices refer to, for the error message.
    """
    max_index = indices.max()
    if count is not None and max_index >= count + base:
        hint = f" It looks 1-based: pass {base_option}" if max_index == count else ""
        raise ValueError(f"it contains the index {max_index}, but the shape has {count} {unit}.{hint}")
    return torch.from_numpy(np.maximum(indices - base, -1))


def infer_index_base(indices: np.ndarray, count: int | None, has_ambiguous_zero: bool = False) -> int | None:
    """Return the base that the indices imply, or None if there is evidence for neither base or for both.

    Args:
        indices: as `convert_to_integers` returns them.
        count: the number of elements that the indices refer to, if it is known.
        has_ambiguous_zero: the first entry is a 0 that may be a header.
    """
    is_zero_based = _implies_zero_based(indices)
    is_one_based = count is not None and count in indices
    if is_zero_based == is_one_based:
        return None
    if is_zero_based and has_ambiguous_zero and indices[1:].all():
        return None
    return 1 if is_one_based else 0


def _implies_zero_based(indices: np.ndarray) -> bool:
    """Whether 0 occurs, but not so often that it may mean "unmatched"."""
    zero_count = int(np.count_nonzero(indices == 0))
    if zero_count <= 2:
        return zero_count > 0
    _, frequencies = np.unique(indices[indices > 0], return_counts=True)
    return zero_count <= 2 * int(frequencies.max(initial=1))


def _require_base(columns: list[np.ndarray], vertex_counts: list[int | None], has_ambiguous_zero: bool) -> int:
    """Return the one base that the columns imply, or raise."""
    bases = {
        infer_index_base(column, vertex_count, has_ambiguous_zero)
        for column, vertex_count in zip(columns, vertex_counts, strict=True)
    }
    bases.discard(None)
    if len(bases) == 1:
        return 1 if 1 in bases else 0
    cause = (
        "its columns disagree" if bases else _explain_ambiguous_base(columns[0], vertex_counts[0], has_ambiguous_zero)
    )
    raise ValueError(f"it may be 0-based or 1-based: {cause}. Pass base=0 or base=1")


def _explain_ambiguous_base(indices: np.ndarray, vertex_count: int | None, has_ambiguous_zero: bool) -> str:
    if has_ambiguous_zero and indices[1:].all():
        return f"its only 0 is the first entry. {PANDAS_HEADER_HINT}"
    if _implies_zero_based(indices):
        return f"it contains both 0 and {vertex_count}, the vertex count"
    zero_count = np.count_nonzero(indices == 0)
    zero_cause = f"its {zero_count} zeros may mean 'unmatched'" if zero_count else "it contains no 0"
    count_cause = "`n_vertices` is not given" if vertex_count is None else f"it does not contain {vertex_count}"
    return f"{zero_cause}, and {count_cause}"


def _read_index_text(file: Path, selection: str | None) -> np.ndarray:
    """Parse a text file without pandas, which is not a dependency of the core package."""
    text, _ = read_text(file)
    if selection is None and not text.translate(None, b"0123456789+-.e\n") and b"\n\n" not in text:
        with suppress(ValueError):  # the fast path for one plain column: a dataset has thousands of such files
            return np.array(text.decode().split(), np.float64)
    rows, _ = split_rows(text)
    first_row = rows[0]
    column_count = len(rows[-1])
    has_header = is_text_cell(first_row[-1]) or (bool(first_row[-1]) and is_id_heading(first_row[0]))
    if has_header:
        names = [""] * (column_count - len(first_row)) + first_row  # R omits the cell above the row names
        rows = rows[1:]
    elif len(rows) > 1 and first_row == ["0", "1"] and get_format(file) == ".csv" and rows[1][0] != "1":
        raise ValueError(PANDAS_HEADER_HINT)
    else:
        names = [str(index + 1) for index in range(column_count)]
    if not rows:
        raise ValueError("the file contains no data rows")
    if set(map(len, rows)) != {len(names)}:
        raise ValueError(f"its rows do not all have {len(names)} fields")

    columns: list[Column] = [column for column in zip(names, zip(*rows, strict=True), strict=True) if any(column[1])]
    is_barycentric = not has_header and len(columns) == BARYCENTRIC_COLUMN_COUNT
    if selection is not None:
        cells_by_name = dict(columns)
        columns = [(name, cells_by_name.get(name, ())) for name in parse_selection(selection, names)]
    elif len(columns) > 1 and len(rows) > 1 and not is_barycentric:
        columns = _drop_row_names(columns, file)
    return np.array([_parse_numbers(cells) for _, cells in columns]).T


def _drop_row_names(columns: list[Column], file: Path) -> list[Column]:
    """Drop the first column if it has no name, contains text, or counts the rows."""
    name, cells = columns[0]
    counts_rows = any(all(cell == str(number) for number, cell in enumerate(cells, start)) for start in (0, 1))
    if counts_rows or UNNAMED_HEADING.fullmatch(name) or all(map(is_text_cell, cells)):
        return columns[1:]
    if ID_HEADING.fullmatch(name):
        raise ValueError(f"its column {name} may name the rows or be data. Select one, as in {file}:{columns[1][0]}")
    return columns


def _parse_numbers(cells: Sequence[str]) -> np.ndarray:
    with suppress(ValueError):
        return np.array(cells, np.float64)
    numbers = np.full(len(cells), np.nan)
    for row_index, cell in enumerate(cells):
        if cell.strip() in MISSING_VALUES:
            continue
        try:
            numbers[row_index] = float(cell)
        except ValueError:
            raise ValueError(f"row {row_index + 1} contains {cell[:40]!r}, which is not a number") from None
    return numbers
