"""Every form of prediction, read from files by `map` and `dataset`."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from matplotlib.image import imread
from scipy.io import savemat

from tests.cli.helpers import DATASET, MAP, SHAPES, TRUTH, compute_expected
from torch_corrmetrics import functional, plot

SHAPE_FILES = "map shapes/s_0.off shapes/s_1.off"
NAMES = ("s_0", "s_1", "s_2")


def replace_map(pair, **prediction):
    return {name: value for name, value in pair.items() if name != "p2p21"} | prediction


@pytest.fixture
def predictions(pairs):
    """Each pair's inputs by form. Every form is saved in the directory of its name."""
    rng = np.random.default_rng(3)
    shapes = {name: pairs[name, name]["shape_a"] for name in NAMES}
    features = {name: rng.normal(size=(shape.n_vertices, 6)) for name, shape in shapes.items()}
    evecs = {name: rng.normal(size=(shape.n_vertices, 7)) for name, shape in shapes.items()}
    inputs = {form: {} for form in ("barycentric", "sparse", "points", "soft", "fmap", "features")}
    for directory in (*inputs, "evecs"):
        Path(directory).mkdir()
    for name in NAMES:
        np.savetxt(f"features/{name}.csv", features[name], delimiter=",")
        savemat(f"evecs/{name}.mat", {"Phi": evecs[name], "Lambda": np.arange(7.0)})
    for (a, b), pair in pairs.items():
        faces = shapes[a].faces.numpy()
        row_count = shapes[b].n_vertices
        face_indices = np.append(len(faces) - 1, rng.integers(len(faces), size=row_count - 1))
        weights = rng.dirichlet(np.ones(3), row_count)
        barycentric = np.column_stack([face_indices, weights])
        np.savetxt(f"barycentric/{b}_to_{a}.txt", np.column_stack([face_indices + 1, weights]))
        sparse = scipy.sparse.csr_array(
            (weights.ravel(), faces[face_indices].ravel(), 3 * np.arange(row_count + 1)),
            (row_count, shapes[a].n_vertices),
        )
        scipy.sparse.save_npz(f"sparse/{b}_to_{a}.npz", sparse)
        points = sparse @ shapes[a].vertices.numpy()
        pd.DataFrame(points).to_csv(f"points/{b}_to_{a}.csv", index=False)
        soft = rng.dirichlet(np.ones(shapes[a].n_vertices), row_count)
        np.save(f"soft/{b}_to_{a}.npy", soft)
        fmap = rng.normal(size=(5, 5))
        np.save(f"fmap/{b}_to_{a}.npy", fmap)
        inputs["barycentric"][a, b] = replace_map(pair, barycentric_ba=barycentric)
        inputs["sparse"][a, b] = replace_map(pair, barycentric_ba=barycentric)
        inputs["points"][a, b] = replace_map(pair, points_ba=points)
        inputs["soft"][a, b] = replace_map(pair, soft_perm_ba=soft, p2p21=soft.argmax(1))
        inputs["fmap"][a, b] = replace_map(pair, fmap12=fmap, evecs_a=evecs[a], evecs_b=evecs[b])
        inputs["features"][a, b] = replace_map(pair, feat_a=features[a], feat_b=features[b])
    return inputs


EVECS = "--evecs-a evecs/s_0.mat:Phi --evecs-b evecs/s_1.mat:Phi"
ARGUMENTS = {  # of `map`, and of `dataset`
    "barycentric": ("barycentric/s_1_to_s_0.txt", "--maps barycentric"),
    "sparse": ("sparse/s_1_to_s_0.npz --form barycentric", "--maps sparse --form barycentric"),
    "points": ("points/s_1_to_s_0.csv", "--maps points"),
    "soft": ("soft/s_1_to_s_0.npy", "--maps soft"),
    "fmap": (f"fmap/s_1_to_s_0.npy {EVECS}", "--maps fmap --evecs evecs/{shape}.mat:Phi"),
    "features": ("--feat-a features/s_0.csv --feat-b features/s_1.csv", "--features features"),
}


