"""Mesh files: OFF, OBJ, PLY and MATLAB."""

import struct

import numpy as np
import pytest
from scipy.io import savemat
from scipy.spatial import Delaunay

from tests.io.helpers import save_mat_v73, write_file
from torch_corrmetrics import Shape
from torch_corrmetrics.io import polygons

VERTICES = [[0, 0, 0], [1, 0, 0], [9, 9, 9], [1, 1, 0], [0, 1, 0], [2, 0.5, 0], [0, 0, 0]]  # two are unused
TRIANGLES = [[0, 1, 3], [0, 3, 4], [1, 5, 3]]
POLYGONS = [[0, 1, 3, 4], [1, 5, 3]]


def format_rows(table, prefix="", suffix=""):
    return "".join(f"{prefix}{' '.join(map(str, row))}{suffix}\n" for row in table)


def prepend_sizes(faces):
    return [[len(face), *face] for face in faces]


def format_ply(encoding, faces, vertices=VERTICES):
    header = (
        f"ply\nformat {encoding} 1.0\ncomment end_header comes later\nelement vertex {len(vertices)}\n"
        "property uchar red\nproperty float x\nproperty float32 y\nproperty double z\n"
        f"element face {len(faces)}\nproperty list uchar int vertex_indices\nproperty list uint8 float texcoord\n"
        "element edge 1\nproperty int vertex1\nend_header\n"
    )
    records = [("Bffd", [10, *vertex]) for vertex in vertices]
    records += [(f"B{len(face)}iB2f", [len(face), *face, 2, 0.5, 0.5]) for face in faces] + [("i", [0])]
    if encoding == "ascii":
        return (header + format_rows(values for _, values in records)).encode()
    order = "<" if "little" in encoding else ">"
    return header.encode() + b"".join(struct.pack(order + layout, *values) for layout, values in records)


OFF = "OFF\n7 3 0\n" + format_rows(VERTICES) + format_rows(prepend_sizes(TRIANGLES))
OBJ = format_rows(VERTICES, "v ") + format_rows(np.add(TRIANGLES, 1), "f ")
BINARY_PLY = format_ply("binary_little_endian", TRIANGLES)
BODY_OFFSET = BINARY_PLY.rindex(b"end_header\n") + 11

VALID_FILES = {
    "plain.off": OFF,
    "windows.OFF": "\ufeff" + OFF.replace("\n", "\r\n") + "\r\n\r\n",
    "tabs.off": OFF.replace(" ", "\t").rstrip(),
    "counts on the first line.off": OFF.replace("OFF\n", "OFF"),
    "comments.off": "# é\nOFF # a mesh\n\n7 3 0\n# points\n"
    + format_rows(VERTICES, suffix=" # one")
    + format_rows(prepend_sizes(TRIANGLES)),
    "colours.off": "COFF\n7 3 0\n"
    + format_rows(VERTICES, suffix=" 255 0 0 255")
    + format_rows(prepend_sizes(TRIANGLES), suffix=" 0.5 1 0"),
    "quads.off": "OFF\n7 2 0\n" + format_rows(VERTICES) + format_rows(prepend_sizes(POLYGONS)),
    "no keyword.off": OFF[4:],
    "one line.off": OFF.replace("\n", " "),
    "a token on each line.off": OFF.replace(" ", "\n"),
    "wrapped faces.off": "OFF\n7 2\n" + format_rows(VERTICES) + "4\n0 1\n3 4 3\n1 5 3\n",
    "plain.obj": OBJ,
    "paths that end in a backslash.obj": "# C:\\scans\\\n" + OBJ.replace("v 9", "g D:\\parts\\\r\nv 9"),
    "carriage returns.ply": BINARY_PLY[:BODY_OFFSET].replace(b"\n", b"\r")
    + BINARY_PLY[BODY_OFFSET:],  # the data begin with the byte of LF
    "binary from windows.ply": BINARY_PLY[:BODY_OFFSET].replace(b"\n", b"\r\n") + BINARY_PLY[BODY_OFFSET:],
    "latin-1 names.obj": b"mtllib caf\xe9.mtl\n" + OBJ.encode(),
    "quads and colours.obj": format_rows(VERTICES, "v ", " 1 0 0") + "f 1 2 \\\n4 5\nf 2 6 4\nl 1 3\n",
    "seams.obj": format_rows(VERTICES, "v ")
    + "vt 0 0\nvt 1 1\nvn 0 0 1\nf 1/1/1 2/1/1 4/1/1\nf 1/2 4/2 5/2\nf 2//1 6//1 4//1",
    "objects and negative indices.obj": (
        "o one\n"
        + format_rows(VERTICES[:5], "v ")
        + "f -5 -4 -2 -1\no two\ng part\n"
        + format_rows(VERTICES[5:], "v ")
        + "f 2 -2 -4\n"
    ),
    "windows.ply": format_ply("ascii", TRIANGLES).replace(b"\n", b"\r\n"),
    **{
        f"{encoding} {len(faces)}.ply": format_ply(encoding, faces)
        for encoding in ("ascii", "binary_little_endian", "binary_big_endian")
        for faces in (TRIANGLES, POLYGONS)
    },
}

