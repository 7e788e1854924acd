"""`corrmetrics dataset` with several methods, a list of pairs and categories, and the files that it writes."""

import csv
import errno
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.io import savemat

from tests.cli.helpers import DATASET, compute_expected
from torch_corrmetrics import CorrespondenceEvaluator
from torch_corrmetrics.cli.maps import shape_cache
from torch_corrmetrics.cli.table_writers import Column, write_table
from torch_corrmetrics.io.mesh_files import read_mesh

TWO_METHODS = "dataset --shapes shapes --corr corr --maps Ours=maps --maps Theirs=theirs --protocol ulrssm"
CATEGORIES = {("s_0", "s_1"): "near", ("s_2", "s_1"): "far", ("s_0", "s_2"): "near", ("s_1", "s_0"): ""}
SPECIAL_NAMES = ["=1+1", "[1] a_b & 50% $x$ #{}", r"*\input{x} ~^ <b>|`--", "_hidden", "@é"]


@pytest.fixture
def methods(pairs):
    """Each method's inputs by pair. The second method's maps are worse, and 1-based."""
    Path("theirs").mkdir()
    theirs = {names: pair | {"p2p21": np.roll(pair["p2p21"], 1)} for names, pair in pairs.items()}
    for (a, b), pair in theirs.items():
        pair["p2p21"][0] = pair["shape_a"].n_vertices - 1
        np.savetxt(f"theirs/{b}_to_{a}.txt", pair["p2p21"] + 1, fmt="%d")
    Path("pairs.txt").write_text("".join(f"{b} {a} {category}\n" for (a, b), category in CATEGORIES.items()))
    return {"Ours": pairs, "Theirs": theirs}


def select_category(pairs, category=None):
    return [pairs[names] for names, pair_category in CATEGORIES.items() if category in (None, pair_category)]


def test_each_method_has_its_row_and_its_own_base(cli, methods, device):
    expected = {name: compute_expected(pairs.values(), "ulrssm") for name, pairs in methods.items()}
    assert cli.get_scores(f"{TWO_METHODS} --device {device}") == expected
    assert cli.get_scores(f"{TWO_METHODS} --base Theirs=1 --base Ours=0") == expected
    assert "0-based (as the files show) for Ours; 1-based (as the files show) for Theirs" in cli.run(TWO_METHODS).stdout
    assert "pass --base Theirs=1" in cli.get_error(f"{TWO_METHODS} --base 0 --corr-base 1")
    unnamed = cli.get_scores(f"{DATASET} --maps theirs --protocol ulrssm")
    assert unnamed == {"maps": expected["Ours"], "theirs": expected["Theirs"]}


def test_names_and_paths_may_contain_an_equals_sign(cli, pairs):
    shutil.copytree("maps", "k=30")
    assert list(cli.get_scores("dataset --shapes shapes --maps k=30 --maps k=5=k=30")) == ["k=30", "k=5"]


def test_named_path_may_begin_with_a_tilde(cli, pairs, monkeypatch, tmp_path):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    assert cli.get_scores("dataset --shapes shapes --corr corr --maps Ours=~/maps") == {
        "Ours": compute_expected(pairs.values())
    }


def test_each_mesh_is_read_once(cli, methods, monkeypatch):
    read_names = []

    def record_and_read(path):
        read_names.append(path.stem)
        return read_mesh(path)

    monkeypatch.setattr(shape_cache, "read_mesh", record_and_read)
    cli.get_scores(f"{TWO_METHODS} --pairs pairs.txt")
    assert sorted(read_names) == ["s_0", "s_1", "s_2"]


@pytest.mark.parametrize("protocol", ["default", "ulrssm"])
def test_listed_pairs_and_their_categories(cli, methods, protocol):
    for name, scores in cli.get_scores(TWO_METHODS.replace("ulrssm", protocol) + " --pairs pairs.txt").items():
        for category, prefix in ((None, ""), ("near", "near/"), ("far", "far/")):
            actual = {key.removeprefix(prefix): value for key, value in scores.items() if key.startswith(prefix)}
            actual = {key: value for key, value in actual.items() if "/" not in key}
            assert actual == compute_expected(select_category(methods[name], category), protocol)


