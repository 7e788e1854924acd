"""Heat and exact geodesics, and how every method treats a degenerate mesh."""

import numpy as np
import pytest
import torch
from scipy.sparse.csgraph import dijkstra
from scipy.spatial.distance import cdist

from benchmarks.meshes import build_edge_matrix, join_meshes, make_sheet, make_sphere, make_torus
from torch_corrmetrics import Shape
from torch_corrmetrics.geometry import GEODESICS, heat
from torch_corrmetrics.geometry.cache import ROW_CACHE

igl = pytest.importorskip("igl")
potpourri3d = pytest.importorskip("potpourri3d")
pytest.importorskip("robust_laplacian")

VERTICES, FACES = make_sheet(6, 5, bumps=0.1)
N = len(VERTICES)


def compute_reference(method, vertices, faces):
    all_vertices = np.arange(len(vertices))
    if method == "heat":
        return np.stack(
            list(map(potpourri3d.MeshHeatMethodDistanceSolver(vertices, faces).compute_distance, all_vertices))
        )
    if method == "exact":
        return np.stack(
            [igl.exact_geodesic(vertices, faces, VS=source, VT=all_vertices) for source in all_vertices[:, None]]
        )
    return dijkstra(build_edge_matrix(vertices, faces))


def assert_distances(shape, expected, tolerance=1e-9):
    """Pairs first, while no row is cached; then the diameter, the matrix, and pairs from the cache."""
    i, j = np.random.default_rng(0).integers(len(expected), size=(2, len(expected)))
    np.testing.assert_allclose(shape.distance(i, j).cpu(), expected[i, j], atol=tolerance)
    assert shape.diameter.item() == pytest.approx(expected[expected < np.inf].max(), abs=tolerance)
    np.testing.assert_allclose(shape.distance_matrix().cpu(), expected, atol=tolerance)
    np.testing.assert_allclose(shape.distance(j, i).cpu(), expected[j, i], atol=tolerance)


def join_blocks(*blocks):
    """The distances of components that lie one after the other."""
    result = np.full((sum(map(len, blocks)),) * 2, np.inf)
    offset = 0
    for block in blocks:
        result[offset : offset + len(block), offset : offset + len(block)] = block
        offset += len(block)
    return result


@pytest.mark.parametrize("method", ["heat", "exact"])
@pytest.mark.parametrize("mesh", [make_sphere(270), make_torus(14, 8)], ids=["sphere", "torus"])
def test_a_clean_mesh_gives_the_librarys_values(device, method, mesh):
    assert_distances(Shape(*mesh, method).to(device), compute_reference(method, *mesh))


def test_exact_geodesics_in_a_plane_are_straight():
    vertices, faces = make_sheet(9, 7, width=0.3)
    assert_distances(Shape(vertices + 1e6, faces, "exact"), cdist(vertices, vertices), 1e-8)


def test_rows_are_solved_once_unless_the_cache_is_full(monkeypatch):
    monkeypatch.setattr(ROW_CACHE, "capacity", 8 * N * 10)
    solved_sources = []
    solve = heat.HeatSurface._solve_rows
    monkeypatch.setattr(heat.HeatSurface, "_solve_rows", lambda self, i: solved_sources.extend(i) or solve(self, i))
    with torch.inference_mode():
        Shape(VERTICES, FACES, "heat").distance([3, 3, 4], [0, 1, 2])
    Shape(VERTICES, FACES, "heat").distance([3, 4, 5], 9)
    assert sorted(solved_sources) == [3, 4, 5]
    assert_distances(Shape(VERTICES, FACES, "heat"), compute_reference("heat", VERTICES, FACES))


@pytest.mark.parametrize("method", GEODESICS)
class TestDirtyMeshes:
    def test_a_boundary(self, method):
        faces = np.delete(FACES, [9, 29], axis=0)  # a hole
        assert_distances(Shape(VERTICES, faces, method), compute_reference(method, VERTICES, faces))

    def test_several_components(self, method):
        parts = [(VERTICES, FACES), make_sphere(20), make_sheet(2, 2)]
        assert_distances(
            Shape(*join_meshes(*parts), method), join_blocks(*(compute_reference(method, *part) for part in parts))
        )

    def test_a_mesh_that_stores_each_triangle_on_its_own(self, method):
        copies = VERTICES[FACES.ravel()]
        copies[::2] = np.where(copies[::2] == 0, -0.0, copies[::2])
        shape = Shape(copies, np.arange(FACES.size).reshape(-1, 3), method)
        assert_distances(shape, compute_reference(method, VERTICES, FACES)[FACES.ravel()][:, FACES.ravel()])
        assert (shape.n_vertices, len(shape.edges)) == (FACES.size, FACES.size)

    def test_a_seam_within_a_component_stays_open(self, method):
        vertices, faces = make_sheet(9, 3)
        angle = vertices[:, 0] % 8 * np.pi / 4
        tube = np.stack([np.cos(angle), np.sin(angle), vertices[:, 1]], axis=1), faces
        assert_distances(
            Shape(*join_meshes(tube, make_sheet(2, 2)), method),
            join_blocks(compute_reference(method, *tube), compute_reference(method, *make_sheet(2, 2))),
        )

    @pytest.mark.parametrize("far", [9, 3e38])  # scanners mark a lost point with float32's largest number
    def test_unreferenced_vertices(self, method, far):
        shape = Shape(np.vstack([[far, 9, 9], VERTICES, VERTICES[0]]), FACES + 1, method)
        assert_distances(shape, join_blocks([[0]], compute_reference(method, VERTICES, FACES), [[0]]))

    def test_a_duplicate_vertex_on_an_edge_of_length_zero(self, method):
        faces = FACES.copy()
        row = np.flatnonzero(faces[:, 0] == 12)[0]
        _, b, c = faces[row]
        faces[row, 0] = N
        shape = Shape(np.vstack([VERTICES, VERTICES[12]]), np.vstack([faces, [12, b, N], [12, N, c]]), method)
        duplicate_of = [*range(N), 12]
        assert_distances(shape, compute_reference(method, VERTICES, FACES)[duplicate_of][:, duplicate_of])

    def test_repeated_flipped_and_collapsed_faces(self, method):
        faces = np.vstack([FACES[:-1], FACES[-1, ::-1], FACES[3], FACES[4, ::-1], [0, 0, 1], [7, 7, 7]])
        assert_distances(Shape(VERTICES, faces, method), compute_reference(method, VERTICES, FACES))

    def test_nothing_but_collapsed_faces(self, method):
        assert Shape(np.zeros((3, 3)), [[0, 1, 2]], method).distance_matrix().max() == 0

    @pytest.mark.parametrize(("length", "width"), [(100, 1), (1000, 1), (200, 1e-3), (200, 6e-4), (50, 1e-7)])
    def test_a_thin_strip(self, method, length, width):
        shape = Shape(*make_sheet(length, 2, width), method)
        if method == "heat" and (length, width) != (100, 1):
            with pytest.raises(ValueError, match="thin strips"):
                shape.distance(0, 2 * length - 1)
        else:
            assert shape.distance(0, 2 * length - 1).item() == pytest.approx(length - 1, rel=0.01)


