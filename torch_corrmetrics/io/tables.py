"""Text tables. This module detects the separator, the header and the decimal mark; pandas parses the values."""

import io
import re
import warnings
from itertools import chain, islice
from pathlib import Path
from typing import Any

from torch_corrmetrics._extras import import_optional
from torch_corrmetrics.io.errors import check_memory, fits_in_memory
from torch_corrmetrics.io.text import MISSING_VALUES, is_text_cell, read_head_if_plain, read_text, split_rows

type Rows = list[list[str]]

SAMPLE_SIZE = 200  # the number of lines, and of columns, from which the dialect is detected
MIN_STREAMED_BYTES = 2**22
BYTES_PER_VALUE = 16  # the data frame, and the array that is made from it
FRACTION = re.compile(r"[+-]?\d*[.,]\d+(e[+-]?\d+)?", re.IGNORECASE)
THOUSANDS_OR_FRACTION = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")


def read_table(path: Path, is_labels: bool = False) -> Any:
    """Return a data frame whose columns are named by the header, or else 1, 2, 3, ...

    Args:
        path: the text file, optionally compressed.
        is_labels: the cells may be text that contains spaces.
    """
    pandas = import_optional("pandas", "cli")
    head = None if is_labels else _read_head_if_streamable(path)
    text, skipped_line_count = read_text(path) if head is None else (head, 0)
    if is_labels:
        last_line = text.rstrip().rpartition(b"\n")[2].decode()
        may_contain_spaces = not text.startswith(b'"') and is_text_cell(last_line)
        rows, separator = split_rows(text, None, "\t;," if may_contain_spaces else "\t;, ")
    else:
        rows, separator = split_rows(text, SAMPLE_SIZE)
    has_header = _has_header(rows, separator, is_labels)
    if has_header:
        _check_header(rows, separator, text)
    elif separator == "," and _may_be_decimal_commas(rows):
        raise ValueError(
            f"{','.join(rows[0])!r} may be two numbers, or one with a comma in it. "
            "For two, add a header such as x,y; for one, save it with a decimal point and no thousands separator"
        )
    max_value_count = len(text) // 2  # a value and its separator take at least two bytes
    if not fits_in_memory(BYTES_PER_VALUE * max_value_count):  # counting the lines takes a quarter of the parse time
        check_memory(BYTES_PER_VALUE * min(text.count(b"\n") * len(rows[-1]), max_value_count))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", pandas.errors.DtypeWarning)  # `select_data_columns` reports a mixed column
        frame = pandas.read_csv(
            # The blank lines give pandas' errors the file's line numbers.
            io.BytesIO(b"\n" * skipped_line_count + text) if head is None else path,
            compression=None,
            sep=r"\s+" if separator == " " else separator,
            header=0 if has_header else None,
            decimal=_detect_decimal_mark(rows[1:] if has_header else rows, separator),
            na_values=MISSING_VALUES,
            keep_default_na=False,
            skipinitialspace=True,
        )
    if not has_header:
        # An entirely empty column, such as a spreadsheet's margin, stays unnamed.
        frame.columns = [
            str(index + 1) if cell or frame[index].notna().any() else "" for index, cell in enumerate(rows[0])
        ]
    return frame


