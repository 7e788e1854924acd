"""Splitting a text file into rows and cells, for tables and index files. This module does not need pandas."""

import bz2
import codecs
import csv
import gzip
import io
import lzma
import re
from itertools import islice
from pathlib import Path
from typing import Any

from torch_corrmetrics.io.errors import check_memory

DECOMPRESSORS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
CHUNK_BYTES = 2**26
MEMORY_PER_TEXT_BYTE = 3  # the text, one temporary copy, and the parsed values
BYTES_PER_LINE = 160  # of the Python objects that `split_rows` creates
BYTES_PER_CELL = 60

SPREADSHEET_ERRORS = {"#N/A", "#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!"}
MISSING_VALUES = {"", "NA", "N/A", "n/a", "<NA>", "nan", "-nan", "NaN", "NAN", "null", "NULL", *SPREADSHEET_ERRORS}
NO_SEPARATOR = "\x1f"  # the separator of a single-column file: a control character that no line contains
SEPARATOR_SAMPLE_LINES = 20
# Leading comments, empty rows and Excel's "sep=;". A spreadsheet error such as #N/A is a cell, not a comment.
# The possessive quantifiers keep no backtracking state, so memory does not grow with the line count.
PREAMBLE = re.compile(rb"(?:[,; \t\n]*\n|[ \t]*(?:%|#(?!N/A|[A-Z/0]+[!?])|sep=).*\n)*+")
NUMERIC_CELL = re.compile(r"(?i)([\W\d]|(?<=\d)e(?=[+-]?\d)|inf(inity)?)*")


def read_bytes(path: Path) -> bytes:
    """Return the decompressed content. Raises `MemoryError` as soon as it is too large to be parsed."""
    if path.suffix.lower() not in DECOMPRESSORS:
        check_memory(MEMORY_PER_TEXT_BYTE * path.stat().st_size)
        return path.read_bytes()
    content = io.BytesIO()
    with DECOMPRESSORS[path.suffix.lower()](path, "rb") as stream:
        while chunk := stream.read(CHUNK_BYTES):
            content.write(chunk)
            check_memory(MEMORY_PER_TEXT_BYTE * content.tell())
    return content.getvalue()


def read_text(path: Path) -> tuple[bytes, int]:
    """Return the UTF-8 text from the first row to the last, with LF line endings, and the count of skipped lines."""
    text = read_bytes(path).removeprefix(codecs.BOM_UTF8)
    if b"\r" in text:
        text = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    start = _find_first_row(text)
    if start == 0 and re.fullmatch(rb"\w\n", text[-2:]):  # nothing to trim, so avoid copying a large file
        return text, 0
    skipped_line_count = text.count(b"\n", 0, start)
    stop = len(text.rstrip(b",; \t\n"))
    if stop <= start:
        raise ValueError("the file contains no data rows")
    last_line_end = text.find(b"\n", stop)  # the last row keeps its trailing empty cells
    text = text[start:] if last_line_end < 0 else text[start:last_line_end]
    return _strip_trailing_separators(text), skipped_line_count


def read_head_if_plain(path: Path, line_count: int) -> bytes | None:
    """Return the first lines of an uncompressed file in which `read_text` would trim nothing, and otherwise None."""
    if path.suffix.lower() in DECOMPRESSORS:
        return None
    with path.open("rb") as stream:
        head = b"".join(islice(stream, line_count))
        stream.seek(-2, io.SEEK_END)
        tail = stream.read()
    has_preamble = head.startswith(codecs.BOM_UTF8) or _find_first_row(head) > 0
    return None if has_preamble or b"\r" in head or not re.fullmatch(rb"\w\n", tail) else head


def split_rows(text: bytes, max_lines: int | None = None, separators: str = "\t;, ") -> tuple[list[list[str]], str]:
    """Return the cells of the first `max_lines` lines, and the detected separator."""
    if max_lines is None:
        check_memory(BYTES_PER_LINE * text.count(b"\n"))
    lines = [line.decode().strip(" \n") for line in islice(io.BytesIO(text), max_lines) if line.strip()]
    separator = _detect_separator(lines, separators)
    check_memory(BYTES_PER_CELL * sum(line.count(separator) for line in lines))
    rows = list(csv.reader(lines, delimiter=separator, skipinitialspace=True))
    if len(rows[-1]) == 1 and (blank_line := re.search(rb"\n[ \t]*\n", text)):
        row_number = text.count(b"\n", 0, blank_line.start()) + 1
        raise ValueError(f"a blank line follows row {row_number}, and may be a missing value. Remove or fill it")
    return rows, separator


def is_text_cell(cell: str) -> bool:
    """Whether a cell is neither a number, in any notation, nor a missing value."""
    return cell.strip() not in MISSING_VALUES and not NUMERIC_CELL.fullmatch(cell)


def _find_first_row(text: bytes) -> int:
    preamble = PREAMBLE.match(text)
    return preamble.end() if preamble else 0


def _strip_trailing_separators(text: bytes) -> bytes:
    """Remove a separator that terminates every line."""
    separator = text[-1:]
    if separator in b"\t;," and text.count(separator + b"\n") == text.count(b"\n"):
        return text[:-1].replace(separator + b"\n", b"\n")
    return text


def _detect_separator(lines: list[str], separators: str) -> str:
    """Return the separator that occurs, outside quotes, in the most lines after the first. It needs half of them."""
    unquoted_lines = re.sub('"[^"]*"', "quoted", "\n".join(lines[:SEPARATOR_SAMPLE_LINES])).split("\n")
    sample = unquoted_lines[1:] or unquoted_lines
    line_counts: dict[str, float] = {separator: sum(separator in line for line in sample) for separator in separators}
    line_counts[NO_SEPARATOR] = len(sample) / 2
    return max(line_counts, key=line_counts.__getitem__)