@pytest.mark.parametrize("method", ["dijkstra", "heat"])
@pytest.mark.parametrize(
    ("vertices", "faces"),
    [
        ([(VERTICES[0] + VERTICES[5]) / 2], [0, 5, N]),
        ([[2, 2.5, 1]], [12, 13, N]),
        ([[2, 2.5, 1], [2, 1.5, 1]], [12, N, N + 1]),
    ],
    ids=["zero area", "fin", "pinch"],
)
def test_a_mesh_that_is_not_manifold_gives_the_librarys_values(method, vertices, faces):
    mesh = np.vstack([VERTICES, vertices]), np.vstack([FACES, faces])
    assert_distances(Shape(*mesh, method), compute_reference(method, *mesh))


@pytest.mark.parametrize("laplacian", ["cotan", "robust"])
def test_unreferenced_vertices_and_flat_faces_add_no_energy(laplacian):
    def compute_energy_and_area(vertices, faces):
        stiffness, mass = Shape(vertices, faces, laplacian=laplacian).stiffness_and_mass()
        return [(torch.tensor(vertices) * (stiffness @ torch.tensor(vertices))).sum(), mass.sum()]

    vertices = np.vstack([VERTICES, [9, 9, 9], 0.3 * VERTICES[0] + 0.7 * VERTICES[1], VERTICES[5]])
    faces = np.vstack([FACES, [0, 1, N + 1], [5, 0, N + 2], [2, 2, 3]])
    np.testing.assert_allclose(
        compute_energy_and_area(vertices, faces), compute_energy_and_area(VERTICES, FACES), rtol=1e-3
    )


def test_the_robust_laplacian_of_an_unwelded_mesh():
    def compute_energy_and_area(vertices, faces):
        stiffness, mass = Shape(vertices, faces, laplacian="robust").stiffness_and_mass()
        squares = torch.tensor(vertices) ** 2
        return [(squares * (stiffness @ squares)).sum(), mass.sum()]

    vertices, faces = make_sheet(6, 5, bumps=0.3)
    unwelded = vertices[faces.ravel()], np.arange(faces.size).reshape(-1, 3)
    np.testing.assert_allclose(compute_energy_and_area(*unwelded), compute_energy_and_area(vertices, faces), rtol=1e-9)


def test_heat_is_refused_where_it_underestimates_across_stretched_faces():
    shape = Shape(*make_sheet(60, 4, width=200), "heat")
    i = np.arange(230)
    for call in (lambda: shape.distance(i, i + 8), lambda: shape.distance(101, 109), shape.distance_matrix):
        with pytest.raises(ValueError, match=r"under 0\.7 of the straight lines"):
            call()
    assert shape.distance(100, 103).item() == pytest.approx(600, rel=0.05)


def test_the_heat_diameter_of_a_large_mesh_is_refused():
    with pytest.raises(ValueError, match=r"limited to 50,000 vertices.*sqrt_area"):
        _ = Shape(*make_sheet(230, 230), "heat").diameter


@pytest.mark.parametrize(
    "name", ["cat_lion/cat-00", "cat_lion/lion-00", "partial_cat/cuts-cat", "partial_cat/cuts-cat1"]
)
def test_the_heat_check_passes_real_meshes(data_dir, name):
    shape = Shape.load(data_dir / f"{name}.off", geodesics="heat")
    along_edges = Shape(shape.vertices, shape.faces).distance(0, np.arange(shape.n_vertices))
    assert 0.85 < shape.distance(0, np.arange(shape.n_vertices)).mean() / along_edges.mean() < 1
    i, j = shape.edges[:: len(shape.edges) // 100].T  # the best of maps, and then its worst error alone
    ratios = shape.distance(i, j) / (shape.vertices[i] - shape.vertices[j]).norm(dim=1)
    assert ratios.min() < 0.7 < ratios.mean()
    assert shape.distance(i[ratios.argmin()], j[ratios.argmin()]) > 0
