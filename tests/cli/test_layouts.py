"""The published directory layouts of DT4D, BeCoS and SHREC'16."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.cli.helpers import compute_expected, write_off

CATEGORIES = {"s_0": "crypto", "s_1": "ninja", "s_2": "ninja"}
CROSS_CATEGORY_ROWS = np.random.default_rng(0).permutation(12)


def copy_file(source, destination):
    Path(destination).parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, destination)


def write_indices(path, indices):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    np.savetxt(path, indices, fmt="%d")


def write_categories(shape_template, truth_template, cross_directory):
    """Copy the small dataset into categories, and keep only the maps that have a ground truth."""
    for name, category in CATEGORIES.items():
        copy_file(f"shapes/{name}.off", shape_template.format(category=category, name=name))
        copy_file(f"corr/{name}.vts", truth_template.format(category=category, name=name))
    write_indices(f"{cross_directory}/cross_category_corres/crypto_ninja.vts", CROSS_CATEGORY_ROWS + 1)
    for name in ("s_1", "s_2"):
        Path(f"maps/s_0_to_{name}.txt").unlink()


def apply_cross_category_rows(pairs):
    """Return the inputs of the pairs whose A is in the first category, or in the category of B."""
    return {
        (a, b): pair if CATEGORIES[a] == CATEGORIES[b] else pair | {"corr_b": pair["corr_b"][CROSS_CATEGORY_ROWS]}
        for (a, b), pair in pairs.items()
        if CATEGORIES[a] <= CATEGORIES[b]
    }


@pytest.mark.parametrize(
    ("shapes", "shape_template", "corr", "truth_template"),
    [
        ("off", "off/{category}/{name}.off", "corres", "corres/{category}/{name}.vts"),
        ("root", "root/{category}/{name}.off", "root", "root/{category}/corres/{name}.vts"),
        ("flat", "flat/{name}.off", "corres", "corres/{category}/{name}.vts"),
        ("off", "off/{category}/{name}.off", "flat", "flat/{name}.vts"),
    ],
)
def test_directory_per_category(cli, pairs, shapes, shape_template, corr, truth_template):
    write_categories(shape_template, truth_template, corr)
    command_line = f"dataset --shapes {shapes} --corr {corr} --maps maps --protocol ulrssm"
    expected = compute_expected(apply_cross_category_rows(pairs).values(), "ulrssm")
    assert cli.get_scores(command_line) == expected
    assert cli.get_scores(f"{command_line} --corr-a {{a}}.vts --corr-b {{b}}.vts") == expected
    write_indices("maps/s_0_to_s_1.txt", pairs["s_1", "s_0"]["p2p21"])
    assert f"{corr}/cross_category_corres/ninja_crypto.vts, which does not exist" in cli.get_error(command_line)


def test_single_map_across_categories(cli, pairs):
    write_categories("off/{category}/{name}.off", "corres/{category}/{name}.vts", "corres")
    truth = "--corr-a corres/crypto/s_0.vts --corr-b corres/ninja/s_1.vts"
    command_line = f"map off/crypto/s_0.off off/ninja/s_1.off maps/s_1_to_s_0.txt {truth}"
    assert cli.get_scores(command_line) == compute_expected([apply_cross_category_rows(pairs)["s_0", "s_1"]])
    write_indices("corres/cross_category_corres/crypto_ninja.vts", CROSS_CATEGORY_ROWS + 5)
    assert "crypto_ninja.vts: it contains the index 16" in cli.get_error(command_line)
    Path("corres/cross_category_corres/crypto_ninja.vts").unlink()
    assert "crypto_ninja.vts, which does not exist" in cli.get_error(command_line)


def test_flattened_categories_are_rejected(cli, pairs):
    write_categories("off/{name}.off", "corres/{name}.vts", "corres")
    assert "Keep a directory per category" in cli.get_error("dataset --shapes off --corr corres --maps maps")


def test_file_name_in_two_categories(cli, pairs):
    for name, category in (("s_0", "crypto"), ("s_1", "ninja")):
        copy_file(f"shapes/{name}.off", f"off/{category}/run.off")
        copy_file(f"corr/{name}.vts", f"corres/{category}/run.vts")
    write_indices("corres/cross_category_corres/crypto_ninja.vts", CROSS_CATEGORY_ROWS + 1)
    copy_file("maps/s_1_to_s_0.txt", "results/run_to_run.txt")
    command_line = "dataset --shapes off --corr corres --maps results"
    assert "needs its category, as in crypto_run" in cli.get_error(command_line)
    Path("results/run_to_run.txt").rename("results/ninja_run_to_crypto_run.txt")
    Path("pairs.txt").write_text("ninja/run crypto/run.off\n")
    expected = compute_expected([apply_cross_category_rows(pairs)["s_0", "s_1"]])
    assert cli.get_scores(command_line) == expected
    assert cli.get_scores(f"{command_line} --pairs pairs.txt") == expected


def test_dt4d(cli, data_dir):
    with np.load(data_dir / "dt4d.npz") as data:
        for name in ("crypto/Punching015", "mannequin/Running000"):
            write_indices(f"corres/{name}.vts", data[f"{name}/vts"])
            Path("off", name).parent.mkdir(parents=True)
            write_off(f"off/{name}.off", data[f"{name}/vertices"], data[f"{name}/faces"])
        write_indices("corres/cross_category_corres/crypto_mannequin.vts", data["crypto_mannequin"])
        write_indices("maps/Running000_to_Punching015.txt", data["p2p"])
    (row,) = json.loads((data_dir / "expected_predictions.json").read_text())["dt4d"]
    scores = cli.get_scores("dataset --shapes off --corr corres --maps maps --protocol ulrssm --base 1")
    assert scores["geodesic_error"] == pytest.approx(row["value"], abs=row["tolerance"])


def make_barycentric_truth(pair, seed):
    """Return 0-based barycentric rows whose first is unmatched, and the pair's inputs with their snapped vertices."""
    rng = np.random.default_rng(seed)
    faces = pair["shape_a"].faces.numpy()
    face_indices = np.append([-1, 0, len(faces) - 1], rng.integers(len(faces), size=len(pair["p2p21"]) - 3))
    weights = rng.dirichlet(np.ones(3), len(face_indices))
    corr_a = np.where(face_indices < 0, -1, faces[face_indices, weights.argmax(1)])
    return np.column_stack([face_indices, weights]), pair | {"corr_a": corr_a, "corr_b": None}


