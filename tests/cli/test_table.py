"""`corrmetrics table`."""

import json
import shutil
import subprocess
from pathlib import Path

import pandas as pd
import pytest

from tests.cli.helpers import DATASET

TABLE = "table FAUST=faust.json DT4D_H=dt4d.json"


@pytest.fixture(autouse=True)
def write_runs(cli):
    faust = {
        "Ours": {"geodesic_error": 0.01538, "pck_auc": 0.853, "near/geodesic_error": 0.01},
        "Base": {"geodesic_error": 0.061, "pck_auc": None, "near/geodesic_error": 0.02},
    }
    Path("faust.json").write_text(json.dumps(faust))
    Path("dt4d.json").write_text(json.dumps({"geodesic_error": 0.0142}))
    Path("published.csv").write_text("method,FAUST/geodesic_error,DT4D_H\nZoomOut [3],6.1,4.0\nGeomFmaps,1.4,-\n")


def test_latex_has_a_column_group_per_dataset(cli):
    options = "--published published.csv --scale geodesic_error=100 --digits geodesic_error=1 --output table.tex"
    assert cli.run(f"{TABLE} {options}") == (0, "", "")
    error_heading = r"Geodesic error ($\times$100) $\downarrow$"
    assert Path("table.tex").read_text().splitlines()[4:-2] == [
        r" & \multicolumn{2}{c}{FAUST} & \multicolumn{1}{c}{DT4D\_H} \\",
        r"\cmidrule(lr){2-3}\cmidrule(lr){4-4}",
        rf"Method & {error_heading} & PCK AUC $\uparrow$ & {error_heading} \\",
        r"\midrule",
        r"ZoomOut {[}3{]} & 6.1 & n/a & 4.0 \\",
        r"GeomFmaps & \textbf{1.4} & n/a & n/a \\",
        r"Ours & 1.5 & 0.853 & \textbf{1.4} \\",
        r"Base & 6.1 & n/a & n/a \\",
    ]
    if shutil.which("pdflatex"):
        document = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{table}\end{document}"
        subprocess.run(["pdflatex", "-halt-on-error", "-jobname=paper", document], check=True, capture_output=True)


def test_saved_run_gives_the_table_of_the_dataset_command(cli, pairs):
    metrics = "geodesic_error,pck:threshold=0.1,edge_distortion,conformal_distortion,conformal_distortion:key=median"
    Path("worse").mkdir()
    for path in Path("maps").iterdir():
        Path("worse", path.name).write_text("".join(reversed(path.read_text().splitlines(keepends=True))))
    Path("run.json").write_text(cli.run(f"{DATASET} --maps worse --metrics {metrics} --table a.md --json").stdout)
    assert cli.run("table Set=run.json").stdout.replace("Set: ", "") == Path("a.md").read_text("utf-8")


def test_runs_of_single_methods_merge(cli):
    assert cli.run("table A:First=dt4d.json A:Second=dt4d.json B:First=dt4d.json -o a.csv").exit_status == 0
    table = pd.read_csv("a.csv", index_col="method")
    assert table.fillna(0).to_dict("index") == {
        "First": {"A/geodesic_error": 0.0142, "B/geodesic_error": 0.0142},
        "Second": {"A/geodesic_error": 0.0142, "B/geodesic_error": 0},
    }


def test_category_is_selected_by_key(cli):
    assert "| Ours | **0.0100** |" in cli.run("table FAUST=faust.json --metrics near/geodesic_error").stdout


def test_published_values_on_another_scale_are_reported(cli):
    assert "times those of the runs" in cli.run(f"{TABLE} --published published.csv").stderr


@pytest.mark.parametrize(
    ("command_line", "cause"),
    [
        ("table A=nowhere.json", "no existing file"),
        ("table A=published.csv", "published.csv: it is not JSON"),
        ("table A=faust.json A=dt4d.json", "'Ours' has a second value of A/geodesic_error"),
        (f"{TABLE} --metrics coverage", "--metrics names 'coverage'"),
        (f"{TABLE} --output a.pdf", "must end in one of .tex"),
        (f"{TABLE} --published published.csv --output published.csv", "would overwrite the input"),
        ("table FAUST=faust.json --published published.csv", "its column 'DT4D_H' is not in the runs"),
    ],
)
def test_invalid_arguments(cli, command_line, cause):
    assert cause in cli.get_error(command_line)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("method;DT4D_H\nA;1,5\n", "is '1,5'"),
        ("method,DT4D_H\nA,1.5\nA,2\n", "two values"),
        ("DT4D_H,FAUST/pck_auc\n1.5,2\n", "name of each method"),
    ],
)
def test_invalid_published_file(cli, text, cause):
    Path("published.csv").write_text(text)
    assert cause in cli.get_error(f"{TABLE} --published published.csv")
