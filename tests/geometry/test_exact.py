"""Exact geodesics where the answer is known, also on degenerate and non-manifold meshes."""

import signal
import time

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from benchmarks.meshes import make_globe, make_sheet, make_sphere
from torch_corrmetrics import Shape
from torch_corrmetrics.geometry import exact


def compute_checked_matrix(vertices, faces):
    """Return the matrix, after checking that it is symmetric, never above Dijkstra's, and the same pair by pair."""
    shape = Shape(vertices, faces, "exact")
    n = len(vertices)
    i = np.arange(n)
    j = np.random.default_rng(0).permutation(n)
    pairs = shape.distance(i, j)
    matrix = shape.distance_matrix().numpy()
    np.testing.assert_allclose(pairs, matrix[i, j], rtol=0, atol=1e-10)
    np.testing.assert_allclose(matrix, matrix.T, rtol=0, atol=1e-10)
    assert (matrix <= Shape(vertices, faces).distance_matrix().numpy() + 1e-11).all()
    assert shape.diameter.item() == pytest.approx(matrix[matrix < np.inf].max(), abs=1e-10)
    return matrix


def assert_distances(vertices, faces, expected):
    n = len(expected)
    np.testing.assert_allclose(compute_checked_matrix(vertices, faces)[:n, :n], expected, rtol=0, atol=1e-10)


def add_slivers(vertices, faces, rng, flat):
    """The same surface, with faces split at points on or near an edge. Splits pile up, and some points coincide."""
    vertices = list(vertices)
    faces = faces.tolist()
    for _ in range(15):
        face = faces.pop(rng.choice([-1, -2, -3, rng.integers(len(faces))]))
        a, b, c = rng.permutation(face)
        along = rng.choice([0.5, rng.random(), 10 ** -rng.uniform(1, 11)])
        inward = 0 if flat else 10 ** -rng.uniform(2, 16)
        new = len(vertices)
        vertices.append((1 - inward) * ((1 - along) * vertices[a] + along * vertices[b]) + inward * vertices[c])
        faces += [[a, new, c], [new, b, c], [a, b, new]]
    return np.array(vertices), np.array(faces)


def test_rough_meshes_give_libigls_values():
    igl = pytest.importorskip("igl")
    for seed, stretch in enumerate([1, 1, 0.05, 10]):
        vertices, faces = make_sphere(50, seed)
        vertices *= np.random.default_rng(seed).uniform(0.3, 1.7, (50, 1)) * [1, 1, stretch]
        all_vertices = np.arange(50)
        assert_distances(
            vertices, faces, [igl.exact_geodesic(vertices, faces, VS=i, VT=all_vertices) for i in all_vertices[:, None]]
        )


@pytest.mark.parametrize("scale", [1e-100, 1e100])
def test_the_unit_of_length_changes_nothing(scale):
    vertices, faces = make_sheet(6, 5)
    actual = Shape(scale * vertices, faces, "exact").distance_matrix()
    np.testing.assert_allclose(actual / scale, cdist(vertices, vertices), atol=1e-12)


@pytest.mark.parametrize("flat", [True, False], ids=["zero area", "slivers"])
def test_degenerate_faces_change_no_distance(flat):
    bumpy_mesh = make_sphere(20)[0] * np.linspace(0.6, 1.4, 20)[:, None], make_sphere(20)[1]
    expected = compute_checked_matrix(*bumpy_mesh)
    for seed in range(60):
        vertices, faces = add_slivers(*make_sheet(3, 3), rng := np.random.default_rng(seed), flat)
        assert_distances(vertices, faces, cdist(vertices, vertices))
        if seed < 10:
            assert_distances(*add_slivers(*bumpy_mesh, rng, flat), expected)


def test_a_path_crosses_the_spine_of_a_book_between_any_two_pages():
    page, faces = make_sheet(4, 4)
    angles = [0, 1, 3, 5]
    vertices = np.vstack([np.column_stack([np.outer(page[:, 0], [np.cos(a), np.sin(a)]), page[:, 1]]) for a in angles])
    faces = np.vstack([np.where(faces < 4, faces, faces + 16 * k) for k in range(4)])  # they share the first's spine
    used = np.unique(faces)
    flat = np.tile(page, (4, 1))
    number = np.arange(64) // 16
    expected = np.where(number[:, None] == number, cdist(flat, flat), cdist(flat, flat * [-1, 1, 1]))
    assert_distances(vertices[used], np.searchsorted(used, faces), expected[used][:, used])


def test_a_signal_interrupts_a_row():
    Shape(*make_sheet(3, 3), "exact").distance_matrix()  # compiles
    shape = Shape(*make_sphere(100_000), "exact")
    shape.distance(0, 0)  # builds the tables
    previous_handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    start_time = time.process_time()
    signal.setitimer(signal.ITIMER_REAL, 0.3)
    try:
        with pytest.raises(KeyboardInterrupt):
            shape.distance(0, np.arange(100_000))
    finally:
        signal.signal(signal.SIGALRM, previous_handler)
    assert time.process_time() - start_time < 3  # the whole row takes over 10 s