def _read_head_if_streamable(path: Path) -> bytes | None:
    """Return the first lines of a large file that pandas can read directly, which avoids a copy of its text."""
    byte_count = path.stat().st_size
    if byte_count < MIN_STREAMED_BYTES or not fits_in_memory(BYTES_PER_VALUE * byte_count // 2):
        return None
    head = read_head_if_plain(path, SAMPLE_SIZE)
    if head is None or len(split_rows(head)[0][-1]) == 1:  # a single column must be searched for blank lines
        return None
    return head


def _has_header(rows: Rows, separator: str, is_labels: bool) -> bool:
    first_row = rows[0]
    last_row = rows[-1]
    if is_labels and any(is_text_cell(row[-1]) for row in rows):  # a label recurs, and a header does not
        return all(row[-1] != first_row[-1] for row in rows[1:])
    if not first_row[0] and (is_text_cell(last_row[0]) or last_row[0].isdigit()):  # an empty cell above row names
        return True
    # Compare from the right, because R omits the cell above the row names.
    aligned_cells = zip(reversed(first_row), reversed(last_row), strict=False)
    if any(is_text_cell(name) and not is_text_cell(cell) for name, cell in aligned_cells):
        return not any(map(FRACTION.fullmatch, first_row))  # a row with fractions is data, even with a typo
    return _has_default_pandas_header(rows, separator)


def _has_default_pandas_header(rows: Rows, separator: str) -> bool:
    """Whether the first row is 0, 1, 2, ..., which pandas writes for unnamed columns. Raises if it may be data."""
    numbers = [cell for cell in rows[0] if not is_text_cell(cell)]
    if numbers != [str(index) for index in range(len(numbers))]:
        return False
    if len(rows) == 1 or (separator == " " and len(numbers) > 1):
        return False
    has_integers = any(re.fullmatch(r"-?\d+", row[-1]) for row in rows[1:])
    if len(numbers) == 1 and has_integers:
        return False
    if len(numbers) > 4 or (len(numbers) != 1 and not has_integers):
        return True
    raise ValueError(
        f"its first row, {separator.join(rows[0])!r}, may be data or the header that pandas writes. "
        "Remove it if it is a header; if it is data, put a header with names above it"
    )


def _check_header(rows: Rows, separator: str, text: bytes) -> None:
    """Raise if the first row is a title, under which pandas would read data columns as row names."""
    header = rows[0]
    field_count = len(rows[1]) if len(rows) > 1 else len(header)
    omits_index_name = len(header) == field_count - 1 and _has_row_names(rows[1:], separator, text)
    if len(header) != field_count and not omits_index_name:
        raise ValueError(f"its header has {len(header)} fields, but the next row has {field_count}. Remove any title")
    is_named = [bool(name) for name, cell in zip(header, rows[-1], strict=False) if cell]
    if is_named != sorted(is_named):
        raise ValueError(f"its first row names only some columns: {separator.join(header)[:60]!r}. Remove any title")


def _has_row_names(data_rows: Rows, separator: str, text: bytes) -> bool:
    """Whether the first cell of each row is a name or a row number, as R's `write.table` writes it."""
    if is_text_cell(data_rows[-1][0]):
        return True
    if any(FRACTION.fullmatch(row[0]) for row in data_rows):
        return False
    is_numbered = [row[0] for row in data_rows[:2]] in (["0", "1"], ["1", "2"])
    if separator != ",":
        return is_numbered or text.startswith(b'"')
    is_first_cell_quoted = re.match(rb'.*\n"', text) is not None
    return is_first_cell_quoted or (is_numbered and not _may_be_decimal_commas(data_rows))


def _may_be_decimal_commas(rows: Rows) -> bool:
    """Whether rows such as 20,5 may be single numbers: their decimals have equal length, or no trailing zero."""
    if not all(re.fullmatch(r"-?\d+(,\d+)?", ",".join(row)) for row in rows):
        return False
    decimals = [row[1] for row in rows if len(row) == 2]
    has_equal_lengths = len(set(map(len, decimals))) == 1
    return has_equal_lengths or not any(re.fullmatch(r"\d+0", cell) for cell in decimals)


def _detect_decimal_mark(rows: Rows, separator: str) -> str:
    """Return the decimal mark for pandas.

    Cells with the other mark stay text, and are then reported. So if a point may be a thousands separator, as in
    1.234 below 987, this returns the comma.
    """
    columns = islice(zip(*rows, strict=False), SAMPLE_SIZE)
    cells = list(chain.from_iterable(column for column in columns if any(map(FRACTION.fullmatch, column))))
    for cell in filter(FRACTION.fullmatch, cells):
        if not THOUSANDS_OR_FRACTION.fullmatch(cell):
            return "," if "," in cell else "."
    may_group_thousands = separator == ";" or any(map(str.isdigit, cells))
    has_points = any("." in cell for cell in cells)
    return "," if may_group_thousands and has_points and separator != "," else "."
