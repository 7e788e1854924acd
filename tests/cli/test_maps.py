"""`corrmetrics map` and `corrmetrics dataset`."""

import csv
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.image import imread
from scipy.io import savemat

from tests.cli.helpers import DATASET, MAP, SHAPES, TRUTH, compute_expected, convert_to_floats, write_dataset
from torch_corrmetrics import functional
from torch_corrmetrics._engine import context
from torch_corrmetrics.correspondence.protocols import PROTOCOLS


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_both_commands_equal_the_evaluator(cli, pairs, protocol, device):
    options = f"--protocol {protocol} --device {device}"
    assert cli.get_scores(f"{MAP} {TRUTH} {options}") == compute_expected([pairs["s_0", "s_1"]], protocol)
    assert cli.get_scores(f"{DATASET} {options}") == compute_expected(pairs.values(), protocol)


def test_faust(cli, data_dir):
    faust = data_dir / "faust"
    directories = "--shapes", faust, "--corr", faust, "--maps", faust / "maps.npz"
    exit_status, stdout, stderr = cli.run("dataset --protocol ulrssm --base 0", *directories)
    assert (exit_status, stderr) == (0, "")
    assert all(
        text in stdout for text in (" 0.0153779 ", " 0.852935 ", "400, of which 20", "Dijkstra", "root of A's area")
    )


@pytest.mark.parametrize("command_line", [f"{MAP} {TRUTH} --protocol dpc", f"{DATASET} --protocol ulrssm"])
def test_plot_changes_no_score(cli, pairs, command_line):
    assert cli.get_scores(f"{command_line} --plot a.png") == cli.get_scores(command_line)
    assert imread("a.png").std() > 0.05


def test_geodesics(cli, pairs):
    expected = functional.geodesic_error(**pairs["s_0", "s_1"], geodesics="heat")
    assert cli.get_scores(f"{MAP} {TRUTH} --geodesics heat")["geodesic_error"] == pytest.approx(float(expected))


def test_without_ground_truth(cli, pairs):
    assert list(cli.get_scores(f"{MAP} --plot a.png")) == ["coverage", "coverage_count", "dirichlet_energy"]
    self_map = "map shapes/s_0.off shapes/s_0.off maps.npz:s_0_to_s_0"
    assert list(cli.get_scores(self_map)) == ["coverage", "coverage_count", "dirichlet_energy"]
    assert "There is no ground truth, so the errors are left out. Pass it as --corr-a" in cli.run(self_map).stderr


def test_csv_has_each_pair_in_full_precision(cli, pairs):
    cli.get_scores(f"{DATASET} --csv pairs.csv")
    table = pd.read_csv("pairs.csv", index_col=["shape_a", "shape_b"])
    assert list(table.index) == list(pairs)
    for names, pair in pairs.items():
        assert table.loc[names].to_dict() == pytest.approx(
            convert_to_floats(functional.evaluate_correspondence(pair)), rel=1e-12
        )


def test_names_stay_text(cli):
    write_dataset(Path(), ("=1+1", "-x", '@a,"b"', "$é$"))
    cli.get_scores(f"{DATASET} --protocol dpc --csv pairs.csv --plot a.png")
    with open("pairs.csv", newline="", encoding="utf-8") as file:
        assert {row["shape_b"] for row in csv.DictReader(file)} == {"'=1+1", "'-x", '\'@a,"b"', "$é$"}


@pytest.mark.parametrize("output", ["maps/s_1_to_s_0.txt", "corr/../corr/s_2.vts", "shapes/s_1.off"])
def test_csv_never_replaces_an_input(cli, pairs, output):
    expected = Path(output).read_bytes()
    assert "would overwrite the input" in cli.get_error(f"{DATASET} --csv {output}")
    assert Path(output).read_bytes() == expected


@pytest.mark.parametrize("archive", ["maps.npz", "maps.mat", "maps.pt"])
def test_archives(cli, pairs, archive):
    maps = dict(np.load("maps.npz"))
    savemat("maps.mat", {key: value + 1.0 for key, value in maps.items()})
    torch.save({key: torch.from_numpy(value) for key, value in maps.items()}, "maps.pt")
    assert cli.get_scores(f"{SHAPES} --maps {archive}") == compute_expected(pairs.values())
    assert "would overwrite" in cli.get_error(f"{SHAPES} --maps {archive} --csv {archive}")


