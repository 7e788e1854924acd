import copy
import pickle
import tracemalloc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.sparse.csgraph import dijkstra
from scipy.spatial.distance import pdist
from torch.utils.data import DataLoader

from benchmarks.meshes import build_edge_matrix, join_meshes, make_globe, make_sheet, make_sphere, make_torus
from torch_corrmetrics import Shape
from torch_corrmetrics._engine import paths
from torch_corrmetrics._engine.context import ExecutionContext
from torch_corrmetrics.geometry import as_shape, surface
from torch_corrmetrics.geometry.cache import ROW_CACHE, BoundedCache
from torch_corrmetrics.geometry.mesh import MESH_CACHE, shared_mesh

CPU = torch.device("cpu")
VERTICES, FACES = make_sheet(5, 4, bumps=0.1)


def to_dense(laplacian):
    return laplacian[0].to_dense().cpu().numpy(), laplacian[1].cpu().numpy()


@pytest.mark.parametrize("backend", ["auto", "torch", "cpu"])
def test_edge_geodesics_equal_scipys_before_and_after_they_are_cached(device, backend):
    mesh = join_meshes(make_torus(20, 14), make_sheet(4, 4))
    rng = np.random.default_rng(0)
    expected = dijkstra(build_edge_matrix(*mesh))
    geodesics = Shape(*mesh).to(device).surface(context=ExecutionContext(backend))
    for _ in range(3):
        i, j = rng.integers(len(expected), size=(2, 500))
        actual = geodesics.distance(torch.tensor(i, device=device), torch.tensor(j, device=device))
        np.testing.assert_array_equal(actual.cpu(), expected[i, j])
        np.testing.assert_array_equal(geodesics.rows(torch.tensor(i[:5], device=device)).cpu(), expected[i[:5]])
    assert actual.device == geodesics.diameter.device == device
    assert geodesics.diameter.item() == pytest.approx(expected[expected < np.inf].max(), rel=2e-12)


def test_long_pairs_are_read_from_blocks_of_rows(monkeypatch):
    monkeypatch.setattr(surface.memory, "get_scratch_bytes", lambda device: 1)
    mesh = make_sphere(300)
    (i, j) = np.random.default_rng(0).integers(300, size=(2, 900))
    np.testing.assert_array_equal(Shape(*mesh).distance(i, j), dijkstra(build_edge_matrix(*mesh))[i, j])


def test_a_collapsed_map_on_a_large_mesh_is_solved_from_the_vertices_that_it_reaches(monkeypatch):
    solved_sources = []
    solve = paths.compute_shortest_paths
    monkeypatch.setattr(
        paths, "compute_shortest_paths", lambda *args: solved_sources.extend(args[1].tolist()) or solve(*args)
    )
    monkeypatch.setattr(ROW_CACHE, "capacity", 1000)
    mesh = make_sphere(300)
    i = np.arange(300)
    np.testing.assert_allclose(
        Shape(*mesh).distance(i, i % 3), dijkstra(build_edge_matrix(*mesh))[i, i % 3], rtol=1e-14
    )
    assert sorted(solved_sources) == [0, 1, 2]


def test_distance_broadcasts_and_checks():
    shape = Shape(VERTICES, FACES)
    assert shape.distance(0, 3).shape == ()
    assert shape.distance([], []).shape == (0,)
    assert torch.equal(shape.distance(np.arange(20.0)[:, None], np.arange(20)), shape.distance_matrix())
    for i, j, message in [(0, 20, "`j`.* found 20"), (-1, 0, "`i`.* found -1"), ([0, 1], [0, 1, 2], "broadcast")]:
        with pytest.raises(ValueError, match=message):
            shape.distance(i, j)


def test_a_cloud_uses_its_undirected_ten_nearest_neighbours():
    from sklearn.neighbors import kneighbors_graph

    points = make_sphere(300)[0]
    expected = dijkstra(kneighbors_graph(points, 10, mode="distance"), directed=False)
    np.testing.assert_allclose(Shape(points).distance_matrix(), expected, rtol=1e-12)
    assert Shape(points[:3]).diameter.item() == pytest.approx(pdist(points[:3]).max())
    assert Shape(points[:1]).diameter == 0
    assert Shape(np.repeat(points[:1], 30, axis=0)).distance_matrix().max() == 0
    with pytest.raises(ValueError, match="point cloud"):
        Shape(points, geodesics="heat").distance(0, 1)