@pytest.mark.parametrize(
    "text",
    [
        "s_1 s_0\ns_1 s_2",
        "\ufeffSource,Target\r\ns_1,s_0\r\n\r\ns_1, s_2\r\n,\r\n",
        "# the test pairs\n  s_1.off\ts_0.OFF\n# s_0\ts_0\ns_1.off\ts_2.off\n",
        '"shape_b";"shape_a"\r"s_1";"s_0"\r"s_1";"s_2"\r',
        "s_1   s_0 \ns_1 s_2\n\n",
    ],
)
def test_pair_list_dialects(cli, pairs, text):
    Path("pairs.csv").write_bytes(text.encode())
    assert cli.get_scores(f"{DATASET} --pairs pairs.csv") == compute_expected(
        [pairs["s_0", "s_1"], pairs["s_2", "s_1"]]
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "lists no pairs"),
        ("source target\n", "lists no pairs"),
        ("s_0 s_1\ns_0 s_2\ns_2\n", "contains only 's_2'"),
        ("s0 s0\ns_0 s_1\n", "names the shape 's0'"),
        ("s_0 s_1 x\ns_0 s_1 y\n", "s_0 s_1 twice"),
        ("shape_a,shape_b\ns_0,s_1\n", "order of --pattern"),
    ],
)
def test_invalid_pair_list(cli, pairs, text, cause):
    Path("pairs.txt").write_text(text)
    message = cli.get_error(f"{DATASET} --pairs pairs.txt")
    assert "pairs.txt" in message
    assert cause in message


def test_all_methods_need_every_pair(cli, methods):
    Path("theirs/s_2_to_s_2.txt").unlink()
    assert "--maps theirs has no s_2_to_s_2. All methods" in cli.get_error(TWO_METHODS)
    cli.get_scores(f"{TWO_METHODS} --pairs pairs.txt")
    Path("theirs/s_1_to_s_2.txt").unlink()
    assert "--maps theirs has no s_1_to_s_2. pairs.txt lists that pair" in cli.get_error(
        f"{TWO_METHODS} --pairs pairs.txt"
    )


def test_variable_in_each_file(cli, methods):
    Path("mats").mkdir()
    for (a, b), pair in methods["Theirs"].items():
        savemat(f"mats/{a}-{b}.mat", {"Cxy": np.eye(3), "p2p": pair["p2p21"] + 1})
    Path("a_first.txt").write_text("".join(f"{a} {b}\n" for a, b in CATEGORIES))
    single_method = "dataset --shapes shapes --corr corr --maps mats --pattern {a}-{b}.mat:p2p"
    assert cli.get_scores(f"{single_method} --pairs a_first.txt") == compute_expected(
        select_category(methods["Theirs"])
    )
    assert "mats/s_0-s_0.mat has no array 'map'" in cli.get_error(single_method.replace(":p2p", ":map"))

    mixed = TWO_METHODS.replace("=theirs", "=mats") + " --pattern Theirs={a}-{b}:p2p"
    assert cli.get_scores(mixed) == cli.get_scores(TWO_METHODS)
    assert "could mean either" in cli.get_error(f"{mixed} --pairs pairs.txt")
    assert cli.get_scores(f"{mixed} --pairs pairs.txt --pattern {{b}}_to_{{a}}") == cli.get_scores(
        f"{TWO_METHODS} --pairs pairs.txt"
    )


def test_csv_files(cli, methods):
    scores = cli.get_scores(
        f"{TWO_METHODS} --pairs pairs.txt --t-max 0.5 --table table.csv --curves curves.csv --csv pair_scores.csv"
    )
    assert pd.read_csv("table.csv", index_col="method").to_dict("index") == scores
    curves = pd.read_csv("curves.csv")
    pair_scores = pd.read_csv("pair_scores.csv", keep_default_na=False)
    assert list(curves) == ["threshold", "Ours", "Theirs", "near/Ours", "near/Theirs", "far/Ours", "far/Theirs"]
    evaluator = CorrespondenceEvaluator.from_protocol("ulrssm", t_max=0.5)
    evaluator.update(select_category(methods["Theirs"], "near"))
    expected = torch.stack(evaluator.curves()["pck_curve"], 1).numpy()
    np.testing.assert_allclose(curves[["threshold", "near/Theirs"]], expected)
    assert list(pair_scores) == ["method", "shape_a", "shape_b", "category", "geodesic_error", "pck_auc"]
    assert len(pair_scores) == 8
    far = pair_scores.query("method == 'Theirs' and category == 'far'")
    assert far.iloc[0, 1:].tolist() == [
        "s_2",
        "s_1",
        "far",
        *(scores["Theirs"][f"far/{key}"] for key in pair_scores.columns[4:]),
    ]


