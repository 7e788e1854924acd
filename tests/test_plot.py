"""Checks the plots by their artists and pixels, and the exported meshes by reading them with libigl."""

import math
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib import colormaps, pyplot
from scipy.sparse import csr_array
from scipy.spatial.distance import pdist, squareform

import torch_corrmetrics as tcm
from benchmarks.meshes import make_grid_faces
from examples import best_embedding, pictures
from torch_corrmetrics import functional, plot
from torch_corrmetrics._metric.plotting import create_offscreen_figure
from torch_corrmetrics.plot import raster, render

RNG = np.random.default_rng(0)
X_HIGH = RNG.normal(size=(40, 4))
X_LOW = X_HIGH[:, :2].copy()
GRID = np.column_stack(np.divmod(np.arange(64), 8)) / 7  # vertex 8i + j lies at (i, j) / 7
FACES = make_grid_faces(8, 8)
FLAT = tcm.Shape(GRID, FACES)
BUMPY = tcm.Shape(np.column_stack([GRID, 0.1 * RNG.random(64)]), FACES)
IDENTITY = torch.arange(64)
MIRROR = IDENTITY.view(8, 8).flip(0).flatten()  # x becomes 1 − x
TRUTH = {"shape_a": BUMPY, "corr_a": IDENTITY}
LONG_NAMES = [f"Smooth_Shells_with_ZoomOut_v{number:02}" for number in range(20)]  # 30 characters each


@pytest.fixture(autouse=True)
def close_figures():
    pyplot.close("all")
    yield
    pyplot.close("all")


@pytest.fixture
def ax():
    """Yield axes, and check afterwards that no other figure was created and that this one renders."""
    figure = create_offscreen_figure(3, 2.5)
    yield figure.subplots()
    assert not pyplot.get_fignums()
    figure.canvas.draw()


def get_pixel_colors(ax, points):
    """Return the rendered RGB colors, from 0 to 1, at `[n, 2]` data coordinates."""
    ax.figure.canvas.draw()
    pixels = np.asarray(ax.figure.canvas.buffer_rgba())
    columns, rows = ax.transData.transform(points).astype(int).T
    return pixels[len(pixels) - 1 - rows, columns, :3] / 255


def get_vertex_colors(ax):
    return [collection.get_facecolor()[:, :3] for collection in ax.collections]


