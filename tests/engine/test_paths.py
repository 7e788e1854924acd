import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from scipy.sparse.csgraph import csgraph_from_dense, dijkstra

from benchmarks.meshes import build_edge_matrix, join_meshes, make_globe, make_sheet, make_sphere, make_torus
from tests.processes import run_python
from torch_corrmetrics._engine import dispatch, fallback, memory
from torch_corrmetrics._engine.context import ExecutionContext
from torch_corrmetrics._engine.paths import Graph, compute_diameter, compute_shortest_paths, scipy_backend, search_pairs


def make_random_graph(n, edge_count, seed, device="cpu"):
    """With loops, repeats, ties, edges of length 0 and a hub. Also returns SciPy's distances."""
    rng = np.random.default_rng(seed)
    i, j = rng.integers(n, size=(2, edge_count))
    i[: edge_count // 4] = 0
    lengths = rng.integers(8, size=edge_count) / 10
    dense = np.full((n, n), np.inf)
    np.minimum.at(dense, (i, j), lengths)
    graph = Graph.from_edges(n, *(torch.tensor(column, device=device) for column in (i, j, lengths)))
    return graph, dijkstra(csgraph_from_dense(np.minimum(dense, dense.T), null_value=np.inf))


def make_mesh_graph(mesh):
    edges = build_edge_matrix(*mesh).tocoo()
    graph = Graph.from_edges(len(mesh[0]), *map(torch.tensor, (edges.row, edges.col, edges.data)), points=mesh[0])
    return graph, dijkstra(edges.tocsr())


@pytest.mark.parametrize("backend", ["auto", "torch", "cpu", "triton"])
@pytest.mark.parametrize(
    ("n", "edge_count", "source_count"), [(1, 0, 1), (5, 0, 7), (9, 30, 0), (21, 24, 3), (19, 40, 70)]
)
def test_every_backend_gives_scipys_bits(device, backend, n, edge_count, source_count):
    if reason := backend == "triton" and fallback.get_unavailable_reason(backend, device):
        pytest.skip(reason)
    graph, expected = make_random_graph(n, edge_count, n, device)
    sources = np.random.default_rng(0).integers(n, size=source_count)
    rows = compute_shortest_paths(graph, torch.tensor(sources, device=device), ExecutionContext(backend))
    assert (rows.device, rows.dtype) == (device, torch.float64)
    np.testing.assert_array_equal(rows.cpu(), expected[sources])


@given(n=st.integers(1, 80), edge_count=st.integers(0, 200), seed=st.integers(0, 99))
def test_random_graphs(n, edge_count, seed):
    graph, expected = make_random_graph(n, edge_count, seed)
    assert sorted(graph.order.tolist()) == list(range(n))
    for backend in ("torch", "cpu"):
        np.testing.assert_array_equal(
            compute_shortest_paths(graph, torch.arange(n), ExecutionContext(backend)), expected
        )


@pytest.mark.parametrize("backend", ["torch", "cpu", "triton"])
def test_sources_go_through_in_blocks(device, backend, monkeypatch):
    if reason := backend == "triton" and fallback.get_unavailable_reason(backend, device):
        pytest.skip(reason)
    monkeypatch.setattr(memory, "get_scratch_bytes", lambda device: 4096)
    is_interpreted = backend == "triton" and device.type == "cpu"
    graph, expected = make_mesh_graph(
        make_sphere(150) if is_interpreted else make_sphere(40) if backend == "torch" else make_sphere(900)
    )
    sources = np.random.default_rng(0).integers(
        graph.n, size=130 if is_interpreted else 40 if backend == "torch" else 300
    )
    rows = compute_shortest_paths(graph, torch.tensor(sources, device=device), ExecutionContext(backend))
    np.testing.assert_array_equal(rows.cpu(), expected[sources])


@pytest.mark.cuda
def test_a_large_graph_on_a_gpu():
    vertices, faces = make_sphere(20_000)
    edges = build_edge_matrix(vertices, faces).tocoo()
    graph = Graph.from_edges(len(vertices), *(torch.tensor(part).cuda() for part in (edges.row, edges.col, edges.data)))
    sources = graph.order[:5_000]
    rows = compute_shortest_paths(graph, sources, ExecutionContext("triton"))
    np.testing.assert_array_equal(rows[::50].cpu(), dijkstra(edges.tocsr(), indices=sources[::50].cpu().numpy()))


@pytest.mark.parametrize(
    "mesh", [make_sheet(30, 30, 0.1), make_sphere(900), join_meshes(make_torus(30, 20), make_sheet(9, 9))]
)
def test_pair_searches_give_the_bits_of_whole_rows(mesh):
    (graph, expected) = make_mesh_graph(mesh)
    rng = np.random.default_rng(0)
    i = np.arange(graph.n)
    near = expected.argsort(axis=1)[i, rng.integers(8, size=graph.n)]
    random_targets = rng.permutation(graph.n)
    good = np.where(i % 100 == 0, random_targets, near)
    np.testing.assert_array_equal(search_pairs(graph, i, good, ExecutionContext("cpu")), expected[i, good])

    few = i[: graph.n // 4]
    random_targets = random_targets[: graph.n // 4]
    actual = search_pairs(graph, few, random_targets, ExecutionContext("cpu"))
    assert 0.3 < np.isnan(actual).mean() < 1  # the long pairs are left to rows
    np.testing.assert_array_equal(actual[~np.isnan(actual)], expected[few, random_targets][~np.isnan(actual)])


@pytest.mark.parametrize("mesh", [make_sheet(30, 30, 0.1), join_meshes(make_sphere(900), make_sheet(9, 9))])
def test_scipys_limited_search_gives_the_bits_of_whole_rows(mesh):
    graph, expected = make_mesh_graph(mesh)
    rng = np.random.default_rng(0)
    sources = np.arange(graph.n)
    is_near = sources % 2 == 0
    near_targets = expected.argsort(axis=1)[sources, rng.integers(8, size=graph.n)]
    targets = np.where(is_near, near_targets, rng.permutation(graph.n))
    actual = scipy_backend.search_pairs(graph, sources, targets, ExecutionContext())
    is_solved = ~np.isnan(actual)
    assert is_solved[~is_near].mean() < 0.7 < 0.95 < is_solved[is_near].mean()
    np.testing.assert_array_equal(actual[is_solved], expected[sources, targets][is_solved])


DIAMETER_CASES = {
    "sheet": (make_sheet(40, 30, bumps=0.1), 20),
    "strip": (make_sheet(600, 2), 20),
    "torus": (make_torus(50, 25), 150),
    "globe": (make_globe(25, 50), 150),
    **{f"sphere {seed}": (make_sphere(1200, seed), 150) for seed in range(4)},
    "the smaller component is longer": (join_meshes(make_sheet(25, 25), make_sheet(200, 2)), 40),
    "a tiny component is longest": (
        join_meshes(make_sphere(400), *[make_sheet(2, 2)] * 90, make_sheet(4, 2, 9.0), make_sphere(9)),
        600,
    ),
}


@pytest.mark.parametrize(("mesh", "max_row_count"), DIAMETER_CASES.values(), ids=DIAMETER_CASES)
def test_the_diameter_takes_few_rows(mesh, max_row_count):
    (graph, expected) = make_mesh_graph(mesh)
    solved_sources = []
    actual = compute_diameter(
        graph, lambda nodes: lambda sources: solved_sources.extend(sources) or expected[nodes[sources]][:, nodes]
    )
    assert actual == pytest.approx(expected[expected < np.inf].max(), rel=2e-12)
    assert len(solved_sources) <= max_row_count


def test_scipy_is_the_fallback_on_a_cpu(monkeypatch):
    monkeypatch.setattr(fallback, "get_unavailable_reason", lambda backend, device: "no compiler")
    monkeypatch.setattr(fallback, "failed_variants", set())
    graph, expected = make_random_graph(30, 50, 0)
    with pytest.warns(UserWarning, match="no compiler"), dispatch.ignore_startup_time():
        np.testing.assert_array_equal(compute_shortest_paths(graph, torch.arange(30), ExecutionContext()), expected)
    with pytest.raises(fallback.BackendUnavailableError):
        compute_shortest_paths(graph, torch.arange(30), ExecutionContext("cpu"))


def test_a_small_job_loads_no_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    script = """
import sys, torch
from benchmarks.meshes import make_sphere
from torch_corrmetrics import Shape
shape = Shape(*make_sphere(1000))
shape.distance(torch.arange(1000), torch.randperm(1000)) / shape.diameter
print("numba" in sys.modules)
"""
    assert run_python("-c", script).strip() == "False"