@pytest.mark.parametrize("steps_per_gap", [3, 7, 13, 27, 150])
def test_scan_lines_are_joined_along_the_whole_gap(steps_per_gap):
    points = make_sheet(4, per_line := 8 * steps_per_gap, width=1 / steps_per_gap)[0]
    i = np.arange(0, 3 * per_line, 5)
    assert Shape(points).distance(i, i + per_line).max() < 1.2


def test_far_parts_of_a_cloud_are_joined_by_few_edges_that_shorten_nothing():
    ball = make_sphere(1500)[0]
    shape = Shape(np.vstack([ball, ball + 20 * np.eye(3)[0], ball[:12] / 100 - 20 * np.eye(3)[0]]))
    i = np.arange(1500)
    assert torch.equal(shape.distance(0, i), Shape(ball).distance(0, i))
    assert 18 < shape.distance(0, i + 1500).min() < shape.diameter < 45
    assert len(shape.edges) < 30 * shape.n_vertices


def test_the_graph_of_a_lattice_depends_on_neither_rounding_nor_order():
    lattice = np.argwhere(np.ones((5, 5, 5)))
    order = np.random.default_rng(0).permutation(125)
    expected = Shape(lattice).distance_matrix()[order][:, order]
    np.testing.assert_allclose(Shape(0.1 * lattice[order] + 3).distance_matrix(), 0.1 * expected, rtol=1e-12)


def test_copies_in_a_cloud_count_as_one_point():
    points = make_sphere(60)[0]
    duplicate_of = np.arange(600) % 60
    assert torch.equal(
        Shape(points[duplicate_of]).distance_matrix(), Shape(points).distance_matrix()[duplicate_of][:, duplicate_of]
    )


@pytest.mark.parametrize("seed", range(3))
def test_euclidean_diameter(seed):
    rng = np.random.default_rng(seed)
    ball = make_sphere(900, seed)[0]
    simplex = np.eye(3)[rng.integers(3, size=900)] + 1e-3 * ball
    clouds = [ball, ball[ball[:, 0] > 0], ball + 1e6, simplex, rng.normal(size=(900, 3)), make_globe(20, 40)[0]]
    for points in [
        *clouds,
        make_torus(31, 9)[0],
        ball * (1 + ball.prod(axis=1, keepdims=True) / 5),
        rng.random((900, 2)),
        np.ones((5, 3)),
        ball[:2],
    ]:
        assert Shape(points).euclidean_diameter.item() == pytest.approx(pdist(points).max(), rel=1e-12)


def test_areas_and_the_cotan_laplacian(device):
    potpourri3d = pytest.importorskip("potpourri3d")
    shape = Shape(VERTICES, FACES).to(device)
    keep = np.arange(20) != 6
    np.testing.assert_allclose(shape.vertex_areas.cpu(), potpourri3d.vertex_areas(VERTICES, FACES))
    assert shape.area.item() == pytest.approx(potpourri3d.face_areas(VERTICES, FACES).sum())
    for mask, faces in [(None, FACES), (torch.tensor(keep, device=device), FACES[keep[FACES].all(axis=1)])]:
        stiffness, mass = to_dense(shape.stiffness_and_mass(mask))
        np.testing.assert_allclose(stiffness, potpourri3d.cotan_laplacian(VERTICES, faces).toarray(), atol=1e-12)
        np.testing.assert_allclose(mass, potpourri3d.vertex_areas(VERTICES, faces))


def test_the_robust_laplacian():
    library = pytest.importorskip("robust_laplacian")
    vertices, faces = make_sphere(100)
    for shape, (stiffness, mass) in [
        (Shape(vertices, faces, laplacian="robust"), library.mesh_laplacian(vertices, faces)),
        (Shape(vertices), library.point_cloud_laplacian(vertices - vertices.mean(0))),
    ]:
        np.testing.assert_allclose(to_dense(shape.stiffness_and_mass())[0], stiffness.toarray(), atol=1e-12)
        np.testing.assert_allclose(shape.stiffness_and_mass()[1], mass.diagonal())
        assert not any(part.any() for part in to_dense(shape.stiffness_and_mass(torch.arange(100) == 0)))
    assert Shape(vertices).area.item() == pytest.approx(mass.sum())
    assert Shape(np.vstack([vertices, vertices[:50]])).area.item() == pytest.approx(mass.sum())
    assert Shape(vertices + 100).area.item() == pytest.approx(mass.sum())
    line = np.outer(np.arange(50), [1, 0, 0])
    assert Shape(line).area == 0
    with pytest.raises(ValueError, match="on a line"):
        _ = Shape(np.vstack([line, np.roll(line, 1, axis=1) + 100])).area


