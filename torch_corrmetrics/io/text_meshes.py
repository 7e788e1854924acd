"""Parsers of the line-based mesh formats OFF and OBJ."""

import re

import numpy as np

from torch_corrmetrics.io.polygons import PolygonMesh

type Line = tuple[int, str]  # the line number and the text

# Texture coordinates, colours and normals add a prefix to the keyword. Some writers put the counts on the keyword's
# line, even without a space, and some omit the keyword.
OFF_FIRST_LINE = re.compile(r"(?P<prefix>(?:ST)?C?N?C?)OFF(?P<remainder>.*)|\d+(\s+\d+)*$", re.IGNORECASE)
# A backslash continues an OBJ line only before a number, because comments and names can end in a Windows path.
OBJ_CONTINUATION = re.compile(rb"\\[ \t]*(\r\n?|\n)(?=[ \t]*[-+.\d])")
MAX_UNUSED_VERTICES = 3  # in an OBJ file without a final newline; more indicate truncation


def parse_off(content: bytes) -> PolygonMesh:
    """Parse a text OFF file."""
    lines = _split_lines(content)
    keyword = OFF_FIRST_LINE.match(lines[0][1]) if lines else None
    if keyword is None:
        raise ValueError("it does not begin with OFF, or with the counts of vertices and faces")
    first_line_number = lines[0][0]
    if keyword["remainder"]:
        lines[0] = (first_line_number, keyword["remainder"])
    elif keyword["remainder"] is not None and len(lines) > 1:
        del lines[0]
    header_line_number, header_text = lines[0]
    if "BINARY" in header_text.upper():
        raise ValueError("the binary form of OFF is not supported. Save it as text")
    if len(header_text.split()) < 2:  # each count is on its own line
        lines[:3] = [(header_line_number, " ".join(text for _, text in lines[:3]))]
    try:
        return _parse_off_records(lines[0], lines[1:])
    except ValueError:
        # With extra fields such as colours, only line endings delimit the records.
        mesh = None if keyword["prefix"] else _parse_off_tokens(lines)
        if mesh is None:
            raise
        return mesh


def parse_obj(content: bytes) -> PolygonMesh:
    """Parse the vertices and faces of an OBJ file. Texture and normal indices are ignored."""
    lines = _split_lines(OBJ_CONTINUATION.sub(b" ", content))
    vertex_lines = [line for line in lines if line[1][:2] in ("v", "v ", "v\t")]
    face_lines = [line for line in lines if line[1][:2] in ("f", "f ", "f\t")]
    if b"/" in content:
        face_lines = [(line_number, re.sub(r"/\S*", "", text)) for line_number, text in face_lines]
    face_sizes = np.array([max(len(text.split()) - 1, 3) for _, text in face_lines], np.int64)
    corners = _parse_corners(face_lines, face_sizes)
    if (corners <= 0).any():
        line_numbers = np.repeat([line_number for line_number, _ in face_lines], face_sizes)
        if not corners.all():
            raise ValueError(f"line {line_numbers[corners == 0][0]} has the index 0, but OBJ indices are 1-based")
        # A negative index is relative to the vertices defined so far: −1 is the latest.
        defined_counts = np.searchsorted([line_number for line_number, _ in vertex_lines], line_numbers)
        corners = np.where(corners < 0, corners + defined_counts + 1, corners)
    # OBJ declares no counts, so this is the only sign of a truncation that leaves a valid last line.
    if not content[-1:].isspace():
        unused_count = len(vertex_lines) - len(np.unique(corners))
        if unused_count > MAX_UNUSED_VERTICES:
            raise ValueError(
                f"it looks truncated: it has no final newline, and no face uses {unused_count} of its "
                f"{len(vertex_lines)} vertices. If it is complete, append a newline"
            )
    vertices = _parse_columns(vertex_lines, range(1, 4), np.float64, "3 coordinates")
    return PolygonMesh(vertices, face_sizes, corners - 1)