@pytest.mark.parametrize(
    ("name", "pattern"), [("{a}_{b}.map", "{a}_{b}"), ("{b}-{a}.p2p", "{b}-{a}.p2p"), ("{b}/{a}.TXT", "{b}/{a}")]
)
def test_patterns(cli, pairs, name, pattern):
    shutil.copytree("corr", "all")
    for a, b in pairs:
        path = Path("all", name.format(a=a, b=b))
        path.parent.mkdir(exist_ok=True)
        shutil.copy(f"maps/{b}_to_{a}.txt", path)
    for unrelated_name in ("README", "s_0_s_1.png", "._s_0_s_1.map"):
        Path("all", unrelated_name).write_text("not a map")
    assert cli.get_scores(f"dataset --shapes shapes --corr all --maps all --pattern {pattern}") == compute_expected(
        pairs.values()
    )


def test_ground_truth_per_pair(cli, pairs):
    Path("dense").mkdir()
    for (a, b), pair in pairs.items():
        pair |= {"corr_a": np.roll(pair["p2p21"], 1), "corr_b": None}
        np.savetxt(f"dense/{b}_to_{a}.map", pair["corr_a"], fmt="%d")
    assert cli.get_scores("dataset --shapes shapes --corr dense --maps maps") == compute_expected(pairs.values())
    assert "no ground truth" in cli.get_error("dataset --shapes shapes --corr maps --maps maps")


def test_index_base(cli, pairs):
    assert "maps 0-based (as the files show), ground truth 1-based (as the files show)" in cli.run(DATASET).stdout
    assert cli.get_scores(f"{DATASET} --base 0 --corr-base 1") == compute_expected(pairs.values())
    assert "pass --corr-base 1" in cli.get_error(f"{DATASET} --base 0")
    _, stdout, stderr = cli.run(f"{DATASET} --base 1")
    assert "looks 0-based, but is read as 1-based" in stderr
    assert "unmatched" in stdout

    np.savetxt("maps/s_1_to_s_0.txt", np.full(25, 3), fmt="%d")
    assert "Pass --base 0 or --base 1" in cli.get_error(f"{MAP} {TRUTH}")
    assert "maps 0-based" in cli.run(DATASET).stdout  # the other maps imply it
    np.savetxt("maps/s_1_to_s_0.txt", np.full(25, 16), fmt="%d")
    assert "but maps/s_1_to_s_0.txt looks 1-based" in cli.get_error(DATASET)


@pytest.mark.parametrize(
    ("command_line", "cause"),
    [
        ("map shapes/s_1.off shapes/s_0.off maps/s_1_to_s_0.txt", "may go from A to B"),
        ("map shapes/s_0.off shapes/s_1.off maps.npz", "contains 9 arrays. Select one as maps.npz:NAME"),
        ("map corr/s_0.vts shapes/s_1.off maps/s_1_to_s_0.txt", "corr/s_0.vts: the format .vts"),
        (f"{MAP} --corr-b corr/s_1.vts", "--corr-b needs --corr-a"),
        (f"{MAP} --corr-a corr/s_0.vts", "has 12 entries, but B"),
        (f"{MAP} --protocol ulrssm", "needs a ground truth"),
        (f"{MAP} --protocol ulrssm --geodesics heat", "uses dijkstra"),
        (f"{MAP} --protocol princeton", "ulrssm"),
        (f"{MAP} --base 2", "--base"),
        ("dataset --shapes corr --maps maps", "contains no .off"),
        ("dataset --shapes nowhere --maps maps", "does not exist"),
        ("dataset --shapes shapes --corr shapes --maps maps", "no ground truth for s_0_to_s_0"),
        (f"{DATASET} --pattern {{a}}", "must contain {a} and {b}"),
        (f"{DATASET} --pattern {{a}}-{{b}}", "no map named like s_0-s_2"),
        (f"{DATASET} --csv maps", "is a directory"),
        (f"{DATASET} --csv a.png --plot a.png", "both name"),
        ("dataset --maps maps", "Missing option '--shapes'"),
        (SHAPES, "--maps or --features"),
        ("map shapes/s_0.off shapes/s_1.off", "Missing argument 'MAP'"),
        (f"{DATASET} --pattern {{b}}", "needs --pairs or --shapes-b"),
        (f"{DATASET} --corr maps", "--corr takes one value, but is given 2 times"),
        (f"{DATASET} --shapes=maps", "--shapes takes one value"),
        (f"{MAP} --protocol dpc --protocol ulrssm", "--protocol takes one value"),
        (f"{DATASET} --metrics geodesic_error --t-max 0.5", "--t-max 0.5 has no effect"),
        (f"{DATASET} --metrics coverage --geodesics heat", "--geodesics heat has no effect"),
        (f"{DATASET} --scale 100", "no effect without --table"),
        (f"{DATASET} --metrics pck:treshold=0.1", "pck:treshold=0.1"),
    ],
)
def test_invalid_arguments(cli, pairs, command_line, cause):
    assert cause in cli.get_error(command_line)