def test_a_fin_does_not_change_distances():
    vertices, faces = make_sheet(6, 5)
    assert_distances(np.vstack([vertices, [2, 2.5, 1]]), np.vstack([faces, [12, 13, 30]]), cdist(vertices, vertices))


def test_a_path_between_two_spikes_passes_through_their_pinch():
    vertices, faces = make_globe(3, 5)
    vertices = (vertices - vertices[-1]) * [0.1, 0.1, 1]  # the angles at the last vertex add up to far less than π
    spike_distances = compute_checked_matrix(vertices, faces)
    n = len(vertices)
    across = spike_distances[:, -1:] + spike_distances[-1, :-1]
    mirrored = np.where(faces == n - 1, faces, faces + n)
    expected = np.block([[spike_distances, across], [across.T, spike_distances[:-1, :-1]]])
    assert_distances(np.vstack([vertices, -vertices[:-1]]), np.vstack([faces, mirrored]), expected)


def test_a_face_that_repeats_a_vertex_is_an_edge():
    assert compute_checked_matrix([[0, 0], [1, 0], [0, 1], [-2, 0]], [[0, 1, 2], [0, 3, 3]])[2, 3] == 3


def test_coincident_sheets_do_not_multiply_the_work():
    vertices, faces = make_sheet(30, 30)
    (a, b, c) = faces[: 29**2].T
    d = faces[29**2 :, 2]
    shape = Shape(vertices, np.vstack([faces, np.c_[a, b, d], np.c_[b, c, d]]), "exact")  # both diagonals of each cell
    np.testing.assert_allclose(shape.distance(0, np.arange(900)), np.linalg.norm(vertices, axis=1), atol=1e-10)


@pytest.mark.parametrize("width", [0, 1e-14, 1e-11, 1e-8, 1e-5])
def test_a_tube_of_almost_no_width(width):
    for seed in range(5):
        rng = np.random.default_rng(seed)
        vertices = np.outer(rng.normal(size=10), [1, 2, 3]) + width * rng.normal(size=(10, 3))
        assert (compute_checked_matrix(vertices, make_sphere(10, seed)[1]) >= cdist(vertices, vertices) - 1e-11).all()


def test_random_faces_on_a_lattice():
    for seed in range(10):
        rng = np.random.default_rng(seed)
        vertices = rng.integers(4, size=(20, 3))
        assert (
            compute_checked_matrix(vertices, rng.integers(20, size=(8 + 8 * seed, 3)))
            >= cdist(vertices, vertices) - 1e-11
        ).all()


def test_a_collapsed_map_is_solved_from_the_vertex_that_it_reaches(monkeypatch):
    solved_sources = []
    solve = exact.ExactSurface._solve_rows
    monkeypatch.setattr(exact.ExactSurface, "_solve_rows", lambda self, i: solved_sources.extend(i) or solve(self, i))
    vertices, faces = make_sheet(6, 5)
    actual = Shape(vertices, faces, "exact").distance(np.arange(30), 7)
    np.testing.assert_allclose(actual, cdist(vertices, vertices)[:, 7], atol=1e-12)
    assert solved_sources == [7]


def test_a_source_whose_searches_cost_a_row_gets_its_row(monkeypatch):
    solved_sources = []
    solve = exact.ExactSurface._solve_rows
    monkeypatch.setattr(exact.ExactSurface, "_solve_rows", lambda self, i: solved_sources.extend(i) or solve(self, i))
    vertices, faces = make_sphere(600)
    order = np.argsort(-vertices @ vertices[0])
    shape = Shape(vertices, faces, "exact")
    near = shape.distance(0, order[:30])
    assert solved_sources == []
    far = shape.distance(0, order[-30:])
    assert solved_sources == [0]
    np.testing.assert_allclose(np.r_[near, far], shape.distance(0, order)[np.r_[:30, -30:0]], atol=1e-12)


@pytest.mark.parametrize("name", ["scape_a", "cuts-cat"])
def test_real_meshes_that_are_not_manifold(data_dir, name):
    if name == "scape_a":
        mesh = tuple(np.load(data_dir / "scape_a.npz")[key] for key in ("vertices", "faces"))
    else:
        mesh = Shape.load(data_dir / "partial_cat/cuts-cat.off")
    shape = Shape(mesh, geodesics="exact")
    along_edges = Shape(mesh)
    others = np.arange(1, shape.n_vertices)
    row = shape.distance(0, others)
    ratios = row / along_edges.distance(0, others)
    assert 0.9 < ratios.mean() < 0.97
    assert ratios.max() < 1 + 1e-12
    np.testing.assert_allclose(shape.distance(others[::500], others[::500] * 0), row[::500], rtol=1e-11)