def test_directory_per_pair(cli, pairs):
    forward_pairs = []
    reverse_pairs = []
    for number, (a, b) in enumerate([("s_0", "s_1"), ("s_2", "s_1")]):
        copy_file(f"shapes/{a}.off", f"test/{number}/0_cat.off")
        copy_file(f"shapes/{b}.off", f"test/{number}/1_cat.off")
        copy_file(f"maps/{b}_to_{a}.txt", f"forward/{number}.txt")
        for direction, names, inputs in (("10", (a, b), forward_pairs), ("01", (b, a), reverse_pairs)):
            rows, pair = make_barycentric_truth(pairs[names], number)
            np.save(f"test/{number}/corres_{direction}.npy", rows)
            copy_file(f"maps/{names[1]}_to_{names[0]}.txt", f"both/{number}/p2p_{direction}.txt")
            inputs.append(pair)
    command_line = "dataset --shapes test --corr test"
    assert cli.get_scores(f"{command_line} --maps forward --csv a.csv") == compute_expected(forward_pairs)
    assert pd.read_csv("a.csv")["shape_b"].tolist() == ["0/1_cat", "1/1_cat"]
    expected = compute_expected(forward_pairs + reverse_pairs)
    assert cli.get_scores(f"{command_line} --maps both --pattern {{pair}}/p2p_{{b}}{{a}}") == expected
    Path("pairs.txt").write_text("pair\n1\n")
    assert cli.get_scores(f"{command_line} --maps forward --pairs pairs.txt") == compute_expected(forward_pairs[1:])
    copy_file("forward/0.txt", "forward/7.txt")
    assert "names a pair that is not among 0, 1" in cli.get_error(f"{command_line} --maps forward")


def test_shapes_a_and_b_in_two_directories(cli, pairs):
    copy_file("shapes/s_0.off", "null/cat.off")
    copy_file("shapes/s_2.off", "null/wolf.off")
    expected_pairs = []
    for seed, (a, name_a) in enumerate([("s_0", "cat"), ("s_2", "wolf")]):
        name_b = f"cuts_{name_a}_shape_1"
        copy_file("shapes/s_1.off", f"cuts/{name_b}.off")
        copy_file(f"maps/s_1_to_{a}.txt", f"results/{name_b}_to_{name_a}.txt")
        copy_file(f"maps/s_1_to_{a}.txt", f"named_by_b/{name_b}.txt")
        rows, pair = make_barycentric_truth(pairs[a, "s_1"], seed)
        mirrored_rows, mirrored_pair = make_barycentric_truth(pairs[a, "s_1"], seed + 2)
        np.savetxt(f"cuts/{name_b}.baryc_gt", np.add(rows, [1, 0, 0, 0]))
        np.savetxt(f"cuts/{name_b}.baryc_gt_sym", np.add(mirrored_rows, [1, 0, 0, 0]))
        expected_pairs.append(pair | {"corr_a_sym": mirrored_pair["corr_a"]})
    command_line = "dataset --shapes null --shapes-b cuts --corr cuts --corr-base 1"
    assert cli.get_scores(f"{command_line} --maps results") == compute_expected(expected_pairs)
    expected = compute_expected(expected_pairs, symmetry="pair")
    assert cli.get_scores(f"{command_line} --maps named_by_b --pattern {{b}} --symmetry pair") == expected