def get_legend_labels(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def is_gray(colors):
    return np.ptp(colors, axis=-1) < 1e-9


def assert_inside_figure(figure, artists):
    figure.canvas.draw()
    for artist in artists:
        extent = artist.get_window_extent()
        assert figure.bbox.contains(*extent.min)
        assert figure.bbox.contains(*extent.max)


def create_interior_maps():
    """Return one map to random points inside the faces of `FLAT`, in each form that can express it."""
    rng = np.random.default_rng(1)
    face_indices = rng.integers(len(FACES), size=64)
    weights = rng.dirichlet([1, 1, 1], size=64)
    matrix = csr_array((weights.ravel(), (np.arange(64).repeat(3), FACES[face_indices].ravel())), shape=(64, 64))
    return {
        "dense": {"barycentric_ba": np.column_stack([face_indices, weights])},
        "sparse": {"barycentric_ba": matrix},
        "points": {"points_ba": matrix @ GRID},
    }


def test_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    for draw in (lambda: plot.point_scores([1], [1]), lambda: tcm.PCK().plot(torch.tensor(0.5))):
        with pytest.raises(ModuleNotFoundError, match="'plot' extra"):
            draw()


# `Metric.plot`


def test_scalars_are_drawn_as_in_torchmetrics(ax):
    metric = tcm.Trustworthiness(k=3)
    steps = [metric(X_HIGH, X_LOW), metric(X_HIGH, X_HIGH[:, 2:])]
    assert metric.plot(steps, ax) == (ax.figure, ax)
    assert list(ax.lines[0].get_ydata()) == [float(step) for step in steps]
    assert ax.get_xlabel() == "Step"
    assert ax.get_ylabel() == "Trustworthiness"


def test_evaluator_draws_labelled_bars(ax):
    evaluator = tcm.CorrespondenceEvaluator()
    scores = evaluator(p2p21=IDENTITY.roll(1), shape_b=BUMPY, **TRUTH)
    evaluator.plot(ax=ax)
    assert [label.get_text() for label in ax.get_yticklabels()] == list(scores)
    assert [bar.get_width() for bar in ax.patches] == [float(value) for value in scores.values()]


def test_list_of_dicts_draws_one_line_per_key():
    evaluator = tcm.EmbeddingEvaluator()
    steps = [evaluator(X_HIGH, X_LOW), evaluator(X_HIGH, X_HIGH[:, 2:])]
    _, ax = evaluator.plot(steps)
    assert get_legend_labels(ax) == list(steps[0])
    assert list(ax.lines[1].get_ydata()) == [float(step["trustworthiness"]) for step in steps]


def test_curves_are_labelled_by_step_and_key():
    metric = tcm.PCKCurve()
    _, ax = metric.plot([metric(IDENTITY, **TRUTH), metric(IDENTITY.roll(1), **TRUTH)])
    assert get_legend_labels(ax) == ["step 0", "step 1"]
    evaluator = tcm.EmbeddingEvaluator({"short": tcm.CoRankingCurve(5), "full": tcm.CoRankingCurve()})
    evaluator.update(X_HIGH, X_LOW)
    assert get_legend_labels(evaluator.plot()[1]) == ["short", "full"]
    assert get_legend_labels(evaluator.plot([evaluator.curves()])[1]) == ["step 0, short", "step 0, full"]


def test_unreduced_results():
    rank_error = tcm.MeanRelativeRankError(average="none")
    _, ax = rank_error.plot(rank_error(X_HIGH, X_LOW))
    assert get_legend_labels(ax) == ["mrre_false", "mrre_missing"]
    pck_curve = tcm.PCKCurve(average="none")
    _, ax = pck_curve.plot(pck_curve(torch.stack([IDENTITY, IDENTITY.roll(1), MIRROR]), **TRUTH))
    assert len(ax.lines) == 3


@pytest.mark.filterwarnings("ignore::torch_corrmetrics.UndefinedMetricWarning")
@pytest.mark.parametrize(
    "metric",
    [
        tcm.Trustworthiness(),
        tcm.Trustworthiness(average="none"),
        tcm.CoRankingCurve(),
        tcm.PCKCurve(),
        tcm.PCKCurve(average="none"),
        tcm.CorrespondenceEvaluator(),
        tcm.AlignmentMetrics(),
    ],
    ids=lambda metric: type(metric).__name__,
)
def test_metric_without_data_can_be_plotted(metric, ax):
    assert metric.plot(ax=ax) == (ax.figure, ax)


# Curves and legends


def test_pck_curves(ax):
    curves = {"exact": functional.pck_curve(IDENTITY, **TRUTH), "$_$": functional.pck_curve(MIRROR, **TRUTH)}
    plot.pck_curves(curves, ax)
    assert get_legend_labels(ax) == ["exact", r"\$_\$"]
    assert np.array_equal(ax.lines[1].get_xydata(), torch.stack(tuple(curves["$_$"]), 1))
    with pytest.raises(TypeError, match="co_ranking_curve"):
        plot.rnx_curves(curves, ax)


def test_rnx_curves(ax):
    curve = functional.co_ranking_curve(X_HIGH, X_LOW)
    plot.rnx_curves(curve, ax)
    assert ax.get_xscale() == "log"
    assert np.array_equal(ax.lines[0].get_ydata(), curve.r_nx)


@pytest.mark.parametrize("method_count", [12, 20])
def test_legend_identifies_every_curve(method_count):
    names = ["_baseline", *LONG_NAMES[1:method_count]]  # matplotlib omits a label that starts with an underscore
    figure, ax = plot.pck_curves(dict.fromkeys(names, functional.pck_curve(MIRROR, **TRUTH)))
    assert [label.strip() for label in get_legend_labels(ax)] == names
    assert len({(line.get_color(), line.get_linestyle()) for line in ax.lines}) == method_count
    assert_inside_figure(figure, [ax.get_legend()])


def test_long_result_keys_fit():
    scores = dict.fromkeys(LONG_NAMES, torch.tensor(0.5))
    figure, ax = tcm.EmbeddingEvaluator().plot(scores)
    assert_inside_figure(figure, ax.get_yticklabels())
    figure, ax = tcm.EmbeddingEvaluator().plot([scores, scores])
    assert_inside_figure(figure, [ax.get_legend()])
    figure, _ = plot.point_scores(X_LOW, X_LOW[:, 0], label=LONG_NAMES[0])
    assert_inside_figure(figure, [figure.axes[1].yaxis.label])


@pytest.mark.parametrize("kind", ["color", "error"])
@pytest.mark.parametrize("figure_size", [None, (4, 3)])
def test_long_method_names_fit_without_overlap(kind, figure_size):
    narrow_shape = tcm.Shape(GRID * [0.1, 1], FACES)
    ax = None if figure_size is None else create_offscreen_figure(*figure_size).subplots()
    options = {"corr_a": "identity"} if kind == "error" else {}
    maps = dict.fromkeys(LONG_NAMES[:3], MIRROR)
    figure, ax = plot.compare_maps(maps, narrow_shape, narrow_shape, kind=kind, ax=ax, **options)
    assert [text.get_text().replace("\n", "") for text in ax.texts][-3:] == LONG_NAMES[:3]
    assert_inside_figure(figure, ax.texts)
    assert all(left.get_window_extent().x1 < right.get_window_extent().x0 for left, right in pairwise(ax.texts))


# Color transfer and errors


def test_color_transfer(ax):
    p2p21 = IDENTITY.flip(0).where(IDENTITY != 9, -1)
    plot.color_transfer(p2p21, FLAT, (GRID, FACES), view=(0, 0), ax=ax)
    colors_a, colors_b = get_vertex_colors(ax)
    assert np.allclose(np.delete(colors_b, 9, 0), np.delete(colors_a[::-1], 9, 0))
    assert is_gray(colors_b[9])
    assert len(np.unique(colors_a, axis=0)) == 64
    assert [text.get_text() for text in ax.texts] == ["A", "B"]


def test_every_map_form_transfers_the_color_of_its_point(ax):
    maps = create_interior_maps()
    plot.compare_maps(maps, FLAT, FLAT, kind="color", view=(0, 0), ax=ax)
    colors_a, *colors_by_form = get_vertex_colors(ax)
    expected = maps["sparse"]["barycentric_ba"] @ colors_a  # the colors are linear in the position
    assert len(colors_by_form) == 3
    assert all(np.allclose(actual, expected) for actual in colors_by_form)


def test_near_surface_occludes_far_surface():
    triangle = np.array([[0, 0, 0], [1, 0, 0], [0.5, 1, 0]])
    layers = tcm.Shape(np.vstack([np.add(triangle, [0, 0, 0.1]), triangle]), [[0, 1, 2], [3, 4, 5]])
    _, front = plot.color_transfer(range(6), layers, layers, view=(0, 0))
    _, back = plot.color_transfer(range(6), layers, layers, view=(180, 0))
    center = [(0.5, -0.1)]
    assert get_pixel_colors(front, center)[0, 2] > 2 * get_pixel_colors(back, center)[0, 2]  # blue increases with z


def test_mesh_error_is_drawn_at_its_vertex(ax):
    p2p21 = IDENTITY.where(IDENTITY != 18, 63)
    landmarks = IDENTITY[:40].flip(0)
    plot.mesh_error(p2p21, FLAT, FLAT, corr_a=landmarks, corr_b=landmarks, view=(0, 0), ax=ax)
    (colors,) = get_vertex_colors(ax)
    assert colors.sum(1).argmin() == 18
    assert np.allclose(np.delete(colors[:48], 18, 0), colors[0])  # vertices 40 to 47 are adjacent to landmarks
    assert is_gray(colors[48:]).all()


@pytest.mark.parametrize(
    ("p2p21", "options"),
    [
        (IDENTITY.where(IDENTITY != 18, -1), {"corr_a": IDENTITY, "missing": "ignore"}),
        (IDENTITY.where(IDENTITY != 18, -1), {"corr_a": IDENTITY.where(IDENTITY != 18, -1)}),
        (IDENTITY.where(IDENTITY != 18, 63), {"corr_a": "identity", "mask_a": IDENTITY != 18}),
    ],
    ids=["ignored", "unmatched_without_truth", "masked"],
)
def test_unscored_vertex_does_not_take_the_error_of_its_neighbors(p2p21, options, ax):
    plot.mesh_error(p2p21, FLAT, FLAT, ax=ax, **options)
    (colors,) = get_vertex_colors(ax)
    assert np.flatnonzero(is_gray(colors)).tolist() == [18]


def test_errors_of_all_methods_share_one_color_scale(ax):
    maps = {**create_interior_maps(), "shifted": (IDENTITY + 8).where(IDENTITY < 56, IDENTITY)}
    options = {"corr_a": "identity", "distance": "euclidean", "normalize": None}
    plot.compare_maps(maps, FLAT, FLAT, kind="error", view=(0, 0), ax=ax, **options)
    points = [maps["points"]["points_ba"]] * 3 + [GRID[maps["shifted"]]]
    errors = np.linalg.norm(np.array(points) - GRID, axis=2)
    vmax = np.percentile(errors, 99)
    _, colorbar_ax = ax.figure.axes
    assert colorbar_ax.get_ylim() == pytest.approx((0, vmax))
    assert colorbar_ax.get_ylabel() == "Euclidean error"
    brightness = np.array(get_vertex_colors(ax)) / colormaps["YlOrRd"](errors / vmax)[..., :3].clip(min=1e-9)
    assert np.allclose(brightness[..., 0], brightness[0, 0, 0])  # the lighting of a flat shape is uniform


def test_point_clouds_on_any_device(device, ax):
    cloud = BUMPY.vertices.to(device)
    identity = IDENTITY.to(device)
    plot.mesh_error(identity, cloud, cloud, corr_a=identity, distance="euclidean", up="z", ax=ax)
    assert len(ax.collections[0].get_offsets()) == 64


# Texture transfer


def test_rasterizer_matches_brute_force(monkeypatch):
    monkeypatch.setattr(raster, "MAX_BLOCK_SIZE", 50)
    rng = np.random.default_rng(2)
    points = rng.random((36, 3)) * [30, 20, 1]
    points[1, 1] = points[0, 1]  # a horizontal edge
    faces = np.arange(36).reshape(12, 3)  # intersecting triangles, which no drawing order shows correctly
    attributes = rng.random((36, 2))
    rows, columns = np.indices((20, 30))
    centers = np.stack([columns + 0.5, rows + 0.5, np.ones((20, 30))], axis=2)
    expected = np.full((20, 30, 2), np.nan)
    depths = np.full((20, 30), -np.inf)
    for face in faces:
        weights = centers @ np.linalg.inv(np.column_stack([points[face, :2], np.ones(3)]))
        is_visible = (weights >= 0).all(axis=2) & (weights @ points[face, 2] > depths)
        depths[is_visible] = weights[is_visible] @ points[face, 2]
        expected[is_visible] = weights[is_visible] @ attributes[face]
    degenerate_faces = [[0, 0, 0], [3, 3, 4]]
    actual = raster.rasterize(points, np.vstack([faces, degenerate_faces]), attributes, height=20, width=30)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_texture_is_sampled_per_pixel_and_follows_the_map(monkeypatch):
    monkeypatch.setattr(render, "PIXELS_PER_UNIT", 200)
    square = tcm.Shape([[0, 0], [1, 0], [1, 1], [0, 1]], [[0, 1, 2], [0, 2, 3]])
    maps = {"mirrored": [1, 0, 3, 2], "partial": [0, -1, 2, 3]}
    _, ax = plot.compare_maps(maps, square, square, n_squares=5, view=(0, 0))
    x, y = np.indices((5, 5))
    centers = np.column_stack([x.ravel(), y.ravel()]) / 5 + 0.1
    origins = [image.get_extent()[::2] for image in ax.images]
    colors_a, mirrored, partial = (get_pixel_colors(ax, centers + origin).reshape(5, 5, 3) for origin in origins)
    assert np.array_equal(colors_a.min(axis=2) < 0.6, (x + y) % 2 == 0)
    assert np.allclose(mirrored, colors_a[::-1], atol=0.02)
    assert not np.allclose(mirrored, colors_a, atol=0.2)  # the pattern alone is symmetric
    assert is_gray(partial[x > y]).all()
    assert np.allclose(partial[x < y], colors_a[x < y], atol=0.02)


def test_exported_files_hold_the_texture_of_the_plot(tmp_path):
    vertices = np.insert(GRID * [1, 3], 1, 0.1 * GRID[:, 0], axis=1) + 5  # x and z are the widest axes
    shape_a = tcm.Shape(vertices, FACES)
    paths = plot.export_texture_transfer({"ours/v2": MIRROR}, shape_a, BUMPY, tmp_path / "new", n_squares=6)
    assert [path.name for path in paths] == ["A.obj", "B_ours_v2.obj", "A.mtl", "B_ours_v2.mtl", "checkerboard.png"]
    assert "mtllib B_ours_v2.mtl\n" in paths[1].read_text()
    assert "map_Kd checkerboard.png\n" in paths[3].read_text()
    assert set((tmp_path / "new").iterdir()) == set(paths)
    igl = pytest.importorskip("igl")
    for path, shape, expected_uv in [(paths[0], shape_a, GRID), (paths[1], BUMPY, GRID[MIRROR])]:
        actual_vertices, actual_uv, _, actual_faces, uv_faces, _ = igl.readOBJ(path)
        assert np.array_equal(actual_vertices, shape.vertices)
        assert np.array_equal(actual_faces, FACES)
        assert np.allclose(actual_uv[uv_faces], expected_uv[FACES], atol=1e-6)
    image = pyplot.imread(paths[-1])
    assert image.shape[:2] == (1020, 340)  # 6 by 2 squares

    # The exported texture, the exported cloud and the plotted cloud have the same colors.
    uv = np.column_stack(np.divmod(np.arange(12), 6)) / [2, 6] + [1 / 4, 1 / 12]  # the centers of the squares
    expected = image[(1020 * (1 - uv[:, 1])).astype(int), (340 * uv[:, 0]).astype(int), :3]
    prediction = {"points_ba": np.insert(uv * [1, 3], 1, 0, axis=1) + 5}
    cloud = np.column_stack([uv, np.arange(12) / 100])  # drawn in the order of z
    _, cloud_path, _, _ = plot.export_texture_transfer({"": prediction}, shape_a, cloud, tmp_path, n_squares=6)
    _, ax = plot.texture_transfer(shape_a=shape_a, shape_b=cloud, n_squares=6, view=(0, 0), **prediction)
    assert cloud_path.name == "B.ply"
    assert np.array_equal(tcm.Shape.load(cloud_path).vertices, cloud)
    assert np.allclose(np.loadtxt(cloud_path, skiprows=11)[:, 3:] / 255, expected, atol=0.01)
    assert np.allclose(get_vertex_colors(ax)[0], expected, atol=0.01)


def test_export_gives_unmatched_faces_a_plain_material(tmp_path):
    _, path, *_ = plot.export_texture_transfer({"": IDENTITY.where(IDENTITY != 18, -1)}, FLAT, FLAT, tmp_path)
    textured_lines, plain_lines = path.read_text().split("usemtl unmatched\n")
    assert " 19/19" not in textured_lines
    assert plain_lines.count(" 19/19") == len(plain_lines.splitlines()) == (FACES == 18).sum()
    assert "nan" not in textured_lines
    assert len(tcm.Shape.load(path).faces) == len(FACES)


def test_rejected_export_changes_no_file(tmp_path):
    for _ in range(2):  # an earlier export is replaced
        plot.export_texture_transfer({"ours": MIRROR}, GRID, FLAT, tmp_path)
    (tmp_path / "B_mine.obj").write_text("v 0 0 0\n")
    expected = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for second_map, error_type, message in [
        ({"mine": IDENTITY}, FileExistsError, "B_mine.obj"),
        ({"Ours": IDENTITY}, ValueError, "'ours' and 'Ours'"),
        ({"other": IDENTITY + 1}, ValueError, "'other'.*1-based"),
    ]:
        with pytest.raises(error_type, match=message):
            plot.export_texture_transfer({"ours": IDENTITY, **second_map}, GRID, FLAT, tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == expected


# Invalid input

FRAME = pd.DataFrame(X_LOW, index=[f"cell {row}" for row in range(40)])
MAPS = {"ours": IDENTITY}
ERROR_OPTIONS = {"corr_a": "identity"}


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: plot.color_transfer(IDENTITY + 1, FLAT, FLAT), "1-based"),
        (lambda: plot.color_transfer(IDENTITY[:9], FLAT, FLAT), "n_b"),
        (lambda: plot.color_transfer(IDENTITY.expand(2, -1), FLAT, FLAT), "one pair"),
        (lambda: plot.color_transfer(IDENTITY, FLAT, FLAT, up="w"), "`up`"),
        (lambda: plot.color_transfer(IDENTITY, FLAT, FLAT, view=(0, 0, 0)), "`view`"),
        (lambda: plot.texture_transfer(IDENTITY, FLAT, FLAT, n_squares=129), "at most 128"),
        (lambda: plot.texture_transfer(None, FLAT, FLAT, barycentric_ba=np.ones((64, 4))), "sum to 1"),
        (lambda: plot.compare_maps({}, FLAT, FLAT), "empty"),
        (lambda: plot.compare_maps(MAPS, FLAT, FLAT, kind="colour"), "`kind`"),
        (lambda: plot.compare_maps(MAPS, FLAT, FLAT, kind="color", n_squares=4), "`n_squares`.*unused"),
        (lambda: plot.compare_maps(MAPS, FLAT, FLAT, vmax=1), "`vmax` is unused"),
        (lambda: plot.compare_maps(MAPS, FLAT, FLAT, **ERROR_OPTIONS), "`corr_a` is unused"),
        (lambda: plot.mesh_error(IDENTITY, FLAT, FLAT, **ERROR_OPTIONS, average="none"), "`average`.*unused"),
        (lambda: plot.mesh_error(IDENTITY, FLAT, FLAT, **ERROR_OPTIONS, vmax=0), "`vmax`"),
        (
            lambda: plot.mesh_error(IDENTITY, FLAT, FLAT, **ERROR_OPTIONS, distance="euclidean", geodesics="exact"),
            "`geodesics`.*unused",
        ),
        (lambda: plot.shepard_diagram(X_HIGH, X_LOW[:9]), "40 and 9"),
        (lambda: plot.shepard_diagram(FRAME, FRAME[::-1]), "different orders"),
        (lambda: plot.point_scores(X_LOW, [1, 2]), "each of 40 rows"),
        (lambda: plot.point_scores(FRAME, FRAME[0][::-1]), "different orders"),
        (lambda: plot.point_trustworthiness(X_HIGH, squareform(pdist(X_LOW)), metric_low="precomputed"), "coordinates"),
        (lambda: plot.decoded_angle(X_LOW, X_HIGH[:9, 0]), "one row per sample"),
        (lambda: plot.decoded_angle(X_LOW, X_HIGH[:, 0], allow_scaling=False), "`allow_scaling`"),
        (lambda: plot.decoded_position(FRAME, FRAME[::-1]), "different orders"),
        (lambda: tcm.PCK().plot([]), "empty"),
    ],
)
def test_invalid_value_raises_before_a_figure_is_created(draw, message):
    with pytest.raises(ValueError, match=message):
        draw()
    assert not pyplot.get_fignums()


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: plot.texture_transfer(IDENTITY, FLAT, FLAT, points_ba=GRID), "exactly one"),
        (lambda: plot.texture_transfer(None, FLAT, FLAT), "exactly one"),
        (lambda: plot.compare_maps(IDENTITY, FLAT, FLAT), "dict of maps"),
        (lambda: plot.compare_maps({"ours": {"p2p12": IDENTITY}}, FLAT, FLAT), "'ours'.*p2p12"),
        (lambda: plot.compare_maps(MAPS, FLAT, FLAT, kind="error"), "`corr_a`"),
        (lambda: plot.point_trustworthiness(X_HIGH, X_LOW, max_samples=20), "`max_samples`"),
    ],
)
def test_invalid_arguments(draw, message):
    with pytest.raises(TypeError, match=message):
        draw()