@pytest.mark.parametrize(("steps_per_gap", "noise"), [(1, 0), (5, 0), (18, 0), (18, 0.001), (40, 0.001)])
def test_the_area_of_a_lattice_and_of_scan_lines(steps_per_gap, noise):
    pytest.importorskip("robust_laplacian")
    points = make_sheet(7, 5 * steps_per_gap + 1, width=1 / steps_per_gap)[0]
    points += noise * np.random.default_rng(0).normal(size=points.shape)
    assert Shape(points).area.item() == pytest.approx(30, rel=0.06)


def test_every_form_of_a_shape():
    padded = np.vstack([FACES, [[-1, -1, -1]]])
    forms = [
        (VERTICES, FACES),
        [VERTICES.tolist(), FACES.tolist()],
        (torch.tensor(VERTICES, requires_grad=True), torch.tensor(padded).int()),
        (np.asfortranarray(VERTICES), FACES.astype(float)),
        SimpleNamespace(vertices=VERTICES, faces=FACES),
        SimpleNamespace(pos=torch.tensor(VERTICES), face=torch.tensor(FACES).T),
    ]
    for form in forms:
        shape = as_shape("shape_a", form, CPU)
        np.testing.assert_array_equal(shape.vertices, VERTICES)
        np.testing.assert_array_equal(shape.faces, FACES)
    assert as_shape("shape_a", VERTICES[:2].tolist(), CPU).faces is None
    assert Shape(torch.tensor(VERTICES).bfloat16(), FACES).vertices.dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ((VERTICES.T, FACES), r"\[n, 3\].*\[3, 20\]"),
        ((VERTICES * np.nan, FACES), "finite"),
        ((VERTICES, FACES + 1), "found 20. They look 1-based"),
        ((VERTICES, FACES - 1), "found -1"),
        ((VERTICES, FACES + 0.5), "whole numbers"),
        ((VERTICES, [[0, 1, 5, 4]]), "triangles"),
        (np.empty((0, 3)), "n ≥ 1"),
        ("cat.off", "real numbers"),
    ],
)
def test_bad_shapes_are_named(form, message):
    with pytest.raises((ValueError, TypeError), match=f"`shape_b`.*{message}"):
        as_shape("shape_b", form, CPU)


@pytest.mark.parametrize("option", ["geodesics", "laplacian"])
def test_unknown_options(option):
    with pytest.raises(ValueError, match=f"`{option}` must be one of"):
        Shape(VERTICES, FACES, **{option: "best"})


@pytest.mark.parametrize("workers", [0, 1])
def test_a_data_loader_makes_lists_of_shapes(workers):
    items = [{"shape": Shape(*make_sheet(n, 3), laplacian="robust"), "n": n} for n in (3, 4)]
    (batch,) = DataLoader(items, batch_size=2, num_workers=workers)
    assert [(shape.area.item(), shape.laplacian) for shape in batch["shape"]] == [(4, "robust"), (6, "robust")]


def test_copies_keep_the_content_and_not_the_solvers(device):
    pytest.importorskip("potpourri3d")
    shape = Shape(VERTICES, FACES, "heat").to(device)
    expected = shape.distance_matrix()
    pickled = pickle.dumps(shape)
    assert len(pickled) < 2000
    MESH_CACHE.clear()
    for shape_copy in (pickle.loads(pickled), copy.deepcopy(shape), shape.to("cpu").to(device)):
        assert shape_copy.vertices.device == shape_copy.faces.device == shape_copy.area.device == device
        assert torch.equal(shape_copy.distance_matrix(), expected)


def test_a_shape_as_the_first_release_pickled_it():
    class OldMesh:
        def __reduce__(self):
            return shared_mesh, (VERTICES, FACES)

    class OldShape:
        def __reduce__(self):
            state = {"geodesics": "dijkstra", "laplacian": "cotan", "_device": CPU, "_dtype": torch.float32}
            return object.__new__, (Shape,), state | {"_width": 3, "_mesh": OldMesh(), "_tensors": {}}

    pickled = pickle.dumps(OldShape())
    assert b"torch_corrmetrics.geometry.shape" in pickled
    assert b"torch_corrmetrics.geometry.mesh" in pickled
    shape = pickle.loads(pickled)
    assert (shape.vertices.dtype, shape.stray_vertices) == (torch.float32, None)
    assert torch.equal(shape.distance_matrix(), Shape(VERTICES, FACES).distance_matrix())