@pytest.mark.parametrize("form", ARGUMENTS)
def test_both_commands_equal_the_evaluator(cli, predictions, form, device):
    map_arguments, dataset_arguments = ARGUMENTS[form]
    scores = cli.get_scores(f"{SHAPE_FILES} {map_arguments} {TRUTH} --device {device} --plot a.svg")
    assert scores == compute_expected([predictions[form]["s_0", "s_1"]])
    # Without maps, the pairs are those of different shapes.
    expected_pairs = [pair for (a, b), pair in predictions[form].items() if a != b or form != "features"]
    assert cli.get_scores(f"{SHAPES} {dataset_arguments} --device {device}") == compute_expected(expected_pairs)


def test_methods_of_different_forms_share_a_table(cli, pairs, predictions):
    np.savez("features.npz", **{f"{name}_feat": predictions["features"][name, name]["feat_a"] for name in NAMES})
    methods = "--maps Hard=maps --maps XYZ=points --maps Adjoint=fmap --features Net=features.npz:{shape}_feat"
    options = "--evecs evecs/{shape}.mat:Phi --form Adjoint=fmap_adjoint --table a.csv --csv b.csv --plot a.svg"
    assert cli.get_scores(f"{SHAPES} {methods} {options}") == {
        "Hard": compute_expected(pairs.values()),
        "XYZ": compute_expected(predictions["points"].values()),
        "Adjoint": compute_expected(predictions["fmap"].values(), map_from="fmap_adjoint"),
        "Net": compute_expected(predictions["features"].values()),
    }
    table = pd.read_csv("a.csv", index_col="method")
    assert table["geodesic_error"].isna().tolist() == [False, True, False, False]
    assert table["soft_geodesic_error"].isna().tolist() == [True, True, True, False]


def test_reverse_map_gives_the_bijectivity_error(cli, pairs):
    errors = {
        (a, b): functional.bijectivity_error(pair["p2p21"], p2p12=pairs[b, a]["p2p21"], shape_a=pair["shape_a"]).item()
        for (a, b), pair in pairs.items()
    }
    scores = cli.get_scores(f"{MAP} {TRUTH} --reverse-map maps/s_0_to_s_1.txt")
    assert scores["bijectivity_error"] == pytest.approx(errors["s_0", "s_1"])
    expected = pytest.approx(np.mean(list(errors.values())))
    assert cli.get_scores(f"{DATASET} --metrics bijectivity_error")["bijectivity_error"] == expected
    Path("maps/s_0_to_s_1.txt").unlink()
    assert "has no s_0_to_s_1. bijectivity_error needs" in cli.get_error(f"{DATASET} --metrics bijectivity_error")


def test_reverse_functional_map(cli, predictions):
    forward = predictions["fmap"]["s_0", "s_1"]
    reverse = predictions["fmap"]["s_1", "s_0"]
    p2p21, p2p12 = (
        functional.point_map(pair["fmap12"], pair["evecs_a"], pair["evecs_b"]) for pair in (forward, reverse)
    )
    residuals = functional.functional_map_residuals(
        forward["fmap12"], fmap21=reverse["fmap12"], evals_a=np.arange(5.0), evals_b=np.arange(5.0)
    )
    expected = {f"functional_map_residuals_{key}": value.item() for key, value in residuals.items()}
    expected["bijectivity_error"] = functional.bijectivity_error(p2p21, p2p12=p2p12, shape_a=forward["shape_a"]).item()
    Path("pairs.txt").write_text("s_1 s_0")
    options = "--evals evecs/{shape}.mat:Lambda --pairs pairs.txt --metrics functional_map_residuals,bijectivity_error"
    assert cli.get_scores(f"{SHAPES} {ARGUMENTS['fmap'][1]} {options}") == pytest.approx(expected)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ([99, 1, 0, 0], "the index 99, but the shape has 18 faces"),
        ([1, 0.5, 0.2, 0.2], "sum to 1"),
        ([1.5, 1, 0, 0], "must be an integer"),
    ],
)
def test_invalid_barycentric_row_is_named(cli, predictions, row, cause):
    rows = np.loadtxt("barycentric/s_1_to_s_0.txt")
    rows[3] = row
    np.savetxt("barycentric/s_1_to_s_0.txt", rows)
    for arguments in (f"{SHAPES} --maps barycentric", f"{MAP} --corr-a barycentric/s_1_to_s_0.txt"):
        message = cli.get_error(arguments)
        assert "barycentric/s_1_to_s_0.txt" in message
        assert cause in message