# Embeddings and reconstructions


@pytest.mark.parametrize(
    ("metric", "scipy_metric"),
    [("euclidean", "euclidean"), ("cosine", "cosine"), ("manhattan", "cityblock"), ("precomputed", "chebyshev")],
)
def test_shepard_diagram_counts_every_pair(metric, scipy_metric, ax):
    distances = pdist(X_HIGH, scipy_metric)
    plot.shepard_diagram(squareform(distances) if metric == "precomputed" else X_HIGH, X_LOW, metric=metric, ax=ax)
    counts = ax.collections[0].get_array()
    centers = ax.collections[0].get_offsets()
    assert counts.sum() == 40 * 39 / 2
    assert np.average(centers, 0, counts).tolist() == pytest.approx([distances.mean(), pdist(X_LOW).mean()], rel=0.01)


def test_shepard_diagram_samples_no_self_pairs(ax):
    plot.shepard_diagram(np.eye(40), X_LOW, max_pairs=500, ax=ax)
    assert ax.collections[0].get_array().sum() == 500
    assert ax.collections[0].get_offsets()[:, 0].min() > 1


def test_point_trustworthiness_draws_lowest_scores_last(ax):
    plot.point_trustworthiness(X_HIGH, torch.tensor(X_LOW, requires_grad=True), k=5, ax=ax)
    markers = ax.collections[0]
    scores = functional.trustworthiness(X_HIGH, X_LOW, 5, average="none")
    actual = dict(zip(markers.get_offsets()[:, 0], markers.get_array(), strict=True))
    expected = dict(zip(X_LOW[:, 0], scores.tolist(), strict=True))
    assert actual == expected
    assert markers.get_array()[-1] == scores.min()


