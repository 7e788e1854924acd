"""Parser of PLY files: ASCII, and binary in either byte order."""

import re
from dataclasses import dataclass, field

import numpy as np

from torch_corrmetrics.io.polygons import PolygonMesh

# Each property's flattened values. A list property also has the entry "<name> length".
type ElementData = dict[str, np.ndarray]

BYTE_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
C_TYPE_CODES = {
    "char": "i1",
    "uchar": "u1",
    "short": "i2",
    "ushort": "u2",
    "int": "i4",
    "uint": "u4",
    "int64": "i8",
    "uint64": "u8",
    "float": "f4",
    "double": "f8",
}
TYPE_CODES = C_TYPE_CODES | {np.dtype(code).name: code for code in C_TYPE_CODES.values()}


@dataclass
class Element:
    """A header entry for `count` records. A scalar property has one dtype; a list has those of its length and items."""

    name: str
    count: int
    properties: dict[str, list[np.dtype]] = field(default_factory=dict)


def parse_ply(content: bytes) -> PolygonMesh:
    """Parse the vertices, faces and triangle strips."""
    if not re.match(rb"(\xef\xbb\xbf)?ply\s", content, re.IGNORECASE):
        raise ValueError("it does not begin with 'ply'")
    # If lines end in CR alone, an LF after the header is the first byte of the data.
    line_ending = rb"\r" if re.match(rb"[^\r\n]*\r[^\r\n]", content) else rb"\r*\n"
    header_end = re.search(rb"(?<=[\r\n])end_header[ \t]*" + line_ending, content)
    if header_end is None:
        raise ValueError("it is truncated: the header has no end_header line")
    is_ascii, elements = _parse_header(content[: header_end.start()].decode(errors="replace"))
    body = content[header_end.end() :]
    if is_ascii:  # convert to a binary body of doubles, so that one code path reads both forms
        body = np.array(body.decode(errors="replace").split(), dtype=np.float64).tobytes()
    data: dict[str, ElementData] = {}
    offset = 0
    for element in elements:
        data[element.name], offset = _read_element(element, body, offset)
    if body[offset:].strip():
        raise ValueError("it contains more data than its header declares")

    vertex_data = data.get("vertex", {})
    if not {"x", "y", "z"} <= vertex_data.keys():
        raise ValueError("it has no vertices with the properties x, y and z")
    vertices = np.stack([vertex_data[axis].astype(np.float64) for axis in "xyz"], axis=1)
    face_sizes, corners = _get_index_lists(data, "face")
    strip_triangles = _triangulate_strips(*_get_index_lists(data, "tristrips"))
    face_sizes = np.concatenate([face_sizes, np.full(len(strip_triangles), 3)])
    return PolygonMesh(vertices, face_sizes, np.concatenate([corners, strip_triangles.ravel()]))


def _get_index_lists(data: dict[str, ElementData], element_name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the length of each record's vertex list, and the concatenated lists."""
    properties = data.get(element_name)
    if not properties:
        return np.empty(0, np.int64), np.empty(0, np.int64)
    for name in ("vertex_indices", "vertex_index"):
        if f"{name} length" in properties:
            if not (properties[name] % 1 == 0).all():
                raise ValueError("its faces contain indices that are not integers")
            return properties[f"{name} length"].astype(np.int64), properties[name].astype(np.int64)
    raise ValueError(f"its element {element_name!r} has no list property named 'vertex_indices'")


def _triangulate_strips(strip_sizes: np.ndarray, corners: np.ndarray) -> np.ndarray:
    """Return a triangle for every three consecutive corners. −1 starts a new strip, and a repeated corner joins two."""
    corners = np.insert(corners, strip_sizes.cumsum() - strip_sizes, -1)
    offsets = np.arange(len(corners))
    restart_offsets = np.maximum.accumulate(np.where(corners == -1, offsets, 0))
    is_reversed = (offsets - restart_offsets)[:-2] % 2 == 0
    triangles = np.stack([corners[:-2], corners[1:-1], corners[2:]], axis=1)
    triangles[is_reversed] = triangles[is_reversed][:, [1, 0, 2]]  # for a consistent orientation
    is_valid = ((triangles != -1) & (triangles != triangles[:, [1, 2, 0]])).all(axis=1)
    return triangles[is_valid]


def _parse_header(header: str) -> tuple[bool, list[Element]]:
    """Return whether the body is ASCII, and the declared elements."""
    elements: list[Element] = []
    encoding = None
    for line in header.splitlines()[1:]:
        match line.split():
            case ["format", name, _] if name in BYTE_ORDERS:
                encoding = name
            case ["element", name, count] if count.isdecimal():
                elements.append(Element(name, int(count)))
            case ["property", *type_names, name] if encoding and elements and _is_property_type(type_names):
                codes = ["f8" if encoding == "ascii" else TYPE_CODES[type_name] for type_name in type_names[-2:]]
                elements[-1].properties[name] = [np.dtype(BYTE_ORDERS[encoding] + code) for code in codes]
            case ["format" | "element" | "property", *_]:
                raise ValueError(f"its header has the unknown line {line[:60]!r}")
    return encoding == "ascii", elements


def _is_property_type(tokens: list[str]) -> bool:
    """Whether the tokens are `TYPE` or `list TYPE TYPE`."""
    has_valid_form = len(tokens) == 1 or (len(tokens) == 3 and tokens[0] == "list")
    return has_valid_form and all(token in TYPE_CODES for token in tokens[-2:])


def _read_element(element: Element, body: bytes, offset: int) -> tuple[ElementData, int]:
    """Return the element's data and its end offset. Consecutive records with equal list lengths are read at once."""
    if not (element.count and element.properties):
        return {}, offset
    runs = []
    remaining_count = element.count
    max_run_length = element.count
    while remaining_count:
        dtype = _get_record_dtype(element, body, offset)
        available_count = (len(body) - offset) // dtype.itemsize
        run = np.frombuffer(body, dtype, min(remaining_count, max_run_length, available_count), offset)
        for name in element.properties:
            if dtype[name].shape:
                has_other_length = run[f"{name} length"] != dtype[name].shape[0]
                if has_other_length.any():
                    run = run[: has_other_length.argmax()]
        runs.append(run)
        remaining_count -= len(run)
        offset += run.nbytes
        max_run_length = 2 * len(run) + 16  # keeps the total time linear if the runs are short
    return {name: np.concatenate([run[name].ravel() for run in runs]) for name in dtype.names or ()}, offset


def _get_record_dtype(element: Element, body: bytes, offset: int) -> np.dtype:
    """Return the structured dtype of the record at `offset`."""
    fields: list[tuple] = []
    for name, dtypes in element.properties.items():
        is_list = len(dtypes) == 2
        fields.append((f"{name} length" if is_list else name, dtypes[0]))
        length_offset = offset
        offset += dtypes[0].itemsize
        if is_list and offset <= len(body):
            length = np.frombuffer(body, dtypes[0], 1, length_offset)[0].item()
            if not (length >= 0 and length % 1 == 0):
                raise ValueError(f"a list in its element {element.name!r} has the length {length}")
            fields.append((name, dtypes[1], (int(length),)))
            offset += int(length) * dtypes[1].itemsize
    if offset > len(body):
        raise ValueError(f"it is truncated: it ends within the {element.count} records of {element.name!r}")
    return np.dtype(fields)
