"""Text tables, and the selection of their data columns."""

import re

import numpy as np
import pandas as pd
import pytest

from tests.io.helpers import CSV, TABLE, write_file
from torch_corrmetrics.io import tables
from torch_corrmetrics.io.arrays import read_rows
from torch_corrmetrics.io.columns import ReadOptions

ROW_COUNT = 12
COORDINATES = pd.DataFrame(np.random.default_rng(0).normal(size=(ROW_COUNT, 2)), columns=["x", "y"])
STEPS = np.arange(ROW_COUNT)
SHUFFLED_STEPS = np.random.default_rng(1).permutation(ROW_COUNT)


@pytest.fixture(autouse=True, params=["in memory", "streamed"])
def select_read_path(request, monkeypatch):
    if request.param == "streamed":
        monkeypatch.setattr(tables, "MIN_STREAMED_BYTES", 2)


def add_row_names(names, text=CSV, separator=","):
    return "".join(f"{name}{separator}{line}\n" for name, line in zip(names, text.splitlines(), strict=True))


TABLES = {
    "plain": CSV,
    "windows": "\ufeff" + CSV.replace("\n", "\r\n") + "\r\n,\r\n",
    "spaces": CSV.replace(",", "   ").replace("\n", " \n  "),
    "blank lines": CSV.replace("\n", "\n\n"),
    "a separator after each field": CSV.replace("\n", ",\n"),
    "quoted": '"' + CSV.replace(",", '", "').replace("\n", '"\n"')[:-1],
    "numpy header": "# made by a script\n# x y\n" + CSV.replace(",", " "),
    "header": 'UMAP 1,"second; or, last"\n' + CSV,
    "pandas": ",0,1\n" + add_row_names(range(4)),
    "pandas without index": "0,1\n" + CSV,
    "pandas with a shuffled index": "\tx\ty\n" + add_row_names([7, 3, 9, 1]).replace(",", "\t"),
    "pandas read and written again": "Unnamed: 0,x,y\n" + add_row_names(range(4)),
    "pandas with a named index": "cell,0,1\n" + add_row_names(["AAC-1", "AAG-1", "ACT-1", "AGG-1"]),
    "pandas saved twice": ",Unnamed: 0,x,y\n" + add_row_names(range(4), add_row_names([7, 3, 9, 1])),
    "readr": "...1,x,y\n" + add_row_names([7, 3, 9, 1]),
    "wavelengths": ",400.5,410.5\n" + add_row_names("abcd"),
    "a header, and a separator after each field": "x,y,\n" + CSV.replace("\n", ",\n"),
    "a note on two lines": "x,y,note\n" + CSV.replace("\n", ',"one two\nthree four"\n'),
    "a margin": ",,\n,x,y\n" + add_row_names([""] * 4),
    "a margin without a header": add_row_names([""] * 4),
    "Excel's hint": "sep=;\n" + CSV.replace(",", ";"),
    "a name on two lines": '"x\n(mm)",y\n' + CSV,
    "notes": "x,y,note\n" + CSV.replace("\n", ",\n").replace("3.5,", "3.5,looks odd; redo"),
    "row names without a header": add_row_names("abcd"),
    "R write.csv": '"","V1","V2"\n' + add_row_names(['"1"', '"2"', '"3"', '"4"']),
    "R write.csv2": '"";"V1";"V2"\n' + add_row_names(range(1, 5)).replace(",", ";").replace(".", ","),
    "R write.table": '"V1" "V2"\n' + add_row_names(['"8"', '"2"', '"3"', '"4"']).replace(",", " "),
    "R write.table with commas": '"V1","V2"\n' + add_row_names(['"8"', '"2"', '"3"', '"4"']),
    "R write.table with commas and no quotes": "V1,V2\n" + add_row_names(range(1, 5)),
}