def test_decoded_angle_aligns_a_reflected_and_rotated_ring(ax):
    angles = np.linspace(0.1, 6, 50)
    ring = np.column_stack([np.cos(1 - angles), np.sin(1 - angles)]) + 3
    ring[7] = 100
    angles[7] = math.nan
    plot.decoded_angle(ring, angles - 2 * math.tau, nan_policy="omit", ax=ax)
    assert np.allclose(ax.collections[0].get_offsets(), np.delete(angles, 7)[:, None])


def test_decoded_position_aligns_reflected_and_scaled_positions(ax):
    plot.decoded_position(3 * X_LOW[:, ::-1] + 1, X_LOW, ax=ax)
    assert get_legend_labels(ax) == ["axis 1", "axis 2"]
    for axis, markers in enumerate(ax.collections):
        assert np.allclose(markers.get_offsets(), X_LOW[:, [axis]])


def test_examples_generate_every_image_of_the_manual(tmp_path, monkeypatch):
    monkeypatch.setattr(pictures, "SECTION_SIZE", 4)
    monkeypatch.setattr(render, "PIXELS_PER_UNIT", 100)
    pictures.main(tmp_path, n_digits=120)
    best_embedding.main(tmp_path / "best_embedding.png", n_digits=130)
    image_directory = Path(pictures.__file__).parents[1] / "docs" / "images"
    assert {path.name for path in tmp_path.iterdir()} == {path.name for path in image_directory.iterdir()}