@pytest.mark.parametrize(
    ("original", "copy", "cause"),
    [
        ("maps/s_0_to_s_0.txt", "maps/s_0_to_s_9.txt", "names a shape that is not among"),
        ("maps/s_0_to_s_0.txt", "maps/s_0_to_s_0.csv", "have the same name"),
        ("corr/s_0.vts", "corr/s_0.txt", "have the same name"),
        ("shapes/s_0.off", "shapes/s_0.obj", "have the same name"),
    ],
)
def test_no_file_is_silently_skipped(cli, pairs, original, copy, cause):
    shutil.copy(original, copy)
    assert cause in cli.get_error(DATASET)


def test_ambiguous_map_name(cli):
    write_dataset(Path(), ("x", "x_to_x"))
    assert "may go from x_to_x to x or from x to x_to_x" in cli.get_error(DATASET)


def test_progress_bar(cli, pairs, monkeypatch):
    monkeypatch.setattr(context, "PROGRESS_DELAY_SECONDS", -1)
    monkeypatch.setattr("torch_corrmetrics.cli.maps.scoring.MAX_BATCH_VERTICES", 1)
    assert cli.run(DATASET).stderr == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "1/9" in cli.run(DATASET).stderr
    assert cli.run(f"{DATASET} --no-progress").stderr == ""


def test_metric_options_override_the_protocol(cli, pairs):
    keys = ["pck:threshold=5e-2", "PCK:threshold=0.3", "geodesic_error:normalize=None", "pck_auc:n-steps=7"]
    pair = pairs["s_0", "s_1"]
    expected = [
        functional.pck(**pair, threshold=0.05, normalize="sqrt_area"),
        functional.pck(**pair, threshold=0.3, normalize="sqrt_area"),
        functional.geodesic_error(**pair, normalize=None),
        functional.pck_auc(**pair, n_steps=7, t_max=0.1, normalize="sqrt_area"),
    ]
    scores = cli.get_scores(f"{MAP} {TRUTH} --protocol ulrssm --metrics {','.join(keys)}")
    assert scores == pytest.approx(convert_to_floats(dict(zip(keys, expected, strict=True))))


def test_unmatched_note_counts_only_scored_vertices(cli, pairs):
    truth = np.arange(25) % 16
    truth[:10] = -1
    np.savetxt("truth.txt", truth, fmt="%d")
    command_line = "map shapes/s_0.off shapes/s_1.off map.txt --corr-a truth.txt --base 0"
    np.savetxt("map.txt", truth, fmt="%d")
    assert "unmatched" not in cli.run(command_line).stdout
    np.savetxt("map.txt", np.where(np.arange(25) < 13, -1, truth), fmt="%d")
    assert "3 vertices with a ground truth; each is a miss" in cli.run(command_line).stdout
    assert cli.get_scores(f"{command_line} --metrics pck")["pck"] == pytest.approx(12 / 15)