INVALID_TABLES = {
    "": "no data rows",
    "x,y\n": "no numeric column",
    "# notes\n" + CSV + "1.5,2.5,1.5\n": "line 6, saw 3",
    CSV.replace("3.5", "3.5x"): "row 2 of column 2 contains '3.5x'",
    CSV.replace("-1.25", "-1.2.5"): "row 1 of column 2 contains '-1.2.5'",
    CSV.replace("4.5", "4.5-"): "row 3 of column 2 contains '4.5-'",
    CSV.replace("-1.25", "oops"): "row 1 of column 2 contains 'oops'",
    CSV.replace(",", ";").replace(".", ",").replace("3,5", "?"): r"row 2 of column 2 contains '\?'",
    "x,y\n0.5,12%\n1.5,3%\n": "contains '12%'",
    "x,y\n0.5,1.2 mm\n1.5,3.5 mm\n": "contains '1.2 mm'",
    "x,y\n0.5,tensor(1.2)\n1.5,tensor(3.5)\n": "contains 'tensor",
    "x\ty\n5\t1,234\n5\t2,345\n": "contains '1,234'",
    "x;y\n5;1.234\n5;987\n": "contains '1.234'",
    "x\ty\n5\t1.234\n5\t987\n": "contains '1.234'",
    "x;y\n0,5;1.234\n1,5;987\n": "contains '1.234'",
    'x,y\n5,987\n5,"1,234"\n': "row 2 of column y contains '1,234'",
    "x,y\n0.5,[1.2e-01 -3.0e+00]\n1.5,[ 2.0e-01 1.0e+00]\n": r"contains '\[1.2e",
    "x,y,z\n" + CSV: "header has 3 fields",
    "x\n0,5\n1,5\n": "header has 1 fields",
    "0,5\n-0,25\n3,05\n": "one with a comma",
    "20,5\n20,0\n19\n": "one with a comma",
    "1,234\n5,670\n": "one with a comma",
    "0.5\n\n1.5\n": "blank line follows row 1",
    "0\n0.5\n1.5\n": "header that pandas writes",
    "0,1\n5,3\n7,2\n": "header that pandas writes",
    add_row_names(range(4)): "column 1 contains distinct integers",
    "X,a,b\n" + add_row_names(["7.0", "3.0", "9.0", "1.0"]): "column X contains distinct integers",
    "ID,a,b\n7,1,1\n3,1,2\n": "column ID contains distinct integers",
    "x,flag\n0.5,True\n1.5,False\n": "flag contains True and False",
    "Results,\n,\n" + CSV: "names only some columns",
    "Results\nx,y\n" + CSV: "header has 1 fields",
    '"Results"\n"0.5","1.5"\n"2.5","3.5"\n': "header has 1 fields",
    "Results\n5 3\n7 2\n": "header has 1 fields",
}


@pytest.mark.parametrize("name", TABLES)
def test_headers_and_row_names_are_not_data(tmp_path, name):
    assert read_rows(write_file(tmp_path, TABLES[name])).values.tolist() == TABLE


@pytest.mark.parametrize(("text", "message"), INVALID_TABLES.items())
def test_ambiguous_table_is_rejected_with_the_cause(tmp_path, text, message):
    with pytest.raises(ValueError, match=rf"file\.csv: .*{message}"):
        read_rows(write_file(tmp_path, text))


def test_missing_values_keep_their_position(tmp_path):
    table = read_rows(write_file(tmp_path, "#DIV/0!,1.5\n,\n2.5,\n#N/A,NA\n1.5,2.5\n")).values
    np.testing.assert_array_equal(table, [[np.nan, 1.5], [np.nan] * 2, [2.5, np.nan], [np.nan] * 2, [1.5, 2.5]])
    np.testing.assert_array_equal(read_rows(write_file(tmp_path, 'angle\n""\n1.5\n')).values, [[np.nan], [1.5]])


@pytest.mark.parametrize("suffix", ["csv", "CSV.GZ", "csv.bz2", "csv.xz", "parquet"])
def test_frame_with_every_column_type(tmp_path, suffix):
    frame = pd.DataFrame(TABLE, columns=["row", "index"]).assign(note="fine", cell=list("dcba"), day="2020-01-31")
    path = tmp_path / f"frame.{suffix}"
    if suffix == "parquet":
        frame.to_parquet(path)
    else:
        frame.to_csv(path)
    rows = read_rows(path)
    assert rows.values.tolist() == TABLE
    assert rows.column_names == ["row", "index"]
    assert rows.omitted_columns == ["note", "cell", "day"]
    assert list("dcba") in [list(names) for names in rows.row_name_columns]
    assert read_rows(f"{path}:index,row").values.tolist() == [row[::-1] for row in TABLE]


@pytest.mark.parametrize("header", ["cell_id,a,b,c,d,e,f\n", ""])
def test_error_suggests_working_selections(tmp_path, header):
    path = write_file(tmp_path, header + "7,.5,1,2,3,4,5\n3,.25,6,7,8,9,0\n")
    data_only, complete = read_suggested_selections(path, "distinct integers")
    assert complete.tolist() == [[7, 0.5, 1, 2, 3, 4, 5], [3, 0.25, 6, 7, 8, 9, 0]]
    assert data_only.tolist() == complete[:, 1:].tolist()