COLUMNS = [
    Column("a b", "geodesic_error", False, [0.01538, 0.25]),
    Column("a b", "pck_auc", True, [0.8529, 0.8531]),
    Column("", "geodesic_error", False, [123.4, np.nan]),
    Column("", "pck_auc", True, [0.0, 1.0]),
]


def test_latex_table(tmp_path):
    write_table(["Ours", "BIM_2"], COLUMNS, {"protocol": "two\nlines"}, tmp_path / "a.TEX")
    assert (tmp_path / "a.TEX").read_text().splitlines()[1:] == [
        "% protocol: two lines",
        r"\begin{tabular}{lrrrr}",
        r"\toprule",
        r" & \multicolumn{2}{c}{a b} & \multicolumn{2}{c}{All} \\",
        r"\cmidrule(lr){2-3}\cmidrule(lr){4-5}",
        "Method" + r" & Geodesic error $\downarrow$ & PCK AUC $\uparrow$" * 2 + r" \\",
        r"\midrule",
        r"Ours & \textbf{0.0154} & \textbf{0.853} & 123 & 0.00 \\",
        r"BIM\_2 & 0.2500 & \textbf{0.853} & n/a & \textbf{1.00} \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]


@pytest.fixture
def run_with_special_names(cli, pairs):
    """A function that runs the command with names that are markup in each format."""
    Path("pairs.csv").write_text(f"s_1\ts_0\t{SPECIAL_NAMES[1]}\ns_1\ts_2\t-cat\n")
    maps = [f"--maps={name}=maps" for name in SPECIAL_NAMES]
    return lambda options: cli.get_scores(
        f"dataset --shapes shapes --corr corr --protocol dpc --pairs pairs.csv {options}", *maps
    )


def test_names_stay_text_in_a_spreadsheet(run_with_special_names):
    run_with_special_names("--table table.csv --curves curves.csv --csv pair_scores.csv")
    for name in ("table.csv", "curves.csv", "pair_scores.csv"):
        with open(name, newline="", encoding="utf-8") as file:
            texts = {cell for row in csv.reader(file) for cell in row}
        assert {"'=1+1", "'@é", *SPECIAL_NAMES[1:4]} <= texts
        assert not any(text.startswith(("=", "@", "-cat")) for text in texts)


def test_names_stay_text_in_markdown(run_with_special_names):
    markdown_it = pytest.importorskip("markdown_it")
    run_with_special_names("--table table.md")
    parser = markdown_it.MarkdownIt("commonmark").enable(["table", "strikethrough"])
    cells = [token.children for token in parser.parse(Path("table.md").read_text("utf-8")) if token.type == "inline"]
    names = [[(part.type, part.content) for part in cell] for cell in cells[7::7]]
    assert names == [[("text", name)] for name in SPECIAL_NAMES]


def test_names_stay_text_in_latex(run_with_special_names):
    run_with_special_names("--table table.tex")
    assert r"{*}\textbackslash{}input\{x\} \textasciitilde{}" in Path("table.tex").read_text("utf-8")
    if shutil.which("pdflatex") and shutil.which("pdftotext"):
        document = r"\documentclass{article}\usepackage{booktabs}\begin{document}\tiny\input{table}\end{document}"
        subprocess.run(["pdflatex", "-halt-on-error", "-jobname=paper", document], check=True, capture_output=True)
        text = subprocess.run(["pdftotext", "-layout", "paper.pdf", "-"], capture_output=True, text=True).stdout
        assert all(part in text for part in ("=1+1", "[1] a", "& 50% $x$ #{}", r"*\input{x}", "<b>|"))


def test_figure(run_with_special_names, saved_figures):
    scores = run_with_special_names("--plot pck.pdf --metrics pck_auc --t-max 0.5")
    assert b"/Type3" not in Path("pck.pdf").read_bytes()
    ax = saved_figures[0].axes[-1]
    assert [panel.get_title().replace("\\", "").replace("\n", " ") for panel in saved_figures[0].axes] == [
        SPECIAL_NAMES[1],
        "-cat",
        "All pairs",
    ]
    assert (ax.get_xlim(), ax.get_ylim()) == ((0, 0.5), (0, 100))
    legend = [text.get_text().replace(r"\$", "$").replace("\n", " ") for text in ax.get_legend().get_texts()]
    assert legend == [f"{name} (AUC {scores[name]['pck_auc']:.3f})" for name in SPECIAL_NAMES]


@pytest.mark.parametrize("pair_list", ["s_1 s_0", f"s_1 s_0 {'M' * 30}\ns_2 s_0 {'category ' * 3}\n"])
def test_figure_fits_long_names(cli, pairs, saved_figures, pair_list):
    Path("pairs.txt").write_text(pair_list)
    names = ["W" * 30, "Unsupervised_spectral_matching", "Smooth shells with refinement"]
    cli.get_scores(
        "dataset --shapes shapes --corr corr --pairs pairs.txt --plot a.svg", *(f"--maps={name}=maps" for name in names)
    )
    (figure,) = saved_figures
    figure.draw_without_rendering()
    for ax in figure.axes:
        axes_box = ax.get_window_extent()
        assert axes_box.width > 1.5 * figure.dpi
        for artist in (ax.get_legend(), ax.title):
            box = artist.get_window_extent()
            assert box.width <= 1.05 * axes_box.width
            assert figure.bbox.contains(*box.min)
            assert figure.bbox.contains(*box.max)


def test_edge_distortion_is_best_at_one(cli, pairs, tmp_path):
    write_table(["A", "B", "C"], [Column("", "edge_distortion", 1.0, [0.0, 2.5, 0.3])], {}, tmp_path / "a.md")
    assert [row.count("**") for row in Path("a.md").read_text("utf-8").splitlines()[2:]] == [0, 2, 0]
    stdout = cli.run(f"{DATASET} --metrics edge_distortion --table a.md").stdout
    assert "best at 1" in stdout
    assert "Edge distortion →1" in Path("a.md").read_text("utf-8")


def test_table_scale_and_digits(cli, methods):
    scores = cli.get_scores(f"{TWO_METHODS} --table a.md --scale geodesic_error=100 --digits 1 --digits pck_auc=4")
    header, _, first_row, _ = Path("a.md").read_text("utf-8").replace("*", "").splitlines()
    assert header == "| Method | Geodesic error (×100) ↓ | PCK AUC ↑ |"
    assert first_row == f"| Ours | {100 * scores['Ours']['geodesic_error']:.1f} | {scores['Ours']['pck_auc']:.4f} |"


def test_failed_write_keeps_the_previous_output(cli, pairs, monkeypatch):
    def write_partially(header, rows, path):
        path.write_text("partial")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("torch_corrmetrics.cli.maps.dataset_outputs.write_csv", write_partially)
    Path("scores.csv").write_text("previous")
    result = cli.run(f"{DATASET} --csv scores.csv")
    assert result.exit_status == 1
    assert "scores.csv: No space left" in result.stderr
    assert Path("scores.csv").read_text() == "previous"


@pytest.mark.parametrize(
    "output", ["--table pairs.csv", "--curves theirs/s_1_to_s_0.txt", "--csv theirs/s_2_to_s_2.txt"]
)
def test_no_output_replaces_an_input(cli, methods, output):
    shutil.copy("pairs.txt", "pairs.csv")
    path = Path(output.split()[1])
    expected = path.read_bytes()
    assert "would overwrite the input" in cli.get_error(f"{TWO_METHODS} --pairs pairs.csv {output}")
    assert path.read_bytes() == expected


@pytest.mark.parametrize(
    ("command_line", "cause"),
    [
        (f"{TWO_METHODS} --maps Ours=theirs", "two methods named 'Ours'"),
        (f"{TWO_METHODS} --maps Third=nowhere", "nowhere does not exist"),
        (f"{TWO_METHODS} --base 0 --base 1", "--base is given twice"),
        (f"{TWO_METHODS} --base Their=1", "'Their=1'"),
        (f"{TWO_METHODS} --pairs nowhere.txt", "nowhere.txt"),
        (f"{TWO_METHODS} --table table.xlsx", "--table must end in"),
        (f"{TWO_METHODS} --table a.csv --curves a.csv", "both name"),
        (f"{TWO_METHODS} --t-max -1", "--t-max"),
        (f"{TWO_METHODS} --table a.md --scale 0", "--scale takes a positive number"),
        (f"{TWO_METHODS} --table a.md --digits pck=2", "--digits names 'pck'"),
        ("dataset --shapes shapes --maps maps --curves a.csv", "--curves needs a ground truth"),
    ],
)
def test_invalid_arguments(cli, methods, command_line, cause):
    assert cause in cli.get_error(command_line)