def test_invalid_arguments(cli, predictions):
    causes = {
        f"{SHAPES} --maps sparse": "--form barycentric or --form soft",
        f"{SHAPES} --maps fmap": "functional map needs the shapes' eigenvectors",
        f"{SHAPES} --maps fmap --form fmap": "functional map needs the shapes' eigenvectors",
        f"{SHAPES} --maps points --protocol ulrssm": "points have only Euclidean errors",
        f"{SHAPES} --maps points --form soft": "points/s_0_to_s_0.csv",
        f"{DATASET} --form barycentric": "has one index per row",
        f"{DATASET} --form xyz": "--form takes auto, indices",
        f"{DATASET} --features features --protocol ulrssm": "--features has no effect",
        f"{DATASET} --evecs evecs/{{shape}}.mat:Phi": "--evecs has no effect",
        f"{SHAPES} --features maps": "--features maps has no s_0",
        f"{SHAPES} --maps fmap --evecs Other=evecs": "names the method 'Other'",
        f"{SHAPE_FILES} --feat-a features/s_0.csv": "--feat-a and --feat-b must be given together",
        f"{SHAPE_FILES} --feat-a features/s_1.csv --feat-b features/s_0.csv": "features/s_1.csv must have a row for",
        f"{SHAPE_FILES} soft/s_0_to_s_1.npy": "may go from A to B",
        f"{MAP} --metrics bijectivity_error": "needs the reverse map",
        f"{MAP} --metrics coverage --reverse-map maps/s_0_to_s_1.txt": "--reverse-map has no effect",
    }
    for command_line, cause in causes.items():
        assert cause in cli.get_error(command_line), command_line


def test_expected_values_on_faust(cli, data_dir):
    faust = data_dir / "faust"
    arrays = faust / "predictions_091_to_080.npz"
    with np.load(arrays) as content:
        barycentric = content["barycentric_ba"]
    faces = np.loadtxt(faust / "080.off", int, skiprows=2 + 5000)[:, 1:]
    np.save("snapped.npy", faces[barycentric[:, 0].astype(int), barycentric[:, 1:].argmax(1)])
    hard_map = f"{faust}/maps.npz:091_to_080"
    fmap = [f"{arrays}:fmap12", "--evecs-a", f"{arrays}:evecs_a", "--evecs-b", f"{arrays}:evecs_b", "--protocol=ulrssm"]
    features = ["--feat-a", f"{faust}/features.npz:080", "--feat-b", f"{faust}/features.npz:091", "--protocol=ulrssm"]
    error = "geodesic_error:normalize=sqrt_area"
    energy = "dirichlet_energy:normalize=area"
    cases = [  # in the order of the expected values
        (features, "geodesic_error"),
        (fmap, "geodesic_error"),
        ([*fmap, "--form=fmap_adjoint"], "geodesic_error"),
        ([f"{arrays}:barycentric_ba"], error),
        (["snapped.npy"], error),
        ([f"{arrays}:points_ba"], "euclidean_error:normalize=none"),
        ([hard_map], energy),
        ([f"{arrays}:barycentric_ba"], energy),
        ([hard_map], "conformal_distortion:key=median"),
        ([hard_map], "conformal_distortion:key=collapsed_fraction"),
        ([f"{arrays}:barycentric_ba"], "conformal_distortion:key=median"),
    ]
    files = [faust / "080.off", faust / "091.off", "--corr-a", faust / "080.vts", "--corr-b", faust / "091.vts"]
    expected_rows = json.loads((data_dir / "expected_predictions.json").read_text())["faust_091_to_080"]
    for (arguments, key), row in zip(cases, expected_rows, strict=True):
        scores = cli.get_scores(f"map --base 0 --metrics {key}", *files, *arguments)
        assert scores == {key: pytest.approx(row["value"], abs=row["tolerance"])}, row["call"]
    # As a ground truth, barycentric rows are snapped in the same way.
    scores = cli.get_scores(
        "map --base 0 --metrics pck:threshold=0", *files[:2], "snapped.npy", "--corr-a", f"{arrays}:barycentric_ba"
    )
    assert scores == {"pck:threshold=0": 1.0}