def read_suggested_selections(path, message):
    with pytest.raises(ValueError, match=message) as error:
        read_rows(path)
    return [read_rows(argument).values for argument in re.findall(rf"{re.escape(str(path))}:\S+", str(error.value))]


METADATA_COLUMNS = {
    "cell_id": 7 * SHUFFLED_STEPS,
    "barcode": 1000.0 + SHUFFLED_STEPS,
    "seconds": STEPS / 30 + 1e-4 * (STEPS % 2),
    "elapsed": np.where(STEPS == 3, np.nan, STEPS / 4),
    "TIME_ms": SHUFFLED_STEPS / 7,
    "frameNumber": STEPS // 2,
    "Timestamp": SHUFFLED_STEPS / 7,
    "step": STEPS // 3,
    "t": np.sqrt(STEPS + 0.5),
}


@pytest.mark.parametrize("name", METADATA_COLUMNS)
@pytest.mark.parametrize("position", [0, 1, 2])
def test_id_or_time_column_must_be_selected(tmp_path, name, position):
    frame = COORDINATES.copy()
    frame.insert(position, name, METADATA_COLUMNS[name])
    path = tmp_path / "table.csv"
    frame.to_csv(path, index=False)
    data_only, complete = read_suggested_selections(path, f"its column {name} ")
    np.testing.assert_allclose(data_only, COORDINATES)
    np.testing.assert_allclose(complete, frame)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("timescale", SHUFFLED_STEPS / 7),
        ("t", SHUFFLED_STEPS / 7),
        ("t-SNE 3", np.sqrt(STEPS + 0.5)),
        ("sorted", np.sqrt(STEPS + 0.5)),
        ("count", STEPS % 5),
        ("constant", np.ones(ROW_COUNT)),
    ],
)
def test_similar_columns_are_data(tmp_path, name, values):
    frame = COORDINATES.assign(**{name: values})
    frame.to_csv(tmp_path / "table.csv", index=False)
    np.testing.assert_allclose(read_rows(tmp_path / "table.csv").values, frame)


def test_metadata_check_skips_small_tables_and_other_content(tmp_path):
    path = tmp_path / "table.csv"
    frame = COORDINATES.assign(time=STEPS / 3)
    frame[:7].to_csv(path, index=False)
    assert read_rows(path).values.shape == (7, 3)
    frame[["time"]].to_csv(path, index=False)
    assert read_rows(path).values.shape == (ROW_COUNT, 1)
    frame.to_csv(path, index=False)
    for content in ("indices", "values"):
        assert read_rows(path, ReadOptions(content)).values.shape == (ROW_COUNT, 3)


@pytest.mark.parametrize(
    ("key", "message"),
    [("z", "no column 'z', only x, y, name"), ("y..x", "no column"), ("x,name", "name contains text")],
)
def test_invalid_selection(tmp_path, key, message):
    path = write_file(tmp_path, "x,y,name\n0.5,1.5,a\n2.5,3.5,b\n")
    with pytest.raises(ValueError, match=message):
        read_rows(f"{path}:{key}")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("row,col\n3,1\n3,2\n", [[3, 1], [3, 2]]),
        ("31,10\n7,2\n", [[31, 10], [7, 2]]),
        ("x;y\n1,234;0,5\n2;3\n", [[1.234, 0.5], [2, 3]]),
        ('x,y\n"20,5","1,25"\n"3,5",4\n', [[20.5, 1.25], [3.5, 4]]),
        ("x;y\n1.234;0.5\n2;3\n", [[1.234, 0.5], [2, 3]]),
        ("x\ty\n1.234\t5\n2.100\t3\n", [[1.234, 5], [2.1, 3]]),
        ("head angle\n0.5\n1\n", [[0.5], [1]]),
        ("0 0.5 1e-3", [[0, 0.5, 1e-3]]),
    ],
)
def test_unambiguous_number_formats(tmp_path, text, expected):
    assert read_rows(write_file(tmp_path, text)).values.tolist() == expected


def test_typo_in_a_late_row_is_reported(tmp_path):
    with pytest.raises(ValueError, match="row 300001 of column y contains 'oops'"):
        read_rows(write_file(tmp_path, "x,y\n" + "0.5,1.5\n" * 300_000 + "0.5,oops\n"))
