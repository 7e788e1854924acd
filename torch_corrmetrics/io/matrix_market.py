"""Matrix Market files.

SciPy's parser reads the longest numeric prefix of a line's last field and skips the rest of the line, so `1,5` becomes
1. It crashes if the skipped text has no final newline. This module validates the text before SciPy parses it.
"""

import codecs
import io
import re
from pathlib import Path
from typing import Any

import numpy as np

from torch_corrmetrics.io.errors import check_memory
from torch_corrmetrics.io.text import read_bytes

HEADER = re.compile(rb"(?:[ \t\r]*(?:%.*)?\n)*+.*\n")  # the banner, the comments and the size line
NUMBER_CHARACTERS = b"0123456789+-.eE \t\r\n"
INVALID_FIELD = re.compile(rb"(?i)(?<!\S)(?![+-]?(?:nan|inf|infinity)\s)[\d+.e-]*+[^\s\d+.e-]\S*")
CHUNK_BYTES = 2**22


def read_matrix_market(path: Path) -> Any:
    """Return a dense array or a sparse COO array. Integer files are read as float64, because R writes 1e+05 in them."""
    from scipy.io import mminfo, mmread

    text = read_bytes(path).removeprefix(codecs.BOM_UTF8)
    if not text.endswith(b"\n"):
        text += b"\n"
    text = re.sub(rb"(?i)\A(%+MatrixMarket\s+\w+\s+\w+\s+)(unsigned-)?integer", rb"\1real", text, count=1)
    header = HEADER.match(text)
    if header is None:
        raise ValueError("it has no Matrix Market header")
    _, _, entry_count, layout, field, symmetry = mminfo(io.BytesIO(header[0]))
    if field == "complex":
        raise ValueError("expected real numbers, but its header declares complex numbers")
    fields_per_entry = (2 if layout == "coordinate" else 0) + (0 if field == "pattern" else 1)
    check_memory(8 * fields_per_entry * entry_count)
    field_count = _count_valid_fields(text, header.end())
    # A symmetric dense file stores only one triangle.
    if field_count != fields_per_entry * entry_count and (layout == "coordinate" or symmetry == "general"):
        raise ValueError(
            f"its header declares {entry_count} entries of {fields_per_entry} fields, but {field_count} fields follow"
        )
    return mmread(io.BytesIO(text), spmatrix=False)


def _count_valid_fields(text: bytes, start: int) -> int:
    """Count the whitespace-separated fields from the offset `start`. Raises for a field that is not a number."""
    field_count = 0
    while start < len(text):
        stop = text.find(b"\n", start + CHUNK_BYTES) + 1 or len(text)
        chunk = text[start:stop]
        if chunk.translate(None, NUMBER_CHARACTERS) and (invalid_field := INVALID_FIELD.search(chunk)):
            line_number = text.count(b"\n", 0, start + invalid_field.start()) + 1
            value = invalid_field[0][:40].decode(errors="replace")
            raise ValueError(f"line {line_number} contains {value!r}, which is not a number")
        is_whitespace = np.frombuffer(chunk, np.uint8) <= ord(" ")
        field_count += int(np.count_nonzero(is_whitespace[1:] & ~is_whitespace[:-1]))
        start = stop
    return field_count