TEXTURE = "texture shapes/s_0.off shapes/s_1.off"


def test_texture_export_equals_the_python_function(cli, pairs, predictions):
    methods = f"Hard=maps.npz:s_1_to_s_0 Bary=barycentric/s_1_to_s_0.txt Spectral=fmap/s_1_to_s_0.npy {EVECS}"
    features = "--feat-a Net=features/s_0.csv --feat-b Net=features/s_1.csv"
    result = cli.run(f"{TEXTURE} {methods} {features} --export actual --squares 4 --plot a.png --view 30 10")
    assert result.exit_status == 0, result.stderr
    pair = pairs["s_0", "s_1"]
    inputs = {form: pairs_by_names["s_0", "s_1"] for form, pairs_by_names in predictions.items()}
    maps = {
        "Hard": pair["p2p21"],
        "Bary": {"barycentric_ba": inputs["barycentric"]["barycentric_ba"]},
        "Spectral": functional.point_map(*(inputs["fmap"][name] for name in ("fmap12", "evecs_a", "evecs_b"))),
        "Net": functional.nearest_map(inputs["features"]["feat_a"], inputs["features"]["feat_b"], metric="cosine"),
    }
    expected_paths = plot.export_texture_transfer(maps, pair["shape_a"], pair["shape_b"], "expected", n_squares=4)
    assert result.stdout.split() == ["a.png", *(f"actual/{path.name}" for path in expected_paths)]
    for path in expected_paths:
        assert Path("actual", path.name).read_bytes() == path.read_bytes(), path.name
    assert imread("a.png").std() > 0.05


def test_error_figure_has_one_colour_scale(cli, predictions, saved_figures):
    methods = "Hard=maps/s_1_to_s_0.txt Soft=soft/s_1_to_s_0.npy"
    assert cli.run(f"{TEXTURE} {methods} {TRUTH} --kind error --protocol ulrssm --plot a.svg").exit_status == 0
    shapes_axes, _ = saved_figures[0].axes  # the second is the colour bar
    assert [text.get_text() for text in shapes_axes.texts] == ["Hard", "Soft"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("maps/s_1_to_s_0.txt", "Pass --plot FILE, --export DIR, or both"),
        ("--plot a.png", "Missing argument 'MAP'"),
        ("maps/s_1_to_s_0.txt --plot a.png --kind error", "needs a ground truth"),
        (f"maps/s_1_to_s_0.txt --plot a.png {TRUTH}", "no effect without --kind error"),
        ("maps/s_1_to_s_0.txt --export maps.npz", "is a file"),
        ("maps/s_1_to_s_0.txt --export . --plot checkerboard.png", "both write"),
        ("maps/s_0_to_s_1.txt --plot a.png --base 0", "may go from A to B"),
    ],
)
def test_invalid_texture_arguments(cli, pairs, arguments, cause):
    assert cause in cli.get_error(f"{TEXTURE} {arguments}")