def _parse_off_records(header: Line, body: list[Line]) -> PolygonMesh:
    """Parse one record per line. Fields after the coordinates or indices are ignored."""
    counts = _parse_columns([header], range(2), np.uint64, "the counts of vertices and faces")
    vertex_count, face_count = counts[0].tolist()
    if len(body) != vertex_count + face_count:
        prefix = "it is truncated: " if len(body) < vertex_count + face_count else ""
        raise ValueError(
            f"{prefix}its header declares {vertex_count} vertices and {face_count} faces, but {len(body)} lines follow"
        )
    face_lines = body[vertex_count:]
    face_sizes = _parse_columns(face_lines, range(1), np.uint32, "a corner count")[:, 0].astype(np.int64)
    vertices = _parse_columns(body[:vertex_count], range(3), np.float64, "3 coordinates")
    return PolygonMesh(vertices, face_sizes, _parse_corners(face_lines, face_sizes))


def _parse_off_tokens(lines: list[Line]) -> PolygonMesh | None:
    """Parse records regardless of line endings. Returns None unless the declared records consume every token."""
    tokens = " ".join(text for _, text in lines).split()
    vertex_start = 2 if len(lines[0][1].split()) == 2 else 3  # the edge count is optional
    try:
        vertex_count, face_count = map(int, tokens[:2])
        face_start = vertex_start + 3 * vertex_count
        vertices = np.array(tokens[vertex_start:face_start], np.float64).reshape(vertex_count, 3)
        face_fields = np.array(tokens[face_start:], np.int64)
    except (ValueError, OverflowError):
        return None
    size_offsets = []
    offset = 0
    while offset < len(face_fields) and face_fields[offset] >= 3:
        size_offsets.append(offset)
        offset += 1 + int(face_fields[offset])
    if len(size_offsets) != face_count or offset != len(face_fields):
        return None
    return PolygonMesh(vertices, face_fields[size_offsets], np.delete(face_fields, size_offsets))


def _split_lines(content: bytes) -> list[Line]:
    """Return the lines without comments, skipping blank ones."""
    text = content.decode("utf-8-sig", errors="replace")  # names and comments may have any encoding
    lines = map(str.strip, re.sub(r"#[^\r\n]*", "", text).splitlines())
    return [(line_number, line) for line_number, line in enumerate(lines, 1) if line]


def _parse_corners(face_lines: list[Line], face_sizes: np.ndarray) -> np.ndarray:
    """Return the concatenated vertex indices that follow the first token of each line."""
    if len(face_sizes):
        line_number, text = face_lines[face_sizes.argmax()]
        if face_sizes.max() > len(text):  # checked before allocating `corners`
            raise ValueError(
                f"line {line_number} is truncated or malformed: it is too short for {face_sizes.max()} indices"
            )
    corners = np.empty(face_sizes.sum(), np.int64)
    face_offsets = face_sizes.cumsum() - face_sizes
    for size in np.unique(face_sizes[face_sizes > 0]).tolist():
        face_indices = np.flatnonzero(face_sizes == size)
        lines = [face_lines[index] for index in face_indices.tolist()]
        corner_indices = face_offsets[face_indices, None] + np.arange(size)
        corners[corner_indices] = _parse_columns(lines, range(1, size + 1), np.int64, f"{size} indices")
    return corners


def _parse_columns(lines: list[Line], columns: range, dtype: type, expected: str) -> np.ndarray:
    """Parse the given columns of each line. On failure, bisect the lines to report the first invalid one."""
    if not lines:
        return np.empty((0, len(columns)), dtype)
    try:
        return np.loadtxt([text for _, text in lines], dtype, comments=None, usecols=columns, ndmin=2)
    except ValueError:
        if len(lines) == 1:
            line_number, text = lines[0]
            raise ValueError(
                f"line {line_number} is truncated or malformed: expected {expected}, but got {text[:60]!r}"
            ) from None
    middle = len(lines) // 2
    return np.concatenate([_parse_columns(half, columns, dtype, expected) for half in (lines[:middle], lines[middle:])])
