"""Other libraries' mesh objects, as stubs with the same attributes."""

import pickle
from types import SimpleNamespace as Object

import numpy as np
import pytest
import torch

from benchmarks.meshes import make_sheet
from torch_corrmetrics import Shape
from torch_corrmetrics.geometry import is_mesh_object, split_meshes

VERTICES, FACES = make_sheet(7, 6, bumps=0.3)
EDGE_INDEX = torch.tensor(FACES[:, [0, 1, 1, 2, 2, 0]].reshape(-1, 2)).T
EMPTY = np.empty(0, int)


def make_pyvista_mesh(faces, **more):
    flat = np.column_stack([np.full(len(faces), faces.shape[1]), faces]).ravel()
    return Object(points=VERTICES, faces=flat, regular_faces=faces, is_all_triangles=faces.shape[1] == 3, **more)


def make_pytorch3d_batch(*meshes):
    vertices, faces = ([torch.tensor(array) for array in arrays] for arrays in zip(*meshes, strict=True))
    return Object(verts_list=lambda: vertices, faces_list=lambda: faces)


MESHES = {
    "trimesh": Object(vertices=VERTICES, faces=FACES, triangles=VERTICES[FACES]),
    "Open3D": Object(vertices=VERTICES, triangles=FACES),
    "PyG": Object(pos=torch.tensor(VERTICES), face=torch.tensor(FACES).T, edge_index=EDGE_INDEX[:, :5]),
    "PyG with faces by row": Object(pos=VERTICES, face=None, faces=FACES),
    "PyG after FaceToEdge": Object(pos=torch.tensor(VERTICES), face=None, edge_index=EDGE_INDEX),
    "PyVista": make_pyvista_mesh(FACES, strips=EMPTY),
    "meshio": Object(points=VERTICES, cells=[FACES], cells_dict={"triangle": FACES, "line": FACES[:1, :2]}),
    "PyTorch3D": make_pytorch3d_batch((VERTICES, FACES)),
    "a tuple": (VERTICES, FACES),
}


@pytest.mark.parametrize("name", MESHES)
def test_an_object_keeps_its_connectivity(name):
    expected = Shape(VERTICES, FACES).distance_matrix()
    shape = Shape(MESHES[name])
    assert not torch.equal(Shape(VERTICES).distance_matrix(), expected)
    for shape_copy in (shape, Shape(shape), pickle.loads(pickle.dumps(shape))):
        assert torch.equal(shape_copy.distance_matrix(), expected)
    assert is_mesh_object(MESHES[name]) == (name != "a tuple")


@pytest.mark.parametrize(
    "cloud",
    [
        Object(points=VERTICES),
        Object(vertices=VERTICES, triangles=np.empty((0, 3), int)),
        Object(pos=VERTICES, face=None, edge_index=None),
        Object(points_list=lambda: [torch.tensor(VERTICES)]),
        make_pyvista_mesh(FACES[:0], lines=EMPTY),
    ],
)
def test_an_object_with_no_connectivity_is_a_point_cloud(cloud):
    assert torch.equal(Shape(cloud).edges, Shape(VERTICES).edges)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (Object(vertices=VERTICES, tetras=[[0, 1, 6, 7]]), r"`\.tetras`"),
        (Object(pos=VERTICES, adj_t=object()), r"`\.adj_t`"),
        (Object(points=VERTICES, cells=[FACES], cells_dict={"triangle": FACES, "quad": [[0, 1, 7, 6]]}), r"`\.cells`"),
        (make_pyvista_mesh(np.array([[0, 1, 7, 6]])), "triangulate"),
        (make_pyvista_mesh(FACES[:0], strips=np.array([4, 0, 1, 6, 7])), "triangulate"),
        (Object(pos=VERTICES, edge_index=EDGE_INDEX.T), r"\[2, e\]"),
        (Object(pos=VERTICES, edge_index=EDGE_INDEX + 1), "1-based"),
        (Object(pos=None, x=VERTICES), "no vertices"),
        (make_pytorch3d_batch((VERTICES, FACES), make_sheet(2, 2)), "a batch of 2"),
    ],
)
def test_connectivity_that_is_not_read_is_refused(value, message):
    with pytest.raises(ValueError, match=message):
        Shape(value)


def test_geomfums_point_cloud():
    cloud = pytest.importorskip("geomfum.shape.point_cloud").PointCloud(VERTICES)
    assert len(cloud.edges) > 0
    assert torch.equal(Shape(cloud).distance_matrix(), Shape(VERTICES).distance_matrix())


def test_batches_are_split():
    def get_sizes(batch):
        return [(parts.n_vertices, len(Shape(parts).faces)) for parts in split_meshes(batch)]

    assert get_sizes(make_pytorch3d_batch((VERTICES, FACES), make_sheet(2, 2))) == [(42, 60), (4, 2)]
    assert get_sizes(Object(to_data_list=lambda: [MESHES["PyG"]] * 2, pos=np.tile(VERTICES, (2, 1)))) == [(42, 60)] * 2
    assert get_sizes(Object(vertices=np.stack([VERTICES] * 3), faces=FACES)) == [(42, 60)] * 3
    with pytest.raises(ValueError, match="3 vertex arrays and 2 face arrays"):
        get_sizes(Object(vertices=[VERTICES] * 3, faces=[FACES] * 2))


def test_stray_vertices(device):
    assert Shape(VERTICES, FACES).stray_vertices is Shape(VERTICES).stray_vertices is None
    for shape in (Shape(VERTICES, FACES[:1]), Shape(Object(pos=VERTICES, edge_index=EDGE_INDEX[:, :2]))):
        stray = shape.to(device).stray_vertices
        assert stray.device == device
        assert (~stray).nonzero().flatten().tolist() == sorted(FACES[0])