def test_a_mesh_that_arrives_as_fresh_tensors_is_solved_once(monkeypatch):
    mesh = make_sphere(400)
    (i, j) = torch.randint(400, (2, 400), generator=torch.Generator().manual_seed(0))

    def run_epoch():
        shape = Shape(*map(torch.tensor, mesh))
        return shape.distance(i, j) / shape.diameter

    with torch.inference_mode():
        first = run_epoch()
        _ = run_epoch()
    monkeypatch.delattr(paths, "compute_shortest_paths")
    monkeypatch.delattr(paths, "search_pairs")
    assert torch.equal(run_epoch(), first)


def test_the_cache_tells_meshes_apart_and_is_not_affected_by_writes():
    vertices, faces = make_sheet(5, 4)
    shape = Shape(vertices, faces)
    expected = shape.distance_matrix().clone()
    for result in (shape.vertices, shape.faces, shape.vertex_areas, shape.diameter, shape.distance_matrix()):
        result.zero_()
    assert torch.equal(Shape(vertices, faces).distance_matrix(), expected)
    assert Shape(vertices, faces).area == 12
    assert Shape(vertices, faces[1:]).area == 11.5
    vertices[[10, 19]] = vertices[[19, 10]]  # leaves the checksum as it was
    np.testing.assert_array_equal(
        Shape(vertices, faces).distance_matrix(), dijkstra(build_edge_matrix(vertices, faces))
    )
    assert torch.equal(shape.distance_matrix(), expected)


def test_the_cache_of_rows_is_bounded(monkeypatch):
    monkeypatch.setattr(ROW_CACHE, "capacity", 2 * 8 * 300**2)
    for seed in range(5):
        for _ in range(2):
            Shape(*make_sphere(300, seed)).distance_matrix()
    assert ROW_CACHE.size == ROW_CACHE.capacity


def test_a_meshs_size_in_the_cache_covers_its_results():
    def compute_properties(shape):
        return (
            shape.edges,
            shape.area,
            shape.stiffness_and_mass(),
            shape.distance(0, 1),
            shape._mesh.graph.locality_rank,
        )

    mesh = make_torus(60, 50)
    compute_properties(Shape(*make_torus(20, 20)))  # imports
    MESH_CACHE.clear()
    tracemalloc.start()
    compute_properties(Shape(*mesh))
    allocated_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert allocated_bytes < MESH_CACHE.size < 1.5 * allocated_bytes


def test_heat_solvers_count_toward_the_cache_and_rows_do_not_keep_them(monkeypatch):
    pytest.importorskip("potpourri3d")
    monkeypatch.setattr(MESH_CACHE, "capacity", 4 * 2**20)  # two solvers of 600 faces, or dozens of bare meshes

    def solve_mesh(n, seed):
        shape = Shape(*make_sphere(n, seed), "heat")
        shape.distance(0, 1)
        return weakref.ref(shape._mesh)

    meshes = [solve_mesh(300, seed) for seed in range(5)] + [solve_mesh(1500, 0)]  # the last outgrows the cache
    assert [mesh() is not None for mesh in meshes] == [False, False, False, True, True, False]
    assert MESH_CACHE.size <= MESH_CACHE.capacity


def test_a_cache_evicts_the_least_recently_used_entry():
    cache = BoundedCache(capacity=2)
    cache.put("a", 1, size=1)
    cache.put("b", 2, size=1)
    cache.get("a")
    cache.put("c", 3, size=1)
    cache.put("huge", 4, size=3)
    assert [cache.get(key) for key in ("a", "b", "c", "huge")] == [1, None, 3, None]


def test_a_shape_first_used_in_validation_can_train():
    shape = Shape(VERTICES, FACES)
    with torch.inference_mode():
        _ = shape.vertices
    weight = torch.ones(3, dtype=torch.float64, requires_grad=True)
    (shape.vertices @ weight).sum().backward()
    np.testing.assert_allclose(weight.grad, VERTICES.sum(axis=0))


def test_a_matrix_that_cannot_fit_is_refused():
    with pytest.raises(MemoryError, match=r"would need 7,450\.58 GiB"):
        Shape(np.zeros((1_000_000, 3))).distance_matrix()
