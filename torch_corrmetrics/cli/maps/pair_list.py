"""The file of `--pairs`: one pair per line, optionally followed by a category."""

import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path

from torch_corrmetrics.io.errors import format_names, translate_read_errors
from torch_corrmetrics.io.mesh_files import MESH_SUFFIXES
from torch_corrmetrics.io.text import read_text, split_rows

# Only these headings are skipped: skipping a row of misspelled names would silently change the dataset.
SHAPE_HEADING = re.compile(
    r"(?i)((shape|mesh|name|model)[_ ]?)?([abxy12]|source|target|src|tgt|from|to|first|second)|shape"
)
PAIR_HEADING = re.compile(r"(?i)pair([_ ]?id)?|id|directory")


def read_shape_pairs(
    path: Path, aliases_a: Mapping[str, str], aliases_b: Mapping[str, str], is_a_first: bool
) -> dict[tuple[str, str], str]:
    """Return the category of each pair, or "", by the names of A and B.

    Args:
        path: a file with two shapes per line.
        aliases_a: the name of each shape A, by every spelling that the file may use.
        aliases_b: the same for B.
        is_a_first: whether the first column is A.
    """
    categories: dict[tuple[str, str], str] = {}
    known_aliases = {*aliases_a, *aliases_b}
    with translate_read_errors(path):
        rows = _read_rows(path, known_aliases)
        first_cells = rows[0][:2] if rows else []
        if len(first_cells) == 2 and all(
            SHAPE_HEADING.fullmatch(cell) and cell not in known_aliases for cell in first_cells
        ):
            _check_header_order(rows.pop(0), is_a_first)
        for row in rows:
            if len(row) < 2:
                raise ValueError(f"each line needs the names of two shapes, but one contains only {row[0]!r}")
            cell_a, cell_b = row[:2] if is_a_first else reversed(row[:2])
            names = (_resolve_shape(cell_a, aliases_a), _resolve_shape(cell_b, aliases_b))
            if names in categories:
                raise ValueError(f"it lists {row[0]} {row[1]} twice, so that pair would count twice")
            categories[names] = " ".join(filter(None, row[2:]))
        if not categories:
            raise ValueError("it lists no pairs")
    return categories


def read_pair_directories(path: Path, directories: Collection[str]) -> dict[str, str]:
    """Return the category of each pair, or "", from a file with one directory name per line."""
    categories: dict[str, str] = {}
    with translate_read_errors(path):
        rows = _read_rows(path, directories)
        if rows and PAIR_HEADING.fullmatch(rows[0][0]) and rows[0][0] not in directories:
            del rows[0]
        for name, *category_words in rows:
            if name not in directories:
                raise ValueError(f"it names the pair {name!r}, which is not among {format_names(list(directories), 4)}")
            if name in categories:
                raise ValueError(f"it lists {name} twice, so that pair would count twice")
            categories[name] = " ".join(filter(None, category_words))
        if not categories:
            raise ValueError("it lists no pairs")
    return categories


def _read_rows(path: Path, names: Collection[str]) -> list[list[str]]:
    """Return the rows that are neither empty nor comments."""
    if not path.read_bytes().strip():
        return []
    rows, _ = split_rows(read_text(path)[0])
    rows = [[cell.strip() for cell in row] for row in rows]
    return [row for row in rows if any(row) and (row[0] in names or not row[0].startswith("#"))]


def _check_header_order(header: list[str], is_a_first: bool) -> None:
    last_letters = "".join(cell[-1].lower() for cell in header[:2])
    if last_letters == ("ba" if is_a_first else "ab"):
        raise ValueError(f"its header has {header[0]} first, but the names must be in the order of --pattern")


def _resolve_shape(cell: str, aliases: Mapping[str, str]) -> str:
    if cell in aliases:
        return aliases[cell]
    stem, suffix = os.path.splitext(cell)
    if stem in aliases and suffix.lower() in MESH_SUFFIXES:
        return aliases[stem]
    raise ValueError(f"it names the shape {cell!r}, which is not among {format_names(list(aliases), 4)}")