INVALID_FILES = {
    "mesh.stl": (b"\xff" * 84, r"the format \.stl is not supported.*\.off, \.obj, \.ply, \.mat"),
    "binary.off": (b"OFF BINARY\n\0\0\0\3", "binary form of OFF"),
    "wrapped and truncated.off": (OFF.replace(" ", "\n")[:-2], "declares 7 vertices and 3 faces"),
    "huge face.off": (OFF.replace("3 1 5 3", "4000000000 1 5 3"), "line 12 .* too short"),
    "text.mat": (OFF * 9, "MATLAB|mat file"),
    "empty.off": ("", "does not begin with OFF"),
    "header.off": ("OFF\n", "expected the counts"),
    "few lines.off": (OFF[:40], "truncated"),
    "truncated face.off": (OFF[:-3], "line 12 is truncated"),
    "many lines.off": (OFF + "3 0 1 2\n", "declares 7 vertices and 3 faces, but 11"),
    "huge count.off": (OFF.replace("7 3 0", "7 3000000000000 0"), "truncated"),
    "range.off": (OFF.replace("1 5 3", "1 7 3"), "face 2 has the vertex index 7.*out of range"),
    "negative.off": (OFF.replace("3 1 5 3", "3 -1 -1 -1"), "index -1"),
    "edge.off": (OFF.replace("3 1 5 3", "2 1 5"), "face 2 has 2 corners"),
    "nan.off": (OFF.replace("9 9 9", "9 nan 9"), "vertex 2 .* finite"),
    "decimal comma.off": (OFF.replace("0.5", "0,5"), "line 8 .* '2 0,5 0'"),
    "empty.obj": ("# nothing\n", "no vertices"),
    "zero.obj": (OBJ + "f 0 1 2\n", "line 11 .* 1-based"),
    "range.obj": (OBJ + "f 1 2 8\n", "out of range"),
    "negative.obj": (OBJ + "f -8 1 2\n", "out of range"),
    "truncated face.obj": (OBJ[:-3], "line 10 is truncated"),
    "truncated after a vertex.obj": (OBJ[:39], "looks truncated"),
    "truncated vertex.obj": (OBJ[:13], "line 2 is truncated"),
    "other.ply": (OFF, "does not begin with 'ply'"),
    "range.ply": (format_ply("binary_big_endian", [[0, 1, 7]]), "out of range"),
    "truncated text.ply": (format_ply("ascii", TRIANGLES)[:-9], "truncated"),
    "long.ply": (BINARY_PLY + BINARY_PLY[-30:], "more data"),
    "type.ply": (BINARY_PLY.replace(b"double", b"decimal"), "unknown line"),
    "names.ply": (BINARY_PLY.replace(b"vertex_indices", b"corners"), "no list property"),
}


def load_content(directory, name, content):
    return Shape.load(write_file(directory, content, name))


@pytest.mark.parametrize("name", VALID_FILES)
def test_vertex_order_and_count_are_preserved(tmp_path, name):
    shape = load_content(tmp_path, name, VALID_FILES[name])
    assert (shape.vertices.tolist(), shape.faces.tolist()) == (VERTICES, TRIANGLES)


@pytest.mark.parametrize("name", INVALID_FILES)
def test_error_names_the_file_and_the_cause(tmp_path, name):
    with pytest.raises(ValueError, match=f"{name}: .*{INVALID_FILES[name][1]}"):
        load_content(tmp_path, name, INVALID_FILES[name][0])


def test_every_truncation_of_a_binary_ply_is_detected(tmp_path):
    for length in range(4, len(BINARY_PLY)):
        with pytest.raises(ValueError, match="truncated"):
            load_content(tmp_path, "cut.ply", BINARY_PLY[:length])


def test_missing_file(tmp_path):
    with pytest.raises(FileNotFoundError):
        Shape.load(tmp_path / "absent.off")


def test_file_without_faces_is_a_point_cloud(tmp_path):
    clouds = {
        "a.off": "OFF\n7 0 0\n" + format_rows(VERTICES),
        "a.obj": format_rows(VERTICES, "v "),
        "a.ply": format_ply("ascii", []),
    }
    for name, content in clouds.items():
        shape = load_content(tmp_path, name, content)
        assert (shape.vertices.tolist(), shape.faces) == (VERTICES, None)


@pytest.mark.parametrize("first", range(8))
def test_concave_polygon_keeps_its_area(tmp_path, first):
    letter_u = [[0, 0, 0], [3, 0, 0], [3, 0, 2], [2, 0, 2], [2, 0, 1], [1, 0, 1], [1, 0, 2], [0, 0, 2]]
    content = format_rows(letter_u, "v ") + format_rows([np.roll(np.arange(1, 9), first)], "f ")
    assert load_content(tmp_path, "u.obj", content).area == 5


