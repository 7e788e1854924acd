"""The kinds of ground truth that `map` and `dataset` take: the identity, reversed, mirrored and partial."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy.io import savemat

from tests.cli.helpers import DATASET, MAP, TRUTH, compute_expected, make_grid_mesh, write_off
from torch_corrmetrics import CorrespondenceEvaluator, functional

NO_TRUTH = "dataset --shapes shapes --maps maps"
SELF_MAP = "map shapes/s_0.off shapes/s_0.off maps.npz:s_0_to_s_0"
ECHOMATCH = "--protocol echomatch --pattern {b}_to_{a}.npz:p2p21 --base 0 " + " ".join(
    f"--{name.replace('_', '-')} {{b}}_to_{{a}}.npz:{name}"
    for name in ("corr_a", "corr_b", "mask_a", "mask_b", "overlap_ab", "overlap_ba")
)


def load_expected_rows(case, data_dir):
    return json.loads((data_dir / "expected_protocols.json").read_text())[case]


def test_identity(cli, pairs):
    expected = compute_expected([pairs["s_0", "s_0"] | {"corr_a": "identity", "corr_b": None}])
    assert cli.get_scores(f"{SELF_MAP} --corr-a identity --plot a.png") == expected
    Path("one.txt").write_text("s_0 s_0")
    assert cli.get_scores("dataset --shapes shapes --maps maps --pairs one.txt --corr-a identity") == expected
    assert "identity, and A, shapes/s_0.off, has 16 vertices, but B" in cli.get_error(f"{MAP} --corr-a identity")


def test_true_map_from_a_to_b(cli, pairs):
    Path("true").mkdir()
    for (a, b), pair in pairs.items():
        vertices_a = np.arange(pair["shape_a"].n_vertices)
        pair |= {"corr_a": vertices_a, "corr_b": (vertices_a * 7 - 1) % pair["shape_b"].n_vertices}
        np.savetxt(f"true/{a}_{b}.map", pair["corr_b"] + 1, fmt="%d")
    command_line = "dataset --shapes shapes --maps maps --corr true"
    assert cli.get_scores(f"{command_line} --corr-a identity --corr-b {{a}}_{{b}}") == compute_expected(pairs.values())
    assert "If it maps from A to B" in cli.get_error(f"{MAP} --corr-a true/s_0_s_1.map --corr-base 1")
    assert cli.get_scores(f"{MAP} --corr-a identity --corr-b true/s_0_s_1.map") == compute_expected(
        [pairs["s_0", "s_1"]]
    )


def test_landmarks_in_two_columns(cli, pairs):
    Path("landmarks").mkdir()
    for (a, b), pair in pairs.items():
        np.savetxt(f"landmarks/{b}_to_{a}.txt", np.c_[pair["corr_a"], pair["corr_b"]] + 1, fmt="%d")
    assert cli.get_scores(f"{MAP} --corr-a landmarks/s_1_to_s_0.txt") == cli.get_scores(f"{MAP} {TRUTH}")
    assert "append :1 or :2" in cli.get_error(f"{NO_TRUTH} --corr landmarks")
    selections = "--corr-a {b}_to_{a}:1 --corr-b {b}_to_{a}:2"
    assert cli.get_scores(f"{NO_TRUTH} --corr landmarks {selections}") == cli.get_scores(DATASET)


@pytest.mark.parametrize("symmetry", ["point", "pair"])
def test_mirrored_truth_is_found_by_name(cli, pairs, symmetry):
    assert "has no s_0.sym. --symmetry needs it" in cli.get_error(f"{DATASET} --symmetry {symmetry}")
    assert "corr/s_0.sym.vts" in cli.get_error(f"{MAP} {TRUTH} --symmetry {symmetry}")
    for (a, _), pair in pairs.items():
        pair["corr_a_sym"] = np.roll(pair["corr_a"], 3)
        np.savetxt(f"corr/{a}.sym.vts", pair["corr_a_sym"] + 1, fmt="%d")
    expected = compute_expected(pairs.values(), "ulrssm", symmetry=symmetry)
    assert cli.get_scores(f"{DATASET} --protocol ulrssm --symmetry {symmetry}") == expected
    expected = compute_expected([pairs["s_0", "s_1"]], symmetry=symmetry)
    assert cli.get_scores(f"{MAP} {TRUTH} --symmetry {symmetry} --plot a.png") == expected
    assert "would overwrite" in cli.get_error(f"{DATASET} --symmetry {symmetry} --csv corr/s_1.sym.vts")


def test_tosca_with_its_mirrored_truth(cli, data_dir):
    file = data_dir / "tosca_symmetric.npz"
    with np.load(file) as data:
        for name in ("man", "gorilla"):  # B's geometry is unused
            write_off(f"{name}.off", data["vertices_a"], data["faces_a"])
        for name, key in {"man.vts": "corr_a", "man.sym.vts": "corr_a_sym", "gorilla.vts": "corr_b"}.items():
            np.savetxt(name, data[key], fmt="%d")
        np.save("gorilla_to_man.npy", data["p2p21"])
    command_lines = (
        "dataset --shapes . --corr . --maps .",
        f"map man.off gorilla.off {file}:p2p21 --corr-a man.vts --corr-b gorilla.vts",
    )
    for row, option in zip(load_expected_rows("tosca_symmetric", data_dir), ("", "point", "pair"), strict=True):
        assert (f'"{option}"' if option else "None") in row["call"]
        for command_line in command_lines:
            scores = cli.get_scores(
                f"{command_line} --protocol ulrssm --base 0", *(["--symmetry", option] if option else [])
            )
            assert scores["geodesic_error"] == pytest.approx(row["value"], abs=row["tolerance"])


def write_partial_smal(data_dir):
    """Four pairs of partial shapes, each with one file of all its arrays."""
    with np.load(data_dir / "partial_smal.npz") as data:
        for pair in range(4):
            arrays = {key[2:]: data[key] for key in data if key.startswith(f"{pair}_")}
            for side in "ab":
                write_off(f"{side}{pair}.off", arrays[f"vertices_{side}"], arrays[f"faces_{side}"])
            np.savez(f"b{pair}_to_a{pair}.npz", **arrays)
    return f"dataset --shapes . --corr . --maps . {ECHOMATCH}"


def test_partial_smal(cli, data_dir):
    rows = load_expected_rows("partial_smal", data_dir)
    expected = {row["call"].split('"')[-2]: pytest.approx(row["value"], abs=row["tolerance"]) for row in rows}
    assert cli.get_scores(write_partial_smal(data_dir)) == expected


@pytest.fixture
def partial_command(pairs):
    """Masks for each shape, and predicted overlaps beside the maps."""
    rng = np.random.default_rng(0)
    masks = {a: rng.random(pair["shape_a"].n_vertices) < 0.8 for (a, _), pair in pairs.items()}
    for (a, b), pair in pairs.items():
        pair |= {"mask_a": masks[a], "mask_b": masks[b]}
        np.savetxt(f"corr/{a}_mask.txt", masks[a], fmt="%d")
        for name, mask in (("ab", masks[a]), ("ba", masks[b])):
            pair[f"overlap_{name}"] = 0.4 * mask + 0.6 * rng.random(len(mask))
            np.savetxt(f"maps/{b}_to_{a}_{name}.csv", pair[f"overlap_{name}"])
    mask_options = "--mask-a {a}_mask --mask-b {b}_mask"
    return (
        f"{DATASET} --protocol echomatch {mask_options} --overlap-ab {{b}}_to_{{a}}_ab --overlap-ba {{b}}_to_{{a}}_ba"
    )


def test_overlaps(cli, pairs, partial_command):
    assert cli.get_scores(partial_command) == compute_expected(pairs.values(), "echomatch")
    scores = cli.get_scores(f"{MAP} {TRUTH} --mask-a corr/s_0_mask.txt --overlap-ab maps/s_1_to_s_0_ab.csv")
    assert scores == compute_expected([pairs["s_0", "s_1"] | {"mask_b": None, "overlap_ba": None}])
    assert "--mask-a has no effect" in cli.get_error(partial_command.replace("echomatch", "ulrssm"))


@pytest.mark.parametrize(("values", "cause"), [(np.full(25, 3.5), "apply a sigmoid"), (np.ones(7), "each of the 25")])
def test_invalid_overlap_is_named(cli, partial_command, values, cause):
    np.savetxt("maps/s_1_to_s_2_ba.csv", values)
    message = cli.get_error(partial_command)
    assert "maps/s_1_to_s_2_ba.csv must" in message
    assert cause in message


def test_advice_matches_the_protocol(cli, pairs):
    write_off("shapes/s_1.off", make_grid_mesh(5, np.random.default_rng(0))[0], np.empty((0, 3), int))
    fixed_method_error = cli.get_error(f"{DATASET} --protocol diffusionnet")
    chosen_method_error = cli.get_error(f"{DATASET} --geodesics exact")
    for message in (fixed_method_error, chosen_method_error):
        assert "Cannot score maps/s_0_to_s_1.txt on shapes/s_1.off" in message
        assert "=" not in message
    assert "dijkstra" not in fixed_method_error
    assert "Use --geodesics dijkstra" in chosen_method_error


@pytest.mark.parametrize(
    ("advice", "remaining_advice"),
    [
        ("Repair the mesh, or use geodesics='dijkstra'.", " Repair the mesh."),
        ("Use normalize='sqrt_area', or geodesics='dijkstra'.", ""),
    ],
)
def test_advice_names_no_python_argument(cli, pairs, monkeypatch, advice, remaining_advice):
    def raise_error(*_, **__):
        raise ValueError(f"geodesics='exact' fails at 0.5. {advice}")

    monkeypatch.setattr(CorrespondenceEvaluator, "update", raise_error)
    assert cli.get_error(f"{DATASET} --protocol diffusionnet").endswith(
        f"the exact method fails at 0.5.{remaining_advice}\n"
    )
    assert cli.get_error(f"{DATASET} --geodesics exact").endswith(f"0.5.{remaining_advice} Use --geodesics dijkstra.\n")


def test_shapes_in_mat_files(cli, pairs):
    Path("mats").mkdir()
    for (a, _), pair in pairs.items():
        savemat(f"mats/{a}.mat", {"VERT": pair["shape_a"].vertices.numpy(), "TRIV": pair["shape_a"].faces.numpy() + 1})
        shutil.copy(f"corr/{a}.vts", "mats")
    assert cli.get_scores("dataset --shapes mats --corr mats --maps maps") == compute_expected(pairs.values())


def test_pair_without_a_score_is_named(cli, pairs):
    shutil.copytree("corr", "dense")
    np.savetxt("dense/s_1_to_s_2.map", np.full(25, -1), fmt="%d")
    assert (
        "1 of the pairs have no geodesic_error. The first is maps/s_1_to_s_2.txt"
        in cli.run(f"{NO_TRUTH} --corr dense").stderr
    )


def test_other_metrics_use_the_protocol_settings(cli, pairs):
    scores = cli.get_scores(f"{MAP} {TRUTH} --protocol ulrssm --metrics pck,coverage --metrics geodesic-error")
    assert list(scores) == ["pck", "coverage", "geodesic_error"]
    assert scores["pck"] == pytest.approx(functional.pck(**pairs["s_0", "s_1"], normalize="sqrt_area").item())


@pytest.mark.parametrize(
    ("command_line", "cause"),
    [
        (f"{MAP} --symmetry point", "--symmetry needs a ground truth"),
        (f"{SELF_MAP} --corr-a identity --symmetry point", "Pass it as --corr-a-sym"),
        (f"{MAP} {TRUTH} --corr-a-sym corr/s_0.vts", "no effect without --symmetry"),
        (f"{MAP} {TRUTH} --corr-a-sym maps/s_1_to_s_0.txt --symmetry pair --corr-base 1", "s_1_to_s_0.txt has 25"),
        (f"{DATASET} --corr-b {{b}}", "--corr-b needs --corr-a"),
        (f"{DATASET} --corr-a s_0.vts", "takes a pattern"),
        (f"{DATASET} --mask-a {{a}}.mask", "has no s_0.mask. --mask-a needs it"),
        ("dataset --shapes shapes --maps maps --corr-a {a}", "--corr, which is not given"),
        (f"{DATASET} --metrics pkc", "but got 'pkc'"),
        (f"{DATASET} --metrics overlap_iou", "needs --overlap-ab and --mask-a"),
        (f"{DATASET} --metrics soft_geodesic_error", "needs a soft map or features of A with features of B"),
        (f"{DATASET} --metrics pck:normalize=given", "only the Python interface"),
    ],
)
def test_invalid_arguments(cli, pairs, command_line, cause):
    assert cause in cli.get_error(command_line)