def test_self_touching_polygon_keeps_its_area():
    """Each polygon is the boundary of a tree of triangles, so it has bridges, slits and pinch points."""
    for seed in range(90):
        rng = np.random.default_rng(seed)
        points = np.argwhere(np.ones((6, 6))) if seed % 3 else rng.random((36, 2))
        triangles = Delaunay(points).simplices
        opposite_corners = {
            (face[corner - 1], face[corner]): (face_index, face[corner - 2])
            for face_index, face in enumerate(triangles)
            for corner in range(3)
        }
        boundary = list(triangles[0])
        used_faces = {0}
        holes = set(rng.integers(len(triangles), size=8))
        for _ in range(300):
            corner = rng.integers(len(boundary))
            face_index, apex = opposite_corners.get((boundary[corner], boundary[corner - 1]), (0, 0))
            if face_index not in used_faces | holes:
                used_faces.add(face_index)
                boundary.insert(corner, apex)
        rotation = np.linalg.qr(rng.normal(size=(3, 3)))[0] if seed % 3 == 2 else np.eye(3)
        vertices = points @ rotation[:2]
        faces = polygons.triangulate(polygons.PolygonMesh(vertices, np.array([len(boundary)]), np.array(boundary)))
        expected = Shape(vertices, triangles[list(used_faces)]).area.item()
        assert Shape(vertices, faces).area.item() == pytest.approx(expected)


@pytest.mark.parametrize("name", ["star", "repeated loop", "self-intersecting"])
def test_ear_test_count_is_linear(monkeypatch, name):
    tested_corners = []
    is_ear = polygons._EarClipper._is_ear

    def record_ear_test(clipper, tip):
        tested_corners.append(tip)
        return is_ear(clipper, tip)

    monkeypatch.setattr(polygons._EarClipper, "_is_ear", record_ear_test)
    indices = np.arange(1000)
    angles = indices * np.pi / 500
    vertices = np.column_stack([np.cos(angles), np.sin(angles), 0 * angles]) * (1 + indices[:, None] % 2)
    corners = {
        "star": indices,
        "repeated loop": indices % 5 * 200,
        "self-intersecting": np.random.default_rng(0).permutation(indices),
    }
    assert len(polygons.triangulate(polygons.PolygonMesh(vertices, np.array([1000]), corners[name]))) == 998
    assert 900 < len(tested_corners) < 10_000


@pytest.mark.parametrize("encoding", ["ascii", "binary_big_endian"])
def test_triangle_strips(tmp_path, encoding):
    strips = [[4, 0, 3, 1, -1, 6, 2, -1, 1, 5, 3], [0, 1, 3, 3, 5, 5, 2, 6]]
    shape = load_content(tmp_path, "a.ply", format_ply(encoding, strips).replace(b"element face", b"element tristrips"))
    assert shape.faces.tolist() == [[4, 0, 3], [3, 0, 1], [1, 5, 3], [0, 1, 3], [2, 5, 6]]


@pytest.mark.parametrize("save", [savemat, save_mat_v73])
def test_meshes_in_matlab_files(tmp_path, save):
    def save_and_load(variables, key=""):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.mat"
        save(path, variables)
        return Shape.load(f"{path}{key}")

    triv = np.add(TRIANGLES + TRIANGLES[:1], 1.0)
    x, y, z = np.transpose(VERTICES)
    mesh = {"VERT": np.array(VERTICES), "TRIV": triv}
    by_axes = {"X": x, "Y": y, "Z": z[:, None], "TRIV": triv.astype("u2")}
    for shape in [
        save_and_load(mesh),
        save_and_load(by_axes),
        save_and_load({name: array.T for name, array in mesh.items()}),
        save_and_load({"evals": x, "options": {"k": 1}, "surface": by_axes}),
        save_and_load({"M": mesh | {"TRIV": triv[::-1]}, "N": mesh}, ":N"),
    ]:
        assert (shape.vertices.tolist(), shape.faces.tolist()) == (VERTICES, TRIANGLES + TRIANGLES[:1])
    for variables, key, message in [
        ({"M": mesh, "N": mesh}, "", r"2 meshes. Select one as \d+.mat:NAME, among: M, N"),
        ({"M": mesh}, ":N", "no struct 'N'"),
        ({"VERT": x, "TRIV": triv}, "", r"VERT must be .* 3 columns"),
        ({"VERT": mesh["VERT"], "faces": triv}, "", "expected TRIV"),
        (mesh | {"TRIV": triv - 1}, "", "TRIV contains 0, .* 1-based"),
        (mesh | {"TRIV": triv + 2}, "", "out of range"),
    ]:
        with pytest.raises(ValueError, match=message):
            save_and_load(variables, key)


def test_real_files_match_potpourri3d(data_dir):
    potpourri3d = pytest.importorskip("potpourri3d")
    for name in ("faust/080", "cat_lion/lion-00", "partial_cat/cuts-cat1"):
        path = f"{data_dir / name}.off"
        shape = Shape.load(path)
        vertices, faces = potpourri3d.read_mesh(path)
        np.testing.assert_array_equal(shape.vertices, vertices)
        np.testing.assert_array_equal(shape.faces, faces)
